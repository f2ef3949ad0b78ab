import logging

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fp8linear as fl
from fp8linear import reencoding
from fp8linear.folding import fold
from fp8linear.paths import PATHS, Layout
from fp8linear.schemes import MXFP8

from .oracle import FP8, assert_product, assert_same, held, uneven

hopper_only = pytest.mark.skipif("fl.select_path('mxfp8').name != 'hopper'", reason="needs a GPU that folds")


def spread_out(n, k, offset, device="cpu"):
    """Values over so many powers of two that folding changes some."""
    values = uneven(n, k, device, torch.float32) * torch.randint(-18, 1, (n, k), device=device).float().exp2()
    return fl.quantize(values, "mxfp8", offset=offset)


@given(st.integers(1, 40), st.integers(1, 400), st.integers(0, 31))
def test_only_tiny_values_change_and_only_once(n, k, offset):
    weight = spread_out(n, k, offset)
    folded, before = fold(weight), weight.dequantize()
    groups = torch.nn.functional.pad(before.abs(), (offset, -(offset + k) % 128)).view(n, -1, 128)
    largest = groups.amax(2, keepdim=True).expand_as(groups).flatten(1)[:, offset : offset + k]
    change = (folded.dequantize() - before).abs()
    assert (change[before.abs() >= largest * 2**-13] == 0).all()
    assert (change <= largest * 2**-17).all()
    assert_same(fold(folded), folded)


@given(st.integers(1, 40), st.integers(1, 400), st.integers(0, 31))
def test_a_folded_weight_packs_and_unpacks(n, k, offset):
    weight = spread_out(n, k, offset)
    weight.codes.view(torch.uint8)[0] = 0  # which gets the exponent byte 0, a subnormal as FP32
    folded, hopper = fold(weight), PATHS["hopper"]
    assert_same(hopper.unpack(Layout("hopper", MXFP8, n, k, (1, 32), offset), *hopper.pack(folded)), folded)


def test_the_log_counts_the_weights_that_change(caplog):
    codes = torch.ones(2, 128).to(FP8)
    scales = torch.tensor([[127, 107, 127, 127], [127, 117, 127, 127]], dtype=torch.uint8)
    with caplog.at_level(logging.WARNING, "fp8linear"), reencoding.logged_once():
        fold(fl.Quantized(codes, scales, (1, 32)))
    (line,) = caplog.messages
    assert "changes 32 of 256" in line
    assert "weight-only" in line


@pytest.mark.gpu
@hopper_only
@pytest.mark.parametrize(("n", "k"), [(128, 256), (130, 160)])
def test_each_exponent_reaches_its_own_weights(n, k):
    scales = (120 + (3 * torch.arange(n)[:, None] + torch.arange(k // 32)) % 11).to("cuda", torch.uint8)
    layer = fl.MXFP8Linear.from_quantized(torch.ones(n, k, device="cuda").to(FP8), scales)
    state = layer.state_dict()
    expected = (scales.float() - 127).exp2().repeat_interleave(32, 1).T.bfloat16()
    for each in (layer, fl.MXFP8Linear.from_quantized(state["weight"], state["weight_scale"])):
        assert (type(each), each.path) == (fl.MXFP8Linear, "hopper")
        assert torch.equal(each(torch.eye(k, device="cuda", dtype=torch.bfloat16)), expected)


@pytest.mark.gpu
@hopper_only
@pytest.mark.parametrize("offset", [0, 20])
def test_layers_fold_and_matmul_does_not(offset):
    weight = spread_out(333, 700, offset, "cuda")
    layer = fl.MXFP8Linear(weight)
    assert_same(layer.quantized(), held(weight))
    for m in (3, 300):
        x = uneven(m, 700, "cuda")
        assert_product(layer(x), x, layer.quantized())
        assert_product(fl.matmul(x, weight), x, weight, path="weight-only")
    with pytest.raises(fl.Error, match="use the path 'weight-only'"):
        fl.matmul(x, weight, path="hopper")
