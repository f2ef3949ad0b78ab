"""Chooses the few configs that a layer compiles when it loads, and one of them for each number of tokens."""

from functools import cache, partial

from ..shortlist import shortlist
from . import cost
from .configs import Chip, Config, Operands, configs_of


class Planner:
    def __init__(
        self,
        chip: Chip,
        operands: Operands,
        n: int,
        k_blocks: int,
        batch_invariant: bool,
        constants: cost.Constants = cost.SHIPPED,
    ) -> None:
        """Configs that do not split K all add the K blocks in the same order, and so give the same bits."""
        self._clocks = partial(cost.clocks, chip, operands, n, k_blocks, constants=constants)
        allowed = [config for config in configs_of(chip, operands) if config.slices == 1 or not batch_invariant]
        self.configs = shortlist(allowed, self._clocks, also=[1])

    def plan(self, m: int) -> Config:
        return min(self.configs, key=lambda config: self._clocks(config, m))


planner_for = cache(Planner)
