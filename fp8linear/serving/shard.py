"""Where one rank's piece of a weight lies in the stored tensors, and among their scale blocks.

No stored code or scale changes, wherever the edges fall. Along K, a piece that starts inside a block keeps that block's
scales and records how far in it starts. Each rotated value depends on its whole block, so a rotated piece keeps all the
codes of the blocks that it cuts. Along N, a cut block leaves a scale for each row.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from ..checkpoint.dialects import Encoding
from ..quant.schemes import BLOCK_K, round_up

PartId = int | str | tuple[int, ...] | None
"""Which of a layer's fused parts a stored tensor holds. None is all of them."""


class Span(NamedTuple):
    """A rank's run of the rows or columns of a stored matrix."""

    start: int
    size: int
    whole: int

    @property
    def stop(self) -> int:
        return self.start + self.size

    def cuts(self, block: int) -> bool:
        """Whether any rank's run ends inside such a block. All ranks get the same answer."""
        return self.size != self.whole and self.size % block != 0

    def margins(self, encoding: Encoding) -> tuple[int, int]:
        """The neighbours' columns, before and after, that the rank needs too."""
        if not encoding.scheme.rotated:
            return 0, 0
        return self.start % BLOCK_K, min(round_up(self.stop, BLOCK_K), self.whole) - self.stop


class LinearShard(NamedTuple):
    """A rank's piece of a linear layer."""

    columns: Span
    widths: Mapping[Any, int]  # the rank's rows of each fused part, by the engine's name for it; None if there is one
    stored_widths: Mapping[Any, int]  # the rows of each part's stored tensor
    row_widths: tuple[int, ...]  # the rank's rows as the engine lists them, which may be in more runs than parts
    has_all_rows: bool
    is_padded: bool = False  # the last of its rows are in no stored tensor
    is_plain: bool = True  # if not, the layer shards in a way of its own, and `stored_widths` are upper bounds

    @property
    def rows(self) -> int:
        return sum(self.row_widths)

    def parts(self, part: PartId) -> tuple[Any, ...]:
        if part is None or None in self.widths:
            return tuple(self.widths)
        return part if isinstance(part, tuple) else (part,)

    def stored_rows(self, part: PartId) -> int:
        return sum(self.stored_widths[each] for each in self.parts(part))

    def run(self, height: int) -> int:
        """How many rows at a time share their scales, if the stored blocks have this height.

        Each part starts, both here and in its stored tensor, at a sum of multiples of the widths. Shapes alone decide
        it, so that an update packs to the same layout.
        """
        last_is_whole = self.has_all_rows or self.is_padded
        return math.gcd(height, *(self.row_widths[:-1] if last_is_whole else self.row_widths))


class ExpertsShard(NamedTuple):
    """A rank's share of a layer of experts."""

    experts: int  # on this rank
    hidden: int
    stored_hidden: int  # without any padding by the engine
    inner: Span
    parts: int  # of the first projection: 2 with a gate
    interleaved: bool  # its rows are gate, up, gate, up
    has_bias: bool
    ranks: int  # that share each expert
