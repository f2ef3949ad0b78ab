"""The torch operators, and the packing of the weights that they take.

A packed weight is two tensors and a `Layout.key`. The operators choose a kernel for the number of tokens inside,
so one traced graph serves every batch.

    torch.ops.fp8linear.linear(x, codes, scales, bias, layout)
    torch.ops.fp8linear.linear_quantized(x_codes, x_scales, codes, scales, bias, layout, out_dtype)
    torch.ops.fp8linear.linear_quantized_into(x_codes, x_scales, codes, scales, bias, layout, out, accumulate)

`x_scales` has a row for each token, or for each 128; against MXFP8 weights it may also be MXFP8's bytes.
Where a layer would not quantize its input in 1×128, the last operator also takes plain values with `x_scales=None`.
"""

import warnings
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .cuda.device import capability_of
from .errors import Error, SlowPathWarning
from .paths import PATHS, Layout, Product, Signature, parse_layout, select_path
from .paths.base import Fused
from .quantized import Quantized
from .schemes import GROUP, MXFP8, SCHEMES, Scheme, check_float


class Packed(NamedTuple):
    """A weight arranged for one path. Only that path can read the tensors."""

    codes: Tensor  # uint8
    scales: Tensor
    layout: Layout


def pack(weight: Quantized, *, path: str = "auto", batch_invariant: bool = False, exact: bool = False) -> Packed:
    """Choose the path for the weight's device, and arrange the weight for it.

    Unless `exact`, a path may re-encode the weight for its tensor cores: the layout tells what it then is.
    """
    scheme = weight.scheme
    if weight.block not in scheme.blocks:
        raise Error(
            f"{scheme.name} multiplies blocks of {scheme.blocks}, not {weight.block}; quantize with one of them"
        )
    if 0 in weight.shape:
        raise Error(f"the weight has shape {tuple(weight.shape)}; N and K must be at least 1")
    selection = select_path(scheme, device=weight.device, path="reference" if weight.codes.is_meta else path)
    if weight.codes.is_cuda and selection.name == "reference" and not (selection.forced or selection.checks):
        message = f"{scheme.name} runs in plain PyTorch on this GPU, which is slow ({selection.reason})"
        warnings.warn(message, SlowPathWarning, stacklevel=1)
    chosen = PATHS[selection.name]
    if not exact:
        weight = chosen.adapt(weight)
    elif chosen.folds(scheme):
        raise Error(f"the path {chosen.name!r} cannot multiply {scheme.name} exactly; use the path 'weight-only'")
    n, k = weight.codes.shape
    layout = Layout(chosen.name, weight.scheme, n, k, weight.block, weight.offset, batch_invariant, weight.margins)
    return Packed(*chosen.pack(replace(weight, margins=(0, 0))), layout)


def unpack(codes: Tensor, scales: Tensor, layout: Layout) -> Quantized:
    """The weight as a checkpoint holds it."""
    weight = PATHS[layout.path].unpack(layout, codes, scales)
    return replace(weight, rotated=layout.scheme.rotated, margins=layout.margins)


def prepare(
    layout: Layout,
    device: torch.device,
    dtype: torch.dtype,
    bias_dtype: torch.dtype | None = None,
    *,
    quantized_input: bool = False,
) -> None:
    """Compile now all that `linear` (or `linear_quantized`) needs to return `dtype` for any number of tokens."""
    source = SCHEMES[layout.scheme.activations].code_dtype if quantized_input else dtype
    bind(layout.key, device, source, dtype, bias_dtype, False).prepare()


@cache
def bind(
    key: str,
    device: torch.device,
    source: torch.dtype,
    output: torch.dtype,
    bias: torch.dtype | None,
    accumulate: bool,
    scale_rows: int = 1,
    fused: Fused = None,
) -> Product:
    """The product for a packed weight's key and the fields of a `Signature`."""
    layout = parse_layout(key)
    check_float(output, "the input" if source == output else "the output")
    if bias is not None:
        check_float(bias, "the bias")
    if layout.path != "reference" and capability_of(device) is None:
        raise Error(f"weights packed for {layout.path!r} were moved to {device}; move the layer itself, with .to()")
    return PATHS[layout.path].bind(layout, Signature(source, output, bias, accumulate, scale_rows, fused), device)


def check_operands(x: Tensor, codes: Tensor, bias: Tensor | None, layout: Layout, width: int) -> None:
    if x.dim() == 0 or x.shape[-1] != width:
        raise Error(f"the input has shape {tuple(x.shape)}; its last dimension must be {width}")
    device = codes.device
    if x.device != device:
        raise Error(f"the input is on {x.device} and the weight on {device}; move one of them with .to()")
    if bias is not None and (bias.shape != (layout.n,) or bias.device != device):
        raise Error(f"the bias is {tuple(bias.shape)} on {bias.device}; pass {layout.n} values on {device}")


def check_input_scheme(given: Scheme, weights: Scheme) -> None:
    if given.name not in (weights.activations, weights.name):
        raise Error(f"the input is {given.name}; {weights.name} weights need it quantized as {weights.activations}")


def takes_plain_input(path: str, scheme: Scheme) -> bool:
    """Whether the path does something else with a layer's input than to quantize it in blocks of 1×128."""
    return PATHS[path].token_scheme(scheme) != SCHEMES[scheme.activations]


def takes_mx_input(path: str) -> bool:
    """Whether the path can multiply MXFP8 tokens as they are."""
    return path == "reference" or takes_plain_input(path, MXFP8)


