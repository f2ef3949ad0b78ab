import logging

import torch
from hypothesis import given
from hypothesis import strategies as st

import fp8linear as fl
from fp8linear.kernels.layout import Layout
from fp8linear.paths import PATHS
from fp8linear.quant import reencoding
from fp8linear.quant.folding import fold
from fp8linear.quant.schemes import MXFP8

from ..support.oracle import FP8, assert_same, uneven


def spread_out(n, k, offset, device="cpu"):
    """Values over so many powers of two that folding changes some."""
    values = uneven(n, k, device, torch.float32) * torch.randint(-18, 1, (n, k), device=device).float().exp2()
    return fl.quantize(values, "mxfp8", offset=offset)


@given(st.integers(1, 300), st.integers(1, 400), st.integers(0, 31))
def test_only_tiny_values_change_and_only_once(n, k, offset):
    weight = spread_out(n, k, offset)
    folded, before = fold(weight), weight.dequantize()
    largest = before.abs().amax(1, keepdim=True)
    change = (folded.dequantize() - before).abs()
    assert (change[before.abs() >= largest * 2**-13] == 0).all()
    assert (change <= largest * 2**-17).all()
    assert_same(fold(folded), folded)


@given(st.sampled_from(["hopper", "ada"]), st.integers(1, 300), st.integers(1, 400), st.integers(0, 31))
def test_a_folded_weight_packs_and_unpacks(name, n, k, offset):
    weight = spread_out(n, k, offset)
    weight.codes.view(torch.uint8)[0] = 0  # which gets the exponent byte 0, a subnormal as FP32
    folded, path = fold(weight), PATHS[name]
    assert_same(path.unpack(Layout(name, MXFP8, n, k, (1, 32), offset), *path.pack(folded)), folded)


def test_rows_and_groups_of_very_different_sizes_lose_nothing():
    rows, blocks = torch.randint(-20, 20, (200, 1)), torch.randint(-20, 20, (3,)).repeat_interleave(4)
    weight = fl.Quantized(torch.randint(1, 17, (200, 384)).to(FP8), (127 + rows + blocks).to(torch.uint8), (1, 32))
    weight.codes.view(torch.uint8)[5] = 0
    assert torch.equal(fold(weight).dequantize(), weight.dequantize())


def test_the_log_counts_the_weights_that_change(caplog):
    codes = torch.ones(2, 128).to(FP8)
    scales = torch.tensor([[127, 107, 127, 127], [127, 117, 127, 127]], dtype=torch.uint8)
    with caplog.at_level(logging.WARNING, "fp8linear"), reencoding.logged_once():
        fold(fl.Quantized(codes, scales, (1, 32)))
    (line,) = caplog.messages
    assert "changes 32 of 256" in line
    assert "weight-only" in line
