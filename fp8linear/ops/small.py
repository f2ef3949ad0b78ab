"""The operators of a small layer that stays in 16 bits, such as a router.

    torch.ops.fp8linear.small_linear(x, weight, bias, dtype)
    torch.ops.fp8linear.norm_small_linear(x, residual, gains, epsilon, weight, bias, dtype, gain_offset=0.0)

The product has `dtype`, which is that of `x` or FP32. `norm_small_linear` multiplies the RMS norm of `x + residual`,
whose gains are `gains + gain_offset`, and returns the product, the norm and the sum. Neither has a gradient.
"""

from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import Tensor

from ..cuda.device import capability_of
from ..cuda.targets import Target
from ..errors import Error
from ..kernels.problem import Norm
from ..kernels.quantizer import contiguous_and_aligned
from ..kernels.small import MOST_COLUMNS, MOST_ROWS, SmallGemm
from ..paths import self_check
from ..paths.self_check.small import SmallProblem
from .dequantize import target_of
from .library import define


def is_small(weight: Tensor) -> bool:
    """Whether the operators take a weight of this shape and type."""
    if weight.dim() != 2 or weight.dtype not in (torch.bfloat16, torch.float16):
        return False
    n, k = weight.shape
    return 0 < n <= MOST_ROWS and 0 < k <= MOST_COLUMNS and k % 8 == 0


def mma_target(device: torch.device, what: str) -> Target:
    """For kernels on the 16-bit `mma.sync` that join the chain of dependent launches."""
    capability, target = capability_of(device), target_of(device)
    if not capability or not target or capability < (8, 0):
        raise Error(f"the kernels for {what} need an NVIDIA GPU from Ampere on, not {device}; use nn.Linear")
    return replace(target, dependent=capability >= (9, 0))


@cache
def bind(
    device: torch.device, dtype: torch.dtype, out: torch.dtype, n: int, k: int, norms: bool, beside: bool = False
) -> SmallGemm:
    """With its kernels compiled."""
    return SmallGemm(mma_target(device, "small layers"), dtype, out, n, k, norms, beside)


def prepare(weight: Tensor, dtype: torch.dtype, norms: bool, device: torch.device | None = None) -> bool:
    """Compile what such a layer needs on `device`, by default the weight's. False if that fails its self-check."""
    device = device or weight.device
    return _passes(bind(device, weight.dtype, dtype, *weight.shape, norms), device)


@cache
def _passes(gemm: SmallGemm, device: torch.device) -> bool:
    return self_check.passes(lambda: SmallProblem(gemm, device), gemm)


def _check(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
    residual: Tensor | None = None,
    gains: Tensor | None = None,
) -> None:
    if not is_small(weight):
        raise Error(
            f"the weight is {tuple(weight.shape)} {weight.dtype}; pass 16 bits, at most {MOST_ROWS} rows, and a "
            f"multiple of 8 columns up to {MOST_COLUMNS}"
        )
    n, k = weight.shape
    tokens = *x.shape[:-1], k
    given = ("input", x, tokens), ("bias", bias, (n,)), ("residual", residual, tokens), ("norm's weight", gains, (k,))
    for name, tensor, shape in given:
        if tensor is not None and (tensor.shape, tensor.dtype, tensor.device) != (shape, weight.dtype, weight.device):
            raise Error(
                f"the {name} is {tuple(tensor.shape)} {tensor.dtype} on {tensor.device}; "
                f"pass {shape} {weight.dtype} on {weight.device}"
            )
    if dtype not in (x.dtype, torch.float32):
        raise Error(f"a small layer cannot give {dtype}; ask for {x.dtype} or torch.float32")


def _empty_product(x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    return x.new_empty((*x.shape[:-1], len(weight)), dtype=dtype)


def _run(x: Tensor, norm: Norm | None, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, beside: bool) -> Tensor:
    if not x.numel():
        return _empty_product(x, weight, bias, dtype)
    gemm = bind(x.device, x.dtype, dtype, *weight.shape, norm is not None, beside)
    x, weight = map(contiguous_and_aligned, (x, weight))
    return gemm(x, norm, weight, None if bias is None else bias.contiguous())


def run_small_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, beside: bool = False
) -> Tensor:
    """The body of `small_linear`. `SmallGemm` explains `beside`."""
    _check(x, weight, bias, dtype)
    return _run(x, None, weight, bias, dtype, beside)


def run_norm_small_linear(
    x: Tensor,
    residual: Tensor,
    gains: Tensor,
    epsilon: float,
    weight: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
    gain_offset: float = 0.0,
    beside: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    """The body of `norm_small_linear`."""
    _check(x, weight, bias, dtype, residual, gains)
    normed, total = x.new_empty(x.shape), x.new_empty(x.shape)
    residual, gains = map(contiguous_and_aligned, (residual, gains))
    norm = Norm(residual, total, gains, epsilon, gain_offset, normed)
    return _run(x, norm, weight, bias, dtype, beside), normed, total


def _fake_with_norm(x: Tensor, *others: Any) -> tuple[Tensor, Tensor, Tensor]:
    return _empty_product(x, *others[3:6]), x.new_empty(x.shape), x.new_empty(x.shape)


_LAYER = "Tensor weight, Tensor? bias, ScalarType dtype"
define(f"small_linear(Tensor x, {_LAYER}) -> Tensor", run_small_linear, _empty_product)
define(
    f"norm_small_linear(Tensor x, Tensor residual, Tensor gains, float epsilon, {_LAYER}, float gain_offset=0.0)"
    " -> (Tensor, Tensor, Tensor)",
    run_norm_small_linear,
    _fake_with_norm,
)
