"""What layers and experts alike do with a bias that they are given, and with the input of a call."""

from collections.abc import Sequence

import torch
from torch import Tensor, is_grad_enabled, nn
from torch._C import (
    _are_functorch_transforms_active,
    _get_tracing_state,
    _is_any_autocast_enabled,
    _len_torch_dispatch_stack,
)

from ..errors import Error
from ..quant.quantized import Quantized
from ..quant.schemes import check_float


def check_bias(bias: Tensor | None, shape: Sequence[int], device: torch.device) -> None:
    if bias is None:
        return
    if not isinstance(bias, Tensor):
        raise Error(f"the bias is a {type(bias).__name__}; pass a tensor or None")
    check_float(bias.dtype, "the bias")
    if bias.shape != tuple(shape) or bias.device != device:
        size = "×".join(map(str, shape))
        raise Error(f"the bias is {tuple(bias.shape)} on {bias.device}; pass {size} values on {device}")


def bias_parameter(bias: Tensor | None, weight: Quantized) -> nn.Parameter | None:
    """A parameter is kept, and can be trained. Any other tensor is copied."""
    check_bias(bias, weight.shape[:-1], weight.device)
    if bias is None or isinstance(bias, nn.Parameter):
        return bias
    return nn.Parameter(bias.detach().clone(), requires_grad=False)


def is_plain_call(x: Tensor, bias: Tensor | None) -> bool:
    """Whether nothing needs to see the operator: no autograd, autocast, tracer or tensor subclass."""
    return not (
        type(x) is not Tensor
        or (is_grad_enabled() and (x.requires_grad or (bias is not None and bias.requires_grad)))
        or _is_any_autocast_enabled()
        or _len_torch_dispatch_stack()
        or _get_tracing_state()
        or _are_functorch_transforms_active()
    )


def autocast_input(x: Tensor) -> Tensor:
    kind = x.device.type
    if kind != "meta" and torch.is_autocast_enabled(kind) and x.is_floating_point():
        return x.to(torch.get_autocast_dtype(kind))
    return x
