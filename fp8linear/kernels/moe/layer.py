"""A layer of experts on any family of our kernels, as a chain of launches.

    choose    finds each token's experts, if the layer is given the router's logits and no later step does it
    route     sorts the slots by expert, and lists the tiles
    scatter   quantizes each token, and writes it to its slots' positions unless the GEMM can gather it
    GEMM      the gate and the up projection
    activate  applies the activation and quantizes, unless the GEMM's epilogue has
    GEMM      the down projection
    combine   adds up each token's slots

Chains for few tokens leave steps out. The host never reads the routing. Every grid and buffer is sized for the worst
case, so a CUDA graph can replay a call. Calls are planned, and their arguments kept, as in kernels/gemm.py.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...cuda import driver
from ...cuda.compiler import Source
from ...cuda.driver import Call
from ...quant.rotation import rotate
from ...quant.schemes import BLOCK_K, round_up
from ..arguments import Experts, Problem, Routing, Sorting, Tokens
from ..family import GemmKernel, Grouping
from ..gemm import MOST_CALLS, MOST_PLANS
from ..layout import Layout
from ..problem import Signature
from ..quantizer import readable
from .chains import Chain, GroupedFamily, Prequantized, Unsorted
from .packing import ALIGNMENT, Arrangement
from .problem import Choices, ExpertsLayer, Logits, Projection, Which
from .router import Router
from .steps import Input, Scratch, Sizes, Steps, parameters_of

_At = tuple[Any, ...]
"""The fields of a struct, or the addresses of a projection's codes, scales and bias."""

_Gemm = Callable[..., Call]
"""A grouped GEMM with its grid. It takes its input, its weights, its output's address, the routing and the sorting."""

Chooser = Literal["gemms", "sort", "own launch"]
"""What finds the experts from the router's logits."""

MOST_IDS_IN_GEMMS = 4
"""For each lane. With more, choosing in every block takes longer than the launch that it saves."""

MOST_TOKENS_IN_SORT, MOST_IDS_IN_SORT = 16, 96
"""The sort has one SM, and a warp for each token. With more ids in all their first lanes, a launch takes less time."""


@dataclass(frozen=True, eq=False)
class Plan:
    """All that a call needs for one number of tokens."""

    scratch: Scratch
    calls: Callable[..., Iterator[Call]]  # takes the scratch's buffers, tokens, routing, output and then the weights


