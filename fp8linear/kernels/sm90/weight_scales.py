"""Weight scales in the form that the Hopper kernels copy in bulk; csrc/sm90/weights.cuh is the other side of it.

Each K block has one run of scales, zero-filled to 16 bytes. A block's scale is repeated for every 16 of its rows.
Scales of single rows are reordered within each 16: row 8j + 2c + e goes to place 4c + 2j + e.
A folded MXFP8 weight has scales of blocks, and after them a factor for each row. A weight with one scale a row has
those factors alone.
"""

from math import gcd

import torch

from ...quant.schemes import BLOCK_K, CHANNEL, MXFP8, Block, ceil_div, round_up
from ..packing import OVERHANG
from ..problem import Layout

RUN = 16


def rows_of(layout: Layout) -> int:
    return BLOCK_K if layout.scheme == MXFP8 else shared_rows(layout.block, layout.run)


def shared_rows(block: Block, run: int) -> int:
    """The weight rows that share a scale for each K block, or 0 if K blocks have none."""
    if block == CHANNEL:
        return 0
    return gcd(run, BLOCK_K) if run % RUN == 0 else block[0]


def stride(n: int, block_rows: int) -> int:
    if not block_rows:
        return 0
    return round_up(n, RUN) if block_rows == 1 else round_up(ceil_div(n, RUN), 4)


def spread(scales: torch.Tensor, n: int, block_rows: int) -> torch.Tensor:
    """From [K block][block of rows] to [K block][stride]."""
    width = stride(n, block_rows)
    if block_rows > 1:
        repeated = scales.repeat_interleave(block_rows // RUN, dim=1)
        return torch.nn.functional.pad(repeated, (0, width - repeated.shape[1])).contiguous()  # or cuts
    padded = torch.nn.functional.pad(scales, (0, width - n))
    return padded.unflatten(1, (-1, 2, 4, 2)).transpose(2, 3).flatten(1)


def gather(packed: torch.Tensor, n: int, block_rows: int) -> torch.Tensor:
    """The inverse of `spread`."""
    if block_rows > 1:
        return packed[:, :: block_rows // RUN]
    return packed.unflatten(1, (-1, 4, 2, 2)).transpose(2, 3).flatten(1)[:, :n]


def join_factors(packed: torch.Tensor, factors: torch.Tensor) -> torch.Tensor:
    return torch.cat([packed.flatten(), factors, factors.new_zeros(OVERHANG)])


def split_factors(joined: torch.Tensor, n: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The inverse of `join_factors`, for scales of 128×128 blocks or none."""
    packed, factors, _ = joined.split([len(joined) - n - OVERHANG, n, OVERHANG])
    return packed.view(-1, stride(n, BLOCK_K)), factors
