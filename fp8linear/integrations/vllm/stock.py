"""vLLM's own reader of a checkpoint's dialect, which serves the layers that are not linear."""

import copy
from typing import Any

from vllm.model_executor.layers.quantization import get_quantization_config

from ...checkpoint.dialects import Dialect
from ...quant.schemes import FP8_BLOCK, INT8_BLOCK, MXFP8, Scheme

_MODELOPT = {FP8_BLOCK: "modelopt", MXFP8: "modelopt_mxfp8", INT8_BLOCK: "modelopt_int8"}


def stock_config(dialect: Dialect) -> Any:
    """The config that vLLM would have made without our flag; None if it has no reader for this checkpoint."""
    name = _MODELOPT[dialect.scheme] if dialect.method == "modelopt" else dialect.method
    settings = copy.deepcopy(dict(dialect.config))  # some readers edit what they are given
    if name == "fp8":
        settings.setdefault("activation_scheme", "dynamic")
    try:
        return get_quantization_config(name).from_config(settings)
    except (KeyError, ValueError):
        return None


def scale_name(dialect: Dialect) -> str:
    """What vLLM's methods call this dialect's scales. Ours agree, because its models rename tensors to suit them."""
    return "weight_scale" if dialect.scheme == MXFP8 else dialect.encoding.scale_name


def on_load_experts(scheme: Scheme, layer: Any) -> Any:
    """vLLM's method that quantizes 16-bit experts in `scheme` as they load; None if it has none."""
    from vllm.model_executor.layers.quantization.online.fp8 import Fp8PerBlockOnlineMoEMethod
    from vllm.model_executor.layers.quantization.online.mxfp8 import Mxfp8OnlineMoEMethod

    method = {FP8_BLOCK: Fp8PerBlockOnlineMoEMethod, MXFP8: Mxfp8OnlineMoEMethod}.get(scheme)
    return method and method(moe=layer.moe_config)
