"""`include`, several schemes in one model, and the way back to a plain model."""

import copy
import pickle

import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM

import fp8linear as fl

from ...checkpoint.models import (
    FAMILIES,
    build,
    distance,
    layers,
    outputs,
    read_config,
    read_tensors,
    same_bits,
)

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def load(folder, **options):
    return fl.load_model(folder, device="cpu", **options)


def schemes(model):
    return {name: layer.scheme.name for name, layer in layers(model).items()}


@pytest.mark.parametrize("family", ["llama", "qwen3", "gpt2", "bert"])  # all but the first tie it to the embedding
def test_an_included_head_is_rotated_int8_and_the_embedding_stays(original, tmp_path, family):
    plain = load(original(family))
    head = next(name for name, module in plain.named_modules() if module is plain.get_output_embeddings())
    model = fl.quantize_model(copy.deepcopy(plain), "fp8-block", include=head, block=(1, 128))
    model.tie_weights()
    assert type(model.get_output_embeddings()) is fl.RotatedInt8Linear
    assert set(schemes(model).values()) == {"fp8-block", "int8-rotated"}
    assert torch.equal(model.get_input_embeddings().weight, plain.get_input_embeddings().weight)
    assert distance(outputs(model), outputs(plain)) < 0.12

    fl.save_model(model, tmp_path)
    on_load = load(original(family), scheme="fp8-block", include=head, block=(1, 128))
    for again in (on_load, load(tmp_path), type(plain).from_pretrained(tmp_path)):
        assert same_bits(again.state_dict(), model.state_dict())
        assert torch.equal(outputs(again), outputs(model))
    model.dequantize()
    is_tied = [m.get_output_embeddings().weight is m.get_input_embeddings().weight for m in (model, plain)]
    assert is_tied == [family != "llama"] * 2


def test_a_tower_is_quantized_on_request_or_when_it_is_the_whole_model(original):
    plain = load(original("llava"))
    default = set(layers(fl.quantize_model(copy.deepcopy(plain))))
    model = fl.quantize_model(copy.deepcopy(plain), include="vision_tower", ignore="fc2")
    added = set(layers(model)) - default
    assert len(added) == 10
    assert all("vision_tower" in name for name in added)
    on_load = load(original("llava"), scheme="fp8-block", include="vision_tower", ignore="fc2")
    assert same_bits(on_load.state_dict(), model.state_dict())
    assert set(layers(fl.quantize_model(fl.quantize_model(plain)))) == default  # what is left is no "whole model"

    config = transformers.CLIPVisionConfig(**FAMILIES["llava"][1]["vision_config"])
    assert len(layers(fl.quantize_model(transformers.CLIPVisionModelWithProjection(config)))) == 13


@pytest.mark.parametrize(
    ("family", "first", "second", "block", "method"),
    [
        ("llama-ragged", "fp8-block", "mxfp8", None, "compressed-tensors"),
        ("qwen3-moe", "int8-block", "fp8-block", (1, 128), "fp8linear_mixed"),
        ("qwen3-moe", "int8-rotated", "fp8-block", None, "fp8linear_mixed"),
        ("gpt2", "mxfp8", "int8-rotated", None, "fp8linear_mixed"),
        ("llava", "int8-block", "fp8-block", None, "fp8linear_mixed"),
        ("llama", "fp8-block", "fp8-block", (1, 128), "fp8"),
    ],
)
def test_a_second_call_gives_the_rest_another_scheme(original, tmp_path, family, first, second, block, method):
    model = fl.quantize_model(load(original(family)), first, ignore="mlp")
    fl.quantize_model(model, second, block=block)
    assert all(scheme == (second if ".mlp." in name else first) for name, scheme in schemes(model).items())
    fl.save_model(model, tmp_path)
    assert read_config(tmp_path)["quantization_config"]["quant_method"] == method
    for again in (load(tmp_path), type(model).from_pretrained(tmp_path, quantization_config=fl.Fp8LinearConfig())):
        assert same_bits(again.state_dict(), model.state_dict())
        assert torch.equal(outputs(again), outputs(model))


