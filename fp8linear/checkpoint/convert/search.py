"""Choosing each FP8 block's scale for the least error.

A weight's squared error counts in proportion to its magnitude, because a model is most sensitive to its outliers.

E4M3 is a floating-point type, so doubling a scale changes no rounding: only the scale's significand matters, and one
octave holds every distinct choice. Likewise a weight's cost is the cube of its power of two times a function of its
significand and the scale's. One pass therefore sums each block's cubes by significand, and one small product with a
fixed table gives the block's cost under every candidate. Weights small enough to become subnormal codes, under 2^-14
of the block's largest, count as if they were normal.
"""

from functools import cache

import torch

from ...quant.grid import from_blocks, to_blocks
from ...quant.quantized import Quantized
from ...quant.reference import SMALLEST_MAXIMUM, encode
from ...quant.schemes import FP8_BLOCK, Block

_CANDIDATES = 256
_SIGNIFICAND_BITS = 10  # all that BF16 and FP16 weights have
_BINS = 2**_SIGNIFICAND_BITS
_BLOCK_ROWS_AT_ONCE = 1024  # a block's sums take 8 KB, which is more than a short row's weights
_ROUNDS_TO_LARGEST = 464.0  # half a step above the largest code


def quantize_searched(weight: torch.Tensor, block: Block = FP8_BLOCK.block) -> Quantized:
    """A finite matrix as `fp8-block`. Temporaries take about 16 bytes a weight, so pass a large one in strips."""
    blocks = to_blocks(weight.float(), block)
    scales = torch.cat([_best_scales(some) for some in blocks.split(_BLOCK_ROWS_AT_ONCE)])
    return Quantized(from_blocks(encode(blocks, scales, FP8_BLOCK), weight.shape), scales, block)


def _best_scales(blocks: torch.Tensor) -> torch.Tensor:
    down, _, across, _ = blocks.shape
    magnitudes = blocks.abs()
    maxima = magnitudes.amax((1, 3), keepdim=True).clamp_(min=SMALLEST_MAXIMUM)

    # With this floor the FP64 sums are exact, so the order in which a GPU adds them cannot change the result.
    cubes = _power_of_two(magnitudes).div_(_power_of_two(maxima)).clamp_(min=2.0**-12).pow_(3).double()
    bins = magnitudes.view(torch.int32).bitwise_right_shift_(23 - _SIGNIFICAND_BITS).bitwise_and_(_BINS - 1)
    bins += torch.arange(0, down * across * _BINS, _BINS, dtype=torch.int32, device=bins.device).view(maxima.shape)
    mass = cubes.new_zeros(down * across * _BINS).index_add_(0, bins.flatten(), cubes.flatten())

    candidates, costs = _table(blocks.device)
    best = candidates[(mass.view(down, across, _BINS) @ costs).argmin(2)]
    return best * 2 * _power_of_two(maxima.view(down, across) / (best * _ROUNDS_TO_LARGEST))


def _power_of_two(magnitudes: torch.Tensor) -> torch.Tensor:
    """The largest power of two that is not above each FP32 value."""
    return (magnitudes.view(torch.int32) & 0x7F800000).view(torch.float32)


@cache
def _table(device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """The candidate scales in [1, 2), and the cost of each weight in [1, 2) under each of them."""
    candidates = torch.exp2(torch.arange(_CANDIDATES, dtype=torch.float64, device="cpu") / _CANDIDATES).float()
    weights = 1 + torch.arange(_BINS, device="cpu")[:, None] / _BINS
    restored = (weights / candidates).to(FP8_BLOCK.code_dtype).double() * candidates
    return candidates.to(device), ((restored - weights).square() * weights).to(device)
