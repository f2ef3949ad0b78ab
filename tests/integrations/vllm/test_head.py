"""Output heads in 8 bits: stored, included, tied, sharded and reloaded."""

from functools import wraps

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from vllm.config import LoRAConfig
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.model_executor.models import qwen3

import fp8linear as fl
from fp8linear import ops
from fp8linear.checkpoint.convert import convert
from fp8linear.quant.schemes import CHANNEL

from ...support.oracle import assert_product
from ..engines import checkpoints
from ..engines.checkpoints import LLAMA, SMALL_QWEN3
from .harness import not_on_0_34
from .models import CPU_ONLY, load
from .pieces import as_rank, held_by, reload
from .sweep.families import FAMILIES
from .sweep.tiny import write_tiny
from .whole import build

pytestmark = CPU_ONLY

HEAD = {"include": ["lm_head"]}
TIED = {"tie_word_embeddings": True}
GEMMA_2 = LLAMA | TIED | {"architectures": ["Gemma2ForCausalLM"], "model_type": "gemma2", "num_hidden_layers": 1}
GEMMA_2 |= {"hidden_act": "gelu_pytorch_tanh", "final_logit_softcapping": None}
TABLE = "model.embed_tokens.weight"


def rotated(values):
    return fl.quantize(values, "int8-rotated", block="channel")


@pytest.fixture(scope="module")
def with_head(source, tmp_path_factory):
    return convert(source, tmp_path_factory.mktemp("head") / "model", search=False, workers=1, **HEAD).dest


@pytest.fixture(scope="module")
def tied(tmp_path_factory):
    return checkpoints.random_quantized_model(tmp_path_factory.mktemp("tied"), SMALL_QWEN3 | TIED)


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
    assert (weight.scheme.name, weight.block) == ("int8-rotated", CHANNEL)
    assert torch.equal(weight.dequantize()[:300], rotated(tensors["lm_head.weight"]).dequantize())


@pytest.mark.parametrize("is_stored", [False, True])
def test_a_whole_model_with_an_8_bit_head_is_reloaded_in_place(source, with_head, tmp_path, is_stored):
    other = checkpoints.random_model(tmp_path / "other", SMALL_QWEN3, seed=1)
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


def test_a_head_that_vllm_reads_itself_stays_in_16_bits(with_head, log):
    model = build(with_head, edit=lambda engine: setattr(engine, "lora_config", LoRAConfig(target_modules=["lm_head"])))
    assert torch.equal(model.lm_head.weight[:300], fl.load_model(with_head).lm_head.dequantize(torch.bfloat16))
    assert "the output head is served in 16 bits, because it can take a LoRA" in log()[0]


def assert_tied_to(model, table):
    """The embedding has exactly these values, and the logits come from their 8-bit copy."""
    tokens, x = torch.arange(len(table)), torch.randn(3, table.shape[1]).bfloat16()
    assert torch.equal(model.model.embed_tokens(tokens), table)
    assert_product(model.compute_logits(x), x, rotated(table))


@pytest.mark.usefixtures("attention_without_a_gpu")
@pytest.mark.parametrize("mode", ["layerwise", "direct"])
def test_a_tied_head_follows_its_embedding_through_a_reload(tied, monkeypatch, log, mode):
    monkeypatch.setenv("VLLM_RELOAD_MODE", mode)
    tensors, engines = checkpoints.read(tied)[1], []
    model = load(tied, HEAD, edit=engines.append)
    assert_tied_to(model, tensors[TABLE])
    (line,) = log()
    assert "1 linear layers run int8-rotated by row" in line
    address, tensors[TABLE] = model.lm_head.quant_method.packed.codes.data_ptr(), tensors[TABLE].flip(0)
    reload(model, tensors, engines[0])
    assert_tied_to(model, tensors[TABLE])
    assert model.lm_head.quant_method.packed.codes.data_ptr() == address


@pytest.mark.usefixtures("attention_without_a_gpu")
@pytest.mark.parametrize(("mode", "start"), [("layerwise", "dummy"), ("direct", "auto")])
def test_a_head_beside_fp8_layers_is_reloaded(source, tmp_path, monkeypatch, mode, start):
    monkeypatch.setenv("VLLM_RELOAD_MODE", mode)
    (config, tensors), engines = checkpoints.quantized(*checkpoints.read(source)), []
    model = load(checkpoints.write(tmp_path, config, tensors), HEAD, edit=engines.append, load_format=start)
    x, tensors["lm_head.weight"] = torch.randn(3, 384).bfloat16(), -tensors["lm_head.weight"]
    assert model.compute_logits(x).isfinite().all()
    reload(model, tensors, engines[0])
    assert_product(model.compute_logits(x), x, rotated(tensors["lm_head.weight"]))


