"""Weight scales in the form that the Hopper kernels copy in bulk; csrc/hopper/problem.cuh is the other side of it.

Each group of K has one run of scales, zero-filled to 16 bytes. A block's scale is repeated for every 16 of its rows.
Scales of single rows are reordered within each 16: row 8j + 2c + e goes to place 4c + 2j + e.
"""

import torch

from ...schemes import ceil_div, round_up

_RUN = 16


def stride(n: int, block_rows: int) -> int:
    return round_up(n, _RUN) if block_rows == 1 else round_up(ceil_div(n, _RUN), 4)


def spread(scales: torch.Tensor, n: int, block_rows: int) -> torch.Tensor:
    """From [group][block of rows] to [group][stride]."""
    width = stride(n, block_rows)
    if block_rows > 1:
        return scales.repeat_interleave(block_rows // _RUN, dim=1)[:, :width].contiguous()
    padded = torch.nn.functional.pad(scales, (0, width - n))
    return padded.unflatten(1, (-1, 2, 4, 2)).transpose(2, 3).flatten(1)


def gather(packed: torch.Tensor, n: int, block_rows: int) -> torch.Tensor:
    """The inverse of `spread`."""
    if block_rows > 1:
        return packed[:, :: block_rows // _RUN]
    return packed.unflatten(1, (-1, 4, 2, 2)).transpose(2, 3).flatten(1)[:, :n]
