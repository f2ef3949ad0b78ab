"""Runs the LoRA adapters of our layers on our kernels. vLLM still loads the adapters, and assigns them to tokens.

vLLM wraps a model's layers for adapters after its loader has returned, and tells nobody. So we listen to PyTorch, which
announces each module that is put into another. A wrapper around one of our layers then gets a method of ours.
"""

from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from ...kernels.lora import Adapters
from ...ops import lora
from ...serving.options import Options
from . import engine
from .identity import logger
from .methods import PackedMethod
from .small import serves_16_bit_steps

_REPLACED = ("_apply_sync", "_apply_lora_to_output")


def expect_adapters(model: nn.Module, vllm_config: Any, options: Options) -> None:
    """For a model that has loaded."""
    if vllm_config.lora_config is None or not serves_16_bit_steps(options):
        return
    _listen()
    for module in model.modules():
        if isinstance(method := getattr(module, "quant_method", None), PackedMethod):
            method.takes_adapters = bool(method.key) and method.quantizer is None


@cache
def _listen() -> None:
    nn.modules.module.register_module_module_registration_hook(lambda parent, name, module: _take_over(module))


def _take_over(layer: Any) -> None:
    plain = engine.BaseLinearLayerWithLoRA
    if not isinstance(layer, plain) or any(
        getattr(type(layer), name) is not getattr(plain, name) for name in _REPLACED
    ):
        return
    method = layer.base_layer.quant_method
    if not (isinstance(method, PackedMethod) and method.takes_adapters and hasattr(layer, "lora_b_stacked")):
        return
    if lora.prepare(
        method.key, method.dtype, method.served.device, Adapters(layer.lora_a_stacked, layer.lora_b_stacked)
    ):
        layer._apply_sync = partial(_apply, layer, engine.PunicaWrapperGPU)
        if method.tell_compiler("lora"):
            logger.info("fp8linear: LoRA adapters run on our kernels")


def _apply(layer: Any, known_batches: Any, x: Any, bias: Tensor | None = None) -> Tensor:
    """It reads the adapters at each call, in case vLLM has replaced their tensors."""
    base, batch = layer.base_layer, layer.punica_wrapper
    if type(batch) is not known_batches or not isinstance(x, Tensor) or x.dtype != base.quant_method.dtype:
        return type(layer)._apply_sync(layer, x, bias)
    tokens = batch.token_mapping_meta
    assignment = tokens.token_indices_sorted_by_lora_ids, tokens.lora_token_start_loc, tokens.active_lora_ids
    adapters = list(layer.lora_a_stacked), list(layer.lora_b_stacked)
    weight = base.quant_method.operands(base, bias)
    return torch.ops.fp8linear.lora_linear(x, *weight, *adapters, *assignment, tokens.no_lora_flag_cpu)
