"""`load_model`, `save_model` and the transformers quantizer, off the main road."""

import copy
import json

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import fp8linear as fl
from fp8linear.checkpoint.convert import convert
from fp8linear.integrations.transformers import Fp8LinearConfig

from ..support.forks import output_of
from .models import build, layers, outputs, read_config, read_tensors, same_bits, write_checkpoint

UP = "model.layers.1.mlp.up_proj"


def load(folder, **options):
    return fl.load_model(folder, device="cpu", **options)


def edited(source, folder, changes):
    """The source as FP8, with tensors replaced, or removed where `changes` has None."""
    convert(source, folder, device="cpu")
    tensors = {name: tensor.clone() for name, tensor in (read_tensors(folder) | changes).items() if tensor is not None}
    return write_checkpoint(folder, tensors, config=read_config(folder))


def test_importing_the_package_imports_nothing_heavy():
    code = "import sys, fp8linear; fp8linear.load_model; print({'transformers', 'vllm', 'pydantic'} & set(sys.modules))"
    assert output_of(code).strip() == "set()"


@pytest.mark.parametrize("family", ["llama", "qwen3-moe"])
def test_loading_makes_no_wide_copy_of_a_quantized_weight(original, tmp_path, family):
    convert(original(family), tmp_path / "out", device="cpu")
    largest = 0

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            nonlocal largest
            result = operator(*args, **(kwargs or {}))
            for leaf in tree_leaves(result):
                if isinstance(leaf, torch.Tensor) and not leaf.is_meta and leaf.itemsize > 1:
                    largest = max(largest, leaf.numel())
            return result

    with Watch():
        model = load(tmp_path / "out")
    assert largest == model.lm_head.weight.numel() < min(layer.packed_codes.numel() for layer in layers(model).values())


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_dtype_reaches_every_unquantized_weight_and_no_scale(original, tmp_path, dtype):
    convert(original("llava"), tmp_path / "out", device="cpu")
    model, other = load(tmp_path / "out", dtype=dtype), load(tmp_path / "out")
    assert {parameter.dtype for parameter in model.parameters()} == {dtype}
    assert outputs(model).isfinite().all()
    for name, layer in layers(model).items():
        assert torch.equal(layer.dequantize(), layers(other)[name].dequantize())


def test_from_pretrained_reads_the_int8_that_save_pretrained_wrote(original, tmp_path):
    config = Fp8LinearConfig("int8-block", ignore=["layers.0"])
    model = transformers.AutoModelForCausalLM.from_pretrained(original("qwen3-moe"), quantization_config=config)
    assert all(".layers.1." in name for name in layers(model))
    model.save_pretrained(tmp_path, max_shard_size="200KB")
    again, report = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values())
    assert same_bits(again.state_dict(), model.state_dict())


def test_a_model_with_experts_survives_copies_casts_and_generation(original):
    model = load(original("gpt-oss"), scheme="fp8-block")
    twin = copy.deepcopy(model)
    twin.load_state_dict(model.state_dict())
    assert torch.equal(outputs(twin), outputs(model))
    assert twin.to(torch.float32).generate(torch.tensor([[5, 6]]), max_new_tokens=3, min_new_tokens=3).shape == (1, 5)


def test_saving_over_the_folder_that_was_loaded_keeps_its_other_files(original, tmp_path):
    folder = tmp_path / "model"
    convert(original("llama"), folder, device="cpu", shard_bytes=100_000)
    (folder / "tokenizer.json").write_text("{}")
    (folder / "training_args.bin").touch()
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [2, 7]}), encoding="utf-8-sig")
    model = load(folder)
    expected = outputs(model)
    for _ in range(2):
        fl.save_model(model, folder)
    assert {path.name for path in folder.glob("[mt]*")} == {"model.safetensors", "tokenizer.json", "training_args.bin"}
    assert torch.equal(outputs(load(folder)), expected)
    assert torch.equal(outputs(model), expected)
    assert load(folder).generation_config.eos_token_id == [2, 7]


