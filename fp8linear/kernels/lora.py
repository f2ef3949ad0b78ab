"""Launches csrc/lora: the two halves of low-rank adapters, one before a layer's GEMM and one after it."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from ..cuda import driver
from ..cuda.compiler import Source
from ..cuda.targets import Target
from ..quant.schemes import ceil_div, round_up
from .arguments import AssignmentArguments, ExpandArguments, ShrinkArguments
from .gemm import MOST_CALLS, MOST_PLANS
from .quantizer import C_TYPES

MOST_RANK = 512
TILE_TOKENS, SHRINK_THREADS, EXPAND_THREADS = 32, 128, 256  # in a step, each kernel takes a column for each thread

_MOST_ROW_TILES, _MOST_SPLITS, _MOST_STEPS = 3, 16, 4
_BLOCKS_PER_SM, _STEPS_IN_MANY_WAVES = 2, 2  # on an H100, longer runs of steps get less of DRAM's bandwidth
_MOST_SPLIT_SUMS = 16384  # that each block of the second kernel reads


class Adapters(NamedTuple):
    """A layer's adapters, as stacks with one matrix for each. Each list has a stack for each part of the layer."""

    a: Sequence[Tensor]  # adapters × ... × rank × K, where any axes between have length 1
    b: Sequence[Tensor]  # adapters × ... × the part's columns × rank


class Assignment(NamedTuple):
    """Which tokens use which adapter, in int32. csrc/lora/tile.cuh explains the fields."""

    order: Tensor
    starts: Tensor
    adapters: Tensor


class Shape(NamedTuple):
    k: int
    widths: tuple[int, ...]  # of the parts
    rank: int


class Plan(NamedTuple):
    share: int  # the columns of K that a block of the first kernel takes
    run: int  # the columns of the result that a block of the second takes


def row_tiles(rows: int) -> int:
    """As few blocks across the rows as the registers allow, since each reads the tokens again."""
    return ceil_div(rows, 16 * ceil_div(rows, 16 * _MOST_ROW_TILES))


def sources_for(target: str, dtype: torch.dtype, rank: int, parts: int) -> tuple[Source, Source]:
    both: dict[str, int | str] = {"INPUT": C_TYPES[dtype], "RANK": rank}
    return (
        Source.of("lora_shrink", target, both | {"THREADS": SHRINK_THREADS, "ROW_TILES": row_tiles(rank * parts)}),
        Source.of("lora_expand", target, both | {"THREADS": EXPAND_THREADS}),
    )


class LoraKernels:
    """One shape and type on one device. Its tensors are contiguous and aligned, and M is positive."""

    def __init__(self, target: Target, dtype: torch.dtype, shape: Shape) -> None:
        """Making it compiles its kernels."""
        self.target, self.dtype, self.shape = target, dtype, shape
        self.rows = shape.rank * len(shape.widths)
        self.across = ceil_div(self.rows, 16 * row_tiles(self.rows))
        self._blocks = _BLOCKS_PER_SM * torch.cuda.get_device_properties(target.index).multi_processor_count
        sources = sources_for(target.name, dtype, shape.rank, len(shape.widths))
        self.shrink, self.expand = driver.load(sources, target.index, wants_l1=True)  # each load in flight takes a line
        self.plan_for = lru_cache(MOST_PLANS)(self._plan)

    def _plan(self, m: int) -> Plan:
        """Both kernels cut their work just finely enough to fill the GPU, if all tokens have the same adapter."""
        k, widths, rank = self.shape
        tiles, most_splits = ceil_div(m, TILE_TOKENS), _MOST_SPLIT_SUMS // (rank * min(m, TILE_TOKENS))
        splits = max(1, min(self._blocks // (tiles * self.across), most_splits, _MOST_SPLITS))
        one_wave = ceil_div(tiles * sum(widths), EXPAND_THREADS * self._blocks)
        steps = one_wave if one_wave <= _MOST_STEPS else _STEPS_IN_MANY_WAVES
        return Plan(round_up(ceil_div(k, splits), SHRINK_THREADS), steps * EXPAND_THREADS)

    def __call__(
        self,
        x: Tensor,
        adapters: Adapters,
        assignment: Assignment,
        layer: Callable[[], Tensor],
        plan: Plan | None = None,
    ) -> Tensor:
        """What `layer` returns, with the adapters' terms added. `plan` overrides the choice, for checks and tuning."""
        m, index = x.numel() // self.shape.k, self.target.index
        plan = plan or self.plan_for(m)
        shrunk = x.new_empty((ceil_div(self.shape.k, plan.share), m, self.rows), dtype=torch.float32)
        common = self, plan, (*map(Tensor.data_ptr, assignment), len(assignment.adapters), m), shrunk.data_ptr()
        driver.queue(_shrink(*common, x.data_ptr(), *map(Tensor.data_ptr, adapters.a)), index)
        out = layer()
        driver.queue(_expand(*common, out.data_ptr(), *map(Tensor.data_ptr, adapters.b)), index)
        return out

    def launch(self, kernel: driver.Kernel, blocks: int, threads: int) -> driver.Launch:
        return driver.Launch(kernel, (blocks, 1), threads, dependent=self.target.dependent)


def _tiles(assignment: AssignmentArguments) -> int:
    """All the numbers that csrc/lora/tile.cuh could give to tiles."""
    return min(assignment.groups, assignment.m) + (assignment.m - 1) // TILE_TOKENS


@lru_cache(MOST_CALLS)
def _shrink(
    kernels: LoraKernels, plan: Plan, fields: tuple[int, ...], shrunk: int, x: int, *weights: int
) -> tuple[driver.Call]:
    assignment, k = AssignmentArguments(*fields), kernels.shape.k
    splits = ceil_div(k, plan.share)
    arguments = ShrinkArguments(assignment, x, weights, shrunk, k, kernels.rows, splits, plan.share)
    blocks = 1 + _tiles(assignment) * splits * kernels.across  # the first has no tile
    return (kernels.launch(kernels.shrink, blocks, SHRINK_THREADS).with_arguments(arguments),)


@lru_cache(MOST_CALLS)
def _expand(
    kernels: LoraKernels, plan: Plan, fields: tuple[int, ...], shrunk: int, out: int, *weights: int
) -> tuple[driver.Call]:
    assignment, (k, widths, _) = AssignmentArguments(*fields), kernels.shape
    columns, blocks = (0, *accumulate(widths)), (0, *accumulate(ceil_div(width, plan.run) for width in widths))
    sizes = len(widths), ceil_div(k, plan.share), plan.run
    arguments = ExpandArguments(assignment, shrunk, weights, out, columns, blocks, *sizes)
    return (kernels.launch(kernels.expand, _tiles(assignment) * blocks[-1], EXPAND_THREADS).with_arguments(arguments),)
