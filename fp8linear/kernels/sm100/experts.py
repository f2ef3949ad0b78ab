"""A layer of experts on the `tcgen05` kernel."""

from ...cuda.targets import Target
from ..family import Grouping
from ..layout import Layout
from ..mma.configs import Chip
from ..moe.chains import CostedFamily
from ..moe.layer import GroupedLayer
from ..moe.packing import Arrangement, arrange
from ..moe.problem import ExpertsLayout, ExpertsSignature
from ..problem import Signature
from . import heuristics
from .configs import FOR_EXPERTS, GATED, Config
from .kernel import Sm100Kernel, can_gate


class _Family(CostedFamily[Config]):
    def __init__(self, layout: ExpertsLayout, signature: ExpertsSignature, chip: Chip, index: int) -> None:
        super().__init__(layout, signature, arrange(layout, False), layout.scheme, Target(chip.target, index))
        self._chip, self.allowed = chip, (GATED,) if layout.batch_invariant else FOR_EXPERTS

    def dense_clocks(self, config: Config, matrix: Arrangement, rows: int, m: int) -> float:
        layer = heuristics.Layer(rows, matrix.k_blocks, self._chip.sms, self._chip.dram_bytes)
        return heuristics.clocks(layer, config, m)

    def can_activate(self, config: Config) -> bool:
        return config == GATED and self.layout.gated and can_gate(self.arrangements.up.n, self.signature.dtype)

    def kernel(self, config: Config, layout: Layout, signature: Signature, grouping: Grouping) -> Sm100Kernel:
        return Sm100Kernel(config, layout, signature, self._chip, self.target.index, grouping)


def sm100_experts(layout: ExpertsLayout, signature: ExpertsSignature, chip: Chip, index: int) -> GroupedLayer:
    return GroupedLayer(_Family(layout, signature, chip, index))
