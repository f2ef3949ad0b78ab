"""The dialect of `int8-rotated`: versioned, and never taken for plain INT8."""

import json

import pytest
import torch
from safetensors.torch import save_file

import fp8linear as fl
from fp8linear.checkpoint.convert import convert

from .models import distance, outputs, read_config, read_tensors


@pytest.fixture
def rotated(original, tmp_path):
    convert(original("llama-ragged"), tmp_path / "rotated", "int8-rotated", device="cpu")
    return tmp_path / "rotated"


def relabel(folder, **changes):
    config = read_config(folder)
    config["quantization_config"] |= changes
    (folder / "config.json").write_text(json.dumps(config))


def test_what_is_written(original, rotated):
    config, tensors = read_config(rotated)["quantization_config"], read_tensors(rotated)
    assert (config["quant_method"], config["version"], config["block"]) == ("fp8linear_int8_rotated", 3, [1, 128])
    layer = "model.layers.0.mlp.down_proj"
    expected = fl.quantize(read_tensors(original("llama-ragged"))[f"{layer}.weight"], "int8-rotated")
    assert tensors[f"{layer}.weight"].equal(expected.codes[..., None])
    assert tensors[f"{layer}.weight_scale_rotated"].equal(expected.scales)
    assert not any(name.endswith(("weight_scale", "weight_scale_inv")) for name in tensors)


def test_converting_to_another_scheme_undoes_the_rotation(original, rotated, tmp_path):
    convert(rotated, tmp_path / "plain", "int8-block", device="cpu")
    models = (fl.load_model(folder, device="cpu") for folder in (tmp_path / "plain", original("llama-ragged")))
    assert distance(*map(outputs, models)) < 0.05


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"version": 4}, "version 4.*upgrade fp8linear"),
        ({"version": 2}, r"scales have shape \(128, 2\).*needs \(128, 1\)"),
        ({"block": None}, "block"),
        ({"block": [128, 128]}, "128×128"),
        ({"version": None}, "version"),
        ({"quant_method": "blockwise_int8", "weight_block_size": [1, 128]}, "says int8-block.*weight_scale_rotated"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(rotated, changes, message):
    relabel(rotated, **changes)
    with pytest.raises(fl.Error, match=message):
        fl.load_model(rotated, device="cpu")


def test_codes_load_with_a_last_axis_of_one_and_without(rotated):
    before, tensors = outputs(fl.load_model(rotated, device="cpu")), read_tensors(rotated)
    bare = {name: each[..., 0] if each.dtype == torch.int8 else each for name, each in tensors.items()}
    save_file(bare, rotated / "model.safetensors")
    relabel(rotated, version=1)
    assert torch.equal(outputs(fl.load_model(rotated, device="cpu")), before)
