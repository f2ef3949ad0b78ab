"""Tensors outside our layers: a bad checkpoint stops the load by name, and a good one never does."""

import pytest
import torch
from vllm.config import LoadConfig, WeightTransferConfig
from vllm.distributed import get_pp_group
from vllm.model_executor.model_loader import (
    DefaultModelLoader,
    DummyModelLoader,
    get_model_loader,
    register_model_loader,
)
from vllm.model_executor.models.llama import LlamaForCausalLM

import fp8linear as fl
from fp8linear.integrations.vllm.loader import install, loader_class, watched

from ..engines import checkpoints
from ..engines.checkpoints import FP8, FP8_BLOCK, LLAMA, QWEN3_MOE, RAGGED_LLAMA
from .harness import fp8_config
from .models import CPU_ONLY, load, load_with_experts
from .whole import build

pytestmark = [CPU_ONLY, pytest.mark.usefixtures("attention_without_a_gpu")]

NORM, EMBEDDING, HEAD = "model.norm.weight", "model.embed_tokens.weight", "lm_head.weight"
TIED = LLAMA | {"tie_word_embeddings": True}


@pytest.fixture
def checkpoint(tmp_path):
    def checkpoint(*without, config=LLAMA, dialect=FP8, changed=None):
        config, tensors = checkpoints.read(checkpoints.random_model(tmp_path / "whole", config))
        if dialect is not None:
            config, tensors = checkpoints.quantized(config, tensors, dialect)
        for name in without:
            del tensors[name]
        return checkpoints.write(tmp_path / "model", config, tensors | (changed or {}))

    return checkpoint


@pytest.fixture
def warned(log):
    return lambda: [line for line in log() if "leaves out" in line]


@pytest.fixture
def _restored_loader():
    yield
    register_model_loader("auto")(watched(DefaultModelLoader))


@pytest.mark.parametrize("dialect", [FP8, FP8_BLOCK, None])
@pytest.mark.parametrize("name", [NORM, "model.layers.1.input_layernorm.weight", EMBEDDING, HEAD])
def test_a_missing_tensor_is_named(checkpoint, name, dialect):
    with pytest.raises(fl.Error, match=f"^the checkpoint lacks {name}; download"):
        load(checkpoint(name, dialect=dialect))


def test_a_missing_tied_embedding_is_named(checkpoint):
    with pytest.raises(fl.Error, match=f"^the checkpoint lacks {EMBEDDING};"):
        load(checkpoint(EMBEDDING, config=TIED))


@pytest.mark.parametrize(("name", "shape"), [(NORM, (255,)), (EMBEDDING, (200, 256)), (HEAD, (256, 200))])
def test_a_misshapen_tensor_is_named(checkpoint, name, shape):
    with pytest.raises(fl.Error, match=rf"^vLLM stopped at {name}, of shape \({shape[0]},"):
        load(checkpoint(changed={name: torch.ones(shape).bfloat16()}))


@pytest.mark.parametrize("dialect", [FP8, None])
@pytest.mark.parametrize(
    ("config", "name", "options", "named"),
    [
        (RAGGED_LLAMA, "0.self_attn.o_proj.bias", None, "model.layers.0.self_attn.o_proj.bias"),
        (RAGGED_LLAMA, "0.self_attn.v_proj.bias", None, "part v of model.layers.0.self_attn.qkv_proj.bias"),
        (QWEN3_MOE, "1.mlp.gate.weight", None, "model.layers.1.mlp.gate.weight"),
        (LLAMA, "0.mlp.down_proj.weight", {"ignore": ["mlp"]}, "model.layers.0.mlp.down_proj.weight"),
        (LLAMA, "0.mlp.up_proj.weight", {"ignore": ["mlp"]}, "part 1 of model.layers.0.mlp.gate_up_proj.weight"),
        (QWEN3_MOE, "1.mlp.experts.2.up_proj.weight", {"ignore": ["experts"]}, "local expert 2 of .*w13_weight"),
    ],
)
def test_so_is_a_bias_a_router_or_a_16_bit_weight(checkpoint, dialect, config, name, options, named):
    names = [f"model.layers.{name}", *[f"model.layers.{name}_scale_inv"] * bool(dialect and options)]
    with pytest.raises(fl.Error, match=f"^the checkpoint lacks {named};"):
        build(checkpoint(*names, config=config, dialect=dialect), options)


