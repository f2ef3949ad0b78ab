"""Rotated checkpoints, and FP8 ones that the path re-encodes."""

import logging
from functools import cache, partial

import pytest
from hypothesis import given
from hypothesis import strategies as st

import fp8linear as fl
from fp8linear.paths import PATHS

from ...support.oracle import assert_product, assert_same, uneven
from ..engines.checkpoints import ROTATED
from .harness import OneLayer, dialect_config, gate_up, row, stored
from .pieces import as_rank, held, random_weight, reload


@cache
def rotated_config():
    return dialect_config(ROTATED)


rotated_tensors = partial(stored, "weight_scale_rotated")


@given(st.sampled_from([1, 2, 3, 8]), st.integers(1, 300) | st.sampled_from([128, 192]), st.data())
def test_a_rotated_piece_keeps_the_blocks_that_it_cuts(size, width, data):
    rank = data.draw(st.integers(0, size - 1))
    first, second = (fl.quantize(uneven(40, size * width, "cpu"), "int8-rotated") for _ in range(2))
    with as_rank(rank, size):
        model = OneLayer(row(size * width, 40, reduce_results=False), rotated_config())
        model.load(rotated_tensors(proj=first))
    piece, x = first.columns(rank * width, (rank + 1) * width), uneven(3, width, "cpu")
    assert_same(held(model), piece)
    assert_product(model(x), x, piece)
    reload(model, rotated_tensors(proj=second))
    assert_same(held(model), second.columns(rank * width, (rank + 1) * width))


def test_rotated_parts_are_fused_and_split_by_rows():
    gate, up = (fl.quantize(uneven(200, 333, "cpu"), "int8-rotated") for _ in range(2))
    with as_rank(1, 2):
        model = OneLayer(gate_up(333, (200, 200)), rotated_config()).load(rotated_tensors(gate_proj=gate, up_proj=up))
    assert_same(held(model), fl.concatenate([gate.rows(100, 200), up.rows(100, 200)]))


def test_a_16_bit_piece_is_rotated_by_itself():
    weight = uneven(40, 400, "cpu")
    with as_rank(1, 2):
        config = dialect_config(None, {"scheme": "int8-rotated"})
        model = OneLayer(row(400, 40, reduce_results=False), config).load({"proj.weight": weight})
    assert_same(held(model), fl.quantize(weight[:, 200:], "int8-rotated"))


def test_stock_vllm_refuses_a_rotated_checkpoint():
    with pytest.raises(ValueError, match="fp8linear_int8_rotated"):
        dialect_config(ROTATED, flag=None)


def test_a_shard_is_reencoded_by_itself_and_the_log_says_so(monkeypatch, caplog):
    monkeypatch.setattr(PATHS["reference"], "held_scheme", PATHS["ampere"].held_scheme)
    monkeypatch.setattr(logging.getLogger("vllm.fp8linear"), "handlers", [caplog.handler])
    caplog.set_level(logging.INFO, "vllm.fp8linear")
    weight = random_weight(192, 384)
    with as_rank(1, 2):
        model = OneLayer(row(384, 192, reduce_results=False), dialect_config()).load(stored(proj=weight))
    (line,) = {message for message in caplog.messages if "re-encoded" in message}
    assert "run int8-rotated by row (re-encoded from fp8-block)" in line
    assert "% to the weights; the path weight-only" in line
    assert_same(held(model), fl.quantize(weight.dequantize()[:, 192:], "int8-rotated", block="channel"))
