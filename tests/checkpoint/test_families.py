"""Whole models of many families through every way in and out."""

import pytest
import torch

import fp8linear as fl
from fp8linear.checkpoint.convert import convert
from fp8linear.integrations.transformers import Fp8LinearConfig

from .models import FAMILIES, build, distance, layers, outputs, read_config, read_tensors, same_bits

pytestmark = pytest.mark.filterwarnings("error::fp8linear.UnquantizedWarning")

CASES = [(family, "fp8-block", None) for family in FAMILIES] + [
    (family, scheme, None)
    for family in ("llama-ragged", "qwen3-moe", "gpt-oss", "gpt2")
    for scheme in ("int8-block", "int8-rotated", "mxfp8")
]
CASES += [(family, "int8-rotated", "channel") for family in ("llama-ragged", "qwen2-moe-ragged", "gpt-oss")]
CASES += [("llama4", "fp8-block", "channel"), ("gpt2", "int8-block", "channel")]


def load(folder, **options):
    return fl.load_model(folder, device="cpu", **options)


def widened(folder):
    """transformers holds some routers in FP32, and so saves them."""
    return {name: t.float() if t.dtype == torch.bfloat16 else t for name, t in read_tensors(folder).items()}


def close(actual, expected):
    """Typical tokens lie within 8-bit noise. A token at which a router's near-tie flips may lie anywhere."""
    errors = (actual - expected).norm(dim=-1) / expected.norm(dim=-1)
    return 0 < errors.quantile(0.75) < 0.12


@pytest.mark.parametrize(("family", "scheme", "block"), CASES)
def test_every_way_to_quantize_gives_the_same_model(original, tmp_path, family, scheme, block):
    source = original(family)
    plain = load(source)
    expected = outputs(plain)
    in_memory = fl.quantize_model(plain, scheme, block=block)
    assert close(outputs(in_memory), expected)

    if family == "gpt-oss":  # a conversion leaves its experts, for vLLM's sake
        fl.save_model(in_memory, tmp_path / "converted")
    else:
        convert(source, tmp_path / "converted", scheme, block=block, search=False, device="cpu")
    converted = load(tmp_path / "converted")
    on_load = type(plain).from_pretrained(source, quantization_config=Fp8LinearConfig(scheme, block=block))
    for model in (converted, on_load):
        assert same_bits(model.state_dict(), in_memory.state_dict())
        assert torch.equal(outputs(model), outputs(in_memory))
        assert not any(parameter.dim() == 3 for parameter in model.parameters())

    fl.save_model(converted, tmp_path / "from-converted")
    on_load.save_pretrained(tmp_path / "from-load")
    in_memory.save_pretrained(tmp_path / "from-memory")
    for name in ("from-converted", "from-load", "from-memory"):
        assert same_bits(widened(tmp_path / name), widened(tmp_path / "converted")), name
        written = read_config(tmp_path / name)["quantization_config"]
        assert written == read_config(tmp_path / "converted")["quantization_config"]


@pytest.mark.parametrize("family", ["llama", "qwen3", "qwen3-moe", "deepseek-v3", "gpt2", "bert", "llava"])
def test_searched_conversion_touches_only_linear_layers_and_can_be_undone(original, tmp_path, family):
    source = original(family)
    convert(source, tmp_path / "fp8", device="cpu")
    expected = outputs(load(source))
    assert close(outputs(load(tmp_path / "fp8")), expected)
    before, after = read_tensors(source), read_tensors(tmp_path / "fp8")
    kept = {name: tensor for name, tensor in after.items() if name in before and tensor.dtype.itemsize > 1}
    assert same_bits(kept, {name: before[name] for name in kept})
    for name in before.keys() - kept.keys():
        assert not any(word in name for word in ("embed", "wte", "wpe", "norm", "lm_head", "gate.", "vision", "cls"))

    convert(tmp_path / "fp8", tmp_path / "back", "bf16", device="cpu")
    back = read_tensors(tmp_path / "back")
    assert back.keys() == before.keys()
    assert all(distance(back[name], before[name]) < 0.03 for name in before.keys() - kept.keys())
    config = read_config(tmp_path / "back")
    assert set() < config.pop("_fp8linear_dequantized_rows").keys() <= back.keys()
    assert config == read_config(source) | {"_fp8linear_dequantized": "unchanged"}


@pytest.mark.parametrize("scheme", ["fp8-block", "mxfp8"])
@pytest.mark.parametrize("family", ["qwen3-moe", "qwen2-moe-ragged"])
def test_fused_experts_stay_fused_and_8_bit(original, tmp_path, family, scheme):
    convert(original(family, fused=True), tmp_path / "out", scheme, device="cpu")
    stored = read_tensors(tmp_path / "out")
    assert stored["model.layers.0.mlp.experts.gate_up_proj"].dtype == torch.float8_e4m3fn
    model = load(tmp_path / "out")
    assert isinstance(model.model.layers[0].mlp.experts, fl.QuantExperts)
    assert close(outputs(model), outputs(build(family)))
    fl.save_model(model, tmp_path / "again")
    assert same_bits(read_tensors(tmp_path / "again"), stored)


@pytest.mark.parametrize("family", ["qwen3-moe", "gpt-oss", "llama4"])
def test_experts_compute_what_the_module_that_they_replace_does(family):
    model = build(family).float()
    name = next(name for name, _ in model.named_modules() if name.endswith(".experts"))
    before = model.get_submodule(name)
    after = fl.quantize_model(model, "int8-block").get_submodule(name)
    x = torch.randn(9, 128, requires_grad=True)
    routing = () if family == "llama4" else (torch.rand(9, 3).topk(2).indices, torch.rand(9, 2))
    expected, actual = before(x, *routing), after(x, *routing)
    assert distance(actual.detach(), expected.detach()) < 0.03
    gradients = [torch.autograd.grad(y.square().sum(), x)[0] for y in (actual, expected)]
    assert distance(*gradients) < 0.05


def test_experts_of_an_unknown_kind_are_left_loudly():
    model = torch.nn.ModuleDict({"proj": torch.nn.Linear(8, 8), "experts": torch.nn.Module()})
    model["experts"].w = torch.nn.Parameter(torch.randn(4, 384, 256))
    with pytest.warns(fl.UnquantizedWarning, match=r"experts\.w.*1,572,864 bytes"):
        fl.quantize_model(model)
    fl.quantize_model(model, ignore="experts")


def test_a_nan_expert_is_named_and_nothing_is_replaced():
    model = build("qwen3-moe")
    model.model.layers[1].mlp.experts.down_proj.data[2, 5, 7] = torch.nan
    with pytest.raises(fl.Error, match=r"layers\.1\.mlp\.experts.*NaN"):
        fl.quantize_model(model)
    assert not layers(model)
