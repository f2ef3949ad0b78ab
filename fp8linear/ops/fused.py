"""Operators that run a layer together with the steps around it, which then cost no pass over memory of their own.

    torch.ops.fp8linear.gate_linear(x, codes, scales, bias, layout)
    torch.ops.fp8linear.norm_linear(x, residual, gains, epsilon, codes, scales, bias, layout, gain_offset=0.0)
    torch.ops.fp8linear.mlp(x, *gate_up, *down)
    torch.ops.fp8linear.norm_mlp(x, residual, gains, epsilon, *gate_up, *down, gain_offset=0.0)

`gate_linear` takes 2K columns, and multiplies `silu(x[..., :K]) * x[..., K:]`. `norm_linear` multiplies the RMS norm
of `x + residual`, whose gains are `gains + gain_offset`, and also returns that sum. `mlp` is `linear` and then
`gate_linear`, each with its codes, scales, bias and layout, and `norm_mlp` starts with `norm_linear`. The steps are
done in FP32. No operator here has a gradient.
"""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from ..errors import Error
from ..kernels.layout import parse_layout
from ..kernels.problem import Fused, Gemm, Norm
from ..kernels.quantizer import WIDEST_NORM
from ..paths import PATHS
from . import packed
from .library import WEIGHT, define
from .linear import check_operands, empty_product, run_linear, run_linear_quantized


def can_fuse(step: Fused, key: str, dtype: torch.dtype) -> bool:
    """Whether the operator for `step` takes a weight with this layout and inputs of this type."""
    layout = parse_layout(key)
    fits = step != "norm" or layout.k <= WIDEST_NORM
    return dtype in (torch.bfloat16, torch.float16) and fits and PATHS[layout.path].fuses(layout)


def can_fuse_mlp(up_key: str, down_key: str, dtype: torch.dtype) -> bool:
    """Whether `mlp` takes these layouts. `norm_mlp` also needs the first to fuse a norm."""
    return parse_layout(up_key).n == 2 * parse_layout(down_key).k and can_fuse("gate", down_key, dtype)


def _gate_linear(x: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None, key: str) -> Tensor:
    return _run(x, None, codes, scales, bias, key)