def run_linear(x: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None, key: str) -> Tensor:
    """The body of the operator `linear`. Calling it directly skips the dispatcher, and with it autograd and tracing."""
    layout = parse_layout(key)
    check_operands(x, codes, bias, layout, layout.inputs)
    dtype = x.dtype
    product = bind(key, x.device, dtype, dtype, None if bias is None else bias.dtype, False)
    out = x.new_empty((*x.shape[:-1], layout.n))
    if out.numel():
        if layout.inputs != layout.k:
            x = torch.nn.functional.pad(x, layout.margins)
        product.linear(x, codes, scales, bias, out)
    return out


def _linear_quantized_into(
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
        if not takes_plain_input(layout.path, layout.scheme) or x_codes.dim() != 2:
            raise Error(f"the input has no scales; on the path {layout.path!r}, pass a quantized matrix")
    else:
        rotated = layout.scheme.rotated and x_codes.dtype == torch.int8
        height = 1 if x_scales.shape[:1] == x_codes.shape[:1] else GROUP
        block = MXFP8.block if x_scales.dtype == MXFP8.scale_dtype else (height, GROUP)
        x = Quantized(x_codes, x_scales, block, layout.offset, rotated)
        check_input_scheme(x.scheme, layout.scheme)
        if x.scheme == MXFP8 and not takes_mx_input(layout.path):
            raise Error(f"the path {layout.path!r} cannot multiply an mxfp8 input exactly; use the path 'weight-only'")
        if x.scheme == MXFP8 and layout.path != "reference":
            x = x_codes = x.dequantize(torch.bfloat16)  # which holds the values; quantizing them again changes none
    shape = (x.shape[0], layout.n)
    if out.shape != shape or out.device != x.device:
        raise Error(f"out is {tuple(out.shape)} on {out.device}; pass a tensor of shape {shape} on {x.device}")
    if accumulate and out.dtype != torch.float32:
        raise Error(f"out has dtype {out.dtype}; accumulating needs a torch.float32 out")
    scale_rows = x.block[0] if isinstance(x, Quantized) else 1
    bias_dtype = None if bias is None else bias.dtype
    product = bind(key, x.device, x_codes.dtype, out.dtype, bias_dtype, accumulate, scale_rows)
    if out.numel():
        dense = out.contiguous()
        if isinstance(x, Quantized):
            product.linear_quantized(x, codes, scales, bias, dense)
        else:
            product.linear(x, codes, scales, bias, dense)
        if dense is not out:
            out.copy_(dense)


def _linear_quantized(
    x_codes: Tensor, x_scales: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None, key: str, dtype: torch.dtype
) -> Tensor:
    out = empty_product(x_codes, key, dtype)
    _linear_quantized_into(x_codes, x_scales, codes, scales, bias, key, out, False)
    return out


def _dequantize(codes: Tensor, scales: Tensor, key: str, dtype: torch.dtype) -> Tensor:
    return unpack(codes, scales, parse_layout(key)).dequantize(dtype)


def empty_product(x: Tensor, key: str, dtype: torch.dtype) -> Tensor:
    return x.new_empty((*x.shape[:-1], parse_layout(key).n), dtype=dtype)


def _fake_linear(x: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None, key: str) -> Tensor:
    layout = parse_layout(key)
    check_operands(x, codes, bias, layout, layout.inputs)
    return empty_product(x, key, x.dtype)


def _empty_weight(codes: Tensor, scales: Tensor, key: str, dtype: torch.dtype) -> Tensor:
    layout = parse_layout(key)
    return codes.new_empty((layout.n, layout.inputs), dtype=dtype)


def _save_for_backward(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, codes, scales, bias, ctx.key = inputs
    ctx.bias_dtype = None if bias is None else bias.dtype
    ctx.save_for_backward(codes, scales)


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    """Straight through the quantization of the input. The weight is frozen."""
    x_gradient = bias_gradient = None
    if ctx.needs_input_grad[0]:
        x_gradient = gradient @ torch.ops.fp8linear.dequantize(*ctx.saved_tensors, ctx.key, gradient.dtype)
    if ctx.bias_dtype is not None and ctx.needs_input_grad[3]:
        bias_gradient = gradient.reshape(-1, gradient.shape[-1]).sum(0, dtype=torch.float32).to(ctx.bias_dtype)
    return x_gradient, None, None, bias_gradient, None


_library = torch.library.Library("fp8linear", "DEF")


def define(schema: str, body: Any, fake: Any) -> None:
    name = _library.define(schema)
    _library.impl(name, body, "CompositeExplicitAutograd")
    torch.library.register_fake(f"fp8linear::{name}", fake, lib=_library)


WEIGHT = "Tensor codes, Tensor scales, Tensor? bias, str layout"
define(f"linear(Tensor x, {WEIGHT}) -> Tensor", run_linear, _fake_linear)
define(
    f"linear_quantized(Tensor x_codes, Tensor x_scales, {WEIGHT}, ScalarType out_dtype) -> Tensor",
    _linear_quantized,
    lambda x_codes, x_scales, codes, scales, bias, key, dtype: empty_product(x_codes, key, dtype),
)
define(
    f"linear_quantized_into(Tensor x_codes, Tensor? x_scales, {WEIGHT}, Tensor(a!) out, bool accumulate) -> ()",
    _linear_quantized_into,
    lambda *arguments: None,
)
define("dequantize(Tensor codes, Tensor scales, str layout, ScalarType dtype) -> Tensor", _dequantize, _empty_weight)
torch.library.register_autograd("fp8linear::linear", _backward, setup_context=_save_for_backward, lib=_library)
