"""Following quantized matrices through transformers' weight conversions without computing with them.

Between a checkpoint and a model, transformers splits, joins, stacks and permutes weights, which would tear codes from
their scales. But all of that only moves whole rows. So each row gets a number, the conversions run on a narrow
matrix of those numbers, and the result says which rows to gather.
"""

from bisect import bisect_right
from collections.abc import Sequence
from typing import NamedTuple

import torch

from ...checkpoint.modules.layers import Fetch
from ...errors import Error
from ...quant.quantized import Quantized, coarsen, concatenate

_WIDTH = 2  # some conversions squeeze away a dimension of 1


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
        """Numbers for matrices of `rows` rows each, indexed by matrix, row and a dummy column."""
        firsts = []
        for fetch in fetches:
            firsts.append(self._firsts[-1])
            self._firsts.append(firsts[-1] + rows + 1)  # the gap keeps a run from crossing into the next matrix
            self._fetches.append(fetch)
        numbers = (torch.tensor(firsts, device="cpu")[:, None] + torch.arange(rows, device="cpu")).int()
        return numbers[..., None].expand(-1, -1, _WIDTH)

    def recipes(self, numbers: torch.Tensor) -> list[Recipe]:
        """One recipe for each matrix of converted numbers."""
        if numbers.dim() not in (2, 3) or not is_upright(numbers):
            raise Error("transformers rearranges the columns of this weight, which would part codes from their scales")
        return [self._recipe(column) for column in numbers[..., 0].reshape(-1, numbers.shape[-2])]

    def _recipe(self, column: torch.Tensor) -> Recipe:
        starts = [0, *((column.diff() != 1).nonzero().flatten() + 1).tolist()]
        recipe = []
        for start, stop, number in zip(starts, [*starts[1:], len(column)], column[starts].tolist(), strict=True):
            matrix = bisect_right(self._firsts, number) - 1
            first = number - self._firsts[matrix]
            recipe.append(Run(self._fetches[matrix], first, first + stop - start))
        return recipe


def is_upright(numbers: torch.Tensor) -> bool:
    """Whether the dummy columns are still the last dimension."""
    return numbers.shape[-1] == _WIDTH and torch.equal(numbers[..., 0], numbers[..., 1])


def gather(recipe: Recipe) -> Quantized:
    """The matrix that a recipe describes, in blocks of 128 rows wherever its scales allow them."""
    sources = {fetch: fetch() for fetch in dict.fromkeys(run.fetch for run in recipe)}
    parts = [sources[run.fetch].rows(run.start, run.stop) for run in recipe]
    is_whole = len(parts) == 1 and parts[0].shape == sources[recipe[0].fetch].shape
    return coarsen(parts[0] if is_whole else concatenate(parts))  # a part is copied, so that it frees its source
