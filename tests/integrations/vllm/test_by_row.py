"""Weights with one scale a row or a tensor: stored, sharded, reloaded, and made on load."""

from functools import cache

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors import CompressedTensorsConfig

import fp8linear as fl
from fp8linear import ops
from fp8linear.errors import Error
from fp8linear.quant.schemes import CHANNEL
from fp8linear.serving import decision

from ...support.oracle import assert_product, assert_same, uneven
from ...support.simulator import Simulator, needs_simulator
from ..engines.checkpoints import FP8, MX, ROTATED, ROTATED_BY_ROW, by_rows
from .harness import OneLayer, column, dialect_config, gate_up, qkv, row, stored
from .pieces import as_rank, held, load_dummy, random_weight, reload, split_layer

DIALECTS = {
    "fp8-block": (by_rows(), "weight_scale"),
    "int8-block": (by_rows(kind="int"), "weight_scale"),
    "int8-rotated": (ROTATED_BY_ROW, "weight_scale_rotated"),
}


@cache
def stored_config(scheme, load_format="auto"):
    return dialect_config(DIALECTS[scheme][0], load_format=load_format)


@cache
def on_load_config(scheme):
    return dialect_config(None, {"scheme": scheme, "block": "channel"})


@st.composite
def pieces(draw):
    """A scheme and a rank, and what `split_layer` gives for it, with 16-bit weights."""
    kind, size = draw(st.sampled_from(["column", "row", "gate_up", "qkv"])), draw(st.sampled_from([1, 2, 3]))
    rank, k, width = draw(st.integers(0, size - 1)), draw(st.integers(1, 200)), draw(st.integers(1, 200))
    alone = {"reduce_results": False} if kind == "row" else {}
    spec, weights, rows, columns = split_layer(kind, size, rank, k, width, **alone)
    values = {name: uneven(*weight.shape, "cpu") for name, weight in weights.items()}
    return draw(st.sampled_from(list(DIALECTS))), as_rank(rank, size), spec, values, rows, columns


@settings(max_examples=20)
@given(pieces(), st.booleans())
def test_a_stored_piece_has_one_scale_a_row(piece, starts_as_dummy):
    scheme, rank, spec, values, rows, columns = piece
    weights = {name: fl.quantize(each, scheme, block="channel") for name, each in values.items()}
    tensors = stored(DIALECTS[scheme][1], **weights)
    with rank:
        model = OneLayer(spec, stored_config(scheme, "dummy" if starts_as_dummy else "auto"))
    if starts_as_dummy:
        reload(load_dummy(model), tensors)
    else:
        model.load(tensors)
    parts = [each.rows(*mine.indices(each.shape[0])[:2]) for each, mine in zip(weights.values(), rows, strict=True)]
    expected = fl.concatenate(parts).columns(*columns.indices(parts[0].shape[1])[:2])
    assert held(model).block == CHANNEL
    assert_same(held(model), expected)
    for tokens in (3, 40):
        x = uneven(tokens, expected.shape[1], "cpu")
        assert_product(model(x), x, expected)


@settings(max_examples=12)
@given(pieces())
def test_a_16_bit_piece_gets_scales_for_its_own_columns(piece):
    scheme, rank, spec, values, rows, columns = piece
    with rank:
        model = OneLayer(spec, on_load_config(scheme)).load({f"{name}.weight": each for name, each in values.items()})
    mine = torch.cat([each[some, columns] for each, some in zip(values.values(), rows, strict=True)])
    assert_same(held(model), fl.quantize(mine, scheme, block="channel"))


@pytest.mark.parametrize("is_invariant", [False, True])
def test_only_batch_invariance_keeps_a_token_from_getting_one_scale_in_a_large_batch(monkeypatch, is_invariant):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", str(int(is_invariant)))
    weight, x = random_weight(8, 300, block=CHANNEL), uneven(40, 300, "cpu")
    model = OneLayer(column(300, 8), stored_config("fp8-block")).load(stored("weight_scale", proj=weight))
    assert_product(model(x), x, weight, batch_invariant=is_invariant)
    assert torch.equal(model(x)[:3], model(x[:3])) == is_invariant


def test_fused_parts_keep_their_own_tensor_scales():
    codes = torch.ones(48, 300).to(torch.float8_e4m3fn)
    tensors = {f"{part}_proj.weight": codes for part in "qkv"}
    tensors |= {
        f"{part}_proj.weight_scale": torch.tensor(scale) for part, scale in zip("qkv", (1.0, 3.0, 5.0), strict=True)
    }
    with as_rank(1, 2):
        weight = held(OneLayer(qkv(300, 24, 2, 2), dialect_config({"quant_method": "fp8"})).load(tensors))
    assert weight.block == CHANNEL
    assert weight.scales.tolist() == [[1]] * 24 + [[3]] * 24 + [[5]] * 24


