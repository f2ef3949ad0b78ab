"""Converting, loading and saving on a GPU, against the same on the CPU."""

import pytest
import torch

import fp8linear as fl
from fp8linear.checkpoint.convert import convert
from fp8linear.checkpoint.read.reader import open_checkpoint

from .models import build, distance, layers, outputs, read_tensors, same_bits, write_checkpoint

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("scheme", "block"),
    [("fp8-block", None), ("int8-block", None), ("mxfp8", None), ("fp8-block", "channel"), ("int8-rotated", "channel")],
)
def test_the_gpu_converts_to_the_same_bytes_as_the_cpu(tmp_path, scheme, block):
    shapes = {"proj.weight": (700, 1100), "experts.gate_up_proj": (3, 128, 384), "experts.down_proj": (3, 192, 128)}
    source = write_checkpoint(tmp_path / "in", {name: torch.randn(shape).bfloat16() for name, shape in shapes.items()})
    assert convert(source, tmp_path / "auto", scheme, block=block).device.startswith("cuda")
    convert(source, tmp_path / "cpu", scheme, block=block, device="cpu")
    assert same_bits(read_tensors(tmp_path / "auto"), read_tensors(tmp_path / "cpu"))
    convert(tmp_path / "auto", tmp_path / "back", "bf16")
    expected = open_checkpoint(tmp_path / "cpu").weights["proj.weight"].read().dequantize(torch.bfloat16)
    assert torch.equal(read_tensors(tmp_path / "back")["proj.weight"], expected)


@pytest.mark.parametrize("family", ["llama-ragged", "qwen3-moe"])
@pytest.mark.parametrize(
    "options",
    [{"scheme": "fp8-block"}, {"scheme": "int8-rotated", "block": "channel", "include": "lm_head"}],
    ids=["blocks", "rows"],
)
def test_a_model_loads_runs_and_saves_on_the_gpu(tmp_path, family, options):
    build(family).save_pretrained(tmp_path / "bf16")
    convert(tmp_path / "bf16", tmp_path / "8-bit", search=False, **options)
    model = fl.load_model(tmp_path / "8-bit")
    assert {layer.path for layer in layers(model).values()} == {fl.select_path(options["scheme"]).name}
    assert all(tensor.is_cuda for tensor in (*model.parameters(), *model.buffers()))
    actual, expected = outputs(model), outputs(fl.load_model(tmp_path / "8-bit", device="cpu"))
    errors = [distance(*token) for token in zip(actual.flatten(0, 1), expected.flatten(0, 1), strict=True)]
    assert torch.tensor(errors).quantile(0.75) < 0.06  # a router's near-tie may flip at a few tokens

    fl.save_model(model, tmp_path / "saved")
    assert torch.equal(outputs(fl.load_model(tmp_path / "saved")), actual)
    assert torch.equal(outputs(fl.load_model(tmp_path / "bf16", **options)), actual)
    assert torch.equal(outputs(fl.quantize_model(fl.load_model(tmp_path / "bf16"), **options)), actual)
