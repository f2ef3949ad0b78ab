"""Chooses the few configs that a layer compiles when it loads, and one of them for each number of tokens."""

from functools import cache

from ..shortlist import shortlist
from . import cost
from .configs import Chip, Config, Operands, configs_of, splits_of

ANY_TOKENS = range(1, 2**31)
_TIE = 1.015  # the estimates cannot tell configs apart within this factor


class Planner:
    def __init__(
        self,
        chip: Chip,
        operands: Operands,
        n: int,
        k_blocks: int,
        batch_invariant: bool,
        constants: cost.Constants = cost.SHIPPED,
        tokens: range = ANY_TOKENS,
    ) -> None:
        """Configs that do not split K all add the K blocks in the same order, and so give the same bits."""
        self._chip, self._operands, self._shape, self._constants = chip, operands, (n, k_blocks), constants
        suitable = [config for config in configs_of(chip, operands) if config.block_m <= 2 * tokens[-1]]
        self.allowed = [config for config in suitable if config.slices == 1 or not batch_invariant]

        def least_clocks(config: Config, m: int) -> float:
            m = min(max(m, tokens[0]), tokens[-1])
            return min(self.clocks(each, m) for each in self._forms(config, m))

        # The margin is narrow, since there are few kernels and much of every estimate is the same launch time.
        self.configs = shortlist(self.allowed, least_clocks, also=[1], within=1.005)

    def clocks(self, config: Config, m: int) -> float:
        return cost.clocks(self._chip, self._operands, *self._shape, config, m, self._constants)

    def _forms(self, config: Config, m: int) -> list[Config]:
        return splits_of(config, self._chip, *self._shape, m)

    def plan(self, m: int) -> Config:
        """One of `configs`, perhaps with split-K. In a tie, one that gives most SMs work is preferred."""
        clocks = {form: self.clocks(form, m) for config in self.configs for form in self._forms(config, m)}
        limit, sms = _TIE * min(clocks.values()), self._chip.sms
        tied = (config for config in clocks if clocks[config] <= limit)
        return min(tied, key=lambda config: (2 * config.blocks(m, self._shape[0]) <= sms, clocks[config]))


planner_for = cache(Planner)