@pytest.mark.parametrize("dialect", [FP8, FP8_BLOCK, None])
@pytest.mark.parametrize("config", [RAGGED_LLAMA, TIED], ids=["biases", "tied"])
def test_a_good_checkpoint_loads_in_silence(checkpoint, warned, config, dialect):
    """Its norm equals vLLM's initial one, and it has no KV-cache scales."""
    load(checkpoint(config=config, dialect=dialect, changed={NORM: torch.ones(config["hidden_size"]).bfloat16()}))
    assert warned() == []


@pytest.mark.parametrize("dialect", [FP8, FP8_BLOCK])
def test_good_experts_load_in_silence(checkpoint, warned, dialect):
    load_with_experts(checkpoint(config=QWEN3_MOE, dialect=dialect))
    assert warned() == []


@pytest.mark.parametrize("config", [LLAMA, TIED], ids=["untied", "tied"])
@pytest.mark.parametrize(("stage", "others"), [(0, NORM), (1, "model.layers.0.input_layernorm.weight")])
def test_a_pipeline_stage_needs_only_its_own_tensors(checkpoint, warned, monkeypatch, config, stage, others):
    for name, value in {"world_size": 2, "ranks": [0, 1], "rank": stage, "rank_in_group": stage}.items():
        monkeypatch.setattr(get_pp_group(), name, value)
    load(checkpoint(others, config=config))
    assert warned() == []
    own = f"model.layers.{stage}.post_attention_layernorm.weight"
    with pytest.raises(fl.Error, match=f"lacks {own};"):
        load(checkpoint(own, config=config))


@pytest.mark.parametrize("report", [set(), None])
def test_a_model_that_misreports_what_it_loaded_is_not_refused(checkpoint, warned, monkeypatch, report):
    original = LlamaForCausalLM.load_weights
    monkeypatch.setattr(LlamaForCausalLM, "load_weights", lambda *arguments: original(*arguments) and report)
    folder = checkpoint(changed={name: torch.randn(256, 256).bfloat16() for name in (EMBEDDING, HEAD)})
    assert torch.equal(load(folder).model.norm.weight, checkpoints.read(folder)[1][NORM])
    assert warned() == []


def test_nor_is_it_if_fresh_memory_already_holds_its_tables(checkpoint, monkeypatch):
    """As when the allocator hands back the memory of an earlier copy."""
    folder = checkpoint()
    stored, build, fill = checkpoints.read(folder)[1], LlamaForCausalLM.__init__, LlamaForCausalLM.load_weights

    def build_on_old_memory(model, *, vllm_config, prefix=""):
        build(model, vllm_config=vllm_config, prefix=prefix)
        for name in (EMBEDDING, HEAD):
            model.get_parameter(name).data.copy_(stored[name])

    monkeypatch.setattr(LlamaForCausalLM, "__init__", build_on_old_memory)
    monkeypatch.setattr(LlamaForCausalLM, "load_weights", lambda *arguments: fill(*arguments) and set())
    assert torch.equal(load(folder).lm_head.weight, stored[HEAD])


@pytest.mark.parametrize(
    "settings",
    [{"load_format": "dummy"}, {"runner": "draft"}, {"extra": {"enable_weights_track": False}}],
    ids=["dummy", "draft", "turned off"],
)
def test_what_is_exempt(checkpoint, settings):
    assert (load(checkpoint(NORM, EMBEDDING), **settings).model.norm.weight == 1).all()


def test_a_pooling_model_needs_no_head(checkpoint, warned):
    assert load(checkpoint(HEAD), runner="pooling", convert="embed").pooler is not None
    assert warned() == []


@pytest.mark.parametrize("settings", [{"extra": {"enable_weights_track": True}}, {"flag": None}])
def test_vllms_own_check_still_runs(checkpoint, settings):
    fp8_config()  # which puts our loader in place
    with pytest.raises(ValueError, match=r"not initialized from checkpoint: \{'model.norm.weight'\}"):
        load(checkpoint(NORM, dialect=None), **settings)


@pytest.mark.usefixtures("_restored_loader")
def test_another_plugins_loader_keeps_its_place():
    another = register_model_loader("auto")(type("Another", (DummyModelLoader,), {}))
    install.__wrapped__()
    assert loader_class("auto") is another


def test_weight_transfer_finds_the_default_loader_and_a_draft_still_gets_ours(tmp_path, log):
    """The draft's `eh_proj` is stored in 8 bits, and only our loader can dequantize it."""

    def transfers(engine):
        engine.weight_transfer_config = WeightTransferConfig(backend="sparse_disk")

    folder = checkpoints.model_with_draft_layer(tmp_path)
    for draft in (False, True):
        build(folder, draft=draft, edit=transfers)
    assert "model.layers.2.eh_proj.weight" in " ".join(log())
    assert type(get_model_loader(LoadConfig())) is DefaultModelLoader
