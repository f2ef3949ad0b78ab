"""Plans and launches csrc/sm100/gemm.cu, and leaves few tokens to the `mma.sync` kernel."""

from ...cuda import driver
from ...cuda.compiler import Source
from ...quant.schemes import BLOCK_K, MXFP8, ceil_div
from ..mma.configs import Chip
from ..mma.gemm import MmaGemm, Step
from ..problem import Layout, Signature
from ..quantizer import C_TYPES

WIDTHS = (256, 192, 128, 64)
"""The weight rows of a tile."""

SHARED_BYTES = 216 * 1024  # the rest would not hold another stage
_TOKENS, _THREADS = 128, 320
_FEW_TOKENS = 16  # these leave a tile nearly empty, and only the mma.sync kernel splits K
_BAND_BITS = 5


def width_for(m: int, n: int, sms: int) -> int:
    """The width that takes the fewest clocks. The rates are from the data sheet, and have not been fitted."""

    def clocks(width: int) -> float:
        tensor_cores, shared_memory = 2 * width, 1.5 * (_TOKENS + width)  # for one K block
        return ceil_div(ceil_div(m, _TOKENS) * ceil_div(n, width), sms) * max(tensor_cores, shared_memory)

    return min(WIDTHS, key=clocks)


class Sm100Gemm(MmaGemm):
    def __init__(self, layout: Layout, signature: Signature, chip: Chip, index: int, width: int | None = None) -> None:
        """`width` overrides the planner, for tests and tuning."""
        super().__init__(layout, signature, False, chip, index)
        self._width = width
        self._few = 0 if width or layout.batch_invariant else _FEW_TOKENS

    def source_of_width(self, width: int) -> Source:
        layout, signature = self._layout, self._signature
        defines: dict[str, int | str] = {
            "INPUT": C_TYPES[layout.scheme.code_dtype],
            "OUTPUT": C_TYPES[signature.output],
            "BIAS": C_TYPES[signature.bias],
            "ACCUMULATE": signature.accumulate,
            "ALIGNED_OUT": layout.n % 8 == 0,
            "SCALE_ROWS": layout.block[0],
            "MX": layout.scheme == MXFP8,
            "BLOCK_N": width,
            "SHARED_BYTES": SHARED_BYTES,
        }
        return Source.of("sm100_gemm", self._chip.target, defines)

    def _gemm_sources(self) -> list[Source]:
        configs = dict.fromkeys(self._planner.plan(m) for m in range(1, self._few + 1))
        return [*map(self.source_of, configs), *map(self.source_of_width, [self._width] if self._width else WIDTHS)]

    def _plan(self, m: int) -> Step:
        if m <= self._few:
            return super()._plan(m)
        width = self._width or width_for(m, self._n, self._chip.sms)
        (kernel,) = driver.load([self.source_of_width(width)], self._index)
        blocks = min(self._chip.sms, ceil_div(m, _TOKENS) * ceil_div(self._n, width))
        launch = driver.Launch(kernel, (blocks, 1), _THREADS, SHARED_BYTES)
        return Step(launch, self._quantizer.launch_for(m) if self._quantizer else None, _BAND_BITS, width)

    def _launch(self, step: Step, problem: bytes, tokens: tuple[int, ...], codes: int) -> None:
        if step.box_rows:
            address, stride, m, k = tokens[:4]
            token_map = driver.tensor_map(self._index, address, 1, m, k, stride, min(m, _TOKENS), BLOCK_K)
            problem = token_map + self._tail_map(codes, step.box_rows) + problem + bytes(-len(problem) % 64)
        step.launch(problem)
