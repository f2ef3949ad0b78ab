"""Fused parts and tensor-parallel pieces that cut through scale blocks."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fp8linear as fl
from fp8linear.kernels.layout import parse_layout

from .harness import OneLayer, column, dialect_config, gate_up, not_on_0_34, qkv, replicated, row, stored
from .pieces import as_rank, check_piece, held, load_dummy, ones, random_weight, reload, split_layer


def probe(model):
    return model(torch.ones(1, held(model).shape[1], dtype=torch.bfloat16))[0].tolist()


@given(
    kind=st.sampled_from(["column", "row", "gate_up", "qkv"]),
    size=st.sampled_from([1, 2, 3, 4, 8]),
    k=st.integers(1, 300),
    width=st.integers(1, 300) | st.sampled_from([64, 128, 192, 256]),
    data=st.data(),
)
def test_any_piece_keeps_its_codes_and_scales(kind, size, k, width, data):
    rank = data.draw(st.integers(0, size - 1))
    kv_heads = data.draw(st.sampled_from([count for count in range(1, size + 1) if size % count == 0]))
    check_piece(kind, size, rank, k, width, kv_heads)


def test_rows_split_inside_a_block():
    with as_rank(1, 2):
        model = OneLayer(column(128, 384)).load(stored(proj=ones(384, 128, [1, 2, 4])))
    assert probe(model) == [256] * 64 + [512] * 128


@pytest.mark.parametrize(("rank", "partial_sum"), [(0, 256), (1, 640)])
def test_columns_split_inside_a_block(rank, partial_sum):
    with as_rank(rank, 2):
        model = OneLayer(row(384, 128, reduce_results=False)).load(stored(proj=ones(128, 384, [1, 2, 4])))
    assert probe(model) == [partial_sum] * 128


def test_fused_parts_that_end_inside_a_block_keep_their_own_scales():
    tensors = stored(q_proj=ones(384, 128, [1, 2, 3]), k_proj=ones(192, 128, [4, 8]), v_proj=ones(128, 128, [16]))
    model = OneLayer(qkv(128, 192, 2, 1, v_head_size=128)).load(tensors)
    assert probe(model) == [128] * 128 + [256] * 128 + [384] * 128 + [512] * 128 + [1024] * 64 + [2048] * 128

    tensors = stored(gate_proj=ones(192, 128, [1, 2]), up_proj=ones(192, 128, [4, 8]))
    model = OneLayer(gate_up(128, (192, 192))).load(tensors)
    assert probe(model) == [128] * 128 + [256] * 64 + [512] * 128 + [1024] * 64


@pytest.mark.parametrize(
    ("kind", "size", "width", "block"),
    [
        ("qkv", 2, 128, (128, 128)),
        ("column", 1, 192, (128, 128)),
        ("row", 2, 192, (128, 128)),
        ("qkv", 1, 64, (1, 128)),
    ],
)
def test_scales_are_held_for_each_row_only_where_a_block_is_cut(kind, size, width, block):
    model = check_piece(kind, size, size - 1, 256, width)
    assert held(model).block == block
    scales = model.layer.weight_scale_inv
    assert scales.untyped_storage().nbytes() == scales.nbytes


@pytest.mark.parametrize(
    ("kind", "size", "width", "run"),
    [("column", 2, 192, 64), ("gate_up", 1, 160, 32), ("gate_up", 3, 144, 16), ("qkv", 4, 96, 32), ("qkv", 2, 100, 4)],
)
def test_a_cut_block_leaves_runs_of_rows_that_share_their_scales(kind, size, width, run):
    """A dummy start has a different scale in each row, and must still give the layout that a reload will need."""
    loaded = check_piece(kind, size, size - 1, 256, width)
    spec, weights, _, _ = split_layer(kind, size, size - 1, 256, width)
    with as_rank(size - 1, size):
        model = load_dummy(OneLayer(spec, dialect_config(load_format="dummy")))
    key = model.layer.quant_method.key
    reload(model, stored(**weights))
    assert key == model.layer.quant_method.key == loaded.layer.quant_method.key
    assert torch.equal(held(model).dequantize(), held(loaded).dequantize())
    assert parse_layout(key).run == run


def test_a_layer_that_shards_in_its_own_way_keeps_a_scale_for_each_row():
    weight = random_weight(384, 128)
    with as_rank(1, 2):
        model = OneLayer(column(128, 384))
    model.layer.fp8linear_weight.loader = lambda param, tensor: param.data.copy_(tensor[100:292])
    assert torch.equal(held(model.load(stored(proj=weight))).dequantize(), weight.dequantize()[100:292])
    assert held(model).run == 1


@pytest.mark.parametrize("rank", [0, 3])
def test_parts_that_the_checkpoint_has_already_fused(rank):
    weight = random_weight((4 + 2 + 2) * 96, 200)
    with as_rank(rank, 4):
        model = OneLayer(qkv(200, 96, 4, 2)).load(stored(qkv_proj=weight))
    heads = weight.dequantize().view(8, 96, 200)
    assert torch.equal(held(model).dequantize(), heads[[rank, 4 + rank // 2, 6 + rank // 2]].flatten(0, 1))


def test_a_tensor_that_spans_some_of_the_parts():
    first, last = random_weight(80 + 80 + 160, 128), random_weight(160, 128, seed=1)
    with as_rank(1, 2):
        model = OneLayer(gate_up(128, (80, 80, 160, 160)))
    for weight, parts in ((first, (0, 1, 2)), (last, 3)):
        for parameter, tensor in ((model.layer.weight, weight.codes), (model.layer.weight_scale_inv, weight.scales)):
            parameter.weight_loader(parameter, tensor, parts)
    whole = torch.cat([first.dequantize(), last.dequantize()]).split((80, 80, 160, 160))
    assert torch.equal(held(model.load({})).dequantize(), torch.cat([part.chunk(2)[1] for part in whole]))


@pytest.mark.parametrize("spec", [replicated(200, 136), column(200, 136, disable_tp=True)])
def test_every_rank_holds_the_whole_of_a_layer_that_is_not_split(spec):
    weight = random_weight(136, 200)
    with as_rank(1, 2):
        model = OneLayer(spec).load(stored(proj=weight))
    assert torch.equal(held(model).dequantize(), weight.dequantize())


@not_on_0_34("has no such padding")
def test_rows_of_padding_give_zeros():
    tensors = stored(gate_proj=ones(64, 128, [1]), up_proj=ones(64, 128, [2]))
    assert probe(OneLayer(gate_up(128, (64, 64), padding_size=8)).load(tensors)) == [128] * 64 + [256] * 64 + [0] * 8


def test_a_part_that_is_too_long_is_not_silently_cut():
    tensors = stored(gate_proj=random_weight(100, 128), up_proj=random_weight(64, 128))
    with pytest.raises(fl.Error, match=r"gate_proj.weight: it has shape \(100, 128\), and the model needs \(64, 128\)"):
        OneLayer(gate_up(128, (64, 64))).load(tensors)
