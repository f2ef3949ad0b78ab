"""A stored tensor with an adapter's update, which is computed for the rows that are read and never for the whole."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache

import torch

from ....errors import Error
from ...folder.shards import StoredTensor

_STRIP = 2**22


@dataclass(frozen=True)
class LowRank:
    """`scale * B @ A`, or its transpose. For DoRA each output is then rescaled to its `magnitude`."""

    a: StoredTensor
    b: StoredTensor
    scale: float
    transposed: bool
    experts: int | None = None  # if the parameter is a stack, and A and B hold factors for each of its matrices
    magnitude: StoredTensor | None = None

    def rows(self, expert: int, start: int, stop: int) -> torch.Tensor:
        """In FP64, so that the result does not depend on how many rows are asked for."""
        a, b, count = _factor(self.a), _factor(self.b), self.experts or 1
        a, b = a.view(count, -1, a.shape[1])[expert], b.view(len(b), -1, count)[:, :, expert]
        left, right = (a.T, b.T) if self.transposed else (b, a)
        return (left[start:stop].double() @ right.double()).mul_(self.scale)


@dataclass(frozen=True)
class Update:
    """All that an adapter does to one parameter, in this order."""

    replacement: StoredTensor | None = None
    low_rank: LowRank | None = None
    bias: tuple[StoredTensor, float] | None = None  # with its scale
    tokens: tuple[StoredTensor, tuple[int, ...]] | None = None  # new rows, and where they go


@dataclass(frozen=True)
class MergedTensor(StoredTensor):
    """Reads as FP32 whatever its `dtype`, since a small update would not survive a rounding to 16 bits."""

    update: Update = Update()
    matrix: tuple[int, int] = (1, 1)  # the rows and columns of the model's parameter, or of one expert in it
    first_row: int = 0  # in that parameter, where experts that are stored one by one are fused

    def read_flat(self, first: int, count: int) -> torch.Tensor:
        if not count:
            return torch.empty(0, dtype=self.dtype, device="cpu")
        columns, low_rank = self.matrix[1], self.update.low_rank
        start, stop = first // columns, -(-(first + count) // columns)
        values = self._rows(start, stop)
        if low_rank and low_rank.magnitude and low_rank.transposed:
            values *= low_rank.magnitude.read().flatten() / self._column_norms
        elif low_rank and low_rank.magnitude:
            values *= (low_rank.magnitude.read().flatten()[start:stop] / values.norm(dim=1))[:, None]
        if self.dtype.is_floating_point and not values.abs().max() <= torch.finfo(self.dtype).max:
            raise Error(f"{self.name}: with the adapter it holds NaN or overflows {self.dtype}; use a sound adapter")
        return values.flatten()[first - start * columns :][:count]

    def strips(self) -> Iterator[torch.Tensor]:
        count = math.prod(self.shape)
        return (self.read_flat(first, min(_STRIP, count - first)) for first in range(0, count, _STRIP))

    def _rows(self, start: int, stop: int) -> torch.Tensor:
        (height, columns), update = self.matrix, self.update
        first, last = self.first_row + start, self.first_row + stop
        if update.replacement:
            values = update.replacement.read_flat(first * columns, (stop - start) * columns)
        else:
            values = super().read_flat(start * columns, (stop - start) * columns)
        values = (values.float() if values.is_floating_point() else values).view(-1, columns)
        if update.low_rank:
            for expert in range(first // height, -(-last // height)):
                top, bottom = max(first, expert * height), min(last, (expert + 1) * height)
                change = update.low_rank.rows(expert, top - expert * height, bottom - expert * height)
                values[top - first : bottom - first] += change.float()
        if update.bias:
            values += update.bias[0].read()[start:stop, None].float() * update.bias[1]
        if update.tokens:
            for row, token in zip(_factor(update.tokens[0]), update.tokens[1], strict=True):
                if start <= token < stop:
                    values[token - start] = row
        return values

    @cached_property
    def _column_norms(self) -> torch.Tensor:
        height, step = self.matrix[0], max(1, _STRIP // self.matrix[1])
        strips = (self._rows(start, min(start + step, height)) for start in range(0, height, step))
        return torch.stack([strip.norm(dim=0) for strip in strips]).norm(dim=0)


@lru_cache(maxsize=8)  # every strip and every expert of a weight needs the same two
def _factor(tensor: StoredTensor) -> torch.Tensor:
    return tensor.read().flatten(1)
