"""MXFP8 weights for tensor cores that scale once in 128 of K: four exponents become one."""

import torch

from . import reencoding, reference
from .quantized import Quantized, scale_grid, scale_values
from .schemes import GROUP, MXFP8

_BLOCK = (1, GROUP)
_RUNS = GROUP // MXFP8.block[1]


def fold(weight: Quantized) -> Quantized:
    """An MXFP8 weight whose exponents agree within each 128. Only values under 2^-13 of their 128's largest change."""
    codes, exponents, changed = [], [], []
    for values in reencoding.strips(weight):
        strip = reference.quantize(values, MXFP8, _BLOCK, weight.offset)
        codes.append(strip.codes.view(torch.uint8))
        exponents.append(strip.scales)
        changed.append((strip.dequantize() != values).sum())
    reencoding.count_fold(int(torch.stack(changed).sum()), weight.codes.numel())
    return _repeat(torch.cat(codes).view(MXFP8.code_dtype), torch.cat(exponents), weight.offset)


def as_blockwise(folded: Quantized) -> Quantized:
    """The same values as `fp8-block`, with scales of 1×128."""
    return Quantized(folded.codes, scale_values(folded.scales[:, ::_RUNS]), _BLOCK, folded.offset)


def from_blockwise(weight: Quantized) -> Quantized:
    """The inverse of `as_blockwise`."""
    return _repeat(weight.codes, (weight.scales.view(torch.int32) >> 23).to(torch.uint8), weight.offset)


def _repeat(codes: torch.Tensor, exponents: torch.Tensor, offset: int) -> Quantized:
    _, runs = scale_grid(codes.shape, MXFP8.block, offset)
    return Quantized(codes, exponents.repeat_interleave(_RUNS, dim=1)[:, :runs], MXFP8.block, offset)
