"""What becomes of FP8 weights on the path ampere. On the CPU, the reference path is made to re-encode as it does."""

import copy
import logging

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import fp8linear as fl
from fp8linear.nn.linear import layer_class
from fp8linear.ops.functional import quantize_stack
from fp8linear.paths import PATHS
from fp8linear.quant import reencoding
from fp8linear.quant.schemes import INT8_ROTATED, SCHEMES

from ..checkpoint.models import build, outputs, read_config
from ..support.oracle import assert_same, uneven

SOURCES = ["fp8-block", "mxfp8"]


@pytest.fixture
def like_ampere(monkeypatch, caplog):
    monkeypatch.setattr(PATHS["reference"], "adapt", PATHS["ampere"].adapt)
    monkeypatch.setattr(reencoding, "_warned", set())
    caplog.set_level(logging.INFO, "fp8linear")
    return monkeypatch


def lines(caplog):
    return [record for record in caplog.records if record.name == "fp8linear"]


@given(st.sampled_from(SOURCES), st.integers(1, 300), st.integers(1, 300), st.integers(0, 31))
def test_each_weight_moves_by_at_most_half_a_step(scheme, n, k, offset):
    weight, tally = fl.quantize(uneven(n, k, "cpu"), scheme, offset=offset), reencoding.Tally()
    with tally.collecting(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(reencoding, "_ELEMENTS_AT_ONCE", 1)  # several strips
        result = reencoding.as_int8(weight)
    assert (result.scheme.name, result.block, result.offset) == ("int8-block", (1, 128), offset)
    error = result.dequantize() - weight.dequantize()
    assert (error.abs() <= 0.5001 * result.scales.repeat_interleave(128, dim=1)[:, offset : offset + k]).all()
    assert f"error of {error.norm() / weight.dequantize().norm():.2%}" in tally.take()


@pytest.mark.parametrize("scheme", SOURCES)
def test_a_layer_reports_moves_and_saves_as_int8(like_ampere, scheme):
    weight = fl.quantize(uneven(130, 200, "cpu"), scheme)
    layer = layer_class(weight.scheme)(weight)
    like_ampere.undo()
    for twin in (layer, copy.deepcopy(layer), layer.half()):
        assert repr(twin).startswith("BlockInt8Linear(")
        assert (twin.scheme.name, twin.reencoded_from.name) == ("int8-block", scheme)
        assert_same(fl.BlockInt8Linear.from_quantized(*twin.state_dict().values()).quantized(), layer.quantized())


@pytest.mark.parametrize("scheme", SOURCES)
def test_a_layer_reloads_either_encoding_in_place(like_ampere, scheme):
    first, second = (fl.quantize(uneven(130, 200, "cpu"), scheme) for _ in range(2))
    layer = layer_class(first.scheme)(first)
    saved, address = copy.deepcopy(layer.state_dict()), layer.packed_codes.data_ptr()
    layer.load_state_dict({"weight": second.codes, second.scheme.scale_name: second.scales})
    assert_same(layer.quantized(), reencoding.as_int8(second))
    layer.load_state_dict(saved)
    assert_same(layer.quantized(), reencoding.as_int8(first))
    assert layer.packed_codes.data_ptr() == address


def test_a_model_logs_one_line_and_saves_as_int8(like_ampere, caplog, tmp_path):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(PATHS["reference"], "adapt", lambda weight: weight)
        fl.save_model(fl.quantize_model(build("llama-ragged")), tmp_path / "fp8")
    for make in (
        lambda: fl.quantize_model(build("llama-ragged")),
        lambda: fl.load_model(tmp_path / "fp8", device="cpu"),
    ):
        caplog.clear()
        model = make()
        (line,) = lines(caplog)
        count = sum(isinstance(module, fl.BlockInt8Linear) for module in model.modules())
        assert f"re-encoded {count} fp8-block layers" in line.message
        assert "weight-only" in line.message
        assert line.levelname == "WARNING"
    assert fl.quantize_model(model, "fp8-block") is model

    fl.save_model(model, tmp_path / "int8")
    assert read_config(tmp_path / "int8")["quantization_config"]["quant_method"] == "fp8linear_mixed"
    assert torch.equal(outputs(fl.load_model(tmp_path / "int8", device="cpu")), outputs(model))


def test_layers_that_come_one_by_one_warn_once(like_ampere, caplog):
    for cls in (fl.BlockFP8Linear, fl.BlockInt8Linear, fl.BlockFP8Linear):
        cls.from_linear(nn.Linear(8, 8))
    assert [line.levelname for line in lines(caplog)] == ["WARNING", "INFO"]


def test_matmul_keeps_its_operands(like_ampere, caplog):
    weight = fl.quantize(uneven(64, 128, "cpu"), "fp8-block")
    result = fl.matmul(torch.eye(128) * 448, weight, out_dtype=torch.float32)
    assert torch.equal(result, weight.dequantize().T * 448)
    assert not lines(caplog)


@pytest.mark.parametrize("block", INT8_ROTATED.blocks)
@pytest.mark.parametrize("source", SCHEMES)
def test_a_shard_or_a_stack_of_any_scheme_is_rotated_in_either_block(source, block):
    values = torch.randn(2, 80, 300)
    for weight in (fl.quantize(values[0], source).columns(100, 260), quantize_stack(values, 2, SCHEMES[source])):
        rotated = reencoding.as_rotated(weight, block)
        assert (rotated.scheme, rotated.block, rotated.offset, rotated.margins) == (INT8_ROTATED, block, 0, (0, 0))
        assert (rotated.dequantize() - weight.dequantize()).norm() < 0.01 * weight.dequantize().norm()
