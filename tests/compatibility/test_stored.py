"""What the released commit stored gives back the same codes and scales, bit for bit, and the same results."""

import json
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

import fp8linear as fl

from . import common
from .common import CLASSES, STORED, describe_layer, describe_weight, digests, distance, logits, ramp, read_tensors

FACTS = json.loads((STORED / "facts.json").read_text())
OUTPUTS = load_file(STORED / "outputs.safetensors")

# PyTorch's order of summation may change, and a BF16 rounding that flips can flip an input's code in the next layer.
LAYER_BOUND, MODEL_BOUND = 1e-5, 0.03


def each(kind):
    return pytest.mark.parametrize("name", [name for name in FACTS if name.startswith(f"{kind}/")])


def unpickle(name, **options):
    return torch.load(STORED / f"{name}.pt", **{"weights_only": False} | options)


def assert_layer(layer, name):
    assert describe_layer(layer) == FACTS[name]
    assert distance(layer(ramp(3, layer.in_features)), OUTPUTS[name]) < LAYER_BOUND


def assert_model(model, name, scratch):
    """Saving shows every code and scale, however the model holds them."""
    assert distance(logits(model), OUTPUTS[name]) < MODEL_BOUND
    fl.save_model(model, scratch / "again")
    assert digests(read_tensors(scratch / "again")) == FACTS[name]


@each("checkpoints")
def test_a_checkpoint_loads_whole(name, tmp_path):
    model = fl.load_model(STORED / name, device="cpu")
    assert type(model.model.layers[0].self_attn.q_proj) is CLASSES.get(
        name.partition("/")[2], fl.RotatedInt8Linear if name.endswith("saved-experts") else fl.BlockFP8Linear
    )
    if name.endswith("experts"):
        assert isinstance(model.model.layers[0].mlp.experts, fl.QuantExperts)
    assert_model(model, name, tmp_path)


@pytest.mark.gpu
@each("checkpoints")
def test_a_checkpoint_runs_on_the_gpu(name):
    """The bound allows for paths that re-encode the weights or round inputs in another way."""
    assert common.median_distance(logits(fl.load_model(STORED / name, device="cuda")), OUTPUTS[name]) < 0.2


@each("layers")
def test_a_pickled_layer_loads(name):
    layer = unpickle(name)
    assert type(layer) is getattr(fl, FACTS[name]["class"])
    assert_layer(layer, name)


@each("layers")
def test_a_pickled_layer_loads_with_weights_only(name):
    with torch.serialization.safe_globals([*CLASSES.values(), type(fl.BlockFP8Linear.scheme)]):
        assert_layer(unpickle(name, weights_only=True), name)


@pytest.mark.gpu
@each("layers")
def test_a_pickled_layer_loads_onto_the_gpu(name):
    layer = unpickle(name, map_location="cuda")
    assert distance(layer(ramp(3, layer.in_features).cuda()), OUTPUTS[name]) < 0.06


def test_a_reencoded_layer_still_takes_its_first_encoding():
    layer = unpickle("layers/reencoded")
    assert layer.reencoded_from == fl.BlockFP8Linear.scheme
    layer.load_state_dict(unpickle("state_dicts/fp8-block"))
    assert distance(layer.dequantize(), unpickle("layers/fp8-block").dequantize()) < 0.01


@each("layers")
def test_a_layers_state_dict_loads_and_is_saved_alike(name):
    state, pickled = unpickle(name.replace("layers", "state_dicts"), weights_only=True), unpickle(name)
    weight = pickled.quantized()
    blank = replace(weight, codes=torch.zeros_like(weight.codes), scales=torch.ones_like(weight.scales))
    bias = None if pickled.bias is None else torch.zeros_like(pickled.bias)
    layer = type(pickled)(blank, bias, dtype=pickled.dtype, batch_invariant=pickled.batch_invariant)
    layer.load_state_dict(state)
    assert describe_layer(layer) == FACTS[name] | {"reencoded_from": None}
    assert digests(layer.state_dict()) == digests(state)


@each("tensors")
def test_a_pickled_tensor_loads(name):
    with torch.serialization.safe_globals([fl.Quantized, fl.Swizzled]):
        loaded = [unpickle(name), unpickle(name, weights_only=True)]
    for tensor in loaded:
        assert type(tensor) is (fl.Swizzled if "swizzled" in name else fl.Quantized)
        assert describe_weight(tensor.plain() if "swizzled" in name else tensor) == FACTS[name]
        assert distance(tensor.dequantize(), OUTPUTS[name]) < LAYER_BOUND


def test_pickled_experts_load(tmp_path):
    experts = unpickle("models/experts")
    assert isinstance(experts, fl.QuantExperts)
    assert distance(experts(*common.routed()), OUTPUTS["models/experts"]) < MODEL_BOUND
    model = fl.load_model(STORED / "checkpoints/experts", device="cpu")
    model.model.layers[0].mlp.experts = experts
    assert_model(model, "checkpoints/experts", tmp_path)


def test_a_state_dict_with_experts_loads(tmp_path):
    model = fl.quantize_model(common.qwen_moe(seed=1))
    assert distance(logits(model), OUTPUTS["checkpoints/experts"]) > 1
    model.load_state_dict(unpickle("state_dicts/experts", weights_only=True))
    assert_model(model, "checkpoints/experts", tmp_path)


def test_a_pickled_transformers_model_loads(tmp_path):
    assert_model(unpickle("models/transformers"), "checkpoints/experts", tmp_path)


def test_a_pickled_plain_model_loads():
    model = unpickle("models/sequential")
    layers = {name: describe_layer(layer) for name, layer in common.layers_of(model).items()}
    assert layers == FACTS["models/sequential"]
    assert distance(model(ramp(3, 160)), OUTPUTS["models/sequential"]) < 0.005
