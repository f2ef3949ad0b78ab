"""`convert` on models that are not transformers': the lines that it prints load the result."""

import json

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import fp8linear as fl

from ..checkpoint.models import distance, layers, same_bits


def follow(summary, **names):
    """Run the lines after `Load`, and return the model."""
    assert "vllm" not in summary
    for line in summary.partition("\nLoad ")[2].splitlines():
        exec(line.strip(), names)
    return names["model"]


def network():
    return nn.Sequential(nn.Embedding(16, 128), nn.Linear(128, 200), nn.LayerNorm(200), nn.Linear(200, 8))


def test_one_part_of_a_diffusers_pipeline_converts_and_converts_back(run, tmp_path):
    accelerate, diffusers = pytest.importorskip("accelerate"), pytest.importorskip("diffusers")
    sizes = {"attention_head_dim": 8, "num_attention_heads": 2, "joint_attention_dim": 8, "pooled_projection_dim": 8}
    flux = diffusers.FluxTransformer2DModel(num_layers=1, num_single_layers=1, axes_dims_rope=(2, 2, 4), **sizes)
    flux.bfloat16().save_pretrained(tmp_path / "in" / "transformer", max_shard_size="30KB")
    index = {"_class_name": "FluxPipeline", "transformer": ["diffusers", "FluxTransformer2DModel"]}
    index |= {"image_encoder": [None, None], "scheduler": ["diffusers", "DDIMScheduler"]}
    (tmp_path / "in" / "model_index.json").write_text(json.dumps(index))
    assert run("convert", tmp_path / "in", tmp_path / "out").err.endswith("as the subfolder: transformer\n")
    assert "FluxTransformer2DModel" in run("inspect", tmp_path / "in", "--subfolder", "transformer").out

    summary = run("convert", tmp_path / "in", tmp_path / "out", "--subfolder", "transformer", "--no-search").out
    loaded = follow(summary, fp8linear=fl, diffusers=diffusers, accelerate=accelerate).cpu()
    expected = flux.state_dict()
    assert len(layers(loaded)) >= 18
    for name, layer in layers(loaded).items():
        assert torch.equal(layer.dequantize(), fl.quantize(expected[f"{name}.weight"], "fp8-block").dequantize())
    with pytest.raises((OSError, ValueError)):  # and does not take the codes for weights
        type(flux).from_pretrained(tmp_path / "out")

    summary = run("convert", tmp_path / "out", tmp_path / "back", "--scheme", "bf16").out
    back = follow(summary, diffusers=diffusers).state_dict()
    assert all(distance(back[name], tensor) < 0.04 for name, tensor in expected.items())


@pytest.mark.parametrize("scheme", ["fp8-block", "int8-rotated", "mxfp8"])
def test_a_single_file_converts_without_its_neighbours(run, tmp_path, scheme):
    model = network()
    save_file(model.state_dict(), tmp_path / "net.safetensors")
    (tmp_path / "notes.txt").write_text("no part of the model")
    assert "7 tensors" in run("inspect", tmp_path / "net.safetensors").out
    options = ("--scheme", scheme, "--ignore", "0", "--no-search", "--device", "cpu")
    summary = run("convert", tmp_path / "net.safetensors", tmp_path / "out", *options).out
    assert {path.name for path in (tmp_path / "out").glob("[!.]*")} == {"README.md", "config.json", "model.safetensors"}
    loaded = follow(summary, fp8linear=fl, model=network())
    assert same_bits(loaded.state_dict(), fl.quantize_model(model, scheme).state_dict())


def test_an_adapter_is_refused_as_a_folder_and_as_a_file(run, tmp_path):
    (folder := tmp_path / "adapter").mkdir()
    save_file({"layers.0.mlp.up_proj.lora_A.weight": torch.randn(8, 128)}, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text("{}")
    for source in (folder, folder / "adapter_model.safetensors"):
        outcome = run("convert", source, tmp_path / "out")
        assert (outcome.status, "pass its base model" in outcome.err) == (1, True)
