"""The dialect that we write for each scheme: the one that the most engines read without us."""

import re
from collections.abc import Mapping
from typing import Any

from .. import policy
from ..quant.schemes import FP8_BLOCK, MXFP8, Block, Scheme
from . import roles
from .dialects import ROTATED_METHOD, ROTATED_VERSION
from .reader import layer_name
from .shards import Spec

_CONFIG_KEYS = ("quantization_config", "compression_config")
_TIED_HEADS = {"cls.predictions.bias": "cls.predictions.decoder", "model.encoder.conv1.weight": "proj_out"}


def unquantized_layers(specs: Mapping[str, Spec]) -> list[str]:
    """The full name of everything among these tensors that an engine could expect scales for and find none."""
    plain = [name for name, spec in specs.items() if spec.dtype.itemsize > 1 and roles.is_matrix(name, spec.shape)]
    # A head that is tied to the embedding has no tensor, but engines still build a linear layer for it.
    heads = ["lm_head", *(head for sign, head in _TIED_HEADS.items() if sign in specs)]
    quantized = [layer_name(name) for name, spec in specs.items() if spec.dtype.itemsize == 1]
    heads = [head for head in heads if not any(policy.matches(head, layer) for layer in quantized)]
    return sorted({*map(layer_name, plain), *heads})


def quantization_config(scheme: Scheme, specs: Mapping[str, Spec], block: Block | None = None) -> dict[str, Any]:
    """The config of a checkpoint that holds the tensors `specs`."""
    ignore = unquantized_layers(specs)
    if scheme.rotated:
        return {"quant_method": ROTATED_METHOD, "version": ROTATED_VERSION, "ignored_layers": ignore}
    if scheme != MXFP8:
        return {
            "quant_method": "fp8" if scheme == FP8_BLOCK else "blockwise_int8",
            **({"fmt": "e4m3"} if scheme == FP8_BLOCK else {}),
            "activation_scheme": "dynamic",
            "weight_block_size": list(block or scheme.block),
            "ignored_layers": ignore,  # vLLM looks here first, and transformers at the next
            "modules_to_not_convert": ignore,
        }
    # compressed-tensors compares whole module names, and transformers moves towers under a prefix as it loads them.
    towers = {policy.tower_of(layer) for layer in ignore}
    towers -= {policy.tower_of(name) for name, spec in specs.items() if spec.dtype == scheme.code_dtype}
    ignore += sorted(rf"re:(.*\.)?{re.escape(tower)}(\.|$)" for tower in towers if tower)
    arguments = {
        "num_bits": 8,
        "type": "float",
        "symmetric": True,
        "strategy": "group",
        "group_size": MXFP8.block[1],
        "scale_dtype": "torch.uint8",
    }
    group = {
        "targets": ["Linear"],
        "format": "mxfp8-quantized",
        "weights": arguments | {"dynamic": False},
        "input_activations": arguments | {"dynamic": True},
    }
    return {
        "quant_method": "compressed-tensors",
        "format": "mxfp8-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
        "ignore": ignore,
    }


def without_quantization(config: Mapping[str, Any]) -> dict[str, Any]:
    """A model's config with every mention of a dialect removed."""
    plain = {key: value for key, value in config.items() if key not in _CONFIG_KEYS}
    if isinstance(plain.get("text_config"), Mapping):
        plain["text_config"] = without_quantization(plain["text_config"])
    return plain
