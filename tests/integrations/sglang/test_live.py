"""Live engines on a GPU against the reference's log-probabilities. docs/contributing/testing.md lists the variables."""

import importlib.util
import json
import os
import re
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from types import MappingProxyType
from typing import NamedTuple

import pytest

import fp8linear as fl

from ..engines import checkpoints as c
from ..engines.oracle import Answer, Oracle
from . import models

pytestmark = [pytest.mark.gpu, pytest.mark.sglang]


class Scenario(NamedTuple):
    config: dict
    experts: int = 0  # layers of them
    is_stored: bool = True
    is_updated: bool = False
    options: str = "{}"
    bound: float = 0.03  # on `Distance.prefill`, as for vLLM
    settings: Mapping = MappingProxyType({})  # of the engine. "{folder}" in a value is the scenario's.
    fused: str = ""  # what the log says on Hopper


_DRAFT = {  # which is the model itself, so that a right draft's tokens are accepted
    "speculative_algorithm": "STANDALONE",
    "speculative_draft_model_path": "{folder}/model",
    "speculative_num_steps": 2,
    "speculative_eagle_topk": 1,
    "speculative_num_draft_tokens": 3,
}
_LORA = {"enable_lora": True, "lora_paths": ["adapter={folder}/adapter"]}
_TWO_RANKS = {"tp_size": 2, "disable_custom_all_reduce": True, "enforce_disable_flashinfer_allreduce_fusion": True}
_TWO_RANKS |= {"disable_decode_cuda_graph": True, "disable_prefill_cuda_graph": True}  # no graph can hold gloo
_TWO_RANKS |= {"cuda_graph_bs_decode": None, "cuda_graph_bs_prefill": None}

SCENARIOS = {
    "dense": Scenario(models.CONFIGS["qwen3"], fused="2 MLPs, 0 routers and 4 norms"),
    "qwen3_moe": Scenario(models.CONFIGS["qwen3_moe"], experts=2, fused="2 routers and 4 norms"),
    # With its experts scaled by 2.5, rounding alone puts it 0.025 from the oracle on a CPU.
    "deepseek_v3": Scenario(models.CONFIGS["deepseek_v3"] | {"kv_lora_rank": 512}, experts=1, bound=0.04),
    "updated": Scenario(models.CONFIGS["qwen3_moe"], experts=2, is_updated=True),
    "on_load": Scenario(models.CONFIGS["qwen3"], is_stored=False, options='{"head": "refined"}'),
    "draft": Scenario(models.CONFIGS["qwen3"], settings=_DRAFT),
    "lora": Scenario(models.CONFIGS["qwen3"], settings=_LORA),
    "two_ranks": Scenario(models.CONFIGS["cut_qwen3"], options='{"head": "refined"}', settings=_TWO_RANKS),
    "two_ranks_moe": Scenario(models.CONFIGS["cut_qwen3_moe"], experts=1, settings=_TWO_RANKS),
    "expert_parallel": Scenario(models.CONFIGS["qwen3_moe"], experts=2, settings=_TWO_RANKS | {"ep_size": 2}),
}
ROOM = (1, 1.5, 4)  # fewer tokens give a noisier mean, so decoding and single tokens get more


def start(name, folder):
    scenario = SCENARIOS[name]
    build = c.random_quantized_model if scenario.is_stored else c.random_model
    model = build(folder / "model", scenario.config)
    first = build(folder / "first", scenario.config, seed=1) if scenario.is_updated else model
    if scenario.settings is _LORA:
        c.random_adapter(folder / "adapter", model)
    settings = json.loads(json.dumps(dict(scenario.settings)).replace("{folder}", str(folder)))
    settings |= json.loads(os.environ.get("FP8LINEAR_TEST_SGLANG", "{}"))
    settings["json_model_override_args"] = f'{{"fp8linear": {scenario.options}}}'
    (folder / "job").write_text(json.dumps({"model": str(model), "first": str(first), "settings": settings}))
    log = Path(os.environ.get("FP8LINEAR_TEST_LOGS") or folder) / f"sglang-{name}.log"
    log.parent.mkdir(parents=True, exist_ok=True)
    # torch's TCP store listens on every interface, so the rank meets itself in a file.
    environment = {"SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{folder}/store", "NCCL_SOCKET_IFNAME": "lo"}
    environment["TORCHDYNAMO_DISABLE"] = "1"  # SGLang would spend long on compiling some routers
    with log.open("w") as output:
        process = subprocess.Popen(
            [sys.executable, "-m", f"{__package__}.live", folder / "job"],
            env=os.environ | environment | {"OMP_NUM_THREADS": "2", "HF_HUB_OFFLINE": "1", "NCCL_RAS_ENABLE": "0"},
            cwd=Path(__file__).parents[3],
            stdout=output,
            stderr=subprocess.STDOUT,
            process_group=0,
        )
    return process, folder, log


@pytest.fixture(scope="module")
def engines(request, tmp_path_factory):
    """Those of the selected tests, which start side by side."""
    if importlib.util.find_spec("sglang") is None:
        pytest.skip("needs SGLang")
    names = [item.callspec.params["name"] for item in request.session.items if item.path == request.path]
    deadline = time.monotonic() + float(os.environ.get("FP8LINEAR_TEST_TIMEOUT", 240))
    started = {name: start(name, tmp_path_factory.mktemp(name)) for name in names}
    yield started, deadline
    for process, *_ in started.values():
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@pytest.mark.parametrize("name", SCENARIOS)
def test_serves_like_the_reference_path(engines, name, capsys):
    (process, folder, log), deadline = engines[0][name], engines[1]
    scenario, path = SCENARIOS[name], fl.select_path("fp8-block").name
    oracle = Oracle(folder / "model", adapter=folder / "adapter" if scenario.settings is _LORA else None, path=path)
    while not (folder / "job.answers").exists() and process.poll() is None and time.monotonic() < deadline:
        time.sleep(0.2)
    text = log.read_text(errors="replace")
    assert (folder / "job.answers").exists(), text[max(text.find("Traceback"), 0) :][-5000:]

    answers = {
        when: [Answer(tokens, length, list(map(dict, rows))) for tokens, length, rows in found]
        for when, found in json.loads((folder / "job.answers").read_text()).items()
    }
    distance = oracle.distance(answers["after"])
    with oracle.negated_expert() if scenario.experts else oracle.doubled_scale("model.layers.0.mlp.down_proj"):
        spoiled = oracle.distance(answers["after"])
    with capsys.disabled():
        print(
            f"\n{name}: {distance}; bound {scenario.bound}; spoiled {spoiled}",
            *re.findall("fp8linear: .*", text),
            sep="\n",
        )
    assert all(value <= room * scenario.bound for value, room in zip(distance, ROOM, strict=True)), distance
    assert spoiled.prefill > scenario.bound
    loaded = scenario.settings.get("tp_size", 1) + (scenario.settings is _DRAFT)  # models, or their pieces
    assert len(re.findall(rf"\d+ linear layers run fp8-block on path {path}", text)) == loaded
    assert re.findall(r"(\d+) layers of experts run", text) == [str(scenario.experts)] * bool(scenario.experts) * loaded
    assert scenario.fused in text or path != "hopper"
    if scenario.settings is _DRAFT:  # a right draft needs 3 steps for the 7 tokens after the first, and a wrong one 7
        assert statistics.mean(map(int, re.findall(r"steps of speculation: (\d+)", text))) < 4.5
    assert ("the output head is refined" in text) == ("refined" in scenario.options)
    if scenario.is_updated:
        assert oracle.distance(answers["before"]).prefill > 10 * scenario.bound
