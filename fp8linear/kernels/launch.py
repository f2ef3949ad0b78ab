"""What the GEMMs on our kernels share: compiling ahead of time, and planning once for each number of tokens."""

from abc import abstractmethod
from typing import Generic, TypeVar

from ..cuda import driver
from ..cuda.compiler import Source
from ..quant.schemes import BLOCK_K, ceil_div
from .packing import split_width
from .problem import Gemm, Layout, Signature
from .quantizer import is_aligned

Step = TypeVar("Step")

NO_MAP = bytes(128)
"""In place of a tensor map that a kernel will not use."""

_MOST_STEPS = 16384


class PlannedGemm(Gemm, Generic[Step]):
    """A step is all that a call needs for one number of tokens."""

    def __init__(self, layout: Layout, signature: Signature, index: int) -> None:
        self._layout, self._signature, self._index = layout, signature, index
        self._n, self._k, self._offset = layout.n, layout.k, layout.offset
        self._k_blocks = ceil_div(layout.offset + layout.k, BLOCK_K)
        self._whole, self._tail = split_width(layout.k, layout.offset)
        self._aligned = is_aligned(layout.k, layout.offset)
        self._takes_codes = signature.input.itemsize == 1
        self._steps: dict[int, Step] = {}
        self._prepared = False

    @abstractmethod
    def sources(self) -> list[Source]:
        """Every kernel that some number of tokens needs."""

    @abstractmethod
    def _plan(self, m: int) -> Step: ...

    def prepare(self) -> None:
        if not self._prepared:
            driver.load(self.sources(), self._index)
            self._prepared = True

    def _step(self, m: int) -> Step:
        """For an `m` that is not yet in `_steps`."""
        if len(self._steps) > _MOST_STEPS:
            self._steps.clear()
        step = self._steps[m] = self._plan(m)
        return step

    def _tail_map(self, codes: int, box_rows: int) -> bytes:
        """Describes the last, short K block of the packed codes at this address, if there is one."""
        if not self._tail:
            return NO_MAP
        start = codes + self._whole * self._n * BLOCK_K
        return driver.tensor_map(self._index, start, 1, self._n, self._tail, self._tail, box_rows, BLOCK_K)