def test_an_8_bit_embedding_is_dequantized_with_a_warning(original, tmp_path):
    table = fl.quantize(torch.randn(96, 128), "fp8-block")
    changes = {"model.embed_tokens.weight": table.codes, "model.embed_tokens.weight_scale_inv": table.scales}
    folder = edited(original("qwen3"), tmp_path / "out", changes)
    config = read_config(folder)
    config["quantization_config"] |= {"ignored_layers": [], "modules_to_not_convert": []}
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.warns(fl.UnquantizedWarning, match="embed_tokens"):
        model = load(folder)
    assert torch.equal(model.lm_head.weight, table.dequantize(torch.bfloat16))


def test_a_draft_layer_that_the_model_lacks_is_passed_over(original, tmp_path):
    extra = fl.quantize(torch.randn(128, 128), "fp8-block")
    changes = {"model.layers.2.eh_proj.weight": extra.codes, "model.layers.2.eh_proj.weight_scale_inv": extra.scales}
    assert len(layers(load(edited(original("llama"), tmp_path / "out", changes)))) == 14


def _codes(n, k, byte=0):
    return torch.full((n, k), byte, dtype=torch.uint8).view(torch.float8_e4m3fn)


_EXPERT = "model.layers.0.mlp.experts.1.up_proj"


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("llama", {f"{UP}.weight": None, f"{UP}.weight_scale_inv": None}, f"{UP}.weight: .* lacks it"),
        ("llama", {"model.norm.weight": None}, "model.norm.weight: .* lacks it"),
        ("llama", {"model.norm.weight": torch.ones(3)}, r"model.norm.weight: stored with shape \(3,\)"),
        ("llama", {f"{UP}.weight": _codes(250, 128)}, rf"{UP}.weight: stored with shape \(250, 128\)"),
        ("llama", {f"{UP}.weight": _codes(256, 128, 0x7F)}, f"{UP}.weight: a weight code is NaN"),
        ("llama", {f"{UP}.weight_scale_inv": torch.full((2, 1), torch.inf)}, f"{UP}.weight: a weight scale"),
        ("qwen3-moe", {f"{_EXPERT}.weight": None, f"{_EXPERT}.weight_scale_inv": None}, "experts.*not all there"),
    ],
)
def test_a_weight_that_does_not_fit_the_model_is_named(original, tmp_path, family, changes, message):
    with pytest.raises(fl.Error, match=message):
        load(edited(original(family), tmp_path / "out", changes))


@pytest.mark.parametrize("family", ["llama", "qwen3-moe"])
def test_a_nan_weight_is_named_when_quantizing_on_load(tmp_path, family):
    model = build(family)
    name = f"{UP}.weight" if family == "llama" else "model.layers.1.mlp.experts.down_proj"
    model.get_parameter(name).data[0, 0] = torch.nan
    model.save_pretrained(tmp_path)
    with pytest.raises(fl.Error, match=f"^{name}: the weight holds NaN"):
        load(tmp_path, scheme="fp8-block")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scheme": "mxfp8"}, "already quantized as fp8-block"),
        ({"ignore": "lm_head"}, "`ignore` applies only"),
        ({"dtype": torch.int8}, "dtype"),
        ({"device": "gpu"}, "unknown device"),
        ({"device": "cuda:99"}, "there is no cuda:99"),
        ({"path": "fast"}, "unknown path"),
    ],
)
def test_bad_arguments_are_refused(original, tmp_path, options, message):
    convert(original("llama"), tmp_path / "out", device="cpu")
    with pytest.raises(fl.Error, match=message):
        fl.load_model(tmp_path / "out", **options)


def test_what_cannot_be_saved_is_refused_and_leaves_nothing(tmp_path):
    shard = fl.BlockFP8Linear(fl.quantize(torch.randn(8, 200), "fp8-block").columns(50, 200), name="shard")
    cases = [(build("llama"), "no quantized"), (torch.nn.ReLU(), "state_dict"), ("model", "pass a torch.nn.Module")]
    cases += [(torch.nn.Sequential(shard), "^shard: .*cut inside a block")]
    cases += [(fl.quantize_model(build("llama")).to("meta"), "meta device")]
    for model, message in cases:
        with pytest.raises(fl.Error, match=message):
            fl.save_model(model, tmp_path / "out")
    assert not any(tmp_path.iterdir())
