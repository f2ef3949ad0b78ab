"""A layer of experts as a chain of launches. A kernel family supplies the grouped GEMM, and chooses its configs.

    route     sorts the slots by expert, and lists the tiles
    scatter   quantizes each token, and writes it to its slots' positions unless the GEMM can gather it
    GEMM      the gate and the up projection
    activate  applies the activation and quantizes, unless the GEMM's epilogue has
    GEMM      the down projection
    combine   adds up each token's slots

The host never reads the routing. Every grid and buffer is sized for the worst case, so a CUDA graph can replay a call.
"""

from abc import abstractmethod
from collections.abc import Callable
from functools import cached_property, lru_cache
from typing import Generic, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...cuda import driver
from ...cuda.compiler import Source
from ...quant.rotation import rotate
from ...quant.schemes import BLOCK_K, Scheme, round_up
from ..arguments import Experts, Problem, Routing, Sorting, Tokens
from ..problem import Layout, Signature
from ..quantizer import readable
from .packing import ALIGNMENT, Arrangement, Arrangements
from .problem import Choices, ExpertsLayer, ExpertsLayout, ExpertsSignature, Projection, Which
from .steps import Input, Scratch, Sizes, Steps, parameters_of

MOST_PLANS = 4096


GroupedGemm = Callable[[Problem], None]
"""One kernel with its grid, for one projection and one number of slots."""

Config = TypeVar("Config")


class SortedPlan(NamedTuple):
    sizes: Sizes
    scratch: Scratch
    up: GroupedGemm
    down: GroupedGemm
    activates: bool  # the first GEMM's epilogue applies the activation and quantizes
    gathers: bool  # the first GEMM finds its tokens by their indices


