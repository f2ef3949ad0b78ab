"""Every config of Hopper's decode and prefill kernels, whether or not the heuristics would pick it for the shape."""

from itertools import product

import pytest
import torch

import fp8linear as fl
from fp8linear import ops
from fp8linear.cuda import compiler
from fp8linear.kernels.problem import Signature
from fp8linear.kernels.sm90.configs import CONFIGS, QUANTIZING_CONFIGS, Decode, Prefill
from fp8linear.kernels.sm90.dense import sm90_gemm
from fp8linear.paths import PATHS

from ..support.oracle import FP8, assert_gemm, uneven

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(
        "not torch.cuda.is_available() or torch.cuda.get_device_capability() != (9, 0)", reason="Hopper"
    ),
]


def check_configs(configs, weight, tokens, dtype, bias):
    codes, scales, layout = ops.pack(weight, path="hopper")
    signature = Signature(dtype, dtype, None if bias is None else bias.dtype)
    gemm = sm90_gemm(layout, signature, codes.device.index)
    cases = [
        (config, m)
        for config, m in product(configs, tokens)
        if isinstance(config, Decode | Prefill)
        and (config not in QUANTIZING_CONFIGS or gemm.route_for(m).accepts(config))
    ]
    compiler.build_all(source for config, _ in cases for source in gemm.forced(config).sources())
    for config, m in cases:
        x = uneven(m, layout.k, "cuda", dtype)
        assert_gemm(gemm.forced(config), x, weight, (codes, scales), bias, "hopper", config)


@pytest.mark.parametrize(
    ("scheme", "block", "n", "k", "dtype", "has_bias"),
    [
        ("fp8-block", (128, 128), 584, 4304, torch.bfloat16, False),
        ("fp8-block", (1, 128), 584, 2344, torch.float16, True),
        ("mxfp8", (1, 32), 584, 1104, torch.bfloat16, True),
        ("int8-block", (128, 128), 333, 1101, torch.float32, True),
        ("fp8-block", "channel", 584, 4304, torch.bfloat16, True),
        ("int8-rotated", "channel", 333, 1101, torch.float16, False),
    ],
)
def test_ragged_edges(scheme, block, n, k, dtype, has_bias):
    weight = PATHS["hopper"].adapt(fl.quantize(uneven(n, k, "cuda"), scheme, block=block))
    bias = torch.randn(n, device="cuda", dtype=dtype) if has_bias else None
    check_configs(CONFIGS, weight, (5, 301), dtype, bias)


@pytest.mark.parametrize("start", [16, 32, 64])
def test_rows_cut_inside_a_block(start):
    weight = fl.quantize(uneven(700, 400, "cuda"), "fp8-block").rows(start, 700)
    assert ops.pack(weight, path="hopper").layout.run == start
    check_configs(CONFIGS if start == 16 else CONFIGS[::3], weight, (5, 301), torch.bfloat16, None)


@pytest.mark.parametrize(("scheme", "block"), [("fp8-block", None), ("int8-block", "channel")])
def test_many_tiles_a_block_and_more_than_one_band(scheme, block):
    weight = fl.quantize(uneven(2120, 656, "cuda"), scheme, block=block)
    check_configs([config for config in CONFIGS if isinstance(config, Prefill)], weight, (4500,), torch.bfloat16, None)


def test_many_phases_of_the_decode_ring():
    weight = fl.quantize(uneven(200, 40_000, "cuda"), "fp8-block")
    check_configs([config for config in CONFIGS if isinstance(config, Decode)], weight, (16,), torch.bfloat16, None)


@pytest.mark.parametrize("config", [Decode(8, 1, 1), Decode(8, 1, 2), Decode(16, 2, 1)], ids=str)
def test_a_stage_is_not_refilled_before_its_scales_are_read(config):
    """Crowded SMs and scalar loads of tokens hold up reads of shared memory, while TMA is not held up."""
    codes, scales, layout = ops.pack(fl.quantize(uneven(584, 2349, "cuda"), "fp8-block", block=(1, 128)), path="hopper")
    x, bias = uneven(301, 2349, "cuda", torch.float32), torch.randn(584, device="cuda")
    gemm = sm90_gemm(layout, Signature(x.dtype, x.dtype, bias.dtype), x.device.index, config)
    results = x.new_empty(200, 301, 584)
    for out in results:
        gemm.linear(x.clone(), codes, scales, bias.clone(), out)
    assert (results == results[0]).all()


@pytest.mark.parametrize("code", [FP8, torch.int8])
@pytest.mark.parametrize("m", [3, 40, 700])
def test_small_integers_multiply_exactly(code, m):
    a, b = (torch.randint(-4, 5, (rows, 1300), device="cuda").float() for rows in (m, 392))
    operands = (fl.Quantized(x.to(code), x.new_ones(len(x), 11), (1, 128)) for x in (a, b))
    assert torch.equal(fl.matmul(*operands, out_dtype=torch.float32, path="hopper").double(), a.double() @ b.double().T)
