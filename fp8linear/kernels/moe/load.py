"""What the host can expect of a routing that it never sees: each token picks its experts at random."""

import math
from typing import NamedTuple


class Load(NamedTuple):
    m: int
    top_k: int
    known_ids: int
    experts: int  # on this GPU

    @property
    def mean(self) -> float:
        """Slots for each expert."""
        return self.m * self.top_k / self.known_ids

    @property
    def touched(self) -> float:
        """How many of this GPU's experts have a slot."""
        return self.experts * (1 - max(0, 1 - self.top_k / self.known_ids) ** self.m)

    @property
    def spread(self) -> float:
        """The standard deviation of an expert's slots: that of chance, and a third of the mean for its popularity."""
        return math.sqrt(self.mean * max(0, 1 - self.top_k / self.known_ids) + (self.mean / 3) ** 2)

    @property
    def busy(self) -> int:
        """The slots of an expert that is busier than most."""
        return min(self.m, math.ceil(self.mean + self.spread))
