"""What a released commit stored gives back the same codes and scales, bit for bit, and the same results."""

import json
import re
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

import fp8linear as fl

from . import common
from .common import CLASSES, RELEASES, describe_layer, describe_weight, digests, distance, logits, ramp, read_tensors

STORED = RELEASES["13a5203"].parent
FACTS, OUTPUTS = {}, {}
for commit, folder in RELEASES.items():
    FACTS |= {f"{commit}/{name}": facts for name, facts in json.loads((folder / "facts.json").read_text()).items()}
    OUTPUTS |= {f"{commit}/{name}": output for name, output in load_file(folder / "outputs.safetensors").items()}
each_release = pytest.mark.parametrize("release", RELEASES)

# PyTorch's order of summation may change, and a BF16 rounding that flips can flip an input's code in the next layer.
LAYER_BOUND, MODEL_BOUND = 1e-5, 0.03


def each(kind):
    return pytest.mark.parametrize("name", [name for name in FACTS if f"/{kind}/" in name])


def unpickle(name, **options):
    return torch.load(STORED / f"{name}.pt", **{"weights_only": False} | options)


def unpickle_transformers_model(release, name):
    """transformers cannot open its own pickles of a later version, even of an unquantized model."""
    config = json.loads((STORED / release / "checkpoints/experts/config.json").read_text())
    pytest.importorskip("transformers", minversion=config["transformers_version"])
    return unpickle(f"{release}/models/{name}")


def in_any_format(described):
    """Later formats may give scales another name, and codes one more axis of length 1."""
    return {
        re.sub(r"(_|\.)scale\w*$", "_scale", name): re.sub(r"((?:e4m3fn|\.int8) \[\d+, .*), 1]", r"\1]", digest)
        for name, digest in described.items()
    }


def assert_layer(layer, name):
    assert describe_layer(layer) == FACTS[name]
    assert distance(layer(ramp(3, layer.in_features)), OUTPUTS[name]) < LAYER_BOUND


def assert_model(model, name, scratch):
    """Saving shows every code and scale, however the model holds them."""
    assert distance(logits(model), OUTPUTS[name]) < MODEL_BOUND
    fl.save_model(model, scratch / "again")
    assert in_any_format(digests(read_tensors(scratch / "again"))) == in_any_format(FACTS[name])


@each("checkpoints")
def test_a_checkpoint_loads_whole(name, tmp_path):
    model = fl.load_model(STORED / name, device="cpu")
    kind = name.rpartition("/")[2]
    rotated = dict.fromkeys(("saved-experts", "transposed-experts", "rotated-channel"), fl.RotatedInt8Linear)
    classes = CLASSES | rotated | {"int8-channel": fl.BlockInt8Linear}
    assert type(model.model.layers[0].self_attn.q_proj) is classes.get(kind, fl.BlockFP8Linear)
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


@each_release
def test_a_reencoded_layer_still_takes_its_first_encoding(release):
    layer = unpickle(f"{release}/layers/reencoded")
    assert layer.reencoded_from == fl.BlockFP8Linear.scheme
    layer.load_state_dict(unpickle(f"{release}/state_dicts/fp8-block"), assign=True)
    assert distance(layer.dequantize(), unpickle(f"{release}/layers/fp8-block").dequantize()) < 0.01


@each("layers")
def test_a_layers_state_dict_loads_and_is_saved_with_the_same_bits(name):
    state, pickled = unpickle(name.replace("layers", "state_dicts"), weights_only=True), unpickle(name)
    weight = pickled.quantized()
    blank = replace(weight, codes=torch.zeros_like(weight.codes), scales=torch.ones_like(weight.scales))
    bias = None if pickled.bias is None else torch.zeros_like(pickled.bias)
    layer = type(pickled)(blank, bias, dtype=pickled.dtype, batch_invariant=pickled.batch_invariant)
    layer.load_state_dict(state)
    assert describe_layer(layer) == FACTS[name] | {"reencoded_from": None}
    assert in_any_format(digests(layer.state_dict())) == in_any_format(digests(state))


