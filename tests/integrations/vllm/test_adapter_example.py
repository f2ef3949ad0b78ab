"""examples/serve_adapter.py: on a CPU as far as the engine's arguments, and on a GPU all of it."""

import re
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from vllm.lora.lora_model import LoRAModel
from vllm.lora.peft_helper import PEFTHelper
from vllm.platforms import current_platform
from vllm.v1.engine.llm_engine import LLMEngine

import fp8linear as fl

from ..engines import checkpoints
from ..engines.oracle import Oracle
from .models import CPU_ONLY
from .test_example import FLAGS, WORDS, run_to_the_end, source  # noqa: F401

EXAMPLE = str(Path(__file__).parents[3] / "examples" / "serve_adapter.py")
TOKENS = [WORDS.index(word) for word in ("The", "w0", "is")]  # this tokenizer does not know "password"


@CPU_ONLY
def test_it_asks_vllm_for_our_layers_and_an_adapter_that_vllm_reads(source, tmp_path, monkeypatch):  # noqa: F811
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules="all-linear")
    peft.get_peft_model(fl.load_model(source, scheme="fp8-block"), config).save_pretrained(tmp_path / "adapter")
    monkeypatch.setattr(sys, "argv", [EXAMPLE, str(source), str(tmp_path / "adapter"), *FLAGS])
    with pytest.raises(SystemExit, match="needs a CUDA GPU"):
        runpy.run_path(EXAMPLE, run_name="__main__")

    main = runpy.run_path(EXAMPLE)["main"]
    with monkeypatch.context() as patch:
        patch.setattr(LLMEngine, "from_engine_args", lambda engine_args, **_: sys.exit(engine_args))
        patch.setattr(current_platform, "device_type", "cpu")  # the parser wants one for its defaults
        patch.setenv("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
        patch.setitem(main.__globals__, "torch", SimpleNamespace(cuda=SimpleNamespace(is_available=lambda: True)))
        with pytest.raises(SystemExit) as start:
            main(*sys.argv[1:])
    asked = start.value.code
    assert (asked.model, asked.quantization, asked.enable_lora) == (str(source), "fp8linear", True)

    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor)
    folder, names = str(tmp_path / "adapter"), {f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")}
    helper = PEFTHelper.from_local_dir(folder, None)
    assert len(LoRAModel.from_local_checkpoint(folder, names, helper, lora_model_id=1, device="cpu").loras) == 14


@pytest.mark.gpu
def test_it_answers_with_and_without_the_adapter(source, tmp_path):  # noqa: F811
    adapter = checkpoints.random_adapter(tmp_path / "adapter", source)
    output = run_to_the_end([sys.executable, EXAMPLE, source, adapter, *FLAGS, "--enforce-eager"], tmp_path)
    replies = dict(re.findall(r"^(base|adapter): The password is(.*)", output, re.MULTILINE))
    assert replies["base"] != replies["adapter"]
    for label, folder in (("base", None), ("adapter", adapter)):
        likeliest = Oracle(source, adapter=folder).logprobs(TOKENS)[-1].topk(5).indices
        assert WORDS.index(replies[label].split()[0]) in likeliest
