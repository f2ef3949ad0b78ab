"""Plans and launches csrc/sm100/gemm.cu, and leaves few tokens to the `mma.sync` kernel."""

from ...cuda import driver
from ...cuda.compiler import Source
from ...quant.schemes import BLOCK_K, MXFP8, ceil_div
from ..arguments import Problem, Sm100Arguments
from ..launch import epilogue_defines
from ..mma.configs import Chip
from ..mma.gemm import MmaGemm, Plan
from ..problem import Layout, Signature
from ..quantizer import C_TYPES

WIDTHS = (256, 192, 128, 64)
"""The weight rows of a tile."""

SHARED_BYTES = 216 * 1024  # the rest would not hold another stage
_BLOCK_M, _THREADS = 128, 320
_FEW_TOKENS = 16  # these leave a tile nearly empty, and only the mma.sync kernel splits K
_BAND_BITS = 5


def width_for(m: int, n: int, sms: int) -> int:
    """The width that takes the fewest clocks. The rates are from the data sheet, and have not been fitted."""

    def clocks(width: int) -> float:
        tensor_cores, shared_memory = 2 * width, 1.5 * (_BLOCK_M + width)  # for one K block
        return ceil_div(ceil_div(m, _BLOCK_M) * ceil_div(n, width), sms) * max(tensor_cores, shared_memory)

    return min(WIDTHS, key=clocks)


class Sm100Gemm(MmaGemm):
    def __init__(self, layout: Layout, signature: Signature, chip: Chip, index: int, width: int | None = None) -> None:
        """`width` overrides the heuristics, for tests and tuning."""
        super().__init__(layout, signature, False, chip, index)
        self._width = width
        self._few = 0 if width or layout.batch_invariant else _FEW_TOKENS

    def source_of_width(self, width: int) -> Source:
        layout, signature = self._layout, self._signature
        defines: dict[str, int | str] = {
            **epilogue_defines(layout, signature, 8),
            "INPUT": C_TYPES[layout.scheme.code_dtype],
            "SCALE_ROWS": layout.block[0],
            "MX": layout.scheme == MXFP8,
            "BLOCK_N": width,
            "SHARED_BYTES": SHARED_BYTES,
        }
        return Source.of("sm100_gemm", self._chip.target, defines)

    def _gemm_sources(self) -> list[Source]:
        configs = dict.fromkeys(self._planner.plan(m) for m in range(1, self._few + 1))
        return [*map(self.source_of, configs), *map(self.source_of_width, [self._width] if self._width else WIDTHS)]

    def _plan(self, m: int) -> Plan:
        if m <= self._few:
            return super()._plan(m)
        width = self._width or width_for(m, self._n, self._chip.sms)
        (kernel,) = driver.load([self.source_of_width(width)], self._index)
        blocks = min(self._chip.sms, ceil_div(m, _BLOCK_M) * ceil_div(self._n, width))
        launch = driver.Launch(kernel, (blocks, 1), _THREADS, SHARED_BYTES)
        quantize = self._quantizer.launch_for(m) if self._quantizer else None
        return Plan(self._template(_BAND_BITS), launch, quantize, width)

    def _launch(self, plan: Plan, problem: Problem) -> None:
        if not plan.box_rows:
            super()._launch(plan, problem)
            return
        x = problem.tokens
        tokens = driver.tensor_map(
            self._index, x.values, 1, x.rows, x.columns, x.stride, min(x.rows, _BLOCK_M), BLOCK_K
        )
        plan.launch(Sm100Arguments(tokens=tokens, tail=self._tail_map(problem.weights, plan.box_rows), problem=problem))
