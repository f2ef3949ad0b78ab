"""NVIDIA's ModelOpt, whose config is flat in config.json or nested in hf_quant_config.json."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from pydantic import BaseModel

from ...policy import Patterns, patterns
from ...quant.schemes import BLOCK_K, FP8_BLOCK, INT8_BLOCK, MXFP8
from ..folder.configs import Size, validate
from .dialect import FIX_CONFIG, Dialect, Group, Items, group, special_experts
from .encoding import Encoding, UnreadableError, blockwise

_SCALE = "weight_scale"


class _Algorithm(BaseModel):
    quant_algo: str
    group_size: Size | None = None


class _Config(_Algorithm):
    ignore: Items[str] | None = None
    exclude_modules: Items[str] | None = None
    moe_quant_algo: str | None = None
    quantized_layers: dict[str, _Algorithm] | None = None


def parse(method: str, data: Mapping[str, Any]) -> Dialect:
    config = validate(_Config, data.get("quantization", data), FIX_CONFIG)
    if config.quant_algo.upper() == "MIXED_PRECISION" and config.quantized_layers:
        layers = defaultdict(list)
        for name, own in config.quantized_layers.items():
            layers[own.quant_algo, own.group_size].append(name)
        groups = [group(partial(_encoding, *key), Patterns(names)) for key, names in layers.items()]
        groups.append(Group(None))  # an engine has further rules for the layers that are not listed
    else:
        groups = [group(partial(_encoding, config.quant_algo, config.group_size))]
    ignore = Patterns([*(config.ignore or ()), *(config.exclude_modules or ())], patterns.substring_or_glob)
    return Dialect(method, tuple(groups), ignore, special_experts(moe_quant_algo=config.moe_quant_algo))


def _encoding(algorithm: str, group_size: int | None) -> Encoding:
    match algorithm.upper():
        case "FP8":
            return Encoding(FP8_BLOCK, "tensor", None, _SCALE)
        case "FP8_PER_CHANNEL_PER_TOKEN":
            return Encoding(FP8_BLOCK, "channel", None, _SCALE)
        case "FP8_PB_WO":
            return replace(blockwise(FP8_BLOCK, FP8_BLOCK.block, _SCALE, True), four_dimensional=True)
        case "MXFP8":
            return blockwise(MXFP8, MXFP8.block, _SCALE)
        case "INT8_PB_WO":
            return blockwise(INT8_BLOCK, (1, group_size or BLOCK_K), _SCALE, True)
    raise UnreadableError(f"ModelOpt's {algorithm}")
