"""The operators of a linear layer.

A packed weight is two tensors and a `Layout.key`. The operators choose a kernel for the number of tokens inside,
so one traced graph serves every batch.

    torch.ops.fp8linear.linear(x, codes, scales, bias, layout)
    torch.ops.fp8linear.linear_quantized(x_codes, x_scales, codes, scales, bias, layout, out_dtype)
    torch.ops.fp8linear.linear_quantized_into(x_codes, x_scales, codes, scales, bias, layout, out, accumulate)

`x_scales` has a row for each token, or for each 128, and a column for each K block. It may also be M×1, with one scale
for each token, and against MXFP8 weights it may be MXFP8's bytes.
With `x_scales=None`, the last operator takes plain values, and treats them as the first does.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..errors import Error
from ..kernels.layout import Layout, parse_layout
from ..paths import PATHS
from ..quant.quantized import Quantized
from ..quant.schemes import BLOCK_K, CHANNEL, MXFP8, SCHEMES, Scheme, check_float
from . import packed
from .library import WEIGHT, define

_MOST_SHAPES = 8192  # of inputs that are known to fit their layers, over all layers

_Facts = tuple[torch.Size, torch.dtype, torch.device]


def check_operands(x: Tensor, codes: Tensor, bias: Tensor | None, layout: Layout, width: int) -> None:
    of_bias = None if bias is None else (bias.shape, bias.dtype, bias.device)
    _check_facts(x.shape, x.device, codes.device, of_bias, layout.n, width)


def _check_facts(
    shape: torch.Size, x_device: torch.device, device: torch.device, bias: _Facts | None, n: int, width: int
) -> None:
    if not shape or shape[-1] != width:
        raise Error(f"the input has shape {tuple(shape)}; its last dimension must be {width}")
    if x_device != device:
        raise Error(f"the input is on {x_device} and the weight on {device}; move one of them with .to()")
    if bias and (bias[0] != (n,) or bias[2] != device):
        raise Error(f"the bias is {tuple(bias[0])} on {bias[2]}; pass {n} values on {device}")


def check_input_scheme(given: Scheme, weights: Scheme) -> None:
    if given.name not in (weights.activations, weights.name):
        raise Error(f"the input is {given.name}; {weights.name} weights need it quantized as {weights.activations}")


def takes_plain_input(path: str, scheme: Scheme) -> bool:
    """Whether the path does something else with a layer's input than to quantize it in blocks of 1×128."""
    return PATHS[path].token_scheme(scheme) != SCHEMES[scheme.activations]


def takes_mx_input(path: str) -> bool:
    """Whether the path can multiply MXFP8 tokens as they are."""
    return not PATHS[path].has_kernels or takes_plain_input(path, MXFP8)


def run_linear(x: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None, key: str) -> Tensor:
    """The body of the operator `linear`. Calling it directly skips the dispatcher, and with it autograd and tracing."""
    of_bias = None if bias is None else (bias.shape, bias.dtype, bias.device)
    multiply, shape = bind_call(key, x.shape, x.dtype, x.device, codes.device, of_bias)
    multiply(x, codes, scales, bias, out := x.new_empty(*shape))
    return out


@lru_cache(_MOST_SHAPES)
def bind_call(
    key: str, shape: torch.Size, dtype: torch.dtype, x_device: torch.device, device: torch.device, bias: _Facts | None
) -> tuple[Callable[..., None], tuple[int, ...]]:
    """Check such operands once. Returns what multiplies them, as `Gemm.linear` does, and the result's shape."""
    gemm = packed.bind(key, device, dtype, dtype, bias[1] if bias else None, False)
    layout = gemm.layout
    _check_facts(shape, x_device, device, bias, layout.n, layout.inputs)

    def with_margins(x: Tensor, *others: Any) -> None:
        if x.numel():
            gemm.linear(pad(x, layout.margins), *others)

    is_direct = layout.inputs == layout.k and 0 not in shape
    return gemm.linear if is_direct else with_margins, (*shape[:-1], layout.n)


