"""The gradients of the operator `expert_linear`: straight through the quantization of the input, with frozen weights.

A slot without an expert gets a gradient of zero and adds to none, whatever its input, weight and gradient hold.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from ..errors import Error
from ..kernels.moe.backward import GroupedBackward, SortedProducts
from ..kernels.moe.problem import Choices, Which
from ..paths.experts import KernelBackend, Slots, own_experts
from . import packed_experts
from .dequantize import target_of
from .library import LIBRARY, WEIGHT, define, is_observed, with_gradient
from .moe import as_choices, run_expert_linear


class _Products(NamedTuple):
    """As `SortedProducts`, in the slots' own order."""

    values: Tensor
    served: Tensor

    def summed(self, weights: Tensor, count: int) -> Tensor:
        weighted = self.values * weights.flatten().where(self.served, 0)[:, None]
        return weighted.unflatten(0, (-1, count)).sum(1).to(self.values.dtype)


def _one_by_one(key: str, which: Which, gradient: Tensor, choices: Choices, codes: Tensor, scales: Tensor) -> _Products:
    """What `GroupedBackward` does, in plain PyTorch."""
    slots, count = Slots.of(choices.ids, choices.expert_map, len(codes)), choices.ids.numel()
    values = gradient.new_zeros((count, packed_experts.backend_of(key).layout.grid(which).inputs))
    for expert, own in slots.by_expert.items():
        matrix = packed_experts.unpack_expert(codes, scales, key, which, expert).expert(0).dequantize(gradient.dtype)
        values[own] = (gradient[own // (count // len(gradient))] @ matrix).to(values.dtype)
    return _Products(values, slots.served)


@cache
def bind(key: str, which: Which, device: torch.device, dtype: torch.dtype) -> Callable[..., SortedProducts | _Products]:
    """What multiplies each slot's gradient by its expert's matrix."""
    backend, target = packed_experts.backend_of(key), target_of(device)
    if target and isinstance(backend, KernelBackend):
        return GroupedBackward(target, backend.arrangement(which), backend.layout.experts, dtype)
    return partial(_one_by_one, key, which)


def _gradients(
    gradient: Tensor,
    x: Tensor | None,
    ids: Tensor,
    weights: Tensor | None,
    expert_map: Tensor | None,
    codes: Tensor,
    scales: Tensor,
    bias: Tensor | None,
    key: str,
    which: Which,
    trains_bias: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """For the input; for the router's weights, if `x` is given; and for the packed bias. Those not made are empty."""
    (m, top_k), backend = ids.shape, packed_experts.backend_of(key)
    if not m:
        for_x, for_weights, for_bias = _empty(
            gradient, x, ids, weights, expert_map, codes, scales, bias, key, which, trains_bias
        )
        return for_x, for_weights, for_bias.zero_()
    choices, gradient = as_choices(ids, weights, expert_map), gradient.flatten(0, -2)
    products = bind(key, which, codes.device, gradient.dtype)(gradient, choices, codes, scales)
    ones = gradient.new_ones(m * top_k, dtype=torch.float32)
    shares = ones if choices.weights is None else choices.weights
    for_x = products.summed(shares, top_k) if which == "up" else products.summed(shares, 1).view(m, top_k, -1)
    for_weights, for_bias = ones.new_empty(0), ones.new_empty(0)
    if x is not None:
        slots = products.summed(ones, 1).view(m, top_k, -1)
        for_weights = slots.mul_(x[:, None] if which == "up" else x).sum(2, dtype=torch.float32)
        if bias is not None:
            own = own_experts(choices.ids, expert_map, len(codes)).clamp(max=len(codes) - 1)
            for_weights += (gradient.float() @ backend.unpack_bias(which, bias).T).gather(1, own.view(m, top_k))
        for_weights.masked_fill_(~products.served.view(m, top_k), 0)
    if trains_bias:
        rows = gradient.view(m, -1, gradient.shape[1]) * shares.view(m, top_k, 1)
        own = own_experts(choices.ids, expert_map, len(codes))
        sums = rows.new_zeros((len(codes) + 1, rows.shape[2])).index_put_((own,), rows.flatten(0, 1), accumulate=True)
        for_bias = backend.pack_bias(which, sums[:-1])
    return for_x, for_weights, for_bias


def _empty(gradient: Tensor, x: Tensor | None, ids: Tensor, *others: Any) -> tuple[Tensor, Tensor, Tensor]:
    bias, key, which, trains_bias = others[4:]
    inputs = packed_experts.backend_of(key).layout.grid(which).inputs
    for_x = gradient.new_empty((ids.shape[0], inputs) if which == "up" else (*ids.shape, inputs))
    for_weights = gradient.new_empty(0 if x is None else ids.shape, dtype=torch.float32)
    return for_x, for_weights, for_weights.new_empty(bias.shape if trains_bias else 0)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    """Only the gradient of the router's weights depends on the input."""
    x, ids, weights, *others, ctx.key, ctx.which = inputs
    ctx.save_for_backward(x if weights is not None and weights.requires_grad else None, ids, weights, *others)


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    x, _, weights, *_, bias = saved = ctx.saved_tensors
    trains_bias = bias is not None and ctx.needs_input_grad[6]
    is_seen = is_observed(gradient) or torch.is_grad_enabled()
    gradients: Any = torch.ops.fp8linear.expert_linear_backward if is_seen else _gradients
    for_x, for_weights, for_bias = gradients(gradient, *saved, ctx.key, ctx.which, trains_bias)
    for_weights = None if x is None else for_weights.to(weights.dtype)
    return for_x, None, for_weights, None, None, None, for_bias if trains_bias else None, None, None


def _refuse_second_order(*_: Any) -> NoReturn:
    raise Error("quantized experts have no second derivatives; leave them unquantized, with `ignore`")


define(
    "expert_linear_backward(Tensor gradient, Tensor? x, Tensor ids, Tensor? weights, Tensor? expert_map, "
    f"{WEIGHT}, str which, bool trains_bias) -> (Tensor, Tensor, Tensor)",
    _gradients,
    _empty,
)
torch.library.register_autograd("fp8linear::expert_linear_backward", _refuse_second_order, lib=LIBRARY)
project_with_gradient = with_gradient("expert_linear", run_expert_linear, _save, _backward)
