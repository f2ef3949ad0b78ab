"""Checkpoints with a scale a row or a tensor: reading, writing, and what earlier versions made of them."""

import pytest
import torch
from torch import nn

import fp8linear as fl
from fp8linear.checkpoint.convert import convert, transcode
from fp8linear.checkpoint.read.reader import open_checkpoint
from fp8linear.quant.schemes import CHANNEL

from ..quant.test_rotation import hadamard
from ..support.oracle import FP8, assert_same
from .models import build, distance, read_config, read_tensors, same_bits, write_checkpoint
from .write_stored import STORED, K, N, experts, network, row_scales, values

OLD, NEW = STORED / "0.2.0", STORED / "version-2"
WEIGHT = values(N, K) * row_scales(N)
ROTATION = torch.block_diag(*map(hadamard, [128, 64, 8, 4, 1]))


def compressed(strategy, inputs=True):
    group = {"targets": ["Linear"], "weights": {"type": "float", "strategy": strategy}}
    group |= {"input_activations": {"type": "float", "strategy": "token", "dynamic": True}} if inputs else {}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}}


@pytest.mark.parametrize(("name", "layer"), [("rotated", "proj"), ("mixed", "lm_head")])
def test_version_2_means_what_the_docs_say_and_is_saved_again_as_version_3(name, layer, tmp_path):
    tensors, config = read_tensors(NEW / name), read_config(NEW / name)
    assert config["quantization_config"]["version"] == 2
    documented = (tensors[f"{layer}.weight"].double() * tensors[f"{layer}.weight_scale_rotated"]) @ ROTATION
    assert distance(documented, WEIGHT) < 0.02
    model = fl.load_weights(network(), NEW / name)
    assert model["proj"].layout.block == model[layer].layout.block == CHANNEL
    torch.testing.assert_close(model[layer].dequantize(), documented.float())
    fl.save_model(model, tmp_path)
    guarded = {key: each[..., None] if each.itemsize == 1 else each for key, each in tensors.items()}
    assert same_bits(read_tensors(tmp_path), guarded)
    changes = {"version": 3} | ({"block": "channel"} if name == "rotated" else {})
    assert read_config(tmp_path)["quantization_config"] == config["quantization_config"] | changes


@pytest.mark.parametrize("way", ["pickle", "state_dict", "saved"])
def test_what_version_0_2_stored_with_repeated_scales_loads_whole(way):
    state = torch.load(OLD / "state_dict.pt")
    assert state["proj.weight_scale_inv"].shape == (N, 2)
    if way == "pickle":
        model = torch.load(OLD / "pickle.pt", weights_only=False)
    elif way == "saved":
        model = fl.load_weights(network(), OLD / "saved")
    else:
        model = fl.quantize_model(network(), block="channel", include="lm_head")
        model["experts"] = experts()
        for name, buffer in model.named_buffers():
            if name.endswith(("codes", "scales")):
                buffer.zero_()
        model.load_state_dict(state, assign=True)  # that version gave a head blocks of 1×128
        assert model.state_dict()["experts.up.1.weight_scale_inv"].shape == (2 * N, 1)
        assert model["proj"].layout.block == CHANNEL
    assert torch.equal(model["proj"].dequantize(), WEIGHT)
    head = fl.Quantized(state["lm_head.weight"], state["lm_head.weight_scale_rotated"], (1, 128), rotated=True)
    assert_same(model["lm_head"].quantized(), head)
    if way != "saved":
        assert torch.equal(model["experts"].up[1].dequantize(), (values(2, 2 * N, K) * row_scales(2, 2 * N))[1])
        assert torch.equal(model["experts"].down[1].dequantize(), (values(2, K, N) * row_scales(2, K))[1])


def test_converting_stores_repeated_scales_once_and_keeps_every_bit(tmp_path):
    assert not any(convert(OLD / "saved", tmp_path / "out", block="channel", device="cpu").errors.values())
    assert torch.equal(read_tensors(tmp_path / "out")["proj.weight_scale_inv"], row_scales(N))