def run_norm_linear(
    x: Tensor,
    residual: Tensor,
    gains: Tensor,
    epsilon: float,
    codes: Tensor,
    scales: Tensor,
    bias: Tensor | None,
    key: str,
    gain_offset: float = 0.0,
    normed: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The body of `norm_linear`. It also writes the norm to `normed`, a new contiguous tensor like `x`, if given."""
    norm = _norm(x, residual, gains, epsilon, gain_offset)._replace(normed=normed)
    return _run(x, norm, codes, scales, bias, key), norm.sum


def _mlp(x: Tensor, *weights: Any) -> Tensor:
    return _run_mlp(x, None, weights[:4], weights[4:])


def _norm_mlp(x: Tensor, residual: Tensor, gains: Tensor, epsilon: float, *others: Any) -> tuple[Tensor, Tensor]:
    norm = _norm(x, residual, gains, epsilon, *others[8:])
    return _run_mlp(x, norm, others[:4], others[4:8]), norm.sum


def _norm(x: Tensor, residual: Tensor, gains: Tensor, epsilon: float, gain_offset: float = 0.0) -> Norm:
    for name, tensor, shape in (("residual", residual, x.shape), ("gains", gains, x.shape[-1:])):
        if (tensor.shape, tensor.dtype, tensor.device) != (shape, x.dtype, x.device):
            raise Error(
                f"`{name}` is {tuple(tensor.shape)} {tensor.dtype} on {tensor.device}; "
                f"pass {tuple(shape)} {x.dtype} on {x.device}"
            )
    return Norm(_dense(residual), x.new_empty(x.shape), _dense(gains), epsilon, gain_offset)


def _check(x: Tensor, step: Fused, codes: Tensor, bias: Tensor | None, key: str) -> None:
    layout, dtype = parse_layout(key), x.dtype
    if step and not can_fuse(step, key, dtype):
        raise Error(f"no kernel fuses a {step} of {dtype} into the layout {key}; compute it first, then call `linear`")
    check_operands(x, codes, bias, layout, 2 * layout.k if step == "gate" else layout.inputs)


def _run(x: Tensor, norm: Norm | None, codes: Tensor, scales: Tensor, bias: Tensor | None, key: str) -> Tensor:
    step: Fused = "norm" if norm else "gate"
    _check(x, step, codes, bias, key)
    types, keeps_norm = (x.dtype, x.dtype, None if bias is None else bias.dtype), bool(norm and norm.normed is not None)
    gemm = packed.bind(key, x.device, *types, False, fused=step, keeps_norm=keeps_norm)
    gemm.prepare()  # in an engine the first call is the warm-up, so no request waits for the compiler
    out = empty_product(x, key, x.dtype)
    if out.numel():
        gemm.linear_fused(_dense(x), norm, codes, scales, bias, out)
    return out


def _run_mlp(x: Tensor, norm: Norm | None, up: tuple[Any, ...], down: tuple[Any, ...]) -> Tensor:
    step: Fused = "norm" if norm else None
    _check(x, step, up[0], *up[2:])
    biases = (None if weight[2] is None else weight[2].dtype for weight in (up, down))
    gemm = bind_mlp(up[3], down[3], x.device, x.dtype, step, *biases)
    inner = gemm.swiglu(_dense(x).view(-1, x.shape[-1]), norm, *up[:3]) if gemm and x.numel() else None
    if inner is None:
        return _run(_run(x, norm, *up) if norm else run_linear(x, *up), None, *down)
    if isinstance(inner, Tensor):
        out = run_linear(inner, *down)
    else:
        codes, scales, bias, key = down
        out = run_linear_quantized(inner.codes, inner.scales, codes, scales, bias, key, x.dtype)
    return out.view(*x.shape[:-1], -1)


@cache
def bind_mlp(
    up_key: str,
    down_key: str,
    device: torch.device,
    dtype: torch.dtype,
    step: Fused,
    up_bias: torch.dtype | None,
    down_bias: torch.dtype | None,
) -> Gemm | None:
    """Compiles every way that some number of tokens takes, and returns the GEMM that does SwiGLU, if there is one."""
    if not can_fuse_mlp(up_key, down_key, dtype):
        raise Error(f"no kernel joins the layouts {up_key} and {down_key} by SwiGLU; call `linear` for each")
    up, down = parse_layout(up_key), parse_layout(down_key)
    # An epilogue writes codes of its own GEMM's type, and rotates none.
    tokens = PATHS[down.path].token_scheme(down.scheme)
    codes_out = tokens is not None and tokens.name == up.scheme.activations and not tokens.rotated
    gemm = packed.bind(up_key, device, dtype, dtype, up_bias, False, fused=step, codes_out=codes_out)
    gemm.prepare()
    packed.bind(down_key, device, dtype, dtype, down_bias, False, fused="gate").prepare()
    if gemm.with_swiglu is None or down.batch_invariant or up.inputs != up.k:
        return None
    gemm.with_swiglu.prepare()
    for quantized_input in {False, codes_out}:
        packed.prepare(down, device, dtype, down_bias, quantized_input=quantized_input)
    return gemm


def _dense(tensor: Tensor) -> Tensor:
    if tensor.is_contiguous() and tensor.data_ptr() % 16 == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


_NORM = "Tensor x, Tensor residual, Tensor gains, float epsilon"
_MLP = f"Tensor up_codes, Tensor up_scales, Tensor? up_bias, str up_layout, {WEIGHT}"

define(
    f"gate_linear(Tensor x, {WEIGHT}) -> Tensor",
    _gate_linear,
    lambda x, *weight: empty_product(x, weight[-1], x.dtype),
)
define(
    f"norm_linear({_NORM}, {WEIGHT}, float gain_offset=0.0) -> (Tensor, Tensor)",
    run_norm_linear,
    lambda x, *others: (empty_product(x, others[6], x.dtype), x.new_empty(x.shape)),
)
define(f"mlp(Tensor x, {_MLP}) -> Tensor", _mlp, lambda x, *weights: empty_product(x, weights[-1], x.dtype))
define(
    f"norm_mlp({_NORM}, {_MLP}, float gain_offset=0.0) -> (Tensor, Tensor)",
    _norm_mlp,
    lambda x, *others: (empty_product(x, others[10], x.dtype), x.new_empty(x.shape)),
)
