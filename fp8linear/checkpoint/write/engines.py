"""What stock vLLM and stock transformers make of 8-bit weights: the names they look up, and what they misread.

A loader that raises needs no entry here. These are the cases in which one would run with wrong values.
"""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from ...quant.schemes import CHANNEL, FP8_BLOCK, MXFP8, Block, Scheme, ceil_div
from ..architecture import families, roles
from ..folder.kinds import FolderKind
from ..folder.shards import Spec

_QKV = ("q_proj", "k_proj", "v_proj", "wq", "wk", "wv")  # V goes with the others, since vLLM fuses the three
_DELTA_INPUTS = ("q_proj", "k_proj", "v_proj", "b_proj", "f_a_proj", "g_a_proj")  # of Kimi Delta Attention
_RENAMED_BY_VLLM = {
    ("gemma3n", "gemma3n_text"): (r"(per_layer_model_projection|altup_projections\.\d+)$", r"self_decoder.\g<0>"),
    ("zaya",): (r"(?<=\.qkv_proj\.)[qkv]_proj\w*$", "proj"),
}
"""The families whose layers vLLM moves or fuses without doing the same to the config's ignore list."""
_REARRANGED_BY_TRANSFORMERS = (
    *("gte", "jina_embeddings_v3", "lara_mini", "mistral_large4", "molmo2", "nomic_bert", "param2moe", "radio"),
    "sarvam_moe",
)
"""The families whose projections transformers splits or permutes before it has applied their block scales."""


class Target(NamedTuple):
    """How one weight is quantized."""

    scheme: Scheme
    block: Block


@dataclass(frozen=True)
class Outline:
    """A model as loaders see it before they read any values."""

    config: families.Config
    specs: Mapping[str, Spec]
    kind: FolderKind


def vllm_names(layers: Iterable[str], config: families.Config) -> set[str]:
    """These layers' names, and those under which vLLM looks them up."""
    names = set(layers)
    for model_types, (old, new) in _RENAMED_BY_VLLM.items():
        if families.is_family(config, *model_types):
            names |= {re.sub(old, new, name) for name in names}
    return names


def why_vllm_misreads(model: Outline, name: str, target: Target, stored_block: Block | None = None) -> str | None:
    """Why vLLM's code for the family would load wrong values from this weight in any format; None if it would not.

    `stored_block` is the block in which the weight's publisher has quantized it, if any.
    """
    config, mistral, shape = model.config, model.kind is FolderKind.MISTRAL, model.specs[name].shape
    (scheme, block), (parent, _, leaf) = target, roles.layer_name(name).rpartition(".")
    if len(shape) == 3 and families.is_family(config, "gpt_oss", "zaya"):
        return "vLLM does not load the scales of this family's experts"
    if (
        (scheme == MXFP8 or block == CHANNEL)
        and families.is_family(config, "qwen3_vl_moe")
        and roles.is_fused_experts(name, shape)
        and roles.experts_are_transposed(name, model.specs, config)
    ):
        return f"vLLM transposes this family's experts, and not their {'MXFP8' if scheme == MXFP8 else 'row'} scales"
    if leaf in _DELTA_INPUTS and f"{parent}.f_a_proj.weight" in model.specs:
        narrow = model.specs.get(f"{parent}.b_proj.weight")
        if narrow and len(narrow.shape) == 2 and narrow.shape[0] % block[0] and stored_block != block:
            return "stock vLLM fuses it with b_proj, whose few rows would shift the blocks that follow"
    if leaf in _QKV and (mistral or families.is_family(config, "llama4", "llama4_text")):
        # These loaders reorder the rows within each head. Only Llama 4's reorders scales too, if a `weight_scale`.
        within_blocks = block[0] % (families.head_size(config) or 1) == 0 and block[0] > 1
        if not within_blocks and (mistral or scheme.rotated or block[0] > 1):
            return "vLLM reorders the rows of this family's Q and K, and not their scales"
    if leaf == "qkv_proj" and families.qkv_chunks(config):
        return "vLLM expects this family's 8-bit QKV in another order of rows"
    return None


def vllm_transposes_codes(model: Outline, weights: Iterable[str]) -> bool:
    """vLLM transposes GPT-2's weights, though 8-bit ones are N×K already. It notices only if one is not square."""
    shapes = [model.specs[name].shape for name in weights if families.is_conv1d(name, model.config)]
    return bool(shapes) and all(rows == columns for rows, columns in shapes)


def vllm_shifts_blocks(model: Outline, weights: Mapping[str, Target]) -> bool:
    """Whether vLLM would fuse a weight behind one that ends inside a block. In `fp8` it does so without a check."""
    return any(
        roles.is_fused_before_another(name) and model.specs[name].shape[0] % target.block[0]
        for name, target in weights.items()
    )


def transformers_misreads(model: Outline, name: str, target: Target, *, compressed_tensors: bool) -> bool:
    """Whether stock transformers could load this weight and then compute wrongly or fail, on a CPU or on a GPU."""
    shape, is_expert = model.specs[name].shape, roles.expert_block(name) is not None
    if len(shape) == 3 or families.is_conv1d(name, model.config):  # it drops their scales, or takes them for K×N
        return True
    if compressed_tensors and is_expert:
        return target != (FP8_BLOCK, CHANNEL)
    if target.block[0] > 1 and families.is_family(model.config, *_REARRANGED_BY_TRANSFORMERS):
        return True
    if is_expert and shape[0] % target.block[0]:  # it joins the grids of an expert's gate and up projection
        return True
    ragged = [(side, size) for side, size in zip(shape, target.block, strict=True) if side > size and side % size]
    # To dequantize `fp8` it divides each side by the number of scales along it, and raises only at a remainder.
    return any(compressed_tensors or side % ceil_div(side, size) == 0 for side, size in ragged)
