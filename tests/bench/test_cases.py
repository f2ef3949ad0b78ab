"""`fp8linear bench` on the CPU, with a made-up clock: which contenders run on what, and the means that follow."""

import json
import subprocess
from contextlib import nullcontext
from functools import partial
from importlib import import_module
from types import SimpleNamespace

import pytest
import torch
import transformers

import fp8linear as fl
from fp8linear.bench import cases, precompile, timing
from fp8linear.bench.shapes import SHAPES, TOKENS, Shape, with_drawn_counts
from fp8linear.cli import main
from fp8linear.kernels.sm90.kernel import PREFETCH_BYTES
from fp8linear.nn.linear import layer_class
from fp8linear.quant.schemes import CHANNEL

COMMAND = import_module("fp8linear.cli.bench")
TIMES = {"_deepgemm": 30.0, "_flashinfer": 20.0, "_cutlass": 15.0, "_cublaslt": 40.0, "_triton": 50.0}
TIMES |= {"_cutlass_channel": 12.0, "_cutlass_channel_int8": 11.0, "apply_weights": 25.0}


@pytest.fixture
def flashinfer(monkeypatch):
    """vLLM's own wrapper module. Every rival's GEMM is PyTorch's, and takes its entry of `TIMES` against our 10."""
    pytest.importorskip("vllm")
    from vllm.model_executor.kernels.linear.mxfp8.humming import HummingMxfp8LinearKernel

    from fp8linear.integrations.vllm import rivals

    def apply_weights(self, layer, x):
        return x @ fl.Quantized(layer.weight.data, layer.weight_scale.data, (1, 32)).dequantize(x.dtype).T

    monkeypatch.setattr(HummingMxfp8LinearKernel, "is_supported", classmethod(lambda _: (True, None)))
    monkeypatch.setattr(HummingMxfp8LinearKernel, "process_weights_after_loading", lambda self, layer: None)
    monkeypatch.setattr(HummingMxfp8LinearKernel, "apply_weights", apply_weights)

    def gemm(input, weight, input_scale=None, weight_scale=None, out=None, out_dtype=None):  # FlashInfer's signature
        block = CHANNEL if weight_scale.shape == (len(weight), 1) else (128, 128)
        return (input.float() @ fl.Quantized(weight, weight_scale, block).dequantize().T).to(out_dtype)

    for name in TIMES.keys() - {"_flashinfer", "apply_weights"}:
        stand_in = lambda codes, scales, x: gemm(x, codes, None, scales, None, x.dtype)  # noqa: E731
        stand_in.__name__ = name
        monkeypatch.setattr(rivals, name, stand_in)
    monkeypatch.setattr(rivals.flashinfer, "flashinfer_fp8_blockscale_gemm", gemm)
    monkeypatch.setattr(rivals.flashinfer, "has_flashinfer_fp8_blockscale_gemm", lambda: True)
    monkeypatch.setattr(rivals, "VllmConfig", lambda: None)
    monkeypatch.setattr(rivals, "set_current_vllm_config", nullcontext)
    return rivals.flashinfer


@pytest.fixture
def bench(monkeypatch, capsys):
    def microseconds(layers, x):
        return TIMES[layers[0].func.__name__] if isinstance(layers[0], partial) else 10.0

    monkeypatch.setattr(timing, "microseconds", microseconds)
    monkeypatch.setattr(timing, "copies_needed", lambda *_: 2)
    monkeypatch.setattr(timing, "check_gpu", lambda: None)
    monkeypatch.setattr(timing, "ceilings", lambda: (3000.0, 1500.0))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "Card")
    monkeypatch.setattr(COMMAND, "Benchmark", partial(cases.Benchmark, device="cpu"))
    monkeypatch.setattr(COMMAND, "SHAPES", [Shape(192, 256, "Tiny qkv_proj")])

    def run(*flags, tokens=("--tokens", "31,32")):
        capsys.readouterr()
        with pytest.raises(SystemExit, match="0"):
            main(["bench", *tokens, *flags])
        return capsys.readouterr()

    return run


