"""What a model's config says about how its tensors are laid out, and about how engines load them."""

import re
from collections.abc import Mapping
from typing import Any

Config = Mapping[str, Any]

_CONV1D_FAMILIES = ("gpt2", "gpt-sw3", "openai-gpt", "imagegpt", "decision_transformer")
_CONV1D = re.compile(r"(.+\.)?(c_attn|q_attn|c_proj|c_fc)\.weight")
_ATTENTION_SIZES = ("num_attention_heads", "num_key_value_heads", "head_dim")
_MISTRAL_PARTS = {"attention": "self_attn", "feed_forward": "mlp", "w1": "gate_proj", "w2": "down_proj"}
_MISTRAL_PARTS |= {"w3": "up_proj"} | {f"w{letter}": f"{letter}_proj" for letter in "qkvo"}


def text_config(config: Config) -> Config:
    """The part of a config that describes the language model."""
    text = config.get("text_config")
    return text if isinstance(text, Mapping) else config


def is_family(config: Config, *model_types: str) -> bool:
    return config.get("model_type") in model_types or text_config(config).get("model_type") in model_types


def generates(config: Config) -> bool:
    """Whether the config names a class that generates text."""
    names, endings = config.get("architectures"), ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")
    return isinstance(names, list) and any(str(name).endswith(endings) for name in names)


def size(config: Config, *keys: str) -> int | None:
    """The language model's first setting among `keys` that is a positive integer."""
    values = (text_config(config).get(key) for key in keys)
    return next((value for value in values if isinstance(value, int) and value > 0), None)


def head_size(config: Config) -> int | None:
    hidden, heads = size(config, "hidden_size", "dim"), size(config, "num_attention_heads", "n_heads")
    return size(config, "head_dim") or (hidden // heads if hidden and heads else None)


def is_conv1d(name: str, config: Config) -> bool:
    """Whether this is the weight of GPT-2's `Conv1D`: K×N in 16 bits, and N×K like any other once quantized."""
    holder = config.get("decoder") if name.startswith("decoder.") else None
    family = (holder if isinstance(holder, Mapping) else config).get("model_type")
    return family in _CONV1D_FAMILIES and _CONV1D.fullmatch(name) is not None


def qkv_chunks(config: Config) -> int | None:
    """The number of [Q | K | V] chunks in an 8-bit `qkv_proj` of MiMo-V2, which is stored already cut for its ranks."""
    chunked = config.get("attention_projection_layout") == "fused_qkv" or "MiMoV2" in str(config.get("architectures"))
    return size(config, "num_key_value_heads") if chunked else None


def qkv_rows(config: Config, rows: int) -> list[int] | None:
    """How many of the `rows` of such a weight are Q's, K's and V's. Sliding-window layers have sizes of their own."""
    for kind in ("", "swa_"):
        heads, shared, width = (size(config, kind + key, key) for key in _ATTENTION_SIZES)
        if heads and shared and width:
            parts = [heads * width, shared * width, shared * (size(config, f"{kind}v_head_dim", "v_head_dim") or width)]
            if sum(parts) == rows:
                return parts
    return None


def from_mistral(layer: str) -> str:
    """What vLLM calls a layer of a checkpoint in Mistral's format."""
    parts = (_MISTRAL_PARTS.get(part, part) for part in layer.split("."))
    return f"model.{'.'.join(parts)}" if layer.startswith("layers.") else layer
