"""`fp8linear verify` and `fp8linear warm`, against a stand-in for vLLM's server."""

import json
import math
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fp8linear.bench.engines import prompt_of
from fp8linear.bench.verify import answers, probe, server

from ..support.sass import needs_compiler

STAND_IN = Path(__file__).parent / "stand_in"


class Starts:
    def __init__(self, file):
        self.file = file

    def __call__(self):
        return [json.loads(line) for line in self.file.read_text().splitlines(keepends=True) if line.endswith("\n")]

    def survivors(self):
        def is_alive(pid):
            try:
                return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
            except (FileNotFoundError, ProcessLookupError):
                return False

        return [pid for start in self() for pid in start["pids"] if is_alive(pid)]


@pytest.fixture
def starts(tmp_path, monkeypatch):
    """Children import the stand-in as `vllm`. No test may leave one of its processes."""
    starts = Starts(tmp_path / "starts")
    starts.file.touch()
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(STAND_IN), str(STAND_IN.parents[2])]))
    monkeypatch.setenv("STAND_IN_STARTS", str(starts.file))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr(server.importlib.util, "find_spec", _finding_vllm(server.importlib.util.find_spec, object()))
    yield starts
    assert not starts.survivors()


def _finding_vllm(find_spec, found):
    return lambda name, *more: found if name == "vllm" else find_spec(name, *more)


@pytest.fixture
def prompts(tmp_path):
    """As Windows saves a file. One prompt is longer than the model's context."""
    *texts, long = (" ".join(f"w{word}" for word in prompt_of(n, n, range(4, 96))) for n in (*range(12, 24), 90))
    lines = [*({"prompt": text} for text in texts), {"messages": [{"role": "user", "content": long}]}]
    (tmp_path / "prompts.jsonl").write_text("\r\n\r\n".join(map(json.dumps, lines)), encoding="utf-8-sig")
    return tmp_path / "prompts.jsonl"


def test_a_sound_model_passes_beside_its_original(run, model, starts, prompts, tmp_path):
    original = tmp_path / "original"
    original.symlink_to(model)
    deployed = ["--host", "0.0.0.0", "--api_key", "a", "b", "--port=80", "-q", "fp8linear", "--revision", "v2"]
    done = run("verify", model, "--json", "--prompts", prompts, "--original", original, "--", *deployed)
    result = json.loads(done.out)
    assert (done.status, result["verdict"]) == (0, "passed"), result["reason"]
    assert result["flag"]["layers"] == {"Linear layers": {"fp8linear fp8-block (128×128) on reference": 14}}
    assert result["stock"]["layers"] == {"Linear layers": {"UnquantizedLinearMethod": 14}}
    assert result["flag"]["weight_bytes"] < result["stock"]["weight_bytes"] / 2
    assert result["warnings"] == ["this is a stand-in"]
    assert list(result["speedups"]) == ["decode_1", "decode_16", "decode_64", "prefill"]
    assert [each["tokens"] for each in result["differences"].values()][:2] == [4 * 32, 16 * 32]
    for each in result["differences"].values():  # the control errs as much as real FP8 layers do
        assert 0.6 < each["kl"] / each["expected_kl"] < 1.5

    facts = [(each["model"], each["quantization"], each["revision"], each["enforce_eager"]) for each in starts()]
    assert facts == [
        (str(model), "fp8linear", "v2", False),
        (str(original), None, None, False),
        (str(original), None, None, True),
    ]
    for each in starts():
        assert each["host"] == each["environment"]["VLLM_HOST_IP"] == "127.0.0.1"
        assert each["environment"]["VLLM_NO_USAGE_STATS"] == "1"
        assert not Path(each["uds"]).parent.exists()


def test_one_spoiled_layer_fails(run, model, starts, prompts, tmp_path):
    done = run("verify", model, "--prompts", prompts, "--logs", tmp_path, "--", "--fault", "model.layers.1.mlp.up_proj")
    assert done.status == 1
    assert done.out.count("KL (too far)") == 3
    assert "FAILED: the flag's answers differ from stock's" in done.out
    assert f"Starting stock vLLM; its log is {tmp_path / 'stock.log'}" in done.err


