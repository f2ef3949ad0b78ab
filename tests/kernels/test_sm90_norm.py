"""A norm whose first half is in one layer's epilogue, and whose division is in the next layer's GEMM."""

import pytest
import torch

import fp8linear as fl
from fp8linear import ops
from fp8linear.cuda import compiler
from fp8linear.kernels.layout import Layout
from fp8linear.kernels.problem import Norm, Signature
from fp8linear.kernels.sm90.configs import CONFIGS, FEEDING_CONFIGS, QUANTIZING_CONFIGS, SWIGLU_CONFIGS, Prefill
from fp8linear.kernels.sm90.dense import sm90_gemm
from fp8linear.quant.schemes import FP8_BLOCK, INT8_ROTATED, MXFP8

from ..support.chips import describe_card, on_each_machine, use_path
from ..support.oracle import Guarded, uneven
from ..support.sass import assert_no_spills, needs_compiler

BF16, F16 = torch.bfloat16, torch.float16
EPSILON = 0.01  # large enough to show
PREFILL = [config for config in CONFIGS if isinstance(config, Prefill) and config not in QUANTIZING_CONFIGS]
CASES = [  # with the configs before and after the norm that the simulator runs; a GPU runs them all
    ("fp8-block", F16, 70, Prefill(2, 256, 2), Prefill(1, 64, 1, 2)),
    ("int8-rotated", BF16, 11, Prefill(1, 128), Prefill(3, 96, 2)),
    ("mxfp8", BF16, 21, Prefill(1, 128, 1, 2), Prefill(2, 224, 2)),
]


def layer_of(scheme, n, k, device, dtype, fused=None):
    """Its GEMM, its packed tensors with a bias, and its values."""
    codes, scales, layout = ops.pack(fl.quantize(uneven(n, k, device) / k**0.5, scheme))
    gemm = sm90_gemm(layout, Signature(dtype, dtype, dtype, fused=fused), 0)
    return gemm, (codes, scales, uneven(1, n, device, dtype)[0]), ops.unpack(codes, scales, layout)


@on_each_machine
@pytest.mark.parametrize(("scheme", "dtype", "m", "before", "after"), CASES, ids=str)
def test_every_element_on_both_sides(monkeypatch, device, scheme, dtype, m, before, after):
    use_path(monkeypatch, device, "hopper")
    hidden, k, n = (384, 520, 136) if device == "cpu" else (1152, 2344, 584)
    first, first_weight, _ = layer_of(scheme, hidden, k, device, dtype)
    second, second_weight, values = layer_of(scheme, n, hidden, device, dtype, "norm")
    feeding, fed = first.feeding(second.fed), second.fed
    assert all(map(fed.routes[0].accepts, PREFILL))  # which only a GPU goes on to run
    befores = [
        feeding.forced(config)
        for config in ([before] if device == "cpu" else filter(feeding.routes[0].accepts, CONFIGS))
    ]
    afters = [fed.forced(config) for config in ([after] if device == "cpu" else PREFILL)]
    if device == "cuda":
        compiler.build_all(source for gemm in befores + afters for source in gemm.sources())

    for tokens in {m, *[1301] * (device == "cuda")}:
        x, residual = uneven(tokens, k, device, dtype), uneven(tokens, hidden, device, dtype)
        gains = uneven(1, hidden, device, dtype)[0]
        for gemm in befores:
            total, plain = Guarded(tokens, hidden, dtype, device), torch.empty_like(residual)
            norm = Norm(residual, total.out, gains, EPSILON, 1.0)
            weighted = gemm.feed(x, norm, *first_weight)
            first.forced(config := gemm.plan_for(tokens).kernel.config).linear(x, *first_weight, plain)
            total.assert_intact()
            assert torch.equal(total.out, plain + residual), config
            exact = plain.float() + residual
            right = fl.quantize(exact * (gains.float() + 1), values.scheme.activations, block=(1, 128))
            scales, squares = weighted.scales[:, :tokens].transpose(0, 1).unbind(-1)
            assert torch.equal(weighted.codes.view(torch.uint8), right.codes.view(torch.uint8)), config
            assert torch.equal(scales, right.scales), config
            torch.testing.assert_close(squares, exact.square().view(tokens, -1, 128).sum(-1), rtol=1e-5, atol=0)

        a = right.scaled_codes(torch.float64) * (exact.double().square().mean(1, keepdim=True) + EPSILON).rsqrt()
        b = values.scaled_codes(torch.float64)
        expected = a @ b.T + second_weight[2]
        bound = torch.finfo(dtype).eps / 2 * expected.abs() + 2**-12 * (a.abs() @ b.abs().T)  # FP8 sums have 14 bits
        for gemm in afters:
            out = Guarded(tokens, n, dtype, device)
            gemm.linear_fused(weighted, norm, *second_weight, out.out)
            out.assert_intact()
            assert ((out.out - expected).abs() <= bound).all(), gemm.plan_for(tokens).kernel.config


@needs_compiler
@pytest.mark.parametrize(
    ("scheme", "block"),
    [(FP8_BLOCK, (128, 128)), (MXFP8, (1, 32)), (INT8_ROTATED, (1, 128))],
    ids=["fp8", "mxfp8", "rotated"],
)
def test_neither_side_spills(monkeypatch, sample, scheme, block):
    describe_card(monkeypatch, (9, 0), 132)
    layout, largest = (
        Layout("hopper", scheme, 4096, 4096, block),
        {Prefill(2, 256, 2), Prefill(2, 128, 2), Prefill(3, 128, 2)},
    )
    fed = sm90_gemm(layout, Signature(BF16, BF16, fused="norm", codes_out=True), 0).fed
    feeding = sm90_gemm(layout, Signature(BF16, BF16), 0).feeding(fed)
    gated = [config for config in SWIGLU_CONFIGS if isinstance(config, Prefill)]
    assert_no_spills(
        source
        for gemm, configs in ((feeding, FEEDING_CONFIGS), (fed, PREFILL), (fed.with_swiglu, gated))
        for config in (largest & set(configs)) | set(sample(configs)[::4])
        if gemm.routes[0].accepts(config)
        for source in gemm.forced(config).sources()
    )
