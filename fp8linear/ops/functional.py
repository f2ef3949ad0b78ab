"""Quantizing and multiplying tensors without a module."""

import torch
from torch.nn.functional import pad

from ..errors import Error
from ..paths import PATHS, select_path, select_quantizer
from ..quant import reference
from ..quant.grid import check_block
from ..quant.quantized import Quantized
from ..quant.schemes import (
    BLOCK_K,
    CHANNEL,
    MXFP8,
    WHOLE,
    WIDEST_TOKEN,
    Block,
    Scheme,
    block_argument,
    ceil_div,
    check_float,
    get_block,
    get_scheme,
    token_block,
)
from .linear import check_input_scheme, takes_mx_input, takes_plain_input
from .packed import pack

_ELEMENTS_AT_ONCE = 2**26  # bounds the copies that padding and transposing make


def quantize(x: torch.Tensor, scheme: str | Scheme, *, block: Block | str | None = None, offset: int = 0) -> Quantized:
    """Quantize a matrix, by default in the scheme's weight blocks; activations take `block=(1, 128)`.

    `block="channel"` gives each row one scale. `offset` says how far into its block the first column lies. A NaN or an
    infinity spoils its own block only.
    """
    scheme = get_scheme(scheme)
    check_matrix(x)
    block = scheme.block if block is None else get_block(block)
    offset = 0 if block == CHANNEL else offset
    check_block(block, offset)
    if block not in scheme.blocks and block[::-1] not in scheme.blocks:
        known = ", ".join(map(block_argument, scheme.blocks))
        raise Error(f"{scheme.name} has no block {block_argument(block)}; choose one of {known} or a transpose")
    if scheme.rotated and offset:
        raise Error(f"{scheme.name} rotates whole blocks; quantize the whole matrix, then cut it with .columns()")
    if block[0] == WHOLE or (scheme.rotated and block[0] > 1):
        return quantize(x.T, scheme, block=(block[1], block[0])).T
    by_kernel = block == (1, BLOCK_K) or (block == CHANNEL and x.shape[1] <= WIDEST_TOKEN)
    if by_kernel and x.is_cuda and x.numel():
        return PATHS[select_quantizer(scheme, x.device).name].quantize_activations(x, scheme, offset, block)
    return reference.quantize(x, scheme, block, offset)


def quantize_weight(weight: torch.Tensor, scheme: Scheme, block: Block | None = None, offset: int = 0) -> Quantized:
    """`quantize` for a layer's weight, which must be finite."""
    check_finite_weight(weight)
    return quantize(weight, scheme, block=block, offset=offset)


def quantize_stack(weights: torch.Tensor, parts: int, scheme: Scheme, block: Block | None = None) -> Quantized:
    """Quantize E×N×K weights, many experts at a time. Each of a matrix's `parts` runs of rows has blocks of its own."""
    count, n, k = weights.shape
    height = n // parts
    filler = -height % (block or scheme.block)[0]  # rows of zeros change no scale
    codes, scales = weights.new_empty(weights.shape, dtype=scheme.code_dtype), []
    step = ceil_div(_ELEMENTS_AT_ONCE, n * k)
    for values, place in zip(weights.detach().split(step), codes.split(step), strict=True):
        values = values.reshape(-1, height, k)
        rows = quantize_weight((pad(values, (0, 0, 0, filler)) if filler else values).flatten(0, 1), scheme, block)
        place.view(-1, height, k).copy_(rows.codes.unflatten(0, (len(values), -1))[:, :height])
        scales.append(rows.scales)
    stacked = torch.cat(scales).unflatten(0, (count, -1))
    return Quantized.from_checkpoint(scheme, codes, stacked, stacked=True, parts=parts, block=block)


def check_finite_weight(weight: torch.Tensor) -> None:
    check_float(weight.dtype, "the weight")
    check_dense(weight, "the weight")
    if not weight.is_meta and weight.numel() and not torch.stack(weight.detach().aminmax()).isfinite().all():
        raise Error("the weight holds NaN or infinite values; repair it, or leave this layer out with `ignore`")


