"""MXFP8's scales as the kernel reads them: a row's four E8M0 bytes for one K block make one word."""

import torch

from ...quant.schemes import BLOCK_K, MXFP8, ceil_div
from ..problem import Layout

_RUNS_PER_K_BLOCK = BLOCK_K // MXFP8.block[1]

ONE = 127
"""The E8M0 byte of a scale of 1."""


def interleave(scales: torch.Tensor, filler: int = ONE) -> torch.Tensor:
    """From [block of K][row] to [K block][row][4]."""
    padded = torch.nn.functional.pad(scales, (0, 0, 0, -len(scales) % _RUNS_PER_K_BLOCK), value=filler)
    return padded.unflatten(0, (-1, _RUNS_PER_K_BLOCK)).transpose(1, 2).contiguous()


def separate(scales: torch.Tensor, layout: Layout) -> torch.Tensor:
    return scales.transpose(1, 2).flatten(0, 1)[: ceil_div(layout.offset + layout.k, layout.block[1])]