class GroupedLayer(ExpertsLayer, Generic[Config]):
    def __init__(
        self,
        layout: ExpertsLayout,
        signature: ExpertsSignature,
        arrangements: Arrangements,
        tokens: Scheme | None,
        target: str,
        index: int,
        dependent: bool,
    ) -> None:
        """`tokens` is the scheme that the GEMMs' inputs are quantized in, if they are."""
        super().__init__(layout, signature)
        self._arrangements, self._index, self._quantizes = arrangements, index, tokens is not None
        self._steps = Steps(target, index, signature.dtype, tokens, layout.scheme.rotated, dependent)
        self._templates = {which: self._template(self._arrangement(which)) for which in ("up", "down")}
        self._runner: Callable[[int], Callable[..., None]] = lru_cache(MOST_PLANS)(self._plan)
        self._projector = lru_cache(MOST_PLANS)(self._plan_projection)

    # What a kernel family supplies

    @abstractmethod
    def _plain_config(self, m: int) -> Config:
        """For sorted slots that arrive as `self._steps` scatters them, and results that are stored as they are."""

    @abstractmethod
    def _block_m(self, config: Config) -> int: ...

    @abstractmethod
    def _plain_gemm(self, which: Which, config: Config, sizes: Sizes) -> GroupedGemm: ...

    @abstractmethod
    def _plain_sources(self) -> list[Source]:
        """The kernels of every config that `_plain_config` can return, for both projections."""

    # Compiling and planning

    @property
    def _is_whole(self) -> bool:
        """Whether `run` has a chain of its own. If not, it calls `project` twice."""
        return self._quantizes and self.signature.activation is not None

    def sources(self) -> list[Source]:
        """Every kernel that some number of tokens needs."""
        return [*self._steps.sources(), *self._plain_sources(), *([self._activator] if self._is_whole else [])]

    def prepare(self) -> None:
        driver.load(self.sources(), self._index)

    @cached_property
    def _activator(self) -> Source:
        assert self.signature.activation
        return self._steps.activator(self.signature.activation, self.layout.gated, self._arrangements.up.interleaved)

    def _arrangement(self, which: Which) -> Arrangement:
        return self._arrangements.up if which == "up" else self._arrangements.down

    def _as_dense(self, which: Which, source: torch.dtype) -> tuple[Layout, Signature]:
        """One expert's projection, as the dense kernels' macros describe it."""
        matrix, biased = self._arrangement(which), self.signature.biases[which == "down"]
        layout = Layout(self.layout.path, matrix.scheme, matrix.n, matrix.k, (matrix.scale_rows, BLOCK_K))
        return layout, Signature(source, self.signature.dtype, torch.float32 if biased else None)

    def _template(self, matrix: Arrangement) -> Problem:
        """The fields that are the same in every call."""
        whole, tail = matrix.widths
        words = matrix.scales.size * matrix.scheme.scale_dtype.itemsize // 4
        experts = Experts(
            weight_stride=matrix.code_bytes,
            scale_stride=words,
            weight_offset=matrix.offset,
            activation=parameters_of(self.signature.activation),
        )
        return Problem(
            n=matrix.n,
            k_blocks=matrix.k_blocks,
            whole_k_blocks=whole,
            tail_bytes=tail,
            weight_scale_stride=matrix.scale_stride,
            experts=experts,
        )

    def _sizes(self, m: int, block_m: int) -> Sizes:
        return Sizes(m * self.signature.top_k, self.layout.experts, block_m)

    def _plan(self, m: int) -> Callable[..., None]:
        """The function that runs the layer on `m` tokens, with the arguments of `_run_sorted` after the plan."""
        config = self._plain_config(m)
        sizes = self._sizes(m, self._block_m(config))
        return self._sorted(sizes, self._plain_gemm("up", config, sizes), self._plain_gemm("down", config, sizes))

    def _sorted(
        self, sizes: Sizes, first: GroupedGemm, second: GroupedGemm, activates: bool = False, gathers: bool = False
    ) -> Callable[..., None]:
        up, down = self._arrangements
        rows, item = sizes.positions, self.signature.dtype.itemsize
        scratch = Scratch(
            *sizes.sorting_bytes,
            rows * max(up.k_blocks * BLOCK_K, down.n * item),  # the first GEMM's input, and then the second's output
            rows * up.k_blocks * 4,
            0 if activates else rows * up.n * item,
            rows * down.k_blocks * BLOCK_K,
            rows * down.k_blocks * 4,
        )
        plan = SortedPlan(sizes, scratch, first, second, activates, gathers)
        return lambda *arguments: self._run_sorted(plan, *arguments)

    def _plan_projection(self, which: Which, m: int) -> tuple[Sizes, Scratch, GroupedGemm]:
        matrix, config = self._arrangement(which), self._plain_config(m)
        sizes = self._sizes(m, self._block_m(config))
        widths = (
            BLOCK_K * matrix.k_blocks * self._steps.token_dtype.itemsize,
            4 * matrix.k_blocks,
            matrix.n * self.signature.dtype.itemsize,
        )
        scratch = Scratch(*sizes.sorting_bytes, *(sizes.positions * width for width in widths))
        return sizes, scratch, self._plain_gemm(which, config, sizes)

    # Running

    def run(self, x: Tensor, choices: Choices, up: Projection, down: Projection, out: Tensor) -> None:
        if not self._is_whole:
            return super().run(x, choices, up, down, out)
        self._run(x, self._routing(choices), up, down, out)

    def _run(self, x: Tensor, routing: Routing, up: Projection, down: Projection, out: Tensor) -> None:
        width = self._arrangements.down.n
        direct = out.shape[1] == width and out.data_ptr() % 16 == 0
        result = out if direct else out.new_empty((len(out), width))
        x, tokens = _aligned(x)
        self._runner(len(x))(tokens, routing, up, down, result)
        if not direct:
            out.copy_(result[:, : out.shape[1]])

    def _run_sorted(
        self,
        plan: SortedPlan,
        tokens: Tokens,
        routing: Routing,
        up: Projection,
        down: Projection,
        out: Tensor,
    ) -> None:
        steps, rows, (first, second) = self._steps, plan.sizes.positions, self._arrangements
        _memory, (*places, wide, x_scales, values, inner_codes, inner_scales) = plan.scratch.allocate(out)
        sorting = Sorting(*places)
        x = Input.at(wide, x_scales, tokens.rows if plan.gathers else rows, first.k_blocks)
        inner = Input.at(inner_codes, inner_scales, rows, second.k_blocks)

        steps.route(routing, sorting, plan.sizes.block_m)
        steps.scatter(tokens, x, sorting, routing.top_k, plan.gathers)
        problem = self._problem("up", x, up, inner_codes if plan.activates else values, routing, sorting)
        problem.experts.out_scales, problem.experts.out_scale_stride = inner_scales, rows
        plan.up(problem)
        if not plan.activates:
            assert self.signature.activation
            results = Tokens(values, first.n, rows, second.k, second.offset)
            steps.activate(self._activator, self.signature.activation, results, first, out.element_size(), inner)
        plan.down(self._problem("down", inner, down, wide, routing, sorting))
        steps.combine(wide, sorting, routing.weights, routing.top_k, out)

    def project(self, which: Which, x: Tensor, choices: Choices, weight: Projection) -> Tensor:
        matrix, steps, (m, top_k) = self._arrangement(which), self._steps, choices.ids.shape
        weights = x.new_ones((m * top_k, 1), dtype=torch.float32) if choices.weights is None else choices.weights
        out = x.new_empty((len(weights), matrix.n))
        x = matrix.columns.apply(pad(x, matrix.grid.margins) if any(matrix.grid.margins) else x, keep=True)
        if matrix.scheme.rotated and not self._quantizes:
            x = rotate(x.float())
        x, tokens = _aligned(x)
        tokens.offset = matrix.offset

        sizes, scratch, gemm = self._projector(which, m)
        _memory, (*places, codes, scales, values) = scratch.allocate(x)
        routing, sorting, sorted_x = (
            self._routing(choices),
            Sorting(*places),
            Input.at(codes, scales, sizes.positions, matrix.k_blocks),
        )
        steps.route(routing, sorting, sizes.block_m)
        steps.scatter(tokens, sorted_x, sorting, top_k if which == "up" else 1)
        gemm(self._problem(which, sorted_x, weight, values, routing, sorting))
        steps.combine(values, sorting, weights.data_ptr(), weights.shape[1], out)
        return matrix.rows.undo(out, keep=True)

    def _routing(self, choices: Choices) -> Routing:
        ids, weights, expert_map = choices
        return Routing(
            ids=ids.data_ptr(),
            weights=None if weights is None else weights.data_ptr(),
            expert_map=None if expert_map is None else expert_map.data_ptr(),
            slots=ids.numel(),
            top_k=self.signature.top_k,
            experts=self.layout.experts,
            known_ids=self.signature.known_ids,
            wide_ids=ids.dtype == torch.int64,
        )

    def _problem(
        self, which: Which, x: Input, weight: Projection, out: int, routing: Routing, sorting: Sorting
    ) -> Problem:
        problem = Problem.from_buffer_copy(self._templates[which])
        problem.tokens, problem.out = x.tokens, out
        problem.token_scales, problem.token_scale_row_stride, problem.token_scale_k_stride = x.scales, 1, x.tokens.rows
        problem.weights, problem.weight_scales = weight.codes.data_ptr(), weight.scales.data_ptr()
        if weight.bias is not None:
            problem.bias = weight.bias.data_ptr()
        experts = problem.experts
        experts.routing, experts.sorting = routing, sorting
        return problem


def _aligned(x: Tensor) -> tuple[Tensor, Tokens]:
    """`x`, or a zero-filled copy if its rows cannot be read in whole vectors; and its description."""
    rows, columns = x.shape
    width = round_up(columns, ALIGNMENT)
    x, stride = readable(x if width == columns else pad(x, (0, width - columns)), width, True)
    return x, Tokens(x.data_ptr(), stride, rows, columns)
