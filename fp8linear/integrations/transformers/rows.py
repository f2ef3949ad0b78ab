"""Following quantized matrices through transformers' weight conversions without computing with them.

Between a checkpoint and a model, transformers splits, joins, stacks and permutes weights, which would tear codes from
their scales. But all of that only moves whole rows. So each row gets a number, the conversions run on a column of
those numbers, and the result says which rows to gather.
"""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from ...errors import Error
from ...quantized import Quantized, concatenate

Fetch = Callable[[], Quantized]


class Run(NamedTuple):
    fetch: Fetch
    start: int
    stop: int


Recipe = list[Run]
"""The rows of one matrix, in order."""


class RowNumbers:
    def __init__(self) -> None:
        self._firsts = [0]
        self._fetches: list[Fetch] = []

    def assign(self, fetches: Sequence[Fetch], rows: int) -> torch.Tensor:
        """Numbers for matrices of `rows` rows each, in shape (matrices, rows, 1)."""
        firsts = []
        for fetch in fetches:
            firsts.append(self._firsts[-1])
            self._firsts.append(firsts[-1] + rows + 1)  # the gap keeps a run from crossing into the next matrix
            self._fetches.append(fetch)
        return (torch.tensor(firsts, device="cpu")[:, None] + torch.arange(rows, device="cpu")).int()[..., None]

    def recipes(self, numbers: torch.Tensor) -> list[Recipe]:
        """One recipe for each matrix of converted numbers."""
        if numbers.dim() not in (2, 3) or numbers.shape[-1] != 1:
            raise Error("transformers rearranges the columns of this weight, which would part codes from their scales")
        return [self._recipe(column) for column in numbers.reshape(-1, numbers.shape[-2])]

    def _recipe(self, column: torch.Tensor) -> Recipe:
        starts = [0, *((column.diff() != 1).nonzero().flatten() + 1).tolist()]
        recipe = []
        for start, stop, number in zip(starts, [*starts[1:], len(column)], column[starts].tolist(), strict=True):
            matrix = bisect_right(self._firsts, number) - 1
            first = number - self._firsts[matrix]
            recipe.append(Run(self._fetches[matrix], first, first + stop - start))
        return recipe


def gather(recipe: Recipe) -> Quantized:
    """The matrix that a recipe describes, in blocks of 128 rows wherever its scales allow them."""
    sources = {fetch: fetch() for fetch in dict.fromkeys(run.fetch for run in recipe)}
    parts = [sources[run.fetch].rows(run.start, run.stop) for run in recipe]
    if len(parts) == 1 and parts[0].shape == sources[recipe[0].fetch].shape:
        return coarsen(parts[0])
    return coarsen(concatenate(parts))


def coarsen(weight: Quantized) -> Quantized:
    """The inverse of `per_row`, or the same matrix if its rows do not share their scales."""
    block = weight.scheme.block
    if weight.block == block or weight.block[0] != 1:
        return weight
    coarse = replace(weight, scales=weight.scales[:: block[0]].contiguous(), block=block)
    return coarse if torch.equal(coarse.per_row().scales, weight.scales) else weight
