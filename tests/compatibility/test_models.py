"""Whole models, used as the released docs and examples use them."""

import pytest
import torch
from torch import nn
from transformers import AutoModelForCausalLM

import fp8linear as fl
from fp8linear.checkpoint.convert import convert
from fp8linear.integrations.transformers import Fp8LinearConfig

from . import common
from .common import CLASSES, STORED, TOKENS, digests, distance, layers_of, llama, logits, qwen_moe, read_tensors

BOUND = 0.25  # against the 16-bit model; another model's logits are 1.4 off


def quantized_names(model):
    return {name.rpartition(".")[2].removesuffix("_proj") for name in layers_of(model)}


@pytest.mark.parametrize("scheme", CLASSES)
def test_quantize_save_and_load(place, scheme, tmp_path):
    model = llama().to(place)
    assert fl.quantize_model(model, scheme, ignore=(), path="auto", block=None, batch_invariant=False) is model
    assert quantized_names(model) == {"q", "k", "v", "o", "gate", "up", "down"}
    assert distance(logits(model), logits(llama())) < BOUND
    fl.save_model(model=model, folder=tmp_path / "saved")
    model.save_pretrained(tmp_path / "pretrained")
    assert digests(read_tensors(tmp_path / "saved")) == digests(read_tensors(tmp_path / "pretrained"))
    loaded = fl.load_model(source=tmp_path / "saved", device=place, dtype=torch.bfloat16, path="auto", scheme=None)
    assert type(loaded) is type(model)
    assert digests(loaded.state_dict()) == digests(model.state_dict())


@pytest.mark.parametrize(
    ("pattern", "left"),
    [
        ("mlp.gate_proj", {"gate"}),
        ("self_attn.?_proj", {"q", "k", "v", "o"}),
        ("layers.*.mlp", {"gate", "up", "down"}),
        ("re:.*down_proj$", {"down"}),
    ],
)
def test_ignore_patterns(source, pattern, left):
    for model in (
        fl.quantize_model(model=llama(), scheme="int8-block", ignore=[pattern], block=(1, 128), batch_invariant=True),
        fl.load_model(source, scheme="int8-block", ignore=[pattern], dtype=torch.float16),
    ):
        assert quantized_names(model) == {"q", "k", "v", "o", "gate", "up", "down"} - left


def test_a_plain_model_keeps_its_hooks():
    model, seen = nn.Sequential(nn.Linear(8, 8)), []
    handle = model[0].register_forward_hook(lambda module, *_: seen.append(type(module)))
    fl.quantize_model(model)(torch.ones(8))
    handle.remove()
    model(torch.ones(8))
    assert seen == [fl.BlockFP8Linear]


def test_experts_are_replaced(place):
    model = fl.quantize_model(qwen_moe().to(place), "int8-rotated")
    assert isinstance(model.model.layers[0].mlp.experts, fl.QuantExperts)
    assert common.median_distance(logits(model), logits(qwen_moe())) < BOUND


def test_from_pretrained(place, source, tmp_path):
    config = Fp8LinearConfig("fp8-block", ignore=["layers.0.mlp"])
    model = AutoModelForCausalLM.from_pretrained(source, quantization_config=config, device_map=place)
    assert quantized_names(model) == {"q", "k", "v", "o"}
    model.save_pretrained(tmp_path / "saved")
    assert digests(fl.load_model(tmp_path / "saved", device=place).state_dict()) == digests(model.state_dict())


@pytest.mark.parametrize("scheme", ["int8-block", "int8-rotated"])
def test_from_pretrained_reads_the_int8_dialects(scheme):
    model = AutoModelForCausalLM.from_pretrained(STORED / "checkpoints" / scheme)
    assert {type(layer) for layer in layers_of(model).values()} == {CLASSES[scheme]}


def test_adapters_train():
    import peft

    config = peft.LoraConfig(target_modules=["q_proj", "v_proj"])
    config._register_custom_module({fl.QuantLinear: peft.tuners.lora.Linear})
    model = peft.get_peft_model(fl.quantize_model(llama()), config)
    model(TOKENS, labels=TOKENS).loss.backward()
    assert [bool(value.grad.any()) for name, value in model.named_parameters() if "lora_B" in name] == [True, True]


def test_convert(source, tmp_path):
    result = convert(str(source), str(tmp_path / "fp8"), "fp8-block")
    assert result.source_bytes > result.dest_bytes > 0
    assert all(isinstance(warning, str) for warning in result.warnings)
    assert 0.01 < result.errors[next(iter(result.errors))] == max(result.errors.values()) < 0.04
    assert distance(logits(fl.load_model(str(tmp_path / "fp8"))), logits(llama())) < BOUND
