"""Weights with a scale a row: quantizing them, cutting them, and moving them between layers with other blocks."""

import itertools
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import fp8linear as fl
from fp8linear.nn.linear import layer_class
from fp8linear.ops.functional import quantize_stack
from fp8linear.quant.blocks import as_channel
from fp8linear.quant.rotation import rotate
from fp8linear.quant.schemes import CHANNEL, SCHEMES

from ..support.oracle import FP8, assert_same, uneven

BY_ROW = ["fp8-block", "int8-block", "int8-rotated"]
schemes, sizes = st.sampled_from(BY_ROW), st.integers(1, 400)


def by_row(scheme, n, k):
    return fl.quantize(uneven(n, k, "cpu"), scheme, block="channel")


def layer_of(weight):
    return layer_class(weight.scheme)(weight)


@given(schemes, sizes, sizes)
def test_each_row_fills_the_range_of_codes_and_rounds_to_nearest(scheme, n, k):
    x = uneven(n, k, "cpu", torch.float32)
    weight = fl.quantize(x, scheme, block="channel")
    assert (weight.block, weight.scales.shape, weight.scheme.name) == (CHANNEL, (n, 1), scheme)
    assert weight.codes.float().abs().amax(1).eq(weight.scheme.largest_code).all()
    exact = (rotate(x) if weight.rotated else x) / weight.scales
    half_step = (exact.abs() / 16).clamp(min=2.0**-10) if scheme == "fp8-block" else 0.5
    assert ((weight.codes.float() - exact).abs() <= half_step * 1.001).all()


@given(schemes, *[st.lists(st.integers(1, 299), unique=True, max_size=2)] * 2)
def test_shards_keep_their_values_and_one_scale_a_row(scheme, row_cuts, column_cuts):
    weight = by_row(scheme, 300, 300)
    values = weight.dequantize()
    rows = [weight.rows(*ends) for ends in itertools.pairwise([0, *sorted(row_cuts), 300])]
    assert_same(fl.concatenate(rows), weight)
    for start, stop in itertools.pairwise([0, *sorted(column_cuts), 300]):
        shard, other = (layer_of(each.columns(start, stop)) for each in (weight, by_row(scheme, 300, 300)))
        other.load_state_dict(shard.state_dict())
        for layer in (shard, other, pickle.loads(pickle.dumps(shard))):
            assert layer.layout.block == CHANNEL
            assert torch.equal(layer.dequantize(), values[:, start:stop])


@given(schemes, sizes, sizes, st.data())
def test_coarser_scales_load_in_place_and_finer_ones_only_with_assign(scheme, n, k, data):
    source, target = (
        layer_of(fl.quantize(uneven(n, k, "cpu"), scheme, block=data.draw(st.sampled_from(SCHEMES[scheme].blocks))))
        for _ in range(2)
    )
    held, before = target.packed_buffers(), target.dequantize()
    fineness = (
        [len(each.quantized().scales) == n for each in (source, target)],
        [each.quantized().scales.shape[1] for each in (source, target)],
    )
    if all(given <= own for given, own in fineness):
        target.load_state_dict(source.state_dict())
        assert all(target.get_buffer(name) is tensor for name, tensor in held.items())
    else:
        with pytest.raises(fl.Error, match="assign=True"):
            target.load_state_dict(source.state_dict())
        assert torch.equal(target.dequantize(), before)
        target.load_state_dict(source.state_dict(), assign=True)
    assert torch.equal(target.dequantize(), source.dequantize())


@given(schemes, sizes, sizes)
def test_repeated_scales_are_stored_once_again_and_in_place(scheme, n, k):
    weight, layer = by_row(scheme, n, k), layer_of(by_row(scheme, n, k))
    assert_same(as_channel(weight.per_k_block()), weight)
    held = layer.packed_scales
    layer.load_state_dict(layer_of(weight.per_k_block()).state_dict())
    assert layer.packed_scales is held
    assert_same(layer.quantized(), weight)


def test_a_shard_that_repeated_its_scales_from_an_offset_still_loads():
    weight, layer = by_row("fp8-block", 8, 400), layer_of(by_row("fp8-block", 8, 400).columns(100, 300))
    layer.load_state_dict(layer_of(weight.per_k_block().columns(100, 300)).state_dict())
    assert_same(layer.quantized(), weight.columns(100, 300))


def test_a_cut_layer_takes_its_state_dict_in_place():
    layer, other = (layer_of(fl.quantize(uneven(300, 200, "cpu"), "fp8-block").rows(64, 300)) for _ in range(2))
    held = layer.packed_scales
    layer.load_state_dict(other.state_dict())
    assert (layer.packed_scales is held, layer.layout.run) == (True, 64)
    assert_same(layer.quantized(), other.quantized())


@pytest.mark.parametrize("shape", [(200, 1), (200,), (), (1,), (1, 1)])
def test_from_quantized_takes_a_scale_for_each_row_or_one_for_all(shape):
    codes, scales = torch.randn(200, 300).to(FP8), torch.rand(shape).bfloat16()
    layer = fl.BlockFP8Linear.from_quantized(codes, scales)
    assert layer.state_dict()["weight_scale_inv"].shape == (200, 1)
    assert "block=channel" in repr(layer)
    assert torch.equal(layer.dequantize(), codes.float() * scales.float().view(-1, 1))


@given(schemes, st.integers(1, 200), st.integers(1, 200))
def test_experts_are_quantized_row_by_row_and_survive_a_state_dict(scheme, hidden, inner):
    def make():
        values = torch.randn(2, 2 * inner, hidden), torch.randn(2, hidden, inner)
        up, down = (
            quantize_stack(each, parts, SCHEMES[scheme], CHANNEL) for each, parts in zip(values, (2, 1), strict=True)
        )
        return values, fl.QuantExperts.from_quantized(up.codes, up.scales, down.codes, down.scales, scheme=scheme)

    (values, experts), (_, other) = make(), make()
    other.load_state_dict(experts.state_dict())
    for which, stack in zip(("up", "down"), values, strict=True):
        expected = fl.quantize(stack[1], scheme, block="channel")
        assert torch.equal(getattr(other, which)[1].dequantize(), expected.dequantize())
        assert torch.equal(other.state_dict()[f"{which}.1.{SCHEMES[scheme].scale_name}"], expected.scales)


def test_a_block_that_cannot_be_had_is_refused_and_changes_nothing():
    model = nn.Sequential(nn.Linear(200, 8))
    for call, message in [
        (lambda: fl.quantize_model(model, "mxfp8", block="channel"), "mxfp8 has no block 'channel'"),
        (lambda: fl.MXFP8Linear.from_linear(model[0], block="channel"), "mxfp8 has no block 'channel'"),
        (lambda: fl.quantize_model(model, block="row"), "row.*channel"),
    ]:
        with pytest.raises(fl.Error, match=message):
            call()
    assert type(model[0]) is nn.Linear
    fl.quantize_model(fl.quantize_model(model, block="channel"), block="channel")
    with pytest.raises(fl.Error, match="already quantized with a scale a row"):
        fl.quantize_model(model, block=(128, 128))
