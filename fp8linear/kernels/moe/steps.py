"""The small kernels around the grouped GEMMs: the top-k, the sort, quantizing into sorted order, the weighted sum."""

from itertools import accumulate
from typing import NamedTuple

import torch

from ...cuda import driver
from ...cuda.compiler import Source
from ...cuda.driver import Call
from ...cuda.targets import Target
from ...quant.activation import Activation
from ...quant.schemes import BLOCK_K, MXFP8, Scheme, ceil_div, round_up
from ..arguments import (
    ActivationParameters,
    CombineArguments,
    Quantization,
    RouteArguments,
    Routing,
    ScatterArguments,
    Sorting,
    TokenArguments,
    Tokens,
)
from ..quantizer import C_TYPES, Quantizer, activation_defines, fragment_launch
from .packing import ALIGNMENT, Arrangement
from .router import Router

_GROUP_ALIGNMENT = 4
_MOST_THREADS, _MOST_ROUTING_BLOCKS = 1024, 32
_SLOTS_IN_SHARE = 256  # each takes a store to a line of its own, which is slow from one SM
_COMBINE_THREADS = 128
_CHOOSING_WARPS = 4


class Sizes(NamedTuple):
    """Bounds that hold for any routing of so many slots, so that the host never has to look at one."""

    slots: int
    experts: int
    block_m: int

    @property
    def positions(self) -> int:
        return round_up(self.slots + (_GROUP_ALIGNMENT - 1) * min(self.experts, self.slots), _GROUP_ALIGNMENT)

    @property
    def token_tiles(self) -> int:
        groups = min(self.experts, self.slots)
        return groups + (self.slots - groups) // self.block_m

    @property
    def sorting_bytes(self) -> tuple[int, ...]:
        """Of each field of a `Sorting`."""
        return 4, 16 * self.token_tiles, 4 * self.slots, 4 * self.positions


class Scratch:
    """The places of several buffers in one allocation."""

    def __init__(self, *sizes: int) -> None:
        *self._offsets, self.size = accumulate((round_up(size, 256) for size in sizes), initial=0)

    def buffers(self, start: int) -> tuple[int, ...]:
        """Each buffer's address, given the allocation's."""
        return tuple(start + offset for offset in self._offsets)


class Input(NamedTuple):
    """A GEMM's tokens, and their scales if they are codes: [K block][row]."""

    tokens: Tokens
    scales: int = 0

    @classmethod
    def at(cls, values: int, scales: int, rows: int, k_blocks: int) -> "Input":
        return cls(Tokens(values, k_blocks * BLOCK_K, rows, k_blocks * BLOCK_K), scales)

    def filled_from(self, source: Tokens) -> Quantization:
        tokens = self.tokens
        return Quantization(
            source, tokens.values, self.scales, k_blocks=tokens.columns // BLOCK_K, scale_stride=tokens.rows
        )


def parameters_of(activation: Activation | None) -> ActivationParameters:
    return (
        ActivationParameters(activation.limit, activation.alpha, activation.beta)
        if activation
        else ActivationParameters()
    )