def test_a_scale_a_row_converts_to_blocks_without_loss(tmp_path):
    assert not any(convert(NEW / "rotated", tmp_path / "out", "int8-rotated", device="cpu").errors.values())
    assert read_config(tmp_path / "out")["quantization_config"]["block"] == [1, 128]


@pytest.mark.parametrize("inputs", [True, False])
def test_a_checkpoint_for_16_bit_inputs_keeps_them_on_any_device_and_when_saved(device, tmp_path, inputs):
    tensors = {"0.weight": values(N, K).to(FP8), "0.weight_scale": row_scales(N)}
    source = write_checkpoint(tmp_path / "in", tensors, compressed("channel", inputs))
    fl.save_model(fl.load_weights(nn.Sequential(nn.Linear(K, N, bias=False)), source), tmp_path / "saved")
    (layer,) = fl.load_weights(nn.Sequential(nn.Linear(K, N, bias=False)), tmp_path / "saved")
    assert layer.layout.block == CHANNEL
    assert torch.equal(layer.dequantize(), WEIGHT)
    assert (layer.to(device).path == "weight-only") == (not inputs and layer.weight.is_cuda)
    x = torch.randn(40, K)
    assert torch.equal(layer.cpu()(x), x @ WEIGHT.T) == (not inputs)


@pytest.mark.parametrize("strategy", ["tensor", "channel"])
def test_experts_that_are_stored_k_by_n_load_and_convert_exactly(tmp_path, monkeypatch, strategy):
    monkeypatch.setattr(transcode, "strip_elements", lambda *_: 1)
    model = build("llama4")
    tensors, expected = model.state_dict(), {}
    for name in [name for name in tensors if ".experts." in name]:
        count, _, n = tensors[name].shape
        scales = torch.rand((count, 1, n) if strategy == "channel" else (count,))
        tensors |= {name: torch.randn(tensors[name].shape).to(FP8), f"{name}_scale": scales}
        expected[name] = tensors[name].float() * scales.view(count, 1, -1)
    source = write_checkpoint(tmp_path / "in", tensors, compressed(strategy), model.config.to_dict())
    convert(source, tmp_path / "rows", block="channel", device="cpu")
    convert(source, tmp_path / "plain", "bf16", device="cpu")
    assert all(torch.equal(read_tensors(tmp_path / "plain")[name], each.bfloat16()) for name, each in expected.items())
    for folder in (source, tmp_path / "rows"):
        layer = fl.load_model(folder, device="cpu").model.layers[1].feed_forward.experts.down[2]
        assert layer.layout.block == CHANNEL
        assert torch.equal(layer.dequantize(), expected["model.layers.1.feed_forward.experts.down_proj"][2].T)


def test_one_scheme_in_several_blocks_saves_each_as_it_is(tmp_path):
    def make():
        return nn.Sequential(nn.Linear(300, 200), nn.Linear(200, 300))

    model = fl.quantize_model(fl.quantize_model(make(), block="channel", ignore="1"))
    fl.save_model(model, tmp_path)
    for before, after in zip(model, fl.load_weights(make(), tmp_path), strict=True):
        assert_same(after.quantized(), before.quantized())


def test_the_search_lowers_each_rows_error(tmp_path):
    weight = (torch.randn(1100, 200) ** 3).bfloat16()
    convert(write_checkpoint(tmp_path / "in", {"proj.weight": weight}), tmp_path / "out", block="channel", device="cpu")
    searched = open_checkpoint(tmp_path / "out").weights["proj.weight"].read()
    found, plain = (
        ((each.dequantize() - weight).square() * weight.abs()).sum(1)
        for each in (searched, fl.quantize(weight, "fp8-block", block="channel"))
    )
    assert searched.block == CHANNEL
    assert (found <= 1.05 * plain).all()
    assert found.sum() < 0.9 * plain.sum()
