"""Small checkpoints of each family and format. Nothing here imports SGLang."""

import json
import re

import torch

from fp8linear.checkpoint.convert import convert

from ...checkpoint.write_foreign import FOREIGN
from ..engines import checkpoints as c

_YARN = {"rope_scaling": {"type": "yarn", "factor": 1.0, "original_max_position_embeddings": 256}}
_DEEPSEEK = c.DEEPSEEK_V3 | _YARN | {"moe_layer_freq": 1, "routed_scaling_factor": 2.5, "kv_lora_rank": 128}


def _like(base, architecture, model_type, **changes):
    return base | {"architectures": [f"{architecture}ForCausalLM"], "model_type": model_type} | changes


CONFIGS = {
    "llama": c.LLAMA,
    "ragged_llama": c.RAGGED_LLAMA,
    "cut_qwen3": c.CUT_QWEN3,
    "qwen3": _like(c.LLAMA, "Qwen3", "qwen3"),
    "qwen2": _like(c.LLAMA, "Qwen2", "qwen2", tie_word_embeddings=True),
    "mistral": _like(c.LLAMA, "Mistral", "mistral"),
    "phi3": _like(c.LLAMA, "Phi3", "phi3", pad_token_id=0, eos_token_id=2),
    "gemma2": _like(c.LLAMA, "Gemma2", "gemma2", tie_word_embeddings=True, hidden_act="gelu_pytorch_tanh"),
    "gemma3": _like(c.LLAMA, "Gemma3", "gemma3_text", tie_word_embeddings=True),
    "granite": _like(c.LLAMA, "Granite", "granite"),
    "olmo2": _like(c.LLAMA, "Olmo2", "olmo2"),
    "qwen3_moe": c.QWEN3_MOE | {"mlp_only_layers": []},
    "cut_qwen3_moe": c.CUT_QWEN3_MOE | {"mlp_only_layers": [], "num_hidden_layers": 1},
    "routed_qwen3_moe": c.QWEN3_MOE | {"mlp_only_layers": [], "num_hidden_layers": 1, "num_experts_per_tok": 2},
    "qwen2_moe": _like(c.QWEN3_MOE, "Qwen2Moe", "qwen2_moe", mlp_only_layers=[], shared_expert_intermediate_size=128),
    "mixtral": _like(c.LLAMA, "Mixtral", "mixtral", num_local_experts=2, num_experts_per_tok=2),
    "glm4_moe": c.GLM4_MOE,
    "deepseek_v2": _like(_DEEPSEEK, "DeepseekV2", "deepseek_v2", q_lora_rank=None, topk_method="greedy")
    | {"scoring_func": "softmax"},
    "deepseek_v3": _DEEPSEEK,
    "large_head": c.SMALL_QWEN3 | {"hidden_size": 256, "vocab_size": 8000},
    "large_tied_head": _like(c.LLAMA, "Qwen2", "qwen2", tie_word_embeddings=True, vocab_size=8000),
}

_PER_ROW = {"granularity": [{"_type": "PerRow", "_version": 1, "_data": {}}] * 2}
_TORCHAO = {"_type": "Float8DynamicActivationFloat8WeightConfig", "_version": 2, "_data": _PER_ROW}
_WRITTEN = {  # the config, the scheme and the block
    "compressed-blocks": (c.FP8_BLOCK, "fp8-block", None),
    "fp8-channel": (c.by_rows(), "fp8-block", "channel"),
    "int8-channel": (c.by_rows(kind="int"), "int8-block", "channel"),
    "w8a16": (c.by_rows(rounds_inputs=False), "fp8-block", "channel"),
    "blockwise-int8": (c.INT8, "int8-block", None),
    "fp8-native": (c.FP8, "fp8-block", None),
    "compressed-mxfp8": (c.MX, "mxfp8", None),
    "fbgemm": ({"quant_method": "fbgemm_fp8", "modules_to_not_convert": ["lm_head"]}, "fp8-block", "channel"),
    "modelopt-blocks": (
        {"quant_method": "modelopt", "quant_algo": "FP8_PB_WO", "ignore": ["lm_head"]},
        "fp8-block",
        None,
    ),
    "modelopt-rows": ({"quant_method": "modelopt", "quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"}, "fp8-block", "channel"),
    "torchao": ({"quant_method": "torchao", "quant_type": {"default": _TORCHAO}}, "fp8-block", "channel"),
}
_RENAMES = {
    "fbgemm_fp8": {"_inv$": ""},
    "modelopt": {"_inv$": ""},
    "torchao": {"weight_scale_inv$": "_weight_scale", r"_proj\.weight$": "_proj._weight_qdata"},
}
_CONVERTED = {
    "fp8-block": {"scheme": "fp8-block"},
    "mxfp8": {"scheme": "mxfp8"},
    "int8-block": {"scheme": "int8-block"},
    "int8-rotated": {"scheme": "int8-rotated"},
    "rotated-channel": {"scheme": "int8-rotated", "block": "channel"},
    "mixed": {"scheme": "fp8-block", "include": ["lm_head"]},
}
_BY_TENSOR = {
    "fp8-tensor": {"quant_method": "fp8", "activation_scheme": "static", "ignored_layers": ["lm_head"]},
    "modelopt": {"quant_method": "modelopt", "quant_algo": "FP8", "ignore": ["lm_head"]},
    "quark": json.loads((FOREIGN / "quark-tensor/config.json").read_text())["quantization_config"]
    | {"exclude": ["lm_head"]},
}
FORMATS = [*_WRITTEN, *_CONVERTED, *_BY_TENSOR]
QUICKLY = {"search": False, "device": "cpu", "workers": 1}


def write_pair(folder, model, form, seed=0):
    source = c.random_model(folder / "source", CONFIGS[model], seed)
    if form == "bf16":
        return source, source
    if form in _CONVERTED:
        convert(source, folder / "stored", **_CONVERTED[form], **QUICKLY)
    elif form in _WRITTEN:
        dialect, scheme, block = _WRITTEN[form]
        config, tensors = c.quantized(*c.read(source), dialect, scheme, block)
        for old, new in _RENAMES.get(dialect["quant_method"], {}).items():
            tensors = {re.sub(old, new, name): tensor for name, tensor in tensors.items()}
        c.write(folder / "stored", config, tensors)
    else:
        c.write(folder / "stored", *_by_tensor(*c.read(source), _BY_TENSOR[form]))
    convert(folder / "stored", folder / "plain", "bf16", **QUICKLY)
    return folder / "stored", folder / "plain"


def _by_tensor(config, tensors, dialect):
    for name in list(filter(c.is_projection, tensors)):
        scale = tensors[name].float().abs().max() / 448
        tensors[name] = (tensors[name].float() / scale).to(torch.float8_e4m3fn)
        tensors |= {f"{name}_scale": scale, name.replace(".weight", ".input_scale"): torch.tensor(0.1)}
    return config | {"quantization_config": dialect}, tensors


def assert_same_values(ours, theirs):
    """To the one rounding to 16 bits that only `theirs` has had."""
    assert ours.keys() == theirs.keys()
    for name, expected in theirs.items():
        torch.testing.assert_close(ours[name].float(), expected.float(), rtol=2**-8, atol=1e-7, msg=name)


def distance(found, expected):
    return ((found.float() - expected.float()).norm() / expected.float().norm()).item()
