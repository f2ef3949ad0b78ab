"""A layer of experts on the `mma.sync` kernel."""

from functools import partial

from ...cuda import driver
from ...cuda.compiler import Source
from ...quant.schemes import Scheme, ceil_div
from ..arguments import MmaArguments, Problem
from ..moe.layer import GroupedGemm, GroupedLayer
from ..moe.load import Load
from ..moe.packing import arrange
from ..moe.problem import ExpertsLayer, ExpertsLayout, ExpertsSignature, Which
from ..moe.steps import Sizes
from ..shortlist import shortlist
from . import cost
from .configs import BAND_TOKENS, Chip, Config, configs_of
from .gemm import MmaGemm


class MmaExperts(GroupedLayer[Config]):
    def __init__(
        self,
        layout: ExpertsLayout,
        signature: ExpertsSignature,
        tokens: Scheme | None,
        chip: Chip,
        index: int,
        config: Config | None = None,
    ) -> None:
        """Without `tokens` it multiplies in 16 bits. `config` overrides the heuristics, for tests and tuning."""
        super().__init__(layout, signature, arrange(layout, False), tokens, chip.target, index, chip.dependent)
        self._chip, self._tokens = chip, tokens
        both: tuple[Which, Which] = "up", "down"
        source = tokens.code_dtype if tokens else signature.dtype
        self._dense = {which: MmaGemm(*self._as_dense(which, source), not tokens, chip, index) for which in both}

        # The two GEMMs share one list of tiles, and so one config. It must fit the one that has more scales.
        operands = min((gemm.operands for gemm in self._dense.values()), key=lambda operands: operands.scale_rows)
        self._allowed = [each for each in configs_of(chip, operands) if each.slices == 1 or not layout.batch_invariant]
        self._configs = (config,) if config else shortlist(self._allowed, self._clocks, also=[1, 16384, 65536])

    def variants(self) -> dict[str, ExpertsLayer]:
        facts = self.layout, self.signature, self._tokens, self._chip, self._index
        return {str(config): MmaExperts(*facts, config) for config in self._allowed}

    def _clocks(self, config: Config, m: int) -> float:
        """As for dense layers that have the rows of all the touched experts, and the tokens of a busy one."""
        load = Load(m, self.signature.top_k, self.signature.known_ids, self.layout.experts)
        total = 0.0
        for which, gemm in self._dense.items():
            matrix = self._arrangement(which)
            rows = max(1, round(load.touched)) * config.block_n * ceil_div(matrix.n, config.block_n)
            total += cost.clocks(self._chip, gemm.operands, rows, matrix.k_blocks, config, load.busy)
        return total

    def _plain_config(self, m: int) -> Config:
        return min(self._configs, key=partial(self._clocks, m=m))

    def _block_m(self, config: Config) -> int:
        return config.block_m

    def _source(self, which: Which, config: Config) -> Source:
        factors = self._arrangement(which).factors
        return self._dense[which].source_of(config).with_defines({"SCHEDULE": "SORTED", "FACTORS": factors})

    def _plain_sources(self) -> list[Source]:
        return [self._source(which, config) for which in self._dense for config in self._configs]

    def _plain_gemm(self, which: Which, config: Config, sizes: Sizes) -> GroupedGemm:
        (kernel,) = driver.load([self._source(which, config)], self._index)
        grid = sizes.token_tiles * ceil_div(self._arrangement(which).n, config.block_n), 1
        shared = config.shared(self._dense[which].operands)
        launch = driver.Launch(kernel, grid, 32 * config.warps, shared, dependent=self._chip.dependent)

        def multiply(problem: Problem) -> None:
            problem.band_bits = (BAND_TOKENS // config.block_m - 1).bit_length()
            launch(MmaArguments(problem))

        return multiply
