"""The FP8 checkpoints of AMD's Quark."""

from collections.abc import Mapping
from functools import partial
from itertools import groupby
from typing import Any

from pydantic import BaseModel

from ...errors import about
from ...policy import Patterns, patterns
from ...quant.schemes import FP8_BLOCK
from ..folder.configs import Size, validate
from .dialect import FIX_CONFIG, Dialect, Items, group
from .encoding import Encoding, UnreadableError, blockwise


class _Tensor(BaseModel):
    dtype: str
    qscheme: str | None = None
    ch_axis: int | None = None
    block_size: tuple[Size, Size] | None = None
    symmetric: bool | None = None


class _LayerConfig(BaseModel):
    weight: _Tensor | Items[_Tensor] | None = None  # a list is quantization in several stages
    input_tensors: Any = None
    bias: Any = None


class _Export(BaseModel):
    weight_format: str = "real_quantized"


class _Config(BaseModel):
    global_quant_config: _LayerConfig
    layer_quant_config: dict[str, Any] | None = None
    layer_type_quant_config: dict[str, _LayerConfig] | None = None
    exclude: Items[str] | None = None
    algo_config: Items[dict[str, Any]] | dict[str, Any] | None = None
    export: _Export = _Export()


def parse(method: str, data: Mapping[str, Any]) -> Dialect:
    config = validate(_Config, data, FIX_CONFIG)
    if config.export.weight_format != "real_quantized":
        raise UnreadableError(f"Quark's weight_format {config.export.weight_format!r}")
    algorithms = [config.algo_config] if isinstance(config.algo_config, dict) else config.algo_config or []
    for algorithm in algorithms:
        online = any(algorithm.get(key) for key in ("online_r1_rotation", "r3", "r4"))
        if algorithm.get("name") in ("rotation", "quarot") and online:
            raise UnreadableError("Quark's rotation of activations")
    named, groups = config.layer_quant_config or {}, []
    for settings, names in groupby(named, named.get):  # Quark can repeat the same settings for every layer
        with about("layer_quant_config"):
            layer = validate(_LayerConfig, settings, FIX_CONFIG)
        groups.append(group(partial(_encoding, layer), Patterns(names, patterns.glob)))
    others = (config.layer_type_quant_config or {}).get("Linear", config.global_quant_config)
    return Dialect(method, (*groups, group(partial(_encoding, others))), Patterns(config.exclude, patterns.glob))


def _encoding(layer: _LayerConfig) -> Encoding:
    weight = layer.weight[0] if isinstance(layer.weight, list) and len(layer.weight) == 1 else layer.weight
    if not isinstance(weight, _Tensor):
        raise UnreadableError("Quark's weights in several stages" if weight else "Quark without quantized weights")
    if weight.dtype != "fp8_e4m3" or weight.symmetric is False:
        raise UnreadableError(f"Quark's {'asymmetric ' * (weight.symmetric is False)}{weight.dtype} weights")
    if layer.bias:
        raise UnreadableError("Quark's quantized biases")
    weight_only = not layer.input_tensors
    if weight.qscheme == "per_tensor":
        return Encoding(FP8_BLOCK, "tensor", None, "weight_scale", weight_only)
    if weight.qscheme == "per_channel" and weight.ch_axis in (0, None):
        return Encoding(FP8_BLOCK, "channel", None, "weight_scale", weight_only)
    if weight.qscheme == "per_block" and weight.block_size:
        return blockwise(FP8_BLOCK, weight.block_size, "weight_scale", weight_only)
    raise UnreadableError(f"Quark's FP8 scales {weight.qscheme} along axis {weight.ch_axis}")
