"""Each way into a transformers model ends on the device's own kernels, with the same bits."""

import copy
import warnings

import pytest
import torch
from torch import nn
from transformers import AutoModelForCausalLM

import fp8linear as fl

from ...checkpoint.models import build, distance, layers, outputs

pytestmark = pytest.mark.filterwarnings("error::fp8linear.SlowPathWarning")


def paths(model):
    return {layer.path for layer in layers(model).values()}


def test_from_pretrained_then_a_move_or_a_device_map(original, tmp_path, device, path):
    model = fl.load_model(original("llama-ragged"), scheme="fp8-block", device=device)
    fl.save_model(model, tmp_path)
    expected, options = outputs(model), {"quantization_config": fl.Fp8LinearConfig()}
    for place in ({}, {"device_map": device}):
        if place:
            pytest.importorskip("accelerate")
        for folder in (tmp_path, original("llama-ragged")):
            loaded = AutoModelForCausalLM.from_pretrained(folder, **options, **place)
            loaded = loaded if place else loaded.to(device)
            assert paths(loaded) == {path}
            assert torch.equal(outputs(loaded), expected)


def test_a_model_of_several_schemes_round_trips_and_dequantizes(original, tmp_path, device):
    model = fl.load_model(original("qwen3"), device=device)
    plain = outputs(model)
    fl.quantize_model(model, "int8-rotated", ignore="mlp", include="lm_head")
    fl.save_model(fl.quantize_model(model, "fp8-block"), tmp_path)
    with torch.device("meta"):
        skeleton = type(model)(copy.deepcopy(model.config)).eval()
    for again in (fl.load_model(tmp_path, device=device), fl.load_weights(skeleton, tmp_path, device=device)):
        assert paths(again) == paths(model)
        assert torch.equal(outputs(again), outputs(model))
        assert 0 < distance(outputs(again.dequantize()), plain) < 0.08
        assert (again.device.type, layers(again)) == (device, {})


@pytest.mark.parametrize("checkpointing", [False, True])
def test_lora_gets_the_gradients_of_the_dequantized_model(device, path, checkpointing):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False, r=4)
    model = peft.get_peft_model(fl.quantize_model(build("llama").to(device)), config).train()
    if checkpointing:
        model.gradient_checkpointing_enable()
    assert paths(model) == {path}
    tokens = torch.randint(3, 90, (2, 24)).to(device)

    def gradient():
        model.zero_grad()
        with torch.autocast(device, torch.bfloat16):
            loss = model(input_ids=tokens, labels=tokens).loss
        loss.backward()
        return torch.cat([weight.grad.flatten() for name, weight in model.named_parameters() if "lora_" in name])

    actual = gradient()
    fl.dequantize_model(model)
    assert 0 < distance(actual, gradient()) < 0.15  # only the rounding of the layers' inputs differs


@pytest.mark.gpu
def test_a_layer_whose_buffers_were_moved_behind_its_back_warns():
    """accelerate's `dispatch_model` and diffusers' offloading move each tensor themselves."""
    layer, x = fl.BlockFP8Linear.from_linear(nn.Linear(128, 128, bias=False)), torch.randn(4, 128, device="cuda")
    for name, buffer in layer._buffers.items():
        layer._buffers[name] = buffer.cuda()
    with pytest.warns(fl.SlowPathWarning, match="was packed for the CPU"):
        slow = layer(x)
    with warnings.catch_warnings(action="error", category=fl.SlowPathWarning):
        assert distance(layer.cuda()(x), slow) < 0.05
    assert layer.path != "reference"
