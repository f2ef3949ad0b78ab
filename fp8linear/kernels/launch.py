"""What the GEMMs on our kernels share: compiling ahead of time, planning once for each M, and filling in a Problem."""

from abc import abstractmethod
from typing import Generic, TypeVar

import torch

from ..cuda import driver
from ..cuda.compiler import Source
from ..quant.schemes import BLOCK_K, ceil_div, round_up
from .arguments import Problem, Tokens
from .packing import CHUNK, split_width
from .problem import Gemm, Layout, Signature
from .quantizer import C_TYPES, TokenScales, is_aligned, readable

Plan = TypeVar("Plan")

NO_MAP = driver.TensorMap()
"""In place of a tensor map that a kernel will not use."""

MOST_TOKENS_TO_PREFETCH = 512
"""More tokens keep DRAM busy by themselves while they are quantized."""

_MOST_PLANS = 16384


def epilogue_defines(layout: Layout, signature: Signature, widest_store: int) -> dict[str, int | str]:
    """The macros of csrc/common/epilogue.cuh, for a kernel whose threads hold `widest_store` neighbouring columns."""
    return {
        "OUTPUT": C_TYPES[signature.output],
        "BIAS": C_TYPES[signature.bias],
        "ACCUMULATE": signature.accumulate,
        "OUT_VECTOR": widest_store if layout.n % widest_store == 0 else 1,
        "FACTORS": False,
    }


class PlannedGemm(Gemm, Generic[Plan]):
    """A plan is all that a call needs for one number of tokens."""

    def __init__(self, layout: Layout, signature: Signature, index: int, weight_scale_stride: int) -> None:
        self._layout, self._signature, self._index = layout, signature, index
        self._n, self._k, self._offset = layout.n, layout.k, layout.offset
        self._k_blocks = ceil_div(layout.offset + layout.k, BLOCK_K)
        self._whole, self._tail = split_width(layout.k, layout.offset)
        self._scale_stride = weight_scale_stride
        self._aligned = is_aligned(layout.k, layout.offset)
        self._takes_codes = signature.input.itemsize == 1
        self._plans: dict[int, Plan] = {}
        self._prepared = False

    @abstractmethod
    def sources(self) -> list[Source]:
        """Every kernel that some number of tokens needs."""

    @abstractmethod
    def _plan(self, m: int) -> Plan: ...

    def prepare(self) -> None:
        if not self._prepared:
            driver.load(self.sources(), self._index)
            self._prepared = True

    def _new_plan(self, m: int) -> Plan:
        """For an `m` that is not yet in `_plans`."""
        if len(self._plans) > _MOST_PLANS:
            self._plans.clear()
        plan = self._plans[m] = self._plan(m)
        return plan

    def _template(self, band_bits: int, prefetch_k_blocks: int = 0) -> Problem:
        """The fields that are the same in every call of one plan."""
        return Problem(
            n=self._n,
            k_blocks=self._k_blocks,
            whole_k_blocks=self._whole,
            tail_bytes=self._tail,
            weight_scale_stride=self._scale_stride,
            token_scale_bits=self._signature.scale_rows.bit_length() - 1,
            band_bits=band_bits,
            prefetch_k_blocks=prefetch_k_blocks,
        )

    def _copyable(self, x: torch.Tensor, m: int) -> tuple[torch.Tensor, Tokens]:
        """`x`, or a zero-filled copy if it does not lie in whole aligned chunks; and its description."""
        k, offset, chunk = self._k, self._offset, CHUNK // x.element_size()
        x, stride = readable(x, k, False)
        if (k | offset | stride) % chunk == 0 and stride >= k and x.data_ptr() % CHUNK == 0:
            return x, Tokens(values=x.data_ptr(), stride=stride, rows=m, columns=k, offset=offset)
        width = round_up(offset + k, chunk)
        padded = x.new_zeros((m, width))
        padded[:, offset : offset + k] = x.reshape(m, k)
        return padded, Tokens(values=padded.data_ptr(), stride=width, rows=m, columns=width)

    def _tail_map(self, codes: int, box_rows: int) -> driver.TensorMap:
        """Describes the last, short K block of the packed codes at this address, if there is one."""
        if not self._tail:
            return NO_MAP
        start = codes + self._whole * self._n * BLOCK_K
        return driver.tensor_map(self._index, start, 1, self._n, self._tail, self._tail, box_rows, BLOCK_K)


NO_SCALES: TokenScales = (0, 0, 0)


def fill_problem(
    template: Problem,
    tokens: Tokens,
    token_scales: TokenScales,
    codes: torch.Tensor,
    scales: torch.Tensor,
    bias: torch.Tensor | None,
    out: torch.Tensor,
) -> Problem:
    """A copy of `template` with one call's tensors. `bias` and `out` must be contiguous."""
    problem = Problem.from_buffer_copy(template)
    problem.tokens = tokens
    problem.token_scales, problem.token_scale_row_stride, problem.token_scale_k_stride = token_scales
    problem.weights, problem.weight_scales, problem.out = codes.data_ptr(), scales.data_ptr(), out.data_ptr()
    if bias is not None:
        problem.bias = bias.data_ptr()
    return problem
