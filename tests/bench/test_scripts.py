"""The scripts in benchmarks/, on the CPU with a made-up clock."""

import json
import runpy
import sys
from pathlib import Path

import pytest
import torch
from torch.overrides import TorchFunctionMode

from benchmarks import against_checkout
from fp8linear.bench import timing
from fp8linear.bench.shapes import Shape

ROOT = Path(__file__).parents[2]
MADE_UP_CARD = """
import functools, importlib, torch, fp8linear
from fp8linear.bench import timing
command, calls = importlib.import_module("fp8linear.cli.bench"), []
for name in ("Benchmark", "ExpertsBenchmark"):
    setattr(command, name, functools.partial(getattr(command, name), device="cpu"))

def microseconds(layers, x):
    calls.append(x)
    if fp8linear.__file__.startswith({other!r}):
        return 30.0 if len(calls) == 1 else 10.0  # a busy moment
    return {own} if x.shape == (16, 256) else 10.0

timing.microseconds, timing.check_gpu, timing.ceilings = microseconds, lambda: None, lambda: (1.0, 1.0)
timing.copies_needed, timing.cold_bytes, torch.cuda.get_device_name = lambda *_: 1, lambda: 1, lambda: "Card"
"""


@pytest.mark.parametrize(("own", "status"), [(10.1, False), (10.3, True)])
def test_two_checkouts_are_compared_on_dense_layers_and_experts(monkeypatch, capsys, tmp_path, own, status):
    (tmp_path / "fp8linear").symlink_to(ROOT / "fp8linear")
    worker = MADE_UP_CARD.format(other=str(tmp_path), own=own) + against_checkout.WORKER
    monkeypatch.setattr(against_checkout, "WORKER", worker)
    flags = "--shape", "64x128", "--shape", "2x1x256x128", "--tokens", "1,16", "--out", str(tmp_path / "times.json")
    monkeypatch.setattr(sys, "argv", ["", str(tmp_path), *flags])
    with pytest.raises(SystemExit) as ending:
        against_checkout.main()
    assert ending.value.code == status
    assert [line.split("×")[0] for line in capsys.readouterr().out.splitlines()[-4:]] == [
        *("dense, M=1: 1.000", "dense, M=16: 1.000", "experts, M=1: 1.000"),
        f"experts, M=16: {own / 10:.3f}",
    ]
    last = json.loads((tmp_path / "times.json").read_text())[-1]
    assert last == {"shape": "2x1x256x128", "m": 16, "this": own, "other": 10}


class OnTheCpu(TorchFunctionMode):
    """Tensors that a script makes on the GPU land on the CPU, and no side is longer than 256."""

    def __torch_function__(self, function, types, arguments=(), options=None):
        if (options := options or {}).get("device") == "cuda":
            options = options | {"device": "cpu"}
            arguments = [min(each, 256) if isinstance(each, int) else each for each in arguments]
        return function(*arguments, **options)


@pytest.mark.parametrize(
    ("command", "rows"),
    [("cut-blocks", 3), ("few-tokens --path reference --shape 128x256", 2), ("int8-gemm --path reference", 10)],
)
def test_the_benchmarks_of_kernels_run(monkeypatch, capsys, command, rows):
    pytest.importorskip("triton")
    from benchmarks import layer_kinds

    monkeypatch.setattr(timing, "microseconds", lambda calls, x: (calls[0](x), 2.0)[1])
    monkeypatch.setattr(timing, "copies_needed", lambda *_: 1)
    monkeypatch.setattr(layer_kinds, "SHAPES", [Shape(128, 256, "qkv")])
    monkeypatch.setattr(layer_kinds, "_read", lambda words, sums: None)
    with OnTheCpu():
        layer_kinds.app(command.split(), standalone_mode=False)
    assert capsys.readouterr().out.count("\n| ") == 1 + rows


def test_the_benchmark_of_a_whole_model_runs(monkeypatch, capsys):
    script = runpy.run_path(str(ROOT / "benchmarks/experts_model.py"))["main"].__wrapped__
    sizes = {"hidden_size": 32, "moe_intermediate_size": 16, "num_experts": 2, "num_experts_per_tok": 1}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 1, "vocab_size": 50}
    script.__globals__.update(QWEN3_30B=sizes, PROMPT=2, STEPS=1, PREFILL=4, ROUNDS=1)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    monkeypatch.setattr(sys, "argv", ["", "--layers", "1", "--device", "cpu"])
    torch.no_grad()(script)()
    assert capsys.readouterr().out.count("× BF16") == 3
