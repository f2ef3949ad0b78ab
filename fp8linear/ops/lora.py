"""The operator of a linear layer with low-rank adapters (LoRA), of which each token has its own or none.

    torch.ops.fp8linear.lora_linear(x, codes, scales, bias, layout, a, b, order, starts, adapters, is_idle)

`Adapters` and `Assignment` in kernels/lora.py explain the tensors after the weight. `is_idle` is a flag on the CPU,
which says that no token has an adapter. As a tensor it is no constant of a traced graph. The operator has no gradient.
"""

from collections.abc import Sequence
from functools import cache, lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from ..errors import Error
from ..kernels.arguments import MOST_PARTS
from ..kernels.gemm import MOST_PLANS
from ..kernels.layout import parse_layout
from ..kernels.lora import MOST_RANK, Adapters, Assignment, LoraKernels, Shape
from ..kernels.quantizer import contiguous_and_aligned
from ..paths import self_check
from ..paths.self_check.lora import LoraProblem
from .library import WEIGHT, define
from .linear import check_operands, empty_product, run_linear
from .small import mma_target

_Facts = tuple[tuple[torch.Size, torch.dtype, torch.device], ...]


def _facts(*tensors: Tensor) -> _Facts:
    return tuple((each.shape, each.dtype, each.device) for each in tensors)


def _shape_of(key: str, dtype: torch.dtype, device: torch.device, a: _Facts, b: _Facts) -> Shape:
    layout = parse_layout(key)
    if dtype not in (torch.bfloat16, torch.float16) or any(each[1:] != (dtype, device) for each in (*a, *b)):
        raise Error(f"the input is {dtype} on {device}; pass it and all adapters in one 16-bit type, on one device")
    if not 0 < len(a) == len(b) <= MOST_PARTS or any(len(size) < 3 for size, *_ in (*a, *b)):
        raise Error(
            f"a has {len(a)} tensors and b {len(b)}; pass as many stacks of matrices in each, up to {MOST_PARTS}"
        )
    *leading, rank, _ = a[0][0]
    shape = Shape(layout.inputs, tuple(size[-2] for size, *_ in b), rank)
    stack = leading[0], *(1 for _ in leading[1:])
    wanted = [(*stack, rank, shape.k)] * len(a) + [(*stack, width, rank) for width in shape.widths]
    if (given := [tuple(size) for size, *_ in (*a, *b)]) != wanted or sum(shape.widths) != layout.n:
        raise Error(
            f"the adapters have the shapes {given}; pass stacks of rank × {shape.k} in a, and in b stacks of columns × "
            f"rank, with {layout.n} columns in all"
        )
    if rank > MOST_RANK or any(size % 8 or not size for size in (rank, shape.k, *shape.widths)):
        raise Error(f"the adapters have the shapes {given}; pad each matrix to multiples of 8, up to rank {MOST_RANK}")
    return shape


@cache
def bind(device: torch.device, dtype: torch.dtype, shape: Shape) -> LoraKernels:
    """With its kernels compiled."""
    return LoraKernels(mma_target(device, "adapters"), dtype, shape)


def prepare(key: str, dtype: torch.dtype, device: torch.device, adapters: Adapters) -> bool:
    """Compile what such a layer needs. False if the operator does not take it, or if that fails its self-check."""
    try:
        shape = _shape_of(key, dtype, device, _facts(*adapters.a), _facts(*adapters.b))
    except Error:
        return False
    return _passes(bind(device, dtype, shape), device)


@cache
def _passes(kernels: LoraKernels, device: torch.device) -> bool:
    return self_check.passes(lambda: LoraProblem(kernels, device), kernels)


@lru_cache(MOST_PLANS)
def _bind_call(key: str, dtype: torch.dtype, device: torch.device, a: _Facts, b: _Facts, groups: _Facts) -> LoraKernels:
    """Check such operands once."""
    shape, count = _shape_of(key, dtype, device, a, b), groups[1][0].numel()
    if not count or groups != (((count + 1,), torch.int32, device), ((count,), torch.int32, device)):
        raise Error(f"starts and adapters are {groups}; pass vectors of int32 on {device}, the first longer by one")
    return bind(device, dtype, shape)


def run_lora_linear(
    x: Tensor,
    codes: Tensor,
    scales: Tensor,
    bias: Tensor | None,
    key: str,
    a: Sequence[Tensor],
    b: Sequence[Tensor],
    order: Tensor,
    starts: Tensor,
    adapters: Tensor,
    is_idle: Tensor,
) -> Tensor:
    """The body of the operator."""
    if is_idle.item() or not x.numel():
        return run_linear(x, codes, scales, bias, key)
    kernels = _bind_call(key, x.dtype, x.device, _facts(*a), _facts(*b), _facts(starts, adapters))
    check_operands(x, codes, bias, parse_layout(key), kernels.shape.k)
    if (order.dtype, order.device) != (torch.int32, x.device) or order.numel() * kernels.shape.k < x.numel():
        raise Error(f"order is {_facts(order)[0]}; pass an int32 for each token, on {x.device}")
    x = contiguous_and_aligned(x)
    stacks = Adapters(*([contiguous_and_aligned(each) for each in half] for half in (a, b)))
    assignment = Assignment(order.contiguous(), starts.contiguous(), adapters.contiguous())
    return kernels(x, stacks, assignment, partial(run_linear, x, codes, scales, bias, key))


def _fake(x: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None, key: str, *others: Any) -> Tensor:
    return empty_product(x, key, x.dtype)


_ADAPTERS = "Tensor[] a, Tensor[] b, Tensor order, Tensor starts, Tensor adapters, Tensor is_idle"
define(f"lora_linear(Tensor x, {WEIGHT}, {_ADAPTERS}) -> Tensor", run_lora_linear, _fake)
