"""MXFP8 weights for tensor cores that scale once in 128 of K: four exponents become one.

A folded exponent is that of its 128×128 block plus one of its row. A kernel can then apply the row's once, at the end,
and spend one multiplication a value on each K block instead of two.
"""

import torch

from . import reencoding, reference
from .grid import from_blocks, scale_grid, to_blocks
from .quantized import Quantized, scale_values
from .schemes import BLOCK_K, MXFP8

_BLOCK = (1, BLOCK_K)
_RUNS = BLOCK_K // MXFP8.block[1]
_BIAS = 127
_DEEPEST_ROW = 64  # powers of two below its block; rows of zeros stop here, and so raise no block's exponent


def fold(weight: Quantized) -> Quantized:
    """An MXFP8 weight whose exponents agree within each 128. Only values under 2^-13 of their row's largest change."""
    codes, exponents, changed = [], [], []
    for values in reencoding.strips(weight):
        blocks = to_blocks(values, _BLOCK, weight.offset)
        chosen = _join(*_split(reference.choose_scales(blocks.abs().amax((1, 3)), MXFP8)))
        strip = from_blocks(reference.encode(blocks, chosen, MXFP8), values.shape, weight.offset)
        codes.append(strip.view(torch.uint8))
        exponents.append(chosen)
        changed.append((Quantized(strip, chosen, _BLOCK, weight.offset).dequantize() != values).sum())
    reencoding.count_fold(int(torch.stack(changed).sum()), weight.codes.numel())
    return _repeat(torch.cat(codes).view(MXFP8.code_dtype), torch.cat(exponents), weight.offset)


def _split(exponents: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Exponents for blocks, and for rows, whose sums are at least those given for each 1×128."""
    n = len(exponents)
    wanted = torch.nn.functional.pad(exponents.int(), (0, 0, 0, -n % BLOCK_K)).unflatten(0, (-1, BLOCK_K))
    rows = (wanted.amax(2) - wanted.amax((1, 2))[:, None]).clamp(min=-_DEEPEST_ROW)
    below = (wanted - rows[:, :, None]).flatten(0, 1)
    below[n:] = 0
    return below.unflatten(0, (-1, BLOCK_K)).amax(1), rows.flatten()[:n]


def _join(blocks: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    return (blocks.repeat_interleave(BLOCK_K, dim=0)[: len(rows)] + rows[:, None]).to(torch.uint8)


def as_factors(folded: Quantized) -> tuple[Quantized, torch.Tensor]:
    """An `fp8-block` weight with scales of 128×128, and a factor for each row that gives it the same values."""
    blocks, rows = _split(folded.scales[:, ::_RUNS])
    weight = Quantized(folded.codes, scale_values(blocks.to(torch.uint8)), (BLOCK_K, BLOCK_K), folded.offset)
    return weight, scale_values((rows + _BIAS).to(torch.uint8))


def from_factors(weight: Quantized, factors: torch.Tensor) -> Quantized:
    """The inverse of `as_factors`."""
    return _repeat(weight.codes, _join(_exponents(weight.scales), _exponents(factors) - _BIAS), weight.offset)


def as_blockwise(folded: Quantized) -> Quantized:
    """The same values as `fp8-block`, with scales of 1×128."""
    return Quantized(folded.codes, scale_values(folded.scales[:, ::_RUNS]), _BLOCK, folded.offset)


def from_blockwise(weight: Quantized) -> Quantized:
    """The inverse of `as_blockwise`."""
    return _repeat(weight.codes, _exponents(weight.scales).to(torch.uint8), weight.offset)


def _exponents(powers_of_two: torch.Tensor) -> torch.Tensor:
    return powers_of_two.view(torch.int32) >> 23


def _repeat(codes: torch.Tensor, exponents: torch.Tensor, offset: int) -> Quantized:
    _, runs = scale_grid(codes.shape, MXFP8.block, offset)
    return Quantized(codes, exponents.repeat_interleave(_RUNS, dim=1)[:, :runs], MXFP8.block, offset)