@pytest.mark.usefixtures("flashinfer")
def test_flashinfer_runs_where_stock_vllm_runs_it(bench):
    few, many = json.loads(bench("--json").out)["cases"]
    assert 0.02 < few["others"]["flashinfer"]["error"] < 0.04
    assert few["others"].keys() - many["others"].keys() == {"flashinfer"}
    assert (few["refusals"], many["refusals"], few["layer"]) == ({}, {}, "Tiny qkv_proj")
    *_, row, _, _, stock, best = bench().out.splitlines()
    cells = [cell.strip() for cell in row.split("|")]
    assert (cells[1:5], cells[-3:-1]) == (["Tiny qkv_proj", "192", "256", "32"], ["5.00×", "2.50×"])
    assert stock.endswith("stock vLLM on Hopper: 2.00× at M=31, 3.00× at M=32")
    assert best.endswith("best rival: 1.50× at M=31, 1.50× at M=32")


@pytest.mark.usefixtures("flashinfer")
@pytest.mark.parametrize(
    ("scheme", "mean", "blockwise"),
    [
        ("fp8-block", "cutlass_channel, as in stock vLLM: 1.20× at M=31", False),
        ("int8-block", "cutlass_channel_int8, as in stock vLLM: 1.10× at M=31", False),
        ("int8-rotated", "the best blockwise-FP8 rival: 1.50× at M=31", True),
    ],
)
def test_a_scale_for_each_row_meets_the_kernels_that_it_replaces(bench, scheme, mean, blockwise):
    flags = "--scheme", scheme, "--block", "channel"
    out = bench(*flags).out
    assert out.startswith(f"{scheme} with a scale for each row")
    assert mean in out
    others = json.loads(bench(*flags, "--json").out)["cases"][0]["others"]
    assert ("deepgemm" in others) == blockwise
    assert others["cutlass_channel_int8"]["error"] < 0.01 < others["cutlass_channel"]["error"] < 0.04


@pytest.mark.usefixtures("flashinfer")
@pytest.mark.parametrize("flags", ["--scheme mxfp8", "--path weight-only", "--path weight-only --block channel"])
def test_16_bit_inputs_meet_humming(bench, monkeypatch, flags):
    monkeypatch.setattr(cases, "select_path", lambda *_, path, **__: SimpleNamespace(name=path))
    monkeypatch.setattr(cases, "layer_class", lambda scheme: lambda weight, path: layer_class(scheme)(weight))
    assert "Humming, as stock vLLM runs 16-bit inputs on Hopper: 2.50× at M=31" in bench(*flags.split()).out
    assert 0.02 < json.loads(bench(*flags.split(), "--json").out)["cases"][0]["others"]["humming"]["error"] < 0.03


def test_the_default_numbers_of_tokens_are_not_all_powers_of_two(bench):
    cases = json.loads(bench("--no-rivals", "--json", "--seed", "3", tokens=()).out)["cases"]
    assert [case["m"] for case in cases] == with_drawn_counts(TOKENS, 3)


def test_cublaslt_is_not_timed_where_it_would_misread_the_scales(monkeypatch):
    pytest.importorskip("vllm")
    from fp8linear.integrations.vllm import rivals

    monkeypatch.setattr(rivals, "_tokens", lambda x, **_: (x, None))
    monkeypatch.setattr(torch, "_scaled_mm", lambda x, weight, *_, **__: x @ weight)
    assert rivals._cublaslt(torch.ones(1, 512), torch.ones(1, 4), torch.ones(1, 512)) == 512
    with pytest.raises(fl.Error, match="K must be a multiple of 512"):
        rivals._cublaslt(torch.ones(1, 256), torch.ones(1, 2), torch.ones(1, 256))


def test_children_compile_every_shape_once_and_may_fail(flashinfer, monkeypatch, tmp_path):
    started, calls = [], []

    def run(command, **options):
        started.append(json.loads(command[-1]))
        if [[128, 256], 1] in started[-1]:
            raise subprocess.CalledProcessError(1, command)

    def gemm(input, weight, **others):
        calls.append((*weight.shape, len(input)))

    monkeypatch.setenv("FP8LINEAR_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(precompile.os, "sched_getaffinity", lambda _: range(3))
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (2**36, 2**36))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "Card")
    monkeypatch.setattr(subprocess, "run", run)
    monkeypatch.setattr(flashinfer, "flashinfer_fp8_blockscale_gemm", gemm)
    shapes = [Shape(64, 128), Shape(96, 128), Shape(128, 256)]  # FlashInfer refuses the second
    precompile.in_parallel(shapes, [1, 32])
    for jobs in started:
        precompile.compile_for(jobs, device="cpu")
    assert (len(started), sorted(calls)) == (3, [(64, 128, 1), (128, 256, 1)])

    started.clear()
    precompile.in_parallel(shapes, [1, 32])
    assert sorted(started) == [[[[128, 256], 1]], [[[128, 256], 32]]]


