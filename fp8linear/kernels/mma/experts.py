"""A layer of experts on the `mma.sync` kernel."""

from ...cuda.targets import Target
from ...quant.schemes import Scheme
from ..family import Grouping
from ..layout import Layout
from ..moe.chains import CostedFamily
from ..moe.layer import GroupedLayer, as_dense
from ..moe.packing import Arrangement, arrange
from ..moe.problem import ExpertsLayout, ExpertsSignature
from ..problem import Signature
from . import cost
from .configs import Chip, Config, configs_of
from .kernel import MmaKernel, operands_of


class _Family(CostedFamily[Config]):
    def __init__(
        self, layout: ExpertsLayout, signature: ExpertsSignature, tokens: Scheme | None, chip: Chip, index: int
    ) -> None:
        """Without `tokens` it multiplies in 16 bits."""
        super().__init__(layout, signature, arrange(layout, False), tokens, Target(chip.target, index, chip.dependent))
        types = Signature(tokens.code_dtype if tokens else signature.dtype, signature.dtype)
        self._chip = chip
        self._operands = {each: operands_of(as_dense(each), types, not tokens, chip) for each in self.arrangements}
        most_scales = min(self._operands.values(), key=lambda operands: operands.scale_rows)  # a config must fit both
        self.allowed = [
            each for each in configs_of(chip, most_scales) if each.slices == 1 or not layout.batch_invariant
        ]

    def dense_clocks(self, config: Config, matrix: Arrangement, rows: int, m: int) -> float:
        return cost.clocks(self._chip, self._operands[matrix], rows, matrix.k_blocks, config, m)

    def kernel(self, config: Config, layout: Layout, signature: Signature, grouping: Grouping) -> MmaKernel:
        return MmaKernel(config, layout, signature, not self.tokens, self._chip, self.target.index, grouping)


def mma_experts(
    layout: ExpertsLayout, signature: ExpertsSignature, tokens: Scheme | None, chip: Chip, index: int
) -> GroupedLayer:
    return GroupedLayer(_Family(layout, signature, tokens, chip, index))
