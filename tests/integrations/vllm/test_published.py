"""Checkpoints in the forms that are really published. Each loads with exactly its stored values."""

import json
import re
from functools import reduce

import pytest
import torch
from safetensors.torch import save_file

from fp8linear.checkpoint.convert import convert

from ..engines.checkpoints import FP8, FP8_BLOCK, by_rows, write
from .models import CPU_ONLY
from .pieces import as_rank
from .published import encode, encode_all, load_like_its_twin, tiny
from .whole import build, differences, load

pytestmark = CPU_ONLY

_STATIC = {"dtype": "fp8_e4m3", "qscheme": "per_tensor", "is_dynamic": False}
QUARK = {
    "quant_method": "quark",
    "exclude": ["lm_head"],
    "global_quant_config": {"weight": _STATIC, "input_tensors": _STATIC, "output_tensors": None, "bias": None},
    "layer_quant_config": {},
    "layer_type_quant_config": {},
    "export": {"kv_cache_group": [], "pack_method": "reorder", "weight_format": "real_quantized"},
}
MODELOPT = {"quant_method": "modelopt", "quant_algo": "FP8", "kv_cache_quant_algo": "FP8", "ignore": ["lm_head"]}
FBGEMM = {"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0, "modules_to_not_convert": ["lm_head"]}
_ROTATION = {"location": "weight_input", "inverse": True, "targets": ["re:.*q_proj$"]}
FOLDED = FP8_BLOCK | {"transform_config": {"config_groups": {"R1": {"type": "hadamard", "apply": [_ROTATION]}}}}


@pytest.fixture(scope="module")
def qwen3(tmp_path_factory):
    return tiny(tmp_path_factory.mktemp("qwen3"), "Qwen3ForCausalLM", num_hidden_layers=1)


@pytest.mark.parametrize(
    ("dialect", "cover", "scale_name", "static_name"),
    [
        (FP8 | {"fmt": "float8_e4m3fn"}, "block", "weight_scale_inv", None),
        (FOLDED, "block", "weight_scale", None),
        (FBGEMM, "row", "weight_scale", None),
        (QUARK, "tensor", "weight_scale", "input_scale"),
        (MODELOPT, "tensor", "weight_scale", "input_scale"),
    ],
    ids=["MiniMax's fmt", "a folded rotation", "fbgemm", "Quark", "ModelOpt"],
)
def test_a_dialect(qwen3, tmp_path, dialect, cover, scale_name, static_name):
    config, tensors = qwen3
    stored, plain = encode_all(tensors, cover, scale_name, static_name=static_name)
    assert len(load_like_its_twin(tmp_path, config, dialect, stored, plain).ours) == 4


def test_torchaos_float8(qwen3, tmp_path):
    config, tensors = qwen3
    stored, plain = encode_all(tensors, "row", "_weight_scale")
    stored = {name.replace(".weight", "._weight_qdata") if t.itemsize == 1 else name: t for name, t in stored.items()}
    settings = {"granularity": [{"_type": "PerRow", "_version": 1, "_data": {}}] * 2}
    kind = {"_type": "Float8DynamicActivationFloat8WeightConfig", "_version": 2, "_data": settings}
    dialect = {"quant_method": "torchao", "quant_type": {"default": kind}}
    assert len(load_like_its_twin(tmp_path, config, dialect, stored, plain).ours) == 4


def test_a_parent_that_compressed_tensors_ignores_does_not_cover_its_children(tmp_path):
    config, tensors = tiny(tmp_path, "Qwen3_5ForCausalLM")
    (parent,) = {name.partition(".out_proj")[0] for name in tensors if "out_proj" in name}
    dialect = by_rows(parent, f"{parent}.in_proj_a", f"{parent}.in_proj_b")
    found = load_like_its_twin(tmp_path, config, dialect, *encode_all(tensors, "row", "weight_scale"))
    assert {name.split(".")[-2] for name in found.ours if "linear_attn" in name} == {"in_proj_qkvz", "out_proj"}


def test_nor_does_an_ignored_expert(tmp_path):
    config, tensors = tiny(tmp_path, "Qwen3MoeForCausalLM", num_hidden_layers=1)
    dialect = by_rows(*(f"model.layers.0.mlp.{name}" for name in ("gate", "experts.0", "experts.1")))
    found = load_like_its_twin(tmp_path, config, dialect, *encode_all(tensors, "row", "weight_scale"))
    assert any("w13_weight" in name for name in found.eight_bit)


def test_a_model_that_tests_the_configs_class_finds_stocks(tmp_path):
    """GLM-4.5V's tower calls its fused layer qkv_proj only under compressed-tensors, and the ignore list says so."""
    config, tensors = tiny(tmp_path, "Glm4vMoeForConditionalGeneration")
    tower = [name.removesuffix(".weight") for name, t in tensors.items() if "visual" in name and t.dim() == 2]
    tower = [re.sub(r"\.qkv$", ".qkv_proj", name) for name in tower]
    stored, plain = encode_all(tensors, "row", "weight_scale", r"language_model.*_proj\.weight$")
    model = build(write(tmp_path / "model", config | {"quantization_config": by_rows(*tower)}, stored))
    layer = model.visual.blocks[0].attn.qkv
    assert (layer.prefix, layer.weight.dtype) == ("visual.blocks.0.attn.qkv_proj", torch.bfloat16)
    assert torch.equal(layer.weight, next(t for name, t in plain.items() if name.endswith("attn.qkv.weight")))


@pytest.mark.parametrize("head", [128, 192])
def test_a_model_that_fills_our_scales_itself(qwen3, tmp_path, head):
    """MiMo-V2 stores QKV as a chunk for each KV head, each with its own blocks. At 192, vLLM quantizes it again."""
    config = {key: value for key, value in qwen3[0].items() if "layer_types" not in key} | {
        "architectures": ["MiMoV2ForCausalLM"],
        "model_type": "llama",
        "num_attention_heads": 4,
        "head_dim": head,
        "v_head_dim": 128,
        "hybrid_layer_pattern": [0],
        "moe_layer_freq": [0],
        "n_routed_experts": 2,
        "layernorm_epsilon": 1e-5,
        "attention_projection_layout": "fused_qkv",
        "quantization_config": FP8,
    }
    attention = "model.layers.0.self_attn"
    tensors = {name: tensor for name, tensor in qwen3[1].items() if attention not in name}
    stored, _ = encode_all(tensors | {f"{attention}.o_proj.weight": torch.randn(256, 512)}, "block", "weight_scale_inv")
    codes, scales, values = zip(*(encode(torch.randn(3 * head + 128, 256) / 32, "block") for _ in "ab"), strict=True)
    stored[f"{attention}.qkv_proj.weight"] = torch.cat(codes)
    stored[f"{attention}.qkv_proj.weight_scale_inv"] = torch.cat(scales)
    folder = write(tmp_path, config, stored)
    found, name = load(folder), f"{attention}.qkv_proj.weight"
    assert name in found.ours
    assert differences(found, load(folder, flag=None)) == []
    queries = torch.cat([chunk[: 2 * head] for chunk in values]).float()
    assert (found.weights[name][: 4 * head] - queries).norm() < 0.06 * queries.norm()


@pytest.mark.parametrize("architecture", ["GraniteMoeHybridForCausalLM", "FalconH1ForCausalLM"])
@pytest.mark.parametrize("cover", ["row", "block"])
def test_a_model_that_replaces_our_loaders(tmp_path, architecture, cover):
    """With one group and two ranks, Mamba's mixer repeats some rows on each rank."""
    sizes = {"mamba_d_ssm": 512, "mamba_n_heads": 8, "mamba_d_head": 64} if "Falcon" in architecture else {}
    config, tensors = tiny(tmp_path, architecture, **sizes)
    stored, plain = encode_all(tensors, cover, "weight_scale", r"mamba\.in_proj\.weight")
    dialect = (by_rows() if cover == "row" else FP8_BLOCK) | {"ignore": [r"re:(?!.*\.in_proj$)"]}
    with as_rank(1, 2, everywhere=True):
        found = load_like_its_twin(tmp_path, config, dialect, stored, plain)
    assert {name.split(".")[-2] for name in found.ours} == {"in_proj"}


def test_an_fp8_embedding_table_keeps_its_scale(tmp_path):
    config, tensors = tiny(tmp_path, "Qwen4ExpForCausalLM")
    stored, _ = encode_all(tensors, "block", "weight_scale_inv", r"o_proj\.weight")
    shards = sorted(name for name in tensors if "ngram_embedding.shard_" in name)
    stored |= {name: (tensors[name] * 1024).to(torch.float8_e4m3fn) for name in shards}
    stored[shards[0].partition("shard_")[0] + "weight_scale"] = torch.tensor([2**-10], dtype=torch.bfloat16)
    left = [name.removesuffix(".weight") for name, t in stored.items() if t.dim() > 1 and t.dtype == torch.bfloat16]
    dialect = FP8 | {"modules_to_not_convert": left, "modules_to_convert": ["ple.ple_embedding.ngram_embedding"]}
    model = build(write(tmp_path / "model", config | {"quantization_config": dialect}, stored))
    (table,) = [module for name, module in model.named_modules() if name.endswith("ngram_embedding")]
    codes = torch.cat([stored[name].float() for name in shards])
    assert torch.equal(table.weight.float()[: len(codes)], codes)
    assert table.weight_scale.item() == 2**-10


def test_mistrals_own_format(qwen3, tmp_path):
    renames = {"model.embed_tokens": "tok_embeddings", "lm_head": "output", "model.": ""}
    renames |= {"input_layernorm": "attention_norm", "post_attention_layernorm": "ffn_norm"}
    renames |= {f"mlp.{name}_proj": f"feed_forward.w{n}" for n, name in enumerate(("gate", "down", "up"), 1)}
    renames |= {f"self_attn.{part}_proj": f"attention.w{part}" for part in "qkvo"}
    kept = {name: tensor for name, tensor in qwen3[1].items() if not re.search("[qk]_norm", name)}
    tensors = {reduce(lambda name, pair: name.replace(*pair), renames.items(), name): kept[name] for name in kept}
    params = {"dim": 256, "n_layers": 1, "head_dim": 128, "hidden_dim": 384, "n_heads": 2, "n_kv_heads": 2}
    params |= {"norm_eps": 1e-6, "vocab_size": 256, "rope_theta": 1e4, "max_position_embeddings": 256}
    stored, plain = encode_all(tensors, "tensor", "qscale_weight", r"\.w[qkvo123]\.", "qscale_act")
    quantization = {"quantization": {"qformat_weight": "fp8_e4m3", "qscheme_act": "TENSOR"}}
    for name, settings, weights in (("stored", params | quantization, stored), ("plain", params, plain)):
        (tmp_path / name).mkdir()
        (tmp_path / name / "params.json").write_text(json.dumps(settings))
        save_file(weights, tmp_path / name / "consolidated.safetensors")
    found = load(tmp_path / "stored", dtype="bfloat16")
    assert len(found.ours) == 4
    assert differences(found, load(tmp_path / "plain", flag=None, dtype="bfloat16")) == []


@pytest.mark.parametrize("writer", ["ModelOpt", "llm-compressor"])
def test_kv_cache_scales_arrive_as_stored_and_after_a_conversion(qwen3, tmp_path, writer):
    config, tensors = qwen3
    cache = {"num_bits": 8, "type": "float", "symmetric": True, "strategy": "tensor", "dynamic": False}
    if writer == "ModelOpt":
        dialect, place = MODELOPT, "{0}_proj.{0}_scale"
        stored, _ = encode_all(tensors, "tensor", "weight_scale", static_name="input_scale")
    else:
        dialect, place = by_rows(kv_cache_scheme=cache), "{0}_scale"
        stored, _ = encode_all(tensors, "row", "weight_scale")
    stored |= {f"model.layers.0.self_attn.{place.format(kind)}": torch.tensor(0.25) for kind in "kv"}
    folder = write(tmp_path / "stored", config | {"quantization_config": dialect}, stored)
    for each in (folder, convert(folder, tmp_path / "converted", search=False, workers=1).dest):
        model = build(each, edit=lambda engine: setattr(engine.cache_config, "cache_dtype", "fp8"))
        attention = model.model.layers[0].self_attn.attn
        assert attention.k_scale.item() == attention.v_scale.item() == 0.25
    assert not load(convert(folder, tmp_path / "bf16", "bf16", workers=1).dest, flag=None).eight_bit