def test_a_rank_copies_its_own_rows_of_a_tied_head(tied):
    with as_rank(1, 2, everywhere=True):
        head = build(tied, HEAD).lm_head
    padded = torch.cat([rotated(checkpoints.read(tied)[1][TABLE]).dequantize(), torch.zeros(20, 384)])
    assert torch.equal(ops.unpack(*head.quant_method.packed).dequantize(), padded[160:])


@pytest.mark.parametrize("config", [SMALL_QWEN3 | TIED, GEMMA_2], ids=["with a layer for it", "without"])
def test_a_tied_head_that_the_converter_stored_is_served_beside_its_embedding(tmp_path, config):
    source = checkpoints.random_model(tmp_path / "source", config)
    model = build(convert(source, tmp_path / "model", search=False, workers=1, **HEAD).dest)
    assert_tied_to(model, checkpoints.read(source)[1][TABLE])


@pytest.mark.parametrize("is_stored", [False, True])
def test_a_model_that_ties_its_head_whatever_the_config_says_keeps_its_embedding(tmp_path, monkeypatch, is_stored):
    """As LFM2 does. vLLM unties the config, because this checkpoint has a head."""
    config, tensors = checkpoints.read(checkpoints.random_model(tmp_path / "source", SMALL_QWEN3 | TIED))
    folder = checkpoints.write(tmp_path / "twice", config, tensors | {"lm_head.weight": tensors[TABLE].clone()})
    if is_stored:
        folder = convert(folder, tmp_path / "model", search=False, workers=1, **HEAD).dest

    def tying(model, **arguments):
        untied(model, **arguments)
        assert not model.config.tie_word_embeddings
        model.lm_head.tie_weights(model.model.embed_tokens)

    untied = qwen3.Qwen3ForCausalLM.__init__
    monkeypatch.setattr(qwen3.Qwen3ForCausalLM, "__init__", wraps(untied)(tying))
    assert_tied_to(build(folder, HEAD), tensors[TABLE])


def test_a_head_that_the_model_keeps_from_the_config_gets_a_copy(source, monkeypatch):
    """As gpt-oss builds its own."""
    monkeypatch.setattr(qwen3, "ParallelLMHead", lambda *sizes, quant_config, prefix: ParallelLMHead(*sizes))
    x, weight = torch.randn(3, 384).bfloat16(), checkpoints.read(source)[1]["lm_head.weight"]
    assert_product(build(source, HEAD).compute_logits(x), x, rotated(weight))


def test_an_embedding_that_is_itself_the_head(tmp_path, log):
    folder = checkpoints.random_quantized_model(tmp_path, GEMMA_2)
    model = build(folder, HEAD)
    assert not hasattr(model, "lm_head")
    assert_tied_to(model, checkpoints.read(folder)[1][TABLE])
    dummy = build(folder, HEAD, load_format="dummy")
    assert_tied_to(dummy, dummy.model.embed_tokens.weight.data)
    assert ["1 linear layers run int8-rotated by row" in line for line in log()] == [True, True]
    assert not hasattr(build(folder).model.embed_tokens.quant_method, "packed")


def test_the_head_does_not_go_through_the_dispatcher(with_head, tied):
    class Namespaces(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.add(func.namespace)
            return func(*args, **kwargs or {})

    seen, x = set(), torch.randn(1, 384).bfloat16()
    for model in (build(with_head), build(tied, HEAD)):
        with Namespaces():
            model.compute_logits(x)
    assert seen == {"aten"}


@not_on_0_34("cannot load this model")
def test_layers_that_only_share_a_tied_heads_name_are_loaded(tmp_path):
    """ModernBERT's decoder has a dense layer and a norm under `lm_head`."""
    source = write_tiny(tmp_path / "source", FAMILIES["ModernBertDecoderForCausalLM"])
    model = build(convert(source, tmp_path / "model", "int8-rotated", search=False, workers=1).dest)
    (gains,) = [each for name, each in model.named_parameters() if name.endswith("norm.weight") and "head" in name]
    assert torch.equal(gains, checkpoints.read(source)[1]["lm_head.norm.weight"])