def test_asymmetric_inputs_are_not_traded_for_one_symmetric_scale_a_token(monkeypatch):
    monkeypatch.setattr(CompressedTensorsConfig, "_check_scheme_supported", lambda *_, **__: True)
    weight = fl.quantize(uneven(16, 300, "cpu"), "int8-block", block="channel")
    for is_symmetric, block in ((True, CHANNEL), (False, (1, 128))):
        dialect = by_rows(kind="int")
        dialect["config_groups"]["group_0"]["input_activations"]["symmetric"] = is_symmetric
        model = OneLayer(column(300, 16), dialect_config(dialect)).load(stored("weight_scale", proj=weight))
        assert held(model).block == block
        assert torch.equal(held(model).dequantize(), weight.dequantize())


@needs_simulator
@pytest.mark.parametrize(("options", "path"), [(None, "weight-only"), ({"path": "reference"}, "reference")])
def test_a_w8a16_checkpoint_keeps_its_16_bit_inputs_unless_a_path_is_forced(monkeypatch, log, options, path):
    Simulator(monkeypatch, (9, 0))
    monkeypatch.setattr(ops, "prepare", lambda *_, **__: None)  # no kernel needs to run
    monkeypatch.setenv("FP8LINEAR_SELF_CHECK", "off")
    tensors = stored("weight_scale", proj=fl.quantize(torch.randn(16, 128), "fp8-block", block="channel"))
    for rounds_inputs, expected in ((True, path.replace("weight-only", "hopper")), (False, path)):
        model = OneLayer(column(128, 16), dialect_config(by_rows(rounds_inputs=rounds_inputs), options)).load(tensors)
        assert model.layer.quant_method.served.packed().layout.path == expected
    assert sum("made for 16-bit inputs" in line for line in log()) == (options is None)


@pytest.mark.parametrize(
    ("is_timed", "options", "has_method", "is_ours"),
    [(False, {}, True, False), (True, {}, True, True), (False, {}, False, True), (False, {"path": "ada"}, True, True)],
)
def test_on_an_untimed_gpu_the_engine_keeps_w8a16_layers(monkeypatch, is_timed, options, has_method, is_ours):
    config = dialect_config(by_rows(rounds_inputs=False), options)
    rules = OneLayer(column(128, 16), config).quant_config.rules
    monkeypatch.setattr(decision, "capability_of", lambda _: (8, 9))
    monkeypatch.setattr(decision, "is_timed", lambda _: is_timed)
    stock = decision.Stock(object() if has_method else None)
    source = rules.linear("proj", ["proj"], lambda: stock, lambda _: "weight_scale")
    assert isinstance(source, decision.Stored) if is_ours else source is stock


@pytest.mark.parametrize(
    ("dialect", "options", "message"),
    [
        (None, {"block": "rows"}, "channel"),
        (None, {"block": [64, 64]}, r"the option block: .* no block \(64, 64\) for weights; choose one of .*'channel'"),
        (None, {"block": "channel", "scheme": "mxfp8"}, r"mxfp8 has no block 'channel' .* one of \(1, 32\)$"),
        (MX, {"block": "channel", "include": ["visual"]}, "mxfp8 has no block"),
        (FP8, {"block": "channel"}, "already quantized as fp8-block, one scale a 128×128 block; drop the block option"),
    ],
)
def test_a_block_that_cannot_apply_is_refused(dialect, options, message):
    with pytest.raises(Error, match=message):
        dialect_config(dialect, options)


def test_the_block_option_may_repeat_the_checkpoints_or_be_two_integers():
    weight = random_weight(8, 300, block=CHANNEL)
    model = OneLayer(row(300, 8), dialect_config(by_rows(), {"block": "channel"}))
    assert_same(held(model.load(stored("weight_scale", proj=weight))), weight)
    tensors = {f"{part}_proj.weight": uneven(8, 300, "cpu") for part in ("gate", "up")}
    assert held(OneLayer(gate_up(300, (8, 8)), dialect_config(None, {"block": [1, 128]})).load(tensors)).run == 1


@pytest.mark.parametrize("mode", ["layerwise", "direct"])
@pytest.mark.parametrize(("block", "held_block"), [(None, (1, 128)), ("channel", CHANNEL)])
@pytest.mark.parametrize("dialect", [FP8, ROTATED])
def test_the_options_reencode_a_stored_shard_as_rotated_int8(monkeypatch, dialect, block, held_block, mode):
    monkeypatch.setenv("VLLM_RELOAD_MODE", mode)
    scheme, scale_name = ("fp8-block", "weight_scale_inv") if dialect is FP8 else ("int8-rotated", "weight_scale")
    first, second = (fl.quantize(torch.randn(200, 384), scheme) for _ in range(2))
    with as_rank(1, 2):
        model = OneLayer(
            row(384, 200, reduce_results=False), dialect_config(dialect, {"scheme": "int8-rotated", "block": block})
        )
    reload(model.load(stored(scale_name, proj=first)), stored(scale_name, proj=second))
    expected = second.columns(192, 384)  # a checkpoint that is already as asked stays as it is
    if dialect is FP8 or block:
        expected = fl.quantize(expected.dequantize(), "int8-rotated", block=block)
    assert (held(model).scheme.name, held(model).block) == ("int8-rotated", held_block)
    assert torch.equal(held(model).dequantize(), expected.dequantize())
