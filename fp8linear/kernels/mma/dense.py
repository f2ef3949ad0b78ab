"""The routes of a dense layer on the `mma.sync` kernel."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from ...cuda.targets import Target
from ..family import Route, by_token_scales, plain_scale_stride
from ..gemm import KernelGemm
from ..layout import Layout
from ..problem import ANY_TOKENS, Signature
from .configs import BAND_TOKENS, Chip, Config
from .heuristics import planner_for
from .kernel import MmaKernel, operands_of, token_dtype


class MmaRoute(Route[Config]):
    def __init__(
        self, layout: Layout, signature: Signature, widened: bool, chip: Chip, index: int, tokens: range
    ) -> None:
        super().__init__(layout, signature, Target(chip.target, index, chip.dependent), tokens)
        self.widened = token_dtype(layout, signature, True) if widened else None
        self.scale_stride, self._chip = plain_scale_stride(layout), chip
        self.operands = operands_of(layout, signature, widened, chip)
        self.planner = planner_for(chip, self.operands, layout.n, self.k_blocks, layout.batch_invariant, tokens=tokens)

    def shortlist(self) -> Sequence[Config]:
        return self.planner.configs

    def config_for(self, m: int) -> Config:
        return self.planner.plan(m)

    def suited_to(self, m: int) -> list[Config]:
        """Each config whose tile suits `m` tokens, and with split-K too if it can have that."""
        allowed = self.planner.allowed
        reach = min(m, max(config.block_m for config in allowed))
        configs = [config for config in allowed if reach <= 4 * config.block_m <= 16 * max(m, 4)]
        can_split = [each for each in configs if 1 < each.slices <= self.k_blocks // 3 and m <= BAND_TOKENS]
        return [*configs, *(replace(each, splits=3) for each in can_split)]

    def accepts(self, config: Any) -> bool:
        return isinstance(config, Config) and (self.operands.raw or not config.fused)

    def kernel(self, config: Config) -> MmaKernel:
        return MmaKernel(config, self.layout, self.signature, bool(self.widened), self._chip, self.target.index)


def routes(widened: bool, chip: Chip, index: int, layout: Layout, signature: Signature) -> list[MmaRoute]:
    """`widened` multiplies in 16 bits."""
    ranges = [(signature, ANY_TOKENS)] if widened else by_token_scales(layout, signature)
    return [MmaRoute(layout, each, widened, chip, index, tokens) for each, tokens in ranges]


def mma_gemm(
    layout: Layout, signature: Signature, widened: bool, chip: Chip, index: int, config: Config | None = None
) -> KernelGemm:
    return KernelGemm(layout, signature, partial(routes, widened, chip, index), config)
