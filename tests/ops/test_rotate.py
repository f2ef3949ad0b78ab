"""Packing with `rotate=True`, which has the path ampere re-encode FP8 as rotated INT8 with a scale a row."""

import pytest
import torch

import fp8linear as fl
from fp8linear import ops
from fp8linear.ops.packed_experts import pack_experts, unpack_experts
from fp8linear.paths import PATHS
from fp8linear.quant import reencoding
from fp8linear.quant.activation import Activation

from ..support.chips import on_each_machine, use_path
from ..support.experts import assert_layer, random_experts, random_routing
from ..support.oracle import assert_product, assert_same, uneven

pytestmark = on_each_machine


@pytest.fixture(autouse=True)
def _on_ampere(monkeypatch, device):
    use_path(monkeypatch, device, "ampere")


def distance(result, exact):
    return (result - exact).norm() / exact.norm()


@pytest.mark.parametrize(("scheme", "block"), [("fp8-block", None), ("fp8-block", "channel"), ("mxfp8", None)])
def test_a_shard_that_starts_inside_a_block(device, scheme, block):
    shard = fl.quantize(uneven(200, 512, device), scheme, block=block).rows(40, 200).columns(72, 400)
    with (tally := reencoding.Tally()).collecting():
        codes, scales, layout = ops.pack(shard, rotate=True)
    assert (layout.scheme.name, layout.offset, layout.margins) == ("int8-rotated", 0, (0, 0))
    held, x = ops.unpack(codes, scales, layout), uneven(5, 328, device)
    error = distance(held.dequantize(), shard.dequantize())
    assert error < 0.015
    assert f"as int8-rotated for INT8 tensor cores, which adds an error of {error:.2%}" in tally.take()
    assert_product(torch.ops.fp8linear.linear(x, codes, scales, None, layout.key), x, held)


def test_only_what_would_be_reencoded_is_rotated(device):
    fp8, int8 = (fl.quantize(uneven(130, 200, device), scheme) for scheme in ("fp8-block", "int8-block"))
    assert_same(ops.unpack(*ops.pack(int8, rotate=True)), int8)
    assert_same(ops.unpack(*ops.pack(fp8, rotate=True, exact=True)), fp8)
    assert_same(ops.unpack(*ops.pack(fp8, rotate=True, path="weight-only")), fp8)
    assert ops.pack(fp8).layout.scheme.name == "int8-block"


def test_nothing_is_rotated_for_a_path_that_cannot_serve_it(device, monkeypatch):
    monkeypatch.delenv("FP8LINEAR_PATH")
    for name, path in PATHS.items():
        monkeypatch.setattr(
            path, "suits", lambda scheme, _, name=name: name == ("weight-only" if scheme.rotated else "ampere")
        )
    layout = ops.pack(fl.quantize(uneven(130, 200, device), "fp8-block"), rotate=True).layout
    assert (layout.path, layout.scheme.name) == ("ampere", "int8-block")


def test_a_shard_of_experts_off_every_boundary(device):
    weights = random_experts(3, 136, 171, device, start=57)
    packed = pack_experts(weights, rotate=True)
    held = unpack_experts(packed)
    assert held.down.scheme.name == "int8-rotated"
    for after, before in ((held.up, weights.up), (held.down, weights.down)):
        assert distance(after.flat().dequantize(), before.flat().dequantize()) < 0.015
    x, (ids, shares) = uneven(5, 136, device), random_routing(5, 3, 2, device)
    operands = *packed.up, *packed.down, packed.layout.key, Activation().key
    assert_layer(torch.ops.fp8linear.experts(x, ids, shares, None, *operands), x, ids, shares, packed, Activation())