def _as_tokens(codes: Tensor, scales: Tensor, layout: Layout) -> Quantized:
    """Quantized tokens, in blocks that the kernels for this weight take. The scales' shape and type tell their own."""
    rotated = layout.scheme.rotated and codes.dtype == torch.int8
    if scales.dtype == MXFP8.scale_dtype:
        return Quantized(codes, scales, MXFP8.block, layout.offset, rotated)
    if scales.shape == (len(codes), 1) and layout.offset + layout.k > BLOCK_K:
        tokens = Quantized(codes, scales, CHANNEL, 0, rotated)
        return tokens if layout.takes_token_scales else tokens.per_k_block(layout.offset)
    height = 1 if scales.shape[:1] == codes.shape[:1] else BLOCK_K
    return Quantized(codes, scales, (height, BLOCK_K), layout.offset, rotated)


def run_linear_into(
    x_codes: Tensor,
    x_scales: Tensor | None,
    codes: Tensor,
    scales: Tensor,
    bias: Tensor | None,
    key: str,
    out: Tensor,
    accumulate: bool,
) -> None:
    layout = parse_layout(key)
    check_operands(x_codes, codes, bias, layout, layout.k)
    x: Quantized | Tensor = x_codes
    if x_scales is None:
        check_float(x_codes.dtype, "an input without scales")
        if x_codes.dim() != 2:
            raise Error(f"the input has shape {tuple(x_codes.shape)}; pass a matrix")
    else:
        x = _as_tokens(x_codes, x_scales, layout)
        check_input_scheme(x.scheme, layout.scheme)
        if x.scheme == MXFP8 and not takes_mx_input(layout.path):
            raise Error(f"the path {layout.path!r} cannot multiply an mxfp8 input exactly; use the path 'weight-only'")
        if x.scheme == MXFP8 and PATHS[layout.path].has_kernels:
            x = x_codes = x.dequantize(torch.bfloat16)  # which holds the values; quantizing them again changes none
    shape = (x.shape[0], layout.n)
    if out.shape != shape or out.device != x.device:
        raise Error(f"out is {tuple(out.shape)} on {out.device}; pass a tensor of shape {shape} on {x.device}")
    if accumulate and out.dtype != torch.float32:
        raise Error(f"out has dtype {out.dtype}; accumulating needs a torch.float32 out")
    scale_rows, per_token = (x.block[0], x.block == CHANNEL) if isinstance(x, Quantized) else (1, False)
    bias_dtype = None if bias is None else bias.dtype
    gemm = packed.bind(key, x.device, x_codes.dtype, out.dtype, bias_dtype, accumulate, scale_rows, None, per_token)
    if out.numel():
        memory = out.untyped_storage().data_ptr()  # a kernel's blocks read their operands while others write
        is_read = any(each is not None and each.untyped_storage().data_ptr() == memory for each in (x_codes, bias))
        dense = out.clone(memory_format=torch.contiguous_format) if is_read else out.contiguous()
        if isinstance(x, Quantized):
            gemm.linear_quantized(x, codes, scales, bias, dense)
        else:
            gemm.linear(x, codes, scales, bias, dense)
        if dense is not out:
            out.copy_(dense)
        torch.autograd.graph.increment_version(out)  # autograd cannot see a kernel's write


def run_linear_quantized(
    x_codes: Tensor, x_scales: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None, key: str, dtype: torch.dtype
) -> Tensor:
    out = empty_product(x_codes, key, dtype)
    run_linear_into(x_codes, x_scales, codes, scales, bias, key, out, False)
    return out


def empty_product(x: Tensor, key: str, dtype: torch.dtype) -> Tensor:
    return x.new_empty((*x.shape[:-1], parse_layout(key).n), dtype=dtype)


def _fake_linear(x: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None, key: str) -> Tensor:
    layout = parse_layout(key)
    check_operands(x, codes, bias, layout, layout.inputs)
    return empty_product(x, key, x.dtype)


define(f"linear(Tensor x, {WEIGHT}) -> Tensor", run_linear, _fake_linear)
define(
    f"linear_quantized(Tensor x_codes, Tensor x_scales, {WEIGHT}, ScalarType out_dtype) -> Tensor",
    run_linear_quantized,
    lambda x_codes, x_scales, codes, scales, bias, key, dtype: empty_product(x_codes, key, dtype),
)
define(
    f"linear_quantized_into(Tensor x_codes, Tensor? x_scales, {WEIGHT}, Tensor(a!) out, bool accumulate) -> ()",
    run_linear_into,
    lambda *arguments: None,
)
