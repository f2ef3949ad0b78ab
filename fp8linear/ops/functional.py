"""Quantizing tensors without a module."""

import torch
from torch.nn.functional import pad

from ..errors import Error
from ..paths import PATHS, select_quantizer
from ..quant import reference
from ..quant.grid import check_block
from ..quant.quantized import Quantized
from ..quant.schemes import (
    BLOCK_K,
    CHANNEL,
    WHOLE,
    WIDEST_TOKEN,
    Block,
    Scheme,
    block_argument,
    ceil_div,
    check_float,
    get_block,
    get_scheme,
)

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
