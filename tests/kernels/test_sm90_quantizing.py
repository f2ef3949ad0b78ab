"""The prefill kernel's configs that quantize their own tokens. They must give the bits of a quantizer and a GEMM."""

from dataclasses import replace

import pytest
import torch

import fp8linear as fl
from fp8linear import ops
from fp8linear.kernels.layout import Layout
from fp8linear.kernels.problem import Signature
from fp8linear.kernels.sm90 import heuristics
from fp8linear.kernels.sm90.configs import QUANTIZING_CONFIGS, Prefill
from fp8linear.kernels.sm90.dense import sm90_gemm
from fp8linear.paths import PATHS
from fp8linear.quant.schemes import CHANNEL, FLOAT_DTYPES, FP8_BLOCK, INT8_ROTATED

from ..support.chips import describe_card, on_each_machine, use_path
from ..support.oracle import FP8, assert_gemm, uneven

BF16, F16, F32 = FLOAT_DTYPES
WIDEST, NARROW = Prefill(2, 256, 2, quantizes=True), Prefill(1, 64, quantizes=True)


def assert_same_bits(config, x, weight, bias=None):
    codes, scales, layout = ops.pack(weight)
    signature, results = Signature(x.dtype, x.dtype, None if bias is None else bias.dtype), []
    for each in (config, replace(config, quantizes=False)):
        gemm = sm90_gemm(layout, signature, codes.device.index, each)
        assert (gemm.plan_for(len(x)).quantizer is None) == each.quantizes
        gemm.linear(x, codes, scales, bias, out := x.new_zeros(len(x), layout.n))
        results.append(out)
    torch.testing.assert_close(*results, rtol=0, atol=0, equal_nan=True)
    return results[0]


@on_each_machine
@pytest.mark.parametrize("config", QUANTIZING_CONFIGS, ids=str)
def test_every_config_on_ragged_edges(monkeypatch, device, config):
    """The last K block ends inside its first panel, so the second lies wholly outside the input."""
    use_path(monkeypatch, device, "hopper")
    weight = fl.quantize(uneven(264, 680, device), "fp8-block")
    codes, scales, layout = ops.pack(weight)
    gemm = sm90_gemm(layout, Signature(BF16, BF16), codes.device.index, config)
    assert_gemm(gemm, uneven(131, 680, device, BF16), weight, (codes, scales), None, "hopper", config)


@on_each_machine
@pytest.mark.parametrize(
    ("scheme", "block", "dtype", "m"),
    [
        ("fp8-block", None, BF16, 140),
        ("fp8-block", (1, 128), F16, 70),
        ("fp8-block", "channel", BF16, 29),
        ("mxfp8", None, BF16, 70),
        ("int8-block", None, F16, 70),
    ],
)
def test_each_kind_of_weight(monkeypatch, device, scheme, block, dtype, m):
    use_path(monkeypatch, device, "hopper")
    weight = PATHS["hopper"].adapt(fl.quantize(uneven(203, 344, device), scheme, block=block))
    assert_same_bits(WIDEST, uneven(m, 344, device, dtype), weight, torch.randn(203, device=device, dtype=dtype))


@on_each_machine
@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
def test_extreme_values_reach_only_their_own_tokens(monkeypatch, device, dtype):
    use_path(monkeypatch, device, "hopper")
    x, info = uneven(40, 256, device, dtype), torch.finfo(dtype)
    x[0], x[1, :128], x[2] = 0, 0, x[2] * info.smallest_normal
    x[3, 77], x[4, 130] = -info.max / 2**10, info.max / 2**10
    x[5, 3], x[10, 254], x[29, 64] = float("nan"), float("inf"), -float("inf")
    out = assert_same_bits(NARROW, x, fl.quantize(uneven(64, 256, device), "fp8-block"))
    assert (~out.isfinite()).any(1).nonzero().flatten().tolist() == [5, 10, 29]


@on_each_machine
@pytest.mark.parametrize(
    "view",
    [
        lambda x: x[:, 256:],
        lambda x: x[:, 1:257],
        lambda x: x[:1, :256].expand(40, 256),
        lambda x: x[0].unfold(0, 256, 8),
    ],
    ids=["half of each row", "unaligned", "one row repeated", "rows that overlap"],
)
def test_tokens_of_any_strides(monkeypatch, device, view):
    use_path(monkeypatch, device, "hopper")
    assert_same_bits(NARROW, view(uneven(40, 512, device, BF16)), fl.quantize(uneven(64, 256, device), "fp8-block"))


@pytest.mark.parametrize(
    ("layout", "signature", "quantizes"),
    [
        pytest.param({}, Signature(BF16, BF16), True, id="plain"),
        pytest.param({"batch_invariant": True}, Signature(F16, F16), True, id="batch-invariant"),
        pytest.param({}, Signature(F32, F32), False, id="fp32"),
        pytest.param({}, Signature(FP8, BF16), False, id="codes"),
        pytest.param({}, Signature(BF16, BF16, fused="gate"), False, id="after a gate"),
        pytest.param({}, Signature(BF16, BF16, fused="norm"), False, id="after a norm"),
        pytest.param({"k": 2044}, Signature(BF16, BF16), False, id="unaligned rows"),
        pytest.param({"offset": 64}, Signature(BF16, BF16), False, id="an offset"),
        pytest.param({"block": CHANNEL}, Signature(BF16, BF16), False, id="per-token scales"),
        pytest.param({"scheme": INT8_ROTATED, "block": (1, 128)}, Signature(BF16, BF16), False, id="rotated"),
    ],
)
def test_a_narrow_layer_with_many_tokens_needs_no_quantizer_for_plain_ones(monkeypatch, layout, signature, quantizes):
    describe_card(monkeypatch, (9, 0), 132)
    layout = replace(Layout("hopper", FP8_BLOCK, 256, 2048, (128, 128)), **layout)
    assert (sm90_gemm(layout, signature, 0).route_for(30_000).config_for(30_000) in QUANTIZING_CONFIGS) == quantizes


def test_a_wide_layer_with_many_tokens_quantizes_them_once():
    assert heuristics.config_for(4096, heuristics.Layer(4096, 32, 132)) not in QUANTIZING_CONFIGS