def test_a_checkpoint_that_stock_cannot_serve_is_not_called_verified(run, model, starts, tmp_path):
    done = run("verify", model, "--logs", tmp_path, "--", "--fault", "stock")
    assert done.status == 3
    assert "14 fp8linear fp8-block" in done.out
    assert "NOT COMPARED: stock vLLM did not start: ValueError: no such format; see" in done.out
    assert "--original" in done.out


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["--", "--fault", "flag"], "did not start: ValueError: no such format"),
        (["--", "--nonsense"], "did not start: error: unrecognized arguments: --nonsense"),
        (["--timeout", 1, "--", "--fault", "hang"], "did not start within 1 s"),
    ],
)
def test_a_flag_that_does_not_start_fails(run, starts, tmp_path, arguments, said):
    done = run("verify", tmp_path, "--logs", tmp_path, *arguments)
    assert done.status == 1
    assert f"FAILED: vLLM with the flag {said}" in done.out


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_no_engine_outlives_the_command(starts, tmp_path, ending):
    command = [sys.executable, "-m", "fp8linear.cli", "verify", tmp_path, "--logs", tmp_path, "--", "--fault", "hang"]
    with subprocess.Popen(
        command,
        stderr=subprocess.PIPE,
        text=True,
        env=os.environ | {"TMPDIR": str(tmp_path)},
        process_group=0,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job inherits SIG_IGN
    ) as verify:
        while not starts():
            assert verify.poll() is None, verify.stderr.read()
            time.sleep(0.05)
        assert len(starts.survivors()) == 2
        os.killpg(verify.pid, ending)  # as a terminal sends Ctrl-C
        assert "Traceback" not in verify.stderr.read()
    assert verify.returncode == (130 if ending == signal.SIGINT else -signal.SIGKILL)
    for _ in range(200 if ending == signal.SIGKILL else 0):  # the group's leader acts only now
        time.sleep(0.05 * bool(starts.survivors()))


@pytest.mark.parametrize(
    ("name", "content", "arguments", "said"),
    [
        ("p.txt", b"\n \n", [], "it has 0 prompts"),
        ("p.txt", b"caf\xe9", [], "not UTF-8"),
        ("p.jsonl", b'{"prompt": "a"}\n{', [], "line 2: not JSON"),
        ("p.jsonl", b'{"text": "a"}', [], "line 1: no prompt here"),
        ("p.txt", b"a", ["other"], "'other' is no option of vLLM's"),
        ("p.txt", b"a", ["--", "-n", "2"], "--nnodes cannot be passed on"),
        ("p.txt", b"a", ["--", "-dp=2"], "--data-parallel-size cannot be passed on"),
        ("p.txt", b"a", ["--", "--config", "serve.yaml"], "--config cannot be passed on"),
    ],
)
def test_bad_input_starts_no_engine(run, starts, tmp_path, name, content, arguments, said):
    (tmp_path / name).write_bytes(content)
    done = run("verify", tmp_path, "--prompts", tmp_path / name, *arguments)
    assert done.status == 1
    assert said in done.err
    assert not starts()


def test_without_vllm_it_says_so(run, monkeypatch, tmp_path):
    monkeypatch.setattr(server.importlib.util, "find_spec", _finding_vllm(server.importlib.util.find_spec, None))
    assert "vLLM is not installed" in run("verify", tmp_path).err


@needs_compiler
def test_warm_fills_the_cache_or_says_why_not(run, starts, tmp_path, monkeypatch):
    def warm(cache, fault):
        monkeypatch.setenv("FP8LINEAR_CACHE_DIR", str(cache))
        return run("warm", tmp_path, "--logs", tmp_path, "--", "--fault", fault)

    assert "cannot be written" in warm(starts.file / "cache", "compile").err
    assert "did not start: ValueError" in warm(tmp_path / "cache", "flag").err
    assert "left no kernel" in warm(tmp_path / "cache", "idle").err
    assert "1, of which 1 are new" in warm(tmp_path / "cache", "compile").out
    assert "1, of which 0 are new" in warm(tmp_path / "cache", "idle").out
    assert {each["quantization"] for each in starts()} == {"fp8linear"}


def listed(logprobs):
    values, tokens = logprobs.topk(server.CANDIDATES)
    return dict(zip(tokens.tolist(), values.tolist(), strict=True))


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.integers(0, 1000), st.floats(0, 10))
def test_the_divergence_never_exceeds_the_true_one(seed, noise):
    logits, error = torch.randn(2, 200, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)
    p, q = (3 * logits).log_softmax(0), (3 * logits + noise * error).log_softmax(0)
    assert -1e-12 <= answers.divergence(listed(p), listed(q)) <= (p.exp() * (p - q)).sum() + 1e-12


def test_answers_with_no_candidate_in_common_lie_far_apart():
    logits = -torch.arange(200.0)
    assert answers.divergence(listed(logits.log_softmax(0)), listed(logits.flip(0).log_softmax(0))) > 10
    assert not answers.difference([{0: 0.0}], [{0: math.nan}], [{0: -1.0}]).passed


def test_the_control_rounds_experts_and_leaves_routers_and_the_head():
    class Method:
        def apply(self, layer, x, **others):
            return x

    model, x = torch.nn.ModuleDict(), torch.randn(64, 512, generator=torch.Generator().manual_seed(0))
    kinds = {"up_proj": "LinearBase", "experts": "RoutedExperts", "gate": "LinearBase", "head": "ParallelLMHead"}
    for name, kind in kinds.items():
        model[name] = type(kind, (torch.nn.Module,), {"quant_method": Method()})()
    worker = probe.Extension()
    worker.model_runner = type("Runner", (), {"get_model": lambda: model})
    worker.fp8linear_add_rounding()
    errors = [float((each.quant_method.apply(layer=each, x=x) - x).norm() / x.norm()) for each in model.values()]
    once = float((x.to(torch.float8_e4m3fn).float() - x).norm() / x.norm())
    assert errors == pytest.approx([2**0.5 * once, 2 * once, 0, 0], rel=0.05)