@pytest.mark.parametrize("family", ["qwen3-moe", "gpt-oss", "llama4", "gpt2", "falcon", "llava"])
def test_dequantize_gives_back_a_plain_model(original, tmp_path, family):
    plain = load(original(family))
    fl.save_model(fl.quantize_model(copy.deepcopy(plain), "int8-rotated"), tmp_path / "int8")
    loaded = pickle.loads(pickle.dumps(load(tmp_path / "int8")))
    for model in (loaded, fl.quantize_model(copy.deepcopy(plain), "int8-rotated")):
        assert model.dequantize() is model
        assert not layers(model)
        assert not hasattr(model.config, "_is_quantized")
        before, after = plain.state_dict(), model.state_dict()
        assert {name: (t.shape, t.dtype) for name, t in after.items()} == {
            n: (t.shape, t.dtype) for n, t in before.items()
        }
        assert 0 < max(distance(after[name], before[name]) for name in before) < 0.01
        assert all(parameter.requires_grad for parameter in model.parameters())
        model.save_pretrained(tmp_path / "plain")
        assert "quantization_config" not in read_config(tmp_path / "plain")
        assert read_tensors(tmp_path / "plain").keys() == read_tensors(original(family)).keys()
        assert torch.equal(outputs(load(tmp_path / "plain")), outputs(model))
    assert fl.quantize_model(model).dequantize(torch.float32).float().dtype == torch.float32


@pytest.mark.parametrize("family", ["qwen3", "mixtral", "gpt2", "llava"])
def test_load_weights_fills_a_transformers_skeleton(original, tmp_path, family):
    model = load(original(family), scheme="fp8-block", include="lm_head")
    fl.save_model(model, tmp_path)
    with torch.device("meta"):
        skeleton = type(model)(transformers.AutoConfig.from_pretrained(tmp_path)).eval()
    assert torch.equal(outputs(fl.load_weights(skeleton, tmp_path, device="cpu")), outputs(model))
    fl.save_model(skeleton, tmp_path / "again")
    assert torch.equal(outputs(load(tmp_path / "again")), outputs(model))


@pytest.mark.parametrize("family", FAMILIES)
def test_load_weights_fills_any_family_as_load_model_does_without_building_it_again(
    original, tmp_path, monkeypatch, family
):
    fl.save_model(load(original(family), scheme="fp8-block"), tmp_path)
    expected, plain = load(tmp_path), load(original(family))
    with torch.device("meta"):
        skeleton = type(plain)(plain.config).eval()
    other = fl.quantize_model(build(family), "mxfp8")
    monkeypatch.setattr(type(plain), "__init__", None)
    for model in (skeleton, other):
        assert torch.equal(outputs(fl.load_weights(model, tmp_path, device="cpu")), outputs(expected))
    assert torch.equal(outputs(fl.load_weights(other, original(family))), outputs(plain))


def test_a_pipeline_runs_on_our_layers(tmp_path):
    from tokenizers import Tokenizer, models

    fl.save_model(fl.quantize_model(build("llama")), tmp_path)
    words = Tokenizer(models.WordLevel({f"w{number}": number for number in range(96)}, unk_token="w3"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path)
    options = {"quantization_config": fl.Fp8LinearConfig()}
    pipeline = transformers.pipeline("text-generation", str(tmp_path), model_kwargs=options, device="cpu")
    assert same_bits(
        pipeline.model.state_dict(), AutoModelForCausalLM.from_pretrained(tmp_path, **options).state_dict()
    )
    assert len(layers(pipeline.model)) == 14
    assert (
        len(pipeline("w5", max_new_tokens=3, min_new_tokens=3, return_full_text=False)[0]["generated_text"].split())
        == 3
    )