class GroupedLayer(ExpertsLayer):
    def __init__(self, family: GroupedFamily[Any], chain: Chain | None = None) -> None:
        """`chain` overrides the family's choice, for tests and tuning."""
        super().__init__(family.layout, family.signature)
        self._family, self._forced, self._index = family, chain, family.target.index
        self._up, self._down = family.arrangements
        self._steps = Steps(family.target, self.signature.dtype, family.tokens, self.layout.scheme.rotated)
        # If it is not whole, `run` calls `project` twice.
        self._is_whole = family.tokens is not None and self.signature.activation is not None
        self._whole_plan = lru_cache(MOST_PLANS)(self._plan)
        self._projection_plan = lru_cache(MOST_PLANS)(self._plan_projection)
        router = self.signature.router
        if self._is_whole and router and router.fits(self.signature.known_ids, self.signature.top_k):
            batches = range(MOST_TOKENS_IN_SORT + 1, 0, -1)
            self.routed_batches = sorted({(self._chain_for(m, True), self.chooser(m)): m for m in batches}.values())

    # Compiling

    def forced(self, chain: Chain) -> "GroupedLayer":
        return GroupedLayer(self._family, chain)

    def variants(self) -> dict[str, ExpertsLayer]:
        return {str(chain.up): self.forced(chain) for chain in self._family.all_chains()}

    def sources(self) -> list[Source]:
        """Every kernel that some number of tokens needs."""
        chains = [self._forced] if self._forced else list(self._family.chains(self._is_whole))
        kernels = [self._kernels(chain, self._is_whole) for chain in chains]
        sources = self._steps.sources(self._is_whole and self._family.gathers)
        if self._is_whole and not all(up.signature.activation for up, _ in kernels):
            sources.append(self._activator())
        if self.routed_batches:
            sources += self._steps.choosers(self._router, self.signature.known_ids)
            unsorted = (self._chain_for(m, True) for m in self.routed_batches if self.chooser(m) == "gemms")
            kernels += [self._kernels(chain, True, chooses=True) for chain in unsorted]
        return sources + [kernel.source for pair in kernels for kernel in pair]

    def prepare(self) -> None:
        driver.load(self.sources(), self._index)

    def _chain_for(self, m: int, whole: bool) -> Chain:
        return self._forced or self._family.chain_for(m, whole)

    @property
    def _router(self) -> Router:
        assert self.signature.router
        return self.signature.router

    def chooser(self, m: int) -> Chooser:
        ids = self._router.ids_per_lane(self.signature.known_ids)
        if isinstance(self._chain_for(m, True), Unsorted):
            return "gemms" if ids <= MOST_IDS_IN_GEMMS else "own launch"
        return "sort" if m <= MOST_TOKENS_IN_SORT and m * ids <= MOST_IDS_IN_SORT else "own launch"

    def _activator(self) -> Source:
        assert self.signature.activation
        return self._steps.activator(self.signature.activation, self.layout.gated, self._up.interleaved)

    def _kernels(self, chain: Chain, whole: bool, chooses: bool = False) -> tuple[GemmKernel[Any], GemmKernel[Any]]:
        """For the `whole` layer, or for each projection alone."""
        family, (dtype, _, known_ids, biases, activation, router) = self._family, self.signature
        takes_codes = isinstance(chain, Prequantized) and family.tokens is not None
        source = self._steps.token_dtype if takes_codes else dtype
        up, down = (Signature(source, dtype, torch.float32 if biased else None) for biased in biases)
        # No epilogue rotates, or quantizes K blocks that start at an offset.
        quantizes = family.can_activate(chain.up) and not (self.layout.scheme.rotated or self._down.offset)
        if whole and (quantizes or not takes_codes):
            up = up._replace(activation=activation, codes_out=takes_codes)

        first, second = (
            Grouping(self.layout.experts, matrix.factors, matrix.interleaved, self.layout.gated)
            for matrix in family.arrangements
        )
        first = first._replace(gathers=whole and takes_codes and family.gathers)
        if isinstance(chain, Unsorted):
            choice = (router.dtype, 32 * router.ids_per_lane(known_ids)) if router and chooses else None
            first = first._replace(schedule="SLOTS", logits=choice)
            second = second._replace(schedule="SLOT_SUM", logits=choice)
        return (
            family.kernel(chain.up, as_dense(self._up), up, first),
            family.kernel(chain.down, as_dense(self._down), down, second),
        )

    # Planning

    def _sizes(self, m: int, kernel: GemmKernel[Any]) -> Sizes:
        return Sizes(m * self.signature.top_k, self.layout.experts, kernel.block_m)

    def _gemm(self, kernel: GemmKernel[Any], matrix: Arrangement, token_tiles: int, rows: int, **fields: int) -> _Gemm:
        """The output has so many `rows`. `fields` are those of `Experts` that this chain needs."""
        launcher, (whole, tail) = kernel.launcher(kernel.grouped(token_tiles), rows), matrix.widths
        template = Problem(n=matrix.n, k_blocks=matrix.k_blocks, whole_k_blocks=whole, tail_bytes=tail)
        template.weight_scale_stride = matrix.scale_stride
        template.experts = Experts(
            weight_stride=matrix.code_bytes,
            scale_stride=matrix.scales.size * matrix.scheme.scale_dtype.itemsize // 4,
            weight_offset=matrix.offset,
            activation=parameters_of(self.signature.activation),
            **fields,
        )

        def call(x: Input, weight: _At, out: int, routing: Routing, sorting: Sorting, out_scales: int = 0) -> Call:
            problem = Problem.from_buffer_copy(template)
            problem.tokens, problem.token_scales, problem.out = x.tokens, x.scales, out
            problem.token_scale_row_stride, problem.token_scale_k_stride = 1, x.tokens.rows
            problem.weights, problem.weight_scales, problem.bias = weight
            problem.experts.routing, problem.experts.sorting, problem.experts.out_scales = routing, sorting, out_scales
            return launcher(problem)

        return call

    def _plan(self, m: int, chooses: bool) -> Plan:
        chain, chooser = self._chain_for(m, True), self.chooser(m) if chooses else None
        kernels, router = self._kernels(chain, True, chooser == "gemms"), self._router if chooser == "sort" else None
        if isinstance(chain, Prequantized):
            plan = self._plan_prequantized(m, *kernels, router)
        else:
            plan = self._plan_decoding(m, *kernels, router, sorts=not isinstance(chain, Unsorted))
        if chooser in (None, "gemms"):
            return plan

        def calls(buffers: _At, tokens: Tokens, routing: Routing, *others: Any) -> Iterator[Call]:
            rest, routing.ids, routing.weights = buffers
            if chooser == "own launch":
                yield self._steps.choose(self._router, routing)
            yield from plan.calls(plan.scratch.buffers(rest), tokens, routing, *others)

        return Plan(Scratch(plan.scratch.size, *2 * [4 * m * self.signature.top_k]), calls)

    def _plan_prequantized(
        self, m: int, first: GemmKernel[Any], second: GemmKernel[Any], router: Router | None
    ) -> Plan:
        steps, up, down, sizes = self._steps, self._up, self._down, self._sizes(m, first)
        rows, item, gathers = sizes.positions, self.signature.dtype.itemsize, self._family.gathers
        multiply_up = self._gemm(first, up, sizes.token_tiles, rows, out_scale_stride=rows)
        multiply_down = self._gemm(second, down, sizes.token_tiles, rows)
        scratch = Scratch(
            *sizes.sorting_bytes,
            rows * max(up.k_blocks * BLOCK_K, down.n * item),  # the first GEMM's input, and then the second's output
            rows * up.k_blocks * 4,
            0 if first.writes_codes else rows * up.n * item,
            rows * down.k_blocks * BLOCK_K,
            rows * down.k_blocks * 4,
        )

        def calls(buffers: _At, tokens: Tokens, routing: Routing, out: int, *weights: _At) -> Iterator[Call]:
            *places, wide, x_scales, values, inner_codes, inner_scales = buffers
            sorting, x = Sorting(*places), Input.at(wide, x_scales, m if gathers else rows, up.k_blocks)
            inner = Input.at(inner_codes, inner_scales, rows, down.k_blocks)
            yield steps.route(routing, sorting, sizes.block_m, router=router)
            yield steps.scatter(tokens, x, sorting, routing.top_k, gathers)
            if first.writes_codes:
                yield multiply_up(x, weights[0], inner_codes, routing, sorting, inner_scales)
            else:
                yield multiply_up(x, weights[0], values, routing, sorting)
                results = Tokens(values, up.n, rows, down.k, down.offset)
                yield steps.activate(self._activator(), self.signature.activation, results, up, item, inner)
            yield multiply_down(inner, weights[1], wide, routing, sorting)
            yield steps.combine(wide, sorting, routing.weights, routing.top_k, out, (m, down.n))

        return Plan(scratch, calls)

    def _plan_decoding(
        self, m: int, first: GemmKernel[Any], second: GemmKernel[Any], router: Router | None, sorts: bool
    ) -> Plan:
        """Both GEMMs quantize their own tokens, so the activation's results pass between them unquantized."""
        steps, down, item, sizes = self._steps, self._down, self.signature.dtype.itemsize, self._sizes(m, first)
        rows, stride = sizes.positions if sorts else sizes.slots, round_up(down.k, ALIGNMENT)
        multiply_up = self._gemm(first, self._up, sizes.token_tiles if sorts else sizes.slots, rows, gathers=True)
        multiply_down = self._gemm(second, down, sizes.token_tiles if sorts else m, rows)
        scratch = Scratch(rows * stride * item, *((rows * down.n * item, *sizes.sorting_bytes) if sorts else ()))

        def calls(buffers: _At, tokens: Tokens, routing: Routing, out: int, *weights: _At) -> Iterator[Call]:
            inner, results, sorting = buffers[0], buffers[1] if sorts else out, Sorting(*buffers[2:])
            if sorts:
                yield steps.route(routing, sorting, sizes.block_m, scatters=False, router=router)
            yield multiply_up(Input(tokens), weights[0], inner, routing, sorting)
            activated = Input(Tokens(inner, stride, rows, down.k, down.offset))
            yield multiply_down(activated, weights[1], results, routing, sorting)
            if sorts:
                yield steps.combine(results, sorting, routing.weights, routing.top_k, out, (m, down.n))

        return Plan(scratch, calls)

    def _plan_projection(self, which: Which, m: int, summed: int) -> Plan:
        """Each row of the result is the weighted sum of `summed` slots."""
        steps, matrix = self._steps, self._up if which == "up" else self._down
        kernel = self._kernels(self._chain_for(m, False), False)[which == "down"]
        sizes = self._sizes(m, kernel)
        multiply = self._gemm(kernel, matrix, sizes.token_tiles, sizes.positions)
        inputs, results = (
            BLOCK_K * matrix.k_blocks * steps.token_dtype.itemsize,
            matrix.n * self.signature.dtype.itemsize,
        )
        widths = inputs, 4 * matrix.k_blocks, results

        def calls(buffers: _At, tokens: Tokens, routing: Routing, out: int, weight: _At) -> Iterator[Call]:
            *places, codes, scales, values = buffers
            sorting, x = Sorting(*places), Input.at(codes, scales, sizes.positions, matrix.k_blocks)
            tokens.offset = matrix.offset
            yield steps.route(routing, sorting, sizes.block_m)
            yield steps.scatter(tokens, x, sorting, routing.top_k if which == "up" else 1)
            yield multiply(x, weight, values, routing, sorting)
            yield steps.combine(values, sorting, routing.weights, summed, out, (sizes.slots // summed, matrix.n))

        return Plan(Scratch(*sizes.sorting_bytes, *(sizes.positions * width for width in widths)), calls)

    # Calling

    def run(self, x: Tensor, choices: Choices, up: Projection, down: Projection, out: Tensor) -> None:
        if not self._is_whole:
            return super().run(x, choices, up, down, out)
        self._run_whole(self._whole_plan(len(x), False), x, self._routing(len(x), *choices), up, down, out)

    def run_from_logits(self, x: Tensor, logits: Logits, up: Projection, down: Projection, out: Tensor) -> None:
        router = *map(_address, logits[:3]), *self._router.arguments(self.signature.known_ids)
        routing = *self._routing(len(x), None, None, logits.expert_map), router
        self._run_whole(self._whole_plan(len(x), True), x, routing, up, down, out)

    def project(self, which: Which, x: Tensor, choices: Choices, weight: Projection) -> Tensor:
        matrix, (ids, weights, expert_map) = self._up if which == "up" else self._down, choices
        if weights is None:
            weights = x.new_ones((ids.numel(), 1), dtype=torch.float32)
        out = x.new_empty((len(weights), matrix.n))
        x = matrix.columns.apply(pad(x, matrix.grid.margins) if any(matrix.grid.margins) else x, keep=True)
        if matrix.scheme.rotated and not self._family.tokens:
            x = rotate(x.float())
        plan = self._projection_plan(which, len(ids), weights.shape[1])
        self._run(plan, x, self._routing(len(ids), ids, weights, expert_map), out, weight)
        return matrix.rows.undo_columns(out)

    def _run_whole(self, plan: Plan, x: Tensor, routing: _At, up: Projection, down: Projection, out: Tensor) -> None:
        direct = out.shape[1] == self._down.n and out.data_ptr() % 16 == 0
        result = out if direct else out.new_empty((len(out), self._down.n))
        self._run(plan, x, routing, result, up, down)
        if not direct:
            out.copy_(result[:, : out.shape[1]])

    def _run(self, plan: Plan, x: Tensor, routing: _At, out: Tensor, *weights: Projection) -> None:
        rows, columns = x.shape
        width = round_up(columns, ALIGNMENT)  # rows are read in whole vectors
        x, stride = readable(x if width == columns else pad(x, (0, width - columns)), width, True)
        scratch = weights[0].codes.new_empty(plan.scratch.size)
        at = (tuple(map(_address, projection)) for projection in weights)
        tokens = x.data_ptr(), stride, rows, columns
        driver.queue(_calls(plan, scratch.data_ptr(), tokens, routing, out.data_ptr(), *at), self._index)

    def _routing(self, m: int, ids: Tensor | None, weights: Tensor | None, expert_map: Tensor | None) -> _At:
        top_k, wide_ids = self.signature.top_k, ids is not None and ids.dtype == torch.int64
        sizes = m * top_k, top_k, self.layout.experts, self.signature.known_ids
        return _address(ids), _address(weights), _address(expert_map), *sizes, wide_ids


def as_dense(matrix: Arrangement) -> Layout:
    """One expert's projection, as the kernels' macros describe it."""
    return Layout("", matrix.scheme, matrix.n, matrix.k, (matrix.scale_rows, BLOCK_K))


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


@lru_cache(MOST_CALLS)
def _calls(plan: Plan, scratch: int, tokens: _At, routing: _At, out: int, *weights: _At) -> tuple[Call, ...]:
    """The plan's launches for tensors at these addresses."""
    return tuple(plan.calls(plan.scratch.buffers(scratch), Tokens(*tokens), Routing(*routing), out, *weights))