@each("tensors")
def test_a_pickled_tensor_loads(name):
    with torch.serialization.safe_globals([fl.Quantized, fl.Swizzled]):
        loaded = [unpickle(name), unpickle(name, weights_only=True)]
    for tensor in loaded:
        assert type(tensor) is (fl.Swizzled if "swizzled" in name else fl.Quantized)
        assert describe_weight(tensor.plain() if "swizzled" in name else tensor) == FACTS[name]
        assert distance(tensor.dequantize(), OUTPUTS[name]) < LAYER_BOUND


@each_release
def test_pickled_experts_load(release, tmp_path):
    experts = unpickle(f"{release}/models/experts")
    assert isinstance(experts, fl.QuantExperts)
    assert distance(experts(*common.routed()), OUTPUTS[f"{release}/models/experts"]) < MODEL_BOUND
    model = fl.load_model(STORED / f"{release}/checkpoints/experts", device="cpu")
    model.model.layers[0].mlp.experts = experts
    assert_model(model, f"{release}/checkpoints/experts", tmp_path)


@each_release
def test_a_state_dict_with_experts_loads(release, tmp_path):
    model = fl.quantize_model(common.qwen_moe(seed=1))
    assert distance(logits(model), OUTPUTS[f"{release}/checkpoints/experts"]) > 1
    model.load_state_dict(unpickle(f"{release}/state_dicts/experts", weights_only=True))
    assert_model(model, f"{release}/checkpoints/experts", tmp_path)


@each_release
def test_a_pickled_transformers_model_loads(release, tmp_path):
    assert_model(unpickle_transformers_model(release, "transformers"), f"{release}/checkpoints/experts", tmp_path)


@each_release
def test_a_pickled_plain_model_loads(release):
    model = unpickle(f"{release}/models/sequential")
    layers = {name: describe_layer(layer) for name, layer in common.layers_of(model).items()}
    assert layers == FACTS[f"{release}/models/sequential"]
    assert distance(model(ramp(3, 160)), OUTPUTS[f"{release}/models/sequential"]) < 0.005


@each("experts")
@pytest.mark.parametrize("way", ["pickle", "state dict"])
def test_experts_of_each_kind_load(name, way):
    experts = unpickle(name)
    if way == "state dict":
        experts.load_state_dict({key: torch.zeros_like(value) for key, value in experts.state_dict().items()})
        assert not experts(*common.routed()).any()
        experts.load_state_dict(unpickle(name.replace("experts/", "state_dicts/experts-"), weights_only=True))
    assert common.describe_experts(experts) == FACTS[name]
    assert distance(experts(*common.routed()), OUTPUTS[name]) < MODEL_BOUND


def test_a_layer_that_was_taken_from_experts_loads():
    weight = unpickle("13a5203/models/one-expert").quantized()
    assert describe_weight(weight) == FACTS["13a5203/experts/blocks"]["gate_up_proj"][1]


def test_a_pickled_model_that_was_quantized_in_memory_loads_and_can_be_dequantized():
    model, expected = unpickle_transformers_model("13a5203", "quantized"), OUTPUTS["13a5203/models/quantized"]
    assert distance(logits(model), expected) < MODEL_BOUND
    fl.dequantize_model(model)
    assert list(map(type, model.modules())) == list(map(type, common.qwen_moe().modules()))
    assert common.median_distance(logits(model), expected) < 0.05


@pytest.mark.parametrize("name", ["models/sequential", "state_dicts/sequential.safetensors"])
def test_a_plain_model_is_filled_from_its_files(name):
    model = fl.load_weights(common.sequential(), STORED / "13a5203" / name)
    layers = {name: describe_layer(layer) for name, layer in common.layers_of(model).items()}
    assert layers == FACTS["13a5203/models/sequential"]
