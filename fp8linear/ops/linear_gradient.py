"""The gradients of the operator `linear`: straight through the quantization of the input, with a frozen weight."""

from typing import Any

import torch
from torch import Tensor

from .dequantize import run_dequantize
from .library import is_observed, with_gradient
from .linear import run_linear


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, codes, scales, bias, ctx.key = inputs
    ctx.bias_dtype = None if bias is None else bias.dtype
    ctx.save_for_backward(codes, scales)


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    for_x = for_bias = None
    if ctx.needs_input_grad[0]:
        dequantize: Any = torch.ops.fp8linear.dequantize if is_observed(gradient) else run_dequantize
        for_x = gradient.matmul(dequantize(*ctx.saved_tensors, ctx.key, gradient.dtype))
    if ctx.bias_dtype is not None and ctx.needs_input_grad[3]:
        for_bias = gradient.reshape(-1, gradient.shape[-1]).sum(0, dtype=torch.float32).to(ctx.bias_dtype)
    return for_x, None, None, for_bias, None


linear_with_gradient = with_gradient("linear", run_linear, _save, _backward)