class Steps:
    """Gives their launches for one type of input on one device."""

    def __init__(self, target: Target, dtype: torch.dtype, tokens: Scheme | None, rotated: bool) -> None:
        """`tokens` is the scheme that the GEMMs want their input in. Without one it is copied, in FP32 if `rotated`."""
        self._target = target
        self.token_dtype = tokens.code_dtype if tokens else torch.float32 if rotated else dtype
        types = dtype if tokens else self.token_dtype, self.token_dtype
        self._quantize = Quantizer(target, *types, BLOCK_K, 0, rotated and bool(tokens), tokens == MXFP8).source
        scatter = Source("moe_scatter", target.name, self._quantize.defines).with_defines({"GATHERS": False})
        self._scatter = scatter if tokens else scatter.with_defines({"CODE": C_TYPES[None]})
        self._in_place = scatter.with_defines({"GATHERS": True})
        self._route = Source("moe_route", target.name, ())
        self._combine = Source.of("moe_combine", target.name, {"OUTPUT": C_TYPES[dtype]})

    def sources(self, gathers: bool = False) -> list[Source]:
        return [self._route, self._in_place if gathers else self._scatter, self._combine]

    def activator(self, activation: Activation, gated: bool, interleaved: bool) -> Source:
        """The kernel that applies the activation to the first GEMM's output, and quantizes the result."""
        defines = {**activation_defines(activation, gated), "INTERLEAVED": interleaved, "PASSES_ON": True}
        return self._quantize.with_defines(defines)

    def choosers(self, router: Router, known_ids: int) -> tuple[Source, Source]:
        """The kernel that only chooses the experts, and the sort that chooses them first."""
        defines: dict[str, int | str] = {"LOGITS": C_TYPES[router.dtype]}
        defines["LOGITS_PER_LANE"] = router.ids_per_lane(known_ids)
        return Source.of("moe_choose", self._target.name, defines), self._route.with_defines(defines)

    def choose(self, router: Router, routing: Routing) -> Call:
        grid, kernel = (
            (ceil_div(routing.slots // routing.top_k, _CHOOSING_WARPS), 1),
            self.choosers(router, routing.known_ids)[0],
        )
        return self._launch(kernel, grid, 32 * _CHOOSING_WARPS).with_arguments(routing)

    def route(
        self,
        routing: Routing,
        sorting: Sorting,
        block_m: int,
        scatters: bool = True,
        ends: int = 0,
        router: Router | None = None,
    ) -> Call:
        """Given a `router`, it first chooses the experts of at most 16 tokens."""
        slots, experts = routing.slots, routing.experts
        kernel, threads, shared = self._route, min(_MOST_THREADS, round_up(max(slots, experts), 32)), 256 + 8 * experts
        if router:
            kernel, shared = self.choosers(router, routing.known_ids)[1], shared + 4 * slots
            threads = max(32 * slots // routing.top_k, min(_MOST_THREADS // 2, round_up(experts, 32)))
        blocks = 1 if router else min(_MOST_ROUTING_BLOCKS, ceil_div(slots, _SLOTS_IN_SHARE))
        launch = self._launch(kernel, (blocks, 1), threads, shared)
        return launch.with_arguments(RouteArguments(routing, sorting, ends, block_m, scatters))

    def scatter(self, source: Tokens, to: Input, sorting: Sorting, copies: int, gathers: bool = False) -> Call:
        """Each row of `source` belongs to `copies` consecutive slots. It must come straight after `route`.

        For a GEMM that `gathers`, the rows are only quantized, and keep their order.
        """
        work, kernel = to.filled_from(source), self._in_place if gathers else self._scatter
        return self._by_fragments(kernel, work).with_arguments(ScatterArguments(work, sorting.position_of, copies))

    def activate(
        self, kernel: Source, activation: Activation | None, values: Tokens, up: Arrangement, item: int, to: Input
    ) -> Call:
        """`values` has the inner size as its columns, and `item` bytes in each."""
        work = to.filled_from(values)
        second = values.values + item * (ALIGNMENT if up.interleaved else up.n // 2)
        return self._by_fragments(kernel, work).with_arguments(TokenArguments(work, second, parameters_of(activation)))

    def combine(
        self, values: int, sorting: Sorting, weights: int, count: int, out: int, shape: tuple[int, int]
    ) -> Call:
        """Each row of `out` is the sum of `count` consecutive slots, times their weights."""
        rows, width = shape
        launch = self._launch(self._combine, (rows, ceil_div(width, ALIGNMENT * _COMBINE_THREADS)), _COMBINE_THREADS)
        return launch.with_arguments(CombineArguments(values, sorting.position_of, weights, out, width, count))

    def _launch(self, source: Source, grid: tuple[int, int], threads: int, shared: int = 0) -> driver.Launch:
        return driver.Launch(self._kernel(source), grid, threads, shared, dependent=self._target.dependent)

    def _by_fragments(self, source: Source, work: Quantization) -> driver.Launch:
        return fragment_launch(self._kernel(source), work.tokens.rows, work.k_blocks, self._target.dependent)

    def _kernel(self, source: Source) -> driver.Kernel:
        return driver.load([source], self._target.index)[0]