def test_without_flashinfer_no_figure_for_few_tokens_is_called_stock(bench, flashinfer, monkeypatch):
    monkeypatch.setattr(flashinfer, "has_flashinfer_fp8_blockscale_gemm", lambda: False)
    out, err = bench()
    assert "stock vLLM on Hopper: 3.00× at M=32\n" in out
    assert "flashinfer refused 1 of 2 cases" in err
    assert "flashinfer-python" in err


@pytest.mark.usefixtures("flashinfer")
@pytest.mark.parametrize("shape", ["96x256", "64x192"])
def test_flashinfer_gets_no_shape_that_vllm_keeps_from_it(bench, shape):
    case = json.loads(bench("--shape", shape, "--json").out)["cases"][0]
    assert ("multiple of 64" in case["refusals"]["flashinfer"], case["layer"]) == (True, "")


def test_default_shapes_are_those_of_the_models():
    shapes = {layer: (n, k) for n, k, layer in SHAPES}
    assert len(set(shapes.values())) == len(SHAPES)
    assert [shapes[f"Qwen3-8B {name}_proj"] for name in ("qkv", "gate_up")] == [(6144, 4096), (24576, 4096)]
    assert [shapes[f"Llama-3.1-70B TP4 {name}_proj"] for name in ("qkv", "down")] == [(2560, 8192), (8192, 7168)]
    with torch.device("meta"):  # the config's defaults are DeepSeek-V3's
        config = transformers.DeepseekV3Config(num_hidden_layers=1, first_k_dense_replace=0)
        block = transformers.DeepseekV3Model(config).layers[0]
    attention, shared = block.self_attn, block.mlp.shared_experts
    assert [shape for layer, shape in shapes.items() if layer.startswith("DeepSeek-V3 TP8")] == [
        (attention.q_a_proj.out_features + attention.kv_a_proj_with_mqa.out_features, config.hidden_size),
        (attention.q_b_proj.out_features // 8, attention.q_b_proj.in_features),
        (config.hidden_size, attention.o_proj.in_features // 8),
        (2 * shared.up_proj.out_features // 8, config.hidden_size),
        (config.hidden_size, shared.down_proj.in_features // 8),
    ]


@pytest.mark.parametrize("shape", SHAPES, ids=lambda shape: shape.layer)
def test_the_prefetched_parts_of_the_copies_overflow_l2(monkeypatch, shape):
    l2, size = 50 * 2**20, shape.n * shape.k
    h100 = SimpleNamespace(L2_cache_size=l2, total_memory=80 * 2**30)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda: h100)
    assert timing.copies_needed(size) * min(size, PREFETCH_BYTES) > 2 * l2
    assert 3 * l2 < timing.copies_needed(size, 4096) * size <= timing.copies_needed(size) * size < 4 * 2**30


def test_timing_waits_for_freed_memory_to_be_zeroed(monkeypatch):
    """On an H100, copies were a sixth slower for 35 ms after 26 GB were freed."""
    steps, reserved = [], iter([27 * 10**9, 10**9])
    event = SimpleNamespace(record=lambda: None, synchronize=lambda: None, elapsed_time=lambda _: 1.0)
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda: next(reserved))
    monkeypatch.setattr(torch.cuda, "CUDAGraph", lambda: SimpleNamespace(replay=lambda: steps.append("replay")))
    monkeypatch.setattr(torch.cuda, "graph", nullcontext)
    monkeypatch.setattr(torch.cuda, "Event", lambda enable_timing: event)
    monkeypatch.setattr(timing.time, "sleep", steps.append)
    assert timing.microseconds([abs] * 4, 0) == 250
    assert sum(steps[: steps.index("replay")]) > 0.035