def matmul(
    a: Quantized | torch.Tensor,
    b: Quantized,
    *,
    bias: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
    accumulate: bool = False,
    out_dtype: torch.dtype = torch.bfloat16,
    path: str = "auto",
    batch_invariant: bool = False,
) -> torch.Tensor:
    """`a @ b.T + bias` for `a` M×K and `b` N×K. A plain tensor `a` is treated as a layer's input would be.

    Either operand may be a transposed view (`Quantized.T`), as long as its scale blocks then run along K. The result
    goes to `out`, in its type, if given; `accumulate` adds to an FP32 `out`. `b` is packed on every call, so use a
    layer for a matrix that multiplies more than once. No path re-encodes an operand.
    """
    if not isinstance(b, Quantized):
        raise Error(f"b is a {type(b).__name__}; pass fp8linear.quantize(b, scheme)")
    selection = select_path(b.scheme, device=b.device, path=path, block=b.block if b.block in b.scheme.blocks else None)
    name, is_mx_pair = selection.name, isinstance(a, Quantized) and a.scheme == b.scheme == MXFP8
    if (PATHS[name].folds(b.scheme) or (is_mx_pair and not takes_mx_input(name))) and not selection.forced:
        path = name = "weight-only"
    if isinstance(a, Quantized):
        _check_pair(a, b)
    else:
        check_matrix(a)
        if a.shape[1] != b.shape[1]:
            raise Error(f"a is {tuple(a.shape)} and b is {tuple(b.shape)}; a @ b.T needs the same K")
        if any(b.margins):
            a = pad(a, b.margins)
        if 0 in b.shape or not takes_plain_input(name, b.scheme):
            block = token_block(b.block, len(a), a.shape[1], batch_invariant)
            a = quantize(a, b.scheme.activations, block=block, offset=b.offset)
    if out is None:
        if accumulate:
            raise Error("accumulate=True has nothing to add to; pass an FP32 `out`")
        out = torch.empty((a.shape[0], b.shape[0]), dtype=out_dtype, device=a.device)
    if isinstance(a, Quantized) and 0 in b.shape:  # nothing to pack, and the result is the bias at most
        product = reference.matmul(a, b, bias)
        return out.add_(product) if accumulate else out.copy_(product)
    tokens = (a.codes, (a if a.block[0] == BLOCK_K else a.per_row()).scales) if isinstance(a, Quantized) else (a, None)
    codes, scales, layout = pack(b, path=path, batch_invariant=batch_invariant, exact=True)
    torch.ops.fp8linear.linear_quantized_into(*tokens, codes, scales, bias, layout.key, out, accumulate)
    return out


def check_matrix(x: torch.Tensor) -> None:
    if not isinstance(x, torch.Tensor):
        raise Error(f"the input is a {type(x).__name__}; pass a tensor")
    check_float(x.dtype, "the input")
    check_dense(x, "the input")
    if x.dim() != 2:
        raise Error(f"the input has shape {tuple(x.shape)}; pass a matrix, such as x.reshape(-1, x.shape[-1])")


def check_dense(x: torch.Tensor, what: str) -> None:
    if x.is_nested:
        raise Error(f"{what} is a nested tensor; pass a padded one, from .to_padded_tensor(0)")
    if x.layout != torch.strided:
        raise Error(f"{what} has the layout {x.layout}; pass a dense tensor, from .to_dense()")


def _check_pair(a: Quantized, b: Quantized) -> None:
    if a.shape[1] != b.shape[1] or (a.offset != b.offset and a.block != CHANNEL):
        raise Error(
            f"a is {tuple(a.shape)} at offset {a.offset} and b is {tuple(b.shape)} at offset {b.offset}; "
            "a @ b.T needs the same K and offset"
        )
    if a.block[1] != BLOCK_K and a.block not in (MXFP8.block, CHANNEL):
        raise Error(
            f"a has blocks of {a.block}; quantize it along its rows, or along its columns before transposing it"
        )
    check_input_scheme(a.scheme, b.scheme)
    if any(a.margins) or any(b.margins):  # the margins of two shards would multiply each other
        raise Error("a rotated operand is cut inside a block; pass a unquantized, or cut at multiples of 128")
