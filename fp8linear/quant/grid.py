"""How blocks, each with one scale, lie over a matrix."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..errors import Error
from .schemes import WHOLE, Block, ceil_div


class Grid(NamedTuple):
    """The shape of a quantized matrix, without its tensors. `Quantized` explains the fields."""

    n: int
    k: int  # with the margins
    block: Block
    parts: int = 1
    row_offset: int = 0
    offset: int = 0
    margins: tuple[int, int] = (0, 0)

    @property
    def shape(self) -> tuple[int, int]:
        """Of the scales."""
        down, across = scale_grid((self.row_offset + self.n // self.parts, self.k), self.block, self.offset)
        return self.parts * down, across

    @property
    def inputs(self) -> int:
        return self.k - sum(self.margins)

    @property
    def is_even(self) -> bool:
        """Whether the blocks follow each other from the first row on, so that only the last can be short."""
        return not self.row_offset and (self.parts == 1 or self.n // self.parts % self.block[0] == 0)

    def scale_rows(self, device: torch.device | str = "cpu") -> Tensor:
        """For each row of the codes, its row of the scales."""
        rows, height = torch.arange(self.n, device=device), max(1, self.n // self.parts)
        return rows // height * (self.shape[0] // self.parts) + (rows % height + self.row_offset) // self.block[0]


def check_block(block: Block, offset: int) -> None:
    if not (isinstance(block, tuple) and len(block) == 2 and all(isinstance(n, int) and n > 0 for n in block)):
        raise Error(f"the block is {block!r}; pass a tuple of two positive integers, such as (1, 128)")
    if offset and block[1] == WHOLE:
        raise Error(f"the offset is {offset}, but a scale serves a whole row; pass no offset")
    if not 0 <= offset < block[1]:
        raise Error(f"the offset is {offset}; pass the first column's place in its block, 0 to {block[1] - 1}")


def scale_grid(shape: Sequence[int], block: Block, offset: int = 0) -> tuple[int, int]:
    """The shape of the scales of a matrix."""
    down, across = ceil_div(shape[0], block[0]), ceil_div(offset + shape[1], block[1])
    return 1 if block[0] == WHOLE else down, 1 if block[1] == WHOLE else across


def to_blocks(matrix: Tensor, block: Block, offset: int = 0) -> Tensor:
    """Zero-fill to whole blocks and index by [block row, row, block column, column]."""
    down, across = scale_grid(matrix.shape, block, offset)
    height, width = (whole if size == WHOLE else size for size, whole in zip(block, matrix.shape, strict=True))
    padding = (offset, across * width - offset - matrix.shape[1], 0, down * height - matrix.shape[0])
    if any(padding):
        matrix = torch.nn.functional.pad(matrix, padding)
    return matrix.reshape(down, height, across, width)


def from_blocks(blocks: Tensor, shape: Sequence[int], offset: int = 0) -> Tensor:
    """The inverse of `to_blocks`."""
    return blocks.flatten(2).flatten(0, 1)[: shape[0], offset : offset + shape[1]]
