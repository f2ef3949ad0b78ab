"""The backward pass of one projection of experts: each slot's gradient times its expert's matrix.

    route       sorts the slots by expert
    scatter     copies each slot's gradient to its position
    dequantize  writes every expert's matrix in the gradient's type
    GEMM        PyTorch's grouped product
    combine     takes the results back to the slots' order, times the router's weights, and adds up each token's

Positions that no slot has hold garbage. A row of the product depends on no other, and `combine` skips them.
"""

from functools import lru_cache
from itertools import pairwise

import torch
from torch import Tensor

from ...cuda import driver
from ...cuda.targets import Target
from ...quant.schemes import BLOCK_K, ceil_div, round_up
from ..arguments import DequantizeArguments, PackedMatrix, Routing, Sorting, Tokens
from ..dequantize import Dequantizer
from ..gemm import MOST_CALLS, MOST_PLANS
from ..quantizer import readable
from .packing import ALIGNMENT, Arrangement
from .problem import Choices
from .steps import Input, Scratch, Sizes, Steps

_MOST_GROUPS = 1023  # that PyTorch's kernel takes


class SortedProducts:
    """A result for each slot, which lies at the slot's position."""

    def __init__(self, steps: Steps, index: int, values: Tensor, position_of: Tensor, matrix: Arrangement) -> None:
        self._steps, self._index, self._matrix = steps, index, matrix
        self._values, self._position_of = values, position_of

    @property
    def served(self) -> Tensor:
        """For each slot, whether it has an expert."""
        return self._position_of >= 0

    def summed(self, weights: Tensor, count: int) -> Tensor:
        """The sums of each `count` slots times their FP32 `weights`, without the slots that have no expert."""
        values, matrix = self._values, self._matrix
        shape = len(self._position_of) // count, values.shape[1]
        out = values.new_empty(shape)
        at = values.data_ptr(), self._position_of.data_ptr(), weights.data_ptr(), out.data_ptr()
        driver.queue(_combine(self._steps, *at, count, shape), self._index)
        out, grid = matrix.columns.undo_columns(out), matrix.grid
        return out if out.shape[1] == grid.inputs else out.narrow(1, grid.margins[0], grid.inputs).contiguous()


class GroupedBackward:
    """For one projection and type on one device. Making it compiles its kernels."""

    def __init__(self, target: Target, matrix: Arrangement, experts: int, dtype: torch.dtype) -> None:
        self._index, self._matrix, self._experts = target.index, matrix, experts
        self._steps = Steps(target, dtype, None, False)
        driver.load(self._steps.sources(), target.index)

        # Rows get their stored order back, which costs nothing here. Only a shard's columns are out of order.
        self._n, self._rows, columns = matrix.grid.n, round_up(matrix.grid.n, ALIGNMENT), round_up(matrix.k, ALIGNMENT)
        (whole, tail), offset = matrix.widths, matrix.offset
        template = DequantizeArguments(
            PackedMatrix(matrix.n, offset + matrix.k, whole, tail, whole * BLOCK_K + offset, matrix.scale_places),
            code_stride=matrix.code_bytes,
            scale_stride=matrix.scales.size * matrix.scheme.scale_dtype.itemsize // 4,
            out_stride=self._rows * columns,
            rows=self._n,
            columns=columns,
            first_column=offset,
        )
        self._dequantizer = Dequantizer(target, matrix.scheme, dtype, (experts, self._rows, columns), template)

    def dequantize(self, codes: Tensor, scales: Tensor) -> Tensor:
        """Each expert's matrix, with its arranged columns, and zero-filled to multiples of eight both ways."""
        places = self._matrix.rows.places(codes.device)
        stack = self._dequantizer(codes, scales, 0 if places is None else places.data_ptr())
        if self._rows != self._n:
            stack[:, self._n :] = 0
        return stack

    def __call__(self, gradient: Tensor, choices: Choices, codes: Tensor, scales: Tensor) -> SortedProducts:
        """`gradient` has a row for each slot, or one for each token."""
        stack = self.dequantize(codes, scales)  # first, so that the GPU has work while the host prepares the rest
        (ids, _, expert_map), experts, rows = choices, self._experts, self._rows
        slots, top_k, width = ids.numel(), ids.shape[1], round_up(rows, BLOCK_K)
        gradient = gradient if rows == self._n else torch.nn.functional.pad(gradient, (0, rows - self._n))
        gradient, stride = readable(gradient, rows, True)

        sizes, scratch = _sizes(slots, experts)
        ends, position_of = (codes.new_empty(count, dtype=torch.int32) for count in (experts, slots))
        others, above = codes.new_empty(scratch.size), gradient.new_empty((sizes.positions, width))
        table, known_ids = (0, experts) if expert_map is None else (expert_map.data_ptr(), len(expert_map))
        routing = ids.data_ptr(), 0, table, slots, top_k, experts, known_ids, ids.dtype == torch.int64
        tokens = gradient.data_ptr(), stride, len(gradient), rows
        at = (each.data_ptr() for each in (ends, position_of, others, above))
        driver.queue(_sort(self._steps, routing, tokens, *at), self._index)

        below = _grouped_product(above if width == rows else above[:, :rows], stack, ends)
        return SortedProducts(self._steps, self._index, below, position_of, self._matrix)


def _grouped_product(rows: Tensor, stack: Tensor, ends: Tensor) -> Tensor:
    """PyTorch has one kernel for BF16 on Hopper and on the B200. Elsewhere it reads `ends` and loops, as this does."""
    if len(stack) <= _MOST_GROUPS:
        return torch._grouped_mm(rows, stack, ends)
    out = rows.new_empty((len(rows), stack.shape[2]))
    for matrix, (start, end) in zip(stack, pairwise([0, *ends.tolist()]), strict=True):
        torch.mm(rows[start:end], matrix, out=out[start:end])
    return out


@lru_cache(MOST_PLANS)
def _sizes(slots: int, experts: int) -> tuple[Sizes, Scratch]:
    """With the places of what `route` writes for our own GEMMs only. One tile can hold all slots, so it lists few."""
    sizes = Sizes(slots, experts, slots)
    token_tiles, groups, _, token_of = sizes.sorting_bytes
    return sizes, Scratch(token_tiles, groups, token_of)


@lru_cache(MOST_CALLS)
def _sort(
    steps: Steps, routing_at: tuple[int, ...], tokens_at: tuple[int, ...], ends: int, position_of: int, *at: int
) -> tuple[driver.Call, ...]:
    routing, tokens, (others, out) = Routing(*routing_at), Tokens(*tokens_at), at
    sizes, scratch = _sizes(routing.slots, routing.experts)
    token_tiles, groups, token_of = scratch.buffers(others)
    sorting = Sorting(token_tiles, groups, position_of, token_of)
    to = Input.at(out, 0, sizes.positions, ceil_div(tokens.columns, BLOCK_K))
    route = steps.route(routing, sorting, sizes.block_m, ends=ends)
    return route, steps.scatter(tokens, to, sorting, routing.slots // tokens.rows)


@lru_cache(MOST_CALLS)
def _combine(
    steps: Steps, values: int, position_of: int, weights: int, out: int, count: int, shape: tuple[int, int]
) -> tuple[driver.Call]:
    return (steps.combine(values, Sorting(position_of=position_of), weights, count, out, shape),)
