"""Models of several schemes."""

import pytest
import torch

import fp8linear as fl
from fp8linear.checkpoint.convert import convert

from ..engines import checkpoints
from .harness import FUSED
from .models import CPU_ONLY
from .pieces import held_by
from .whole import build

pytestmark = CPU_ONLY


@pytest.mark.parametrize(
    ("first", "second", "method"),
    [
        ("mxfp8", "fp8-block", "compressed-tensors"),
        ("int8-block", "fp8-block", "fp8linear_mixed"),
        ("int8-rotated", "mxfp8", "fp8linear_mixed"),
        ("fp8-block", "int8-rotated", "fp8linear_mixed"),
    ],
)
def test_a_model_of_two_schemes_is_served_with_the_same_bits(source, tmp_path, first, second, method):
    from transformers import AutoModelForCausalLM

    saved = AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16)
    fl.quantize_model(saved, first, ignore=["self_attn"])
    fl.quantize_model(saved, second)
    fl.save_model(saved, tmp_path / "model")
    assert checkpoints.read(tmp_path / "model")[0]["quantization_config"]["quant_method"] == method
    served = build(tmp_path / "model")
    for block, leaves in (("mlp", ["gate", "up"]), ("mlp", ["down"]), ("self_attn", "qkv"), ("self_attn", "o")):
        parts = [saved.get_submodule(f"model.layers.0.{block}.{leaf}_proj") for leaf in leaves]
        name = f"{leaves[0]}_proj"
        layer = served.get_submodule(f"model.layers.0.{block}.{FUSED.get(name, [name])[0]}")
        x = torch.randn(3, layer.input_size).bfloat16()
        assert held_by(layer).scheme.name == (first if block == "mlp" else second)
        assert torch.equal(held_by(layer).dequantize(), torch.cat([part.dequantize() for part in parts]))
        assert torch.equal(layer(x)[0], torch.cat([part(x) for part in parts], -1))


def test_include_quantizes_what_a_quantized_checkpoint_left(source, tmp_path):
    folder = convert(source, tmp_path / "model", ignore=["mlp"], search=False, workers=1).dest
    layer = build(folder, {"include": ["mlp"], "scheme": "int8-block"}).model.layers[0]
    weight = fl.quantize(checkpoints.read(source)[1]["model.layers.0.mlp.down_proj.weight"], "int8-block")
    assert torch.equal(held_by(layer.mlp.down_proj).dequantize(), weight.dequantize())
    assert held_by(layer.self_attn.o_proj).scheme.name == "fp8-block"
