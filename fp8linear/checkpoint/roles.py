"""What a tensor is for, told from its name, its shape and the config alone."""

import re
from collections.abc import Mapping
from typing import Any

from .. import policy
from .shards import Spec

UNKNOWN_EXPERTS = "experts in a layout that fp8linear does not know"

_EMBEDDING = re.compile(r"emb(ed|s?$|_)|^(wte|wpe|shared)$|relative_attention_bias")
_FUSED_EXPERTS = re.compile(r"(?P<block>(.+\.)?experts)\.(?P<part>gate_up_proj|up_proj|down_proj)(?P<end>\.weight)?")
_ONE_EXPERT = re.compile(r"(?P<block>(.+\.)?experts)\.\d+\..+")
_CONV1D_FAMILIES = ("gpt2", "gpt-sw3", "openai-gpt", "imagegpt", "decision_transformer")
_CONV1D = re.compile(r"(.+\.)?(c_attn|q_attn|c_proj|c_fc)\.weight")
_FUSED_BY_ENGINES = (
    ("q_proj", "k_proj", "v_proj"),
    ("query", "key", "value"),
    ("wq", "wk", "wv"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
)


def is_fused_experts(name: str, shape: tuple[int, ...]) -> bool:
    return len(shape) == 3 and _FUSED_EXPERTS.fullmatch(name) is not None


def is_matrix(name: str, shape: tuple[int, ...]) -> bool:
    """Whether an engine might take this tensor for a linear layer's weight, and so must be told if it is left."""
    return (len(shape) == 2 and name.endswith(".weight")) or is_fused_experts(name, shape)


def why_not_linear(name: str, shape: tuple[int, ...]) -> str | None:
    """What a tensor is, unless it is the weight of a linear layer or of fused experts."""
    if not is_matrix(name, shape):
        if len(shape) == 3 and re.search("expert|moe", name) and not re.search("bias|router|gate\\.", name):
            return UNKNOWN_EXPERTS
        return "convolution" if len(shape) > 2 and name.endswith(".weight") else "norm, bias or other parameter"
    parts = [part for part in name.split(".")[:-1] if not part.isdigit()]
    if 0 in shape:
        return "empty"
    if parts == ["transformer", "w"] or (parts and parts[-1] != "embed_out" and _EMBEDDING.search(parts[-1])):
        return "embedding"
    return "norm, bias or other parameter" if parts and re.search("norm|^ln", parts[-1], re.IGNORECASE) else None


def why_left(name: str, shape: tuple[int, ...]) -> str | None:
    """Why a tensor stays unquantized by default, or None if it does not."""
    layer = name.removesuffix(".weight")
    if policy.tower_of(layer):
        return policy.sensitive_role(layer)
    return why_not_linear(name, shape) or policy.sensitive_role(layer)


def fusion_group(name: str) -> str:
    """A key shared by the weights that serving engines join, and therefore need stored alike."""
    if experts := _FUSED_EXPERTS.fullmatch(name) or _ONE_EXPERT.fullmatch(name):
        return experts["block"]
    parent, _, leaf = name.removesuffix(".weight").rpartition(".")
    return next((f"{parent}.{'+'.join(group)}" for group in _FUSED_BY_ENGINES if leaf in group), name)


def is_expert(name: str) -> bool:
    return bool(_FUSED_EXPERTS.fullmatch(name) or _ONE_EXPERT.fullmatch(name))


def is_conv1d(name: str, config: Mapping[str, Any]) -> bool:
    """Whether this is the weight of GPT-2's `Conv1D`: K×N in 16 bits, and N×K like any other once quantized."""
    holder = config.get("decoder") if name.startswith("decoder.") else None
    family = (holder if isinstance(holder, Mapping) else config).get("model_type")
    return family in _CONV1D_FAMILIES and _CONV1D.fullmatch(name) is not None


def experts_are_transposed(name: str, specs: Mapping[str, Spec], config: Mapping[str, Any]) -> bool:
    """Whether the fused experts `name` are a stack of K×N matrices. Families differ, and some have used both."""
    match = _FUSED_EXPERTS.fullmatch(name)
    assert match is not None
    gate_up, down = (
        specs.get(f"{match['block']}.{part}{match['end'] or ''}") for part in ("gate_up_proj", "down_proj")
    )
    if gate_up and down and len(gate_up.shape) == len(down.shape) == 3:
        return gate_up.shape[1:] == (down.shape[2], 2 * down.shape[1])
    text = config.get("text_config")
    hidden = (text if isinstance(text, Mapping) else config).get("hidden_size")
    n, k = specs[name].shape[1:]
    return n != k and hidden == (k if match["part"] == "down_proj" else n)
