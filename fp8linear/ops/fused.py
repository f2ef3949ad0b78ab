"""Operators that run a layer together with the step before it, which then costs no pass over memory of its own.

    torch.ops.fp8linear.gate_linear(x, codes, scales, bias, layout)
    torch.ops.fp8linear.norm_linear(x, residual, gains, epsilon, codes, scales, bias, layout)

The first takes 2K columns, and multiplies `silu(x[..., :K]) * x[..., K:]`. The second multiplies the RMS norm of
`x + residual`, and also returns that sum. Both steps are done in FP32. Neither operator has a gradient.
"""

import torch
from torch import Tensor

from ..errors import Error
from ..kernels.problem import Fused, Norm, parse_layout
from ..kernels.quantizer import WIDEST_NORM
from ..paths import PATHS
from . import packed
from .library import WEIGHT, define
from .linear import check_operands, empty_product


def can_fuse(step: Fused, key: str, dtype: torch.dtype) -> bool:
    """Whether the operator for `step` takes a weight with this layout and inputs of this type."""
    layout = parse_layout(key)
    fits = step != "norm" or layout.k <= WIDEST_NORM
    return dtype in (torch.bfloat16, torch.float16) and fits and PATHS[layout.path].fuses(layout)


def _gate_linear(x: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None, key: str) -> Tensor:
    return _run(x, None, codes, scales, bias, key)


def _norm_linear(
    x: Tensor,
    residual: Tensor,
    gains: Tensor,
    epsilon: float,
    codes: Tensor,
    scales: Tensor,
    bias: Tensor | None,
    key: str,
) -> tuple[Tensor, Tensor]:
    for name, tensor, shape in (("residual", residual, x.shape), ("gains", gains, x.shape[-1:])):
        if (tensor.shape, tensor.dtype, tensor.device) != (shape, x.dtype, x.device):
            raise Error(
                f"`{name}` is {tuple(tensor.shape)} {tensor.dtype} on {tensor.device}; "
                f"pass {tuple(shape)} {x.dtype} on {x.device}"
            )
    norm = Norm(_dense(residual), x.new_empty(x.shape), _dense(gains), epsilon)
    return _run(x, norm, codes, scales, bias, key), norm.sum


def _run(x: Tensor, norm: Norm | None, codes: Tensor, scales: Tensor, bias: Tensor | None, key: str) -> Tensor:
    layout, dtype = parse_layout(key), x.dtype
    step: Fused = "norm" if norm else "gate"
    if not can_fuse(step, key, dtype):
        raise Error(f"no kernel fuses a {step} of {dtype} into the layout {key}; compute it first, then call `linear`")
    check_operands(x, codes, bias, layout, layout.k if norm else 2 * layout.k)
    gemm = packed.bind(key, x.device, dtype, dtype, None if bias is None else bias.dtype, False, fused=step)
    gemm.prepare()  # in an engine the first call is the warm-up, so no request waits for the compiler
    out = empty_product(x, key, dtype)
    if out.numel():
        gemm.linear_fused(_dense(x), norm, codes, scales, bias, out)
    return out


def _dense(tensor: Tensor) -> Tensor:
    if tensor.is_contiguous() and tensor.data_ptr() % 16 == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


define(
    f"gate_linear(Tensor x, {WEIGHT}) -> Tensor",
    _gate_linear,
    lambda x, *weight: empty_product(x, weight[-1], x.dtype),
)
define(
    f"norm_linear(Tensor x, Tensor residual, Tensor gains, float epsilon, {WEIGHT}) -> (Tensor, Tensor)",
    _norm_linear,
    lambda x, *others: (empty_product(x, others[-1], x.dtype), x.new_empty(x.shape)),
)
