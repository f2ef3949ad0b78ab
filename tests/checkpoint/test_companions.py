"""A tensor beside an 8-bit weight is applied, is known to be harmless, or is refused by name."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM

import fp8linear as fl
from fp8linear.checkpoint.convert import convert
from fp8linear.checkpoint.dialects import parse_dialect
from fp8linear.checkpoint.read.companions import Companions, Meaning
from fp8linear.checkpoint.read.inspection import inspect_checkpoint
from fp8linear.checkpoint.read.weights import dequantize

from .models import build, outputs, read_config, read_tensors, write_checkpoint
from .test_dialects import DIALECTS, stored_weight

DENSE, EXPERT, STACK = (
    f"model.layers.0.{end}" for end in ("self_attn.o_proj.", "mlp.experts.1.up_proj.", "mlp.experts.down_proj_")
)
LOADERS = {
    "load_model": lambda folder: fl.load_model(folder, device="cpu"),
    "from_pretrained": lambda folder: AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=fl.Fp8LinearConfig()
    ),
    "load_weights": lambda folder: fl.load_weights(build("qwen3-moe"), folder),
    "convert": lambda folder: fl.load_model(
        convert(folder, folder.parent / "again", force=True, device="cpu").dest, device="cpu"
    ),
}


@pytest.fixture
def with_tensors(original, tmp_path):
    def make(prefix, tensors):
        clean = convert(original("qwen3-moe", prefix == STACK), tmp_path / "clean", search=False, device="cpu").dest
        stored = read_tensors(clean)
        added = {prefix + leaf: value(stored) if callable(value) else value for leaf, value in tensors.items()}
        return clean, write_checkpoint(tmp_path / "more", stored | added, config=read_config(clean))

    return make


@pytest.mark.parametrize("loader", LOADERS)
@pytest.mark.parametrize(
    ("prefix", "leaf", "value"),
    [
        (DENSE, "pre_quant_scale", torch.full((128,), 2.0)),
        (DENSE, "input_quantizer._pre_quant_scale", torch.full((128,), 2.0)),
        (DENSE, "weight_scale_2", torch.tensor(0.5)),
        (DENSE, "weight_zero_point", torch.ones(1, 1, dtype=torch.int8)),
        (DENSE, "weight_scale", torch.full((1, 1), 7.0)),  # beside its weight_scale_inv
        (DENSE, "something_new", torch.ones(4, 4)),
        (DENSE, "low_rank.weight", torch.ones(4, 128)),
        (EXPERT, "weight_global_scale", torch.tensor(0.5)),
        (STACK, "weight_scale_2", torch.ones(3)),
        (STACK, "zero_point", torch.ones(3, 1, 1)),
    ],
)
def test_a_tensor_that_could_change_the_result_is_refused_by_name(with_tensors, loader, prefix, leaf, value):
    with pytest.raises(fl.Error, match=f"^{prefix}{leaf}: "):
        LOADERS[loader](with_tensors(prefix, {leaf: value})[1])


@pytest.mark.parametrize("loader", LOADERS)
def test_harmless_tensors_change_nothing(with_tensors, loader):
    harmless = {leaf: torch.tensor(0.5) for leaf in ("input_scale", "output_scale", "weight_quantizer._amax")}
    harmless |= {"weight_zero_point": torch.zeros(1, 1).to(torch.float8_e4m3fn), "input_zero_point": torch.tensor(3)}
    harmless |= {"bias": torch.zeros(128), "weight_scale": lambda stored: stored[f"{DENSE}weight_scale_inv"].clone()}
    clean, more = with_tensors(DENSE, harmless)
    assert not inspect_checkpoint(more).faults
    assert torch.equal(outputs(LOADERS[loader](more)), outputs(fl.load_model(clean, device="cpu")))


@pytest.mark.parametrize("loader", LOADERS)
def test_a_tensor_for_all_of_a_layers_experts_is_refused_unless_it_is_harmless(with_tensors, loader):
    experts = "model.layers.0.mlp.experts."
    for leaf in ("pre_quant_scale", "down_proj_scale_2"):
        with pytest.raises(fl.Error, match=f"^{experts}{leaf}: "):
            LOADERS[loader](with_tensors(experts, {leaf: torch.ones(3)})[1])
    clean, more = with_tensors(experts, {"w2_input_scale": torch.ones(3)})
    assert torch.equal(outputs(LOADERS[loader](more)), outputs(fl.load_model(clean, device="cpu")))


def test_a_bias_that_the_model_lacks_is_refused(with_tensors):
    with pytest.raises(fl.Error, match=f"^{DENSE}bias: "):
        fl.load_model(with_tensors(DENSE, {"bias": torch.ones(128)})[1], device="cpu")


def test_an_unknown_tensor_loads_into_a_model_that_has_a_place_for_it(with_tensors):
    _, folder = with_tensors(DENSE, {"gain": torch.arange(3.0)})
    assert f"{DENSE}gain" in inspect_checkpoint(folder).faults[0]
    model = build("qwen3-moe")
    layer = model.get_submodule(DENSE[:-1])
    layer.register_buffer("gain", torch.zeros(3))
    layer.register_forward_hook(lambda layer, _, output: output * layer.gain.sum())
    assert fl.load_weights(model, folder).get_submodule(DENSE[:-1]).gain.tolist() == [0, 1, 2]


@given(st.text("abs_.", min_size=1, max_size=8))
def test_any_name_below_a_layer_belongs_to_it_and_no_name_beside_it(leaf):
    companions = Companions(["mlp.up.weight"])
    assert companions.find(f"mlp.up.{leaf}") == (["mlp.up.weight"], leaf, Meaning.UNKNOWN)
    assert companions.find(f"mlp.up_{leaf}") is None


@pytest.mark.parametrize("dialect", DIALECTS)
def test_tensors_in_memory_pair_as_those_in_files_do(dialect):
    codes, scales, values = stored_weight(dialect, 200, 256)
    parsed = parse_dialect(DIALECTS[dialect][0])
    for each in (codes, codes[..., None]):
        named = ("up.weight", each), (f"up.{parsed.encoding.scale_name}", scales)
        assert torch.equal(dequantize(parsed, *named, torch.float32), values)


def test_experts_in_memory_keep_their_orientation():
    codes, scales, values = (torch.stack([part.T] * 2) for part in stored_weight("CT channel", 200, 256))
    named = ("experts.down_proj", codes), ("experts.down_proj_scale", scales)
    assert torch.equal(dequantize(parse_dialect(DIALECTS["CT channel"][0]), *named, torch.float32), values)
