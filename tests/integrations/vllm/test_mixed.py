"""Models of several schemes, and output heads in 8 bits."""

import pytest
import torch
from vllm.config import LoRAConfig

import fp8linear as fl
from fp8linear.checkpoint.convert import convert

from ..engines import checkpoints
from ..engines.checkpoints import CUT_QWEN3
from .harness import FUSED
from .models import CPU_ONLY
from .pieces import as_rank, held_by, reload
from .whole import build, load

pytestmark = CPU_ONLY

HEAD = {"include": ["lm_head"]}
SMALL = CUT_QWEN3 | {"num_hidden_layers": 1, "vocab_size": 300}  # which vLLM pads to 320


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return checkpoints.random_model(tmp_path_factory.mktemp("source"), SMALL)


@pytest.fixture(scope="module")
def with_head(source, tmp_path_factory):
    return convert(source, tmp_path_factory.mktemp("head") / "model", search=False, workers=1, **HEAD).dest


@pytest.mark.parametrize(
    ("first", "second", "method"),
    [
        ("mxfp8", "fp8-block", "compressed-tensors"),
        ("int8-block", "fp8-block", "compressed-tensors"),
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


def test_a_stored_head_gives_the_bits_that_it_gives_in_pytorch(with_head, log):
    served, saved, x = build(with_head), fl.load_model(with_head), torch.randn(3, 384).bfloat16()
    assert torch.equal(served.compute_logits(x), saved.lm_head(x))
    assert "1 linear layers run int8-rotated" in log()[0]


@pytest.mark.parametrize("rank", [0, 1])
def test_a_rank_holds_its_own_rows_of_a_stored_head(with_head, rank):
    whole = fl.load_model(with_head).lm_head.dequantize()
    with as_rank(rank, 2, everywhere=True):
        head = build(with_head).lm_head
    padded = torch.cat([whole, torch.zeros(20, 384)])
    assert torch.equal(held_by(head).dequantize(), padded[rank * 160 :][:160])


@pytest.mark.parametrize("is_quantized", [False, True])
def test_an_included_head_is_rotated_as_it_loads(source, tmp_path, is_quantized):
    config, tensors = checkpoints.read(source)
    folder = checkpoints.write(tmp_path, *checkpoints.quantized(config, tensors)) if is_quantized else source
    weight = held_by(build(folder, HEAD).lm_head)
    assert weight.scheme.name == "int8-rotated"
    assert torch.equal(weight.dequantize()[:300], fl.quantize(tensors["lm_head.weight"], "int8-rotated").dequantize())


@pytest.mark.parametrize("is_stored", [False, True])
def test_a_whole_model_with_an_8_bit_head_is_reloaded_in_place(source, with_head, tmp_path, is_stored):
    other = checkpoints.random_model(tmp_path / "other", SMALL, seed=1)
    if is_stored:
        other = convert(other, tmp_path / "converted", search=False, workers=1, **HEAD).dest
    engines = []
    model = build(with_head if is_stored else source, HEAD, edit=engines.append)
    address = model.lm_head.weight.data_ptr()
    reload(model, checkpoints.read(other)[1], engines[0])
    fresh = build(other, HEAD)
    for name in ("lm_head", "model.layers.0.mlp.gate_up_proj"):
        assert torch.equal(*(held_by(each.get_submodule(name)).dequantize() for each in (model, fresh)))
    assert model.lm_head.weight.data_ptr() == address


def test_a_head_that_vllm_reads_itself_stays_in_16_bits(with_head, tmp_path, log):
    tied = checkpoints.random_model(tmp_path, SMALL | {"tie_word_embeddings": True})
    assert len(load(tied, HEAD).ours) == 4
    assert "the output head is served in 16 bits, because it is tied to the embedding" in log()[0]
    model = build(with_head, edit=lambda engine: setattr(engine, "lora_config", LoRAConfig()))
    assert torch.equal(model.lm_head.weight[:300], fl.load_model(with_head).lm_head.dequantize(torch.bfloat16))


def test_include_quantizes_what_a_quantized_checkpoint_left(source, tmp_path):
    folder = convert(source, tmp_path / "model", ignore=["mlp"], search=False, workers=1).dest
    layer = build(folder, {"include": ["mlp"], "scheme": "int8-block"}).model.layers[0]
    weight = fl.quantize(checkpoints.read(source)[1]["model.layers.0.mlp.down_proj.weight"], "int8-block")
    assert torch.equal(held_by(layer.mlp.down_proj).dequantize(), weight.dequantize())
    assert held_by(layer.self_attn.o_proj).scheme.name == "fp8-block"
