"""The quantized weights of a layer of routed experts, as a checkpoint or a shard of one holds them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from ..errors import Error
from .quantized import Quantized, check_finite, stored_scales
from .schemes import BLOCK_K, CHANNEL, MXFP8, WHOLE, Block, Scheme, ceil_div


def expert_blocks(scheme: Scheme) -> tuple[Block, ...]:
    """The blocks that the scales of experts can have. `(WHOLE, WHOLE)` is one scale for a tensor."""
    return scheme.blocks if scheme == MXFP8 else (*scheme.blocks, (WHOLE, WHOLE))


class Grid(NamedTuple):
    """How scales lie over one expert's matrix. `offset` and `margins` are those of `Quantized`."""

    n: int
    k: int  # with the margins
    block: Block
    parts: int = 1  # equal runs of rows that were quantized apart, as the gate and the up projection usually are
    row_offset: int = 0  # the rows that each part's first block lacks, in a shard that starts inside a block
    offset: int = 0
    margins: tuple[int, int] = (0, 0)

    @property
    def shape(self) -> tuple[int, int]:
        """Of one expert's scales."""
        down = ceil_div(self.row_offset + self.n // self.parts, self.block[0])
        return self.parts * down, ceil_div(self.offset + self.k, self.block[1])

    @property
    def inputs(self) -> int:
        return self.k - sum(self.margins)

    def scale_rows(self) -> Tensor:
        """For each row of the codes, its row of the scales."""
        rows, height = torch.arange(self.n, device="cpu"), self.n // self.parts
        return rows // height * (self.shape[0] // self.parts) + (rows % height + self.row_offset) // self.block[0]


@dataclass(frozen=True, eq=False)
class Stack:
    """One projection of every expert: E×N×K codes, and E matrices of scales."""

    codes: Tensor
    scales: Tensor
    scheme: Scheme
    grid: Grid

    @classmethod
    def from_checkpoint(
        cls,
        scheme: Scheme,
        codes: Tensor,
        scales: Tensor,
        *,
        parts: int = 1,
        row_offset: int = 0,
        offset: int = 0,
        margins: tuple[int, int] = (0, 0),
        block: Block | None = None,
    ) -> "Stack":
        """Wrap stored weights exactly. The scales' shape tells whether they are by block, by row or by tensor.

        The rows are read as `parts` parts if the scales allow that, and otherwise as one. The offsets are the places
        of a shard's first row and column in the whole matrix, or in its part. `block` goes first where several
        blocks fit the shape, as they do if K ≤ 128.
        """
        scales = stored_scales(scheme, codes, scales)
        if codes.dim() != 3 or 0 in codes.shape:
            raise Error(f"the experts' weight has shape {tuple(codes.shape)}; pass E×N×K codes, each size at least 1")
        if scales.device != codes.device:
            raise Error(f"the codes are on {codes.device} and the scales on {scales.device}; move one")
        count, n, k = codes.shape
        grids = [
            Grid(n, k, each, 1 if each[0] == 1 else some, *_within(each, row_offset, offset), margins)
            for each in sorted(expert_blocks(scheme), key=lambda each: each != block)
            for some in (parts, 1)
            if n % some == 0
        ]
        shape = (*scales.shape, 1, 1, 1)[: max(3, scales.dim())]
        for grid in grids:
            if shape == (count, *grid.shape):
                if scheme.rotated and grid.offset:
                    raise Error("a shard of rotated experts starts inside a block; pass whole blocks, with margins")
                return cls(codes.detach(), scales.detach().reshape(shape), scheme, grid)
        wanted = " or ".join(dict.fromkeys(str((count, *grid.shape)) for grid in grids))
        raise Error(f"the scales have shape {tuple(scales.shape)}; {tuple(codes.shape)} experts need {wanted}")

    @classmethod
    def of(cls, matrices: Sequence[Quantized]) -> "Stack":
        """From one matrix for each expert."""
        if len({matrix.block for matrix in matrices}) > 1:
            matrices = [matrix.per_row().per_k_block() for matrix in matrices]
        kinds = {
            (m.scheme, Grid(len(m.codes), m.codes.shape[1], m.block, offset=m.offset, margins=m.margins))
            for m in matrices
        }
        if len(kinds) != 1:
            raise Error("the experts differ in scheme or shape, or there are none; quantize them alike")
        ((scheme, grid),) = kinds
        codes = torch.stack([matrix.codes.view(torch.uint8) for matrix in matrices]).view(scheme.code_dtype)
        return cls(codes, torch.stack([matrix.scales for matrix in matrices]), scheme, grid)

    def __len__(self) -> int:
        return len(self.codes)

    def to(self, device: torch.device | str) -> "Stack":
        return replace(self, codes=self.codes.to(device), scales=self.scales.to(device))

    def expert(self, index: int) -> Quantized:
        """One expert's matrix. Scales that a `Quantized` cannot express are repeated for each row."""
        grid = self.grid
        if grid.block[1] == WHOLE:
            scales = self.scales_by_row(index, index + 1)[0]
            return Quantized(self.codes[index], scales, CHANNEL, 0, self.scheme.rotated, grid.margins)
        aligned = not grid.row_offset and (grid.parts == 1 or grid.n // grid.parts % grid.block[0] == 0)
        if grid.block not in self.scheme.blocks or not aligned:
            return self.flat(index, index + 1)
        codes, scales = self.codes[index], self.scales[index]
        return Quantized(codes, scales, grid.block, grid.offset, self.scheme.rotated, grid.margins)

    def scales_by_row(self, start: int = 0, stop: int | None = None) -> Tensor:
        """These experts' scales, with a row for each row of the codes."""
        scales = self.scales[start:stop]
        return scales if self.grid.block[0] == 1 else scales[:, self.grid.scale_rows().to(scales.device)]

    def flat(self, start: int = 0, stop: int | None = None) -> Quantized:
        """These experts' matrices as one, each under the one before, with scales for every row and K block."""
        grid = self.grid
        scales = self.scales_by_row(start, stop).flatten(0, 1)
        if grid.block[1] == WHOLE:
            scales = scales.expand(-1, ceil_div(grid.k, BLOCK_K))
        codes, block = self.codes[start:stop].flatten(0, 1), (1, min(grid.block[1], BLOCK_K))
        return Quantized(codes, scales, block, grid.offset, self.scheme.rotated, grid.margins)

    def with_flat(self, flat: Quantized) -> "Stack":
        """The same experts, from a re-encoding of `flat()`."""
        codes, scales = (tensor.unflatten(0, (len(self), -1)) for tensor in (flat.codes, flat.scales))
        grid = self.grid._replace(block=flat.block, parts=1, row_offset=0, offset=flat.offset)
        return Stack(codes, scales, flat.scheme, grid)

    def check_finite(self) -> None:
        """Raise unless every code and scale is a number."""
        check_finite(self.codes, self.scales)


def _within(block: Block, row: int, column: int) -> tuple[int, int]:
    return (0 if block[0] == WHOLE else row % block[0]), (0 if block[1] == WHOLE else column % block[1])


@dataclass(frozen=True, eq=False)
class ExpertWeights:
    """`up` is E×2I×H with the gate's rows first, or E×I×H in a layer without a gate. `down` is E×H×I."""

    up: Stack
    down: Stack
    interleaved: bool = False  # instead the rows of the gate and of the up projection alternate, as in gpt-oss

    def __post_init__(self) -> None:
        up, down = self.up, self.down
        inner, hidden = down.grid.inputs, down.grid.n
        if len(up) != len(down) or up.grid.k != hidden or up.grid.n not in (inner, 2 * inner):
            raise Error(
                f"the experts' weights have shapes {tuple(up.codes.shape)} and {tuple(down.codes.shape)}; "
                "pass E×2I×H (E×I×H without a gate) and E×H×I"
            )
        if up.scheme != down.scheme:
            raise Error(f"the experts' projections are {up.scheme.name} and {down.scheme.name}; quantize them alike")
        if up.codes.device != down.codes.device:
            raise Error(f"the experts' projections are on {up.codes.device} and {down.codes.device}; move one")
        if up.grid.offset or any(up.grid.margins) or down.grid.row_offset:
            raise Error("the experts are cut along their hidden size; shard them along their inner size only")

    def to(self, device: torch.device | str) -> "ExpertWeights":
        return replace(self, up=self.up.to(device), down=self.down.to(device))
