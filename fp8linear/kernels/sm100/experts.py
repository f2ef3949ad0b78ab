"""A layer of experts on the `tcgen05` kernel."""

from collections.abc import Callable
from functools import partial

from ...cuda.compiler import Source
from ...quant.schemes import ceil_div, round_up
from ..mma.configs import Chip
from ..moe.layer import GroupedGemm, GroupedLayer
from ..moe.load import Load
from ..moe.packing import arrange
from ..moe.problem import ExpertsLayer, ExpertsLayout, ExpertsSignature, Which
from ..moe.steps import Sizes
from ..shortlist import shortlist
from . import heuristics
from .configs import FOR_EXPERTS, GATED, Config
from .kernel import Gate, Launch, Variant, can_gate

_BOTH: tuple[Which, Which] = "up", "down"


class Sm100Experts(GroupedLayer[Config]):
    def __init__(
        self, layout: ExpertsLayout, signature: ExpertsSignature, chip: Chip, index: int, config: Config | None = None
    ) -> None:
        """`config` overrides the heuristics, for tests and tuning."""
        super().__init__(layout, signature, arrange(layout, False), layout.scheme, chip.target, index, dependent=True)
        self._chip, self._gate = chip, None
        # The epilogue can neither rotate, nor quantize K blocks that start at an offset.
        quantizes = not (layout.scheme.rotated or self._arrangements.down.offset)
        if signature.activation and layout.gated and quantizes and can_gate(*self._as_dense("up", signature.dtype)):
            self._gate = Gate(signature.activation, quantizes=True)
        forced = config or (GATED if layout.batch_invariant else None)
        self._configs = (forced,) if forced else shortlist(FOR_EXPERTS, self._clocks, also=[1, 16384, 65536])

    def variants(self) -> dict[str, ExpertsLayer]:
        return {
            str(each): Sm100Experts(self.layout, self.signature, self._chip, self._index, each) for each in FOR_EXPERTS
        }

    def _clocks(self, config: Config, m: int) -> float:
        """As for dense layers that have the rows of all the touched experts, and the tokens of a busy one."""
        load, chip = Load(m, self.signature.top_k, self.signature.known_ids, self.layout.experts), self._chip
        total = 0.0
        for matrix in self._arrangements:
            rows = max(1, round(load.touched)) * round_up(matrix.n, config.block_n)
            layer = heuristics.Layer(rows, matrix.k_blocks, chip.sms, chip.dram_bytes)
            total += heuristics.clocks(layer, config, load.busy)
        return total

    def _plain_config(self, m: int) -> Config:
        return min(self._configs, key=partial(self._clocks, m=m))

    def _block_m(self, config: Config) -> int:
        return config.block_m

    def _kernel(self, which: Which, config: Config, gate: Gate | None = None) -> tuple[Variant, Source]:
        variant = Variant(config, *self._as_dense(which, self.layout.scheme.code_dtype), gate=gate)
        defines: dict[str, int | str] = {"SCHEDULE": "SORTED", "FACTORS": self._arrangement(which).factors}
        return variant, variant.source(self._chip.target).with_defines(defines)

    def _plain_sources(self) -> list[Source]:
        return [self._kernel(which, config)[1] for which in _BOTH for config in self._configs]

    def sources(self) -> list[Source]:
        gated = [self._kernel("up", GATED, self._gate)[1]] if self._gate and GATED in self._configs else []
        return super().sources() + gated

    def _plain_gemm(self, which: Which, config: Config, sizes: Sizes, gate: Gate | None = None) -> GroupedGemm:
        tiles = sizes.token_tiles * ceil_div(self._arrangement(which).n, config.block_n)
        blocks = config.blocks(tiles, self._chip.sms)
        return Launch(*self._kernel(which, config, gate), self._index, blocks, self.layout.experts)

    def _plan(self, m: int) -> Callable[..., None]:
        if not self._gate or self._plain_config(m) != GATED:
            return super()._plan(m)
        sizes = self._sizes(m, GATED.block_m)
        up, down = self._plain_gemm("up", GATED, sizes, self._gate), self._plain_gemm("down", GATED, sizes)
        return self._sorted(sizes, up, down, activates=True)
