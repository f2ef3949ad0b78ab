"""A layer of experts on the Hopper kernels: turns the heuristics' choice of chain into launches."""

from collections.abc import Callable

import torch
from torch import Tensor

from ...cuda import driver, rates
from ...cuda.compiler import Source
from ...quant.schemes import BLOCK_K, ceil_div, round_up
from ..arguments import DecodeArguments, PrefillArguments, Problem, Routing, Sorting, Tokens
from ..launch import NO_MAP
from ..moe.layer import GroupedGemm, GroupedLayer
from ..moe.packing import ALIGNMENT, arrange
from ..moe.problem import Choices, ExpertsLayout, ExpertsSignature, Logits, Projection, Which
from ..moe.steps import Input, Scratch, Sizes
from ..quantizer import C_TYPES, activation_defines
from . import expert_heuristics as heuristics
from .configs import Config, Decode, Prefill
from .cost import Card
from .expert_heuristics import Chain, Prequantized, Unsorted
from .gemm import BAND_TOKENS, PREFETCH_BYTES, TARGET, source_of

_SHORT_BOXES = 4  # in a tile of tokens; see prefill_tile.cuh
_WARP = 32  # one holds a token's choices, a lane for each
_MOST_LOGITS = 128  # with 512, choosing in every block takes longer than the launch that it saves


class Sm90Experts(GroupedLayer[Prefill]):
    def __init__(
        self, layout: ExpertsLayout, signature: ExpertsSignature, index: int, chain: Chain | None = None
    ) -> None:
        """`chain` overrides the heuristics, for tests and tuning."""
        super().__init__(layout, signature, arrange(layout, True), layout.scheme, TARGET, index, dependent=True)
        up, down = self._arrangements
        self._forced, sms = chain, torch.cuda.get_device_properties(index).multi_processor_count
        routing = layout.experts, signature.known_ids, signature.top_k
        self._layer = heuristics.Layer(
            *routing, up.n, down.n, down.k, sms, layout.batch_invariant, Card.of(rates.of(index))
        )
        self._epilogue_quantizes = not (layout.scheme.rotated or down.offset)  # it can do neither
        self._gathers = heuristics.gathers(self._layer, up.scale_rows)

    def sources(self) -> list[Source]:
        if not self._is_whole:
            return super().sources()
        chains = [self._forced] if self._forced else heuristics.chains_for(self._layer)
        gemms = [source for chain in chains for source in self._chain_sources(chain)]
        return [*self._steps.sources(self._gathers), *gemms, *([] if self._epilogue_quantizes else [self._activator])]

    def _chain_sources(self, chain: Chain) -> tuple[Source, Source]:
        first, second = ("SLOTS", "SLOT_SUM") if isinstance(chain, Unsorted) else ("SORTED", "SORTED")
        activates = self._epilogue_quantizes or not isinstance(chain, Prequantized)
        up = self._source("up", chain.up, first, activates)
        if isinstance(chain, Prequantized):
            up = up.with_defines({"GATHERS": self._gathers})
        return up, self._source("down", chain.down, second)

    def _source(self, which: Which, config: Config, schedule: str = "SORTED", activates: bool = False) -> Source:
        matrix, activation = self._arrangement(which), self.signature.activation
        defines: dict[str, int | str] = {
            "SCHEDULE": schedule,
            "FACTORS": matrix.factors,
            "INTERLEAVED": matrix.interleaved,
        }
        if isinstance(config, Decode):
            defines["ALIGNED"] = True
        elif activates:
            defines["BOX_COLUMNS"] = 0
        if activates and activation:
            defines |= activation_defines(activation, self.layout.gated)
        return source_of(config, *self._as_dense(which, self.signature.dtype)).with_defines(defines)

    def _plain_config(self, m: int) -> Prefill:
        return heuristics.PLAIN

    def _block_m(self, config: Prefill) -> int:
        return config.tile[0]

    def _plain_sources(self) -> list[Source]:
        return [self._source(which, heuristics.PLAIN) for which in ("up", "down")]

    def _plain_gemm(self, which: Which, config: Prefill, sizes: Sizes) -> GroupedGemm:
        return self._gemm(which, config, self._source(which, config), sizes)

    def _plan(self, m: int) -> Callable[..., None]:
        chain = self._forced or heuristics.chain_for(m, self._layer)
        sizes, (first, second) = self._sizes(m, chain.up.tile[0]), self._chain_sources(chain)
        rows = (sizes.slots, m) if isinstance(chain, Unsorted) else (0, 0)
        up, down = (
            self._gemm("up", chain.up, first, sizes, rows[0]),
            self._gemm("down", chain.down, second, sizes, rows[1]),
        )
        if isinstance(chain, Prequantized):
            return self._sorted(sizes, up, down, self._epilogue_quantizes, self._gathers)
        return self._decoding(sizes, up, down, sorts=not isinstance(chain, Unsorted))

    def _decoding(self, sizes: Sizes, first: GroupedGemm, second: GroupedGemm, sorts: bool) -> Callable[..., None]:
        """Both GEMMs quantize their own tokens, so the activation's results pass between them unquantized."""
        steps, matrix, item = self._steps, self._arrangements.down, self.signature.dtype.itemsize
        rows, stride = sizes.positions if sorts else sizes.slots, round_up(matrix.k, ALIGNMENT)
        scratch = Scratch(rows * stride * item, *((rows * matrix.n * item, *sizes.sorting_bytes) if sorts else ()))

        def run(tokens: Tokens, routing: Routing, up: Projection, down: Projection, out: Tensor) -> None:
            _memory, (inner, *places) = scratch.allocate(out)
            results, sorting = places[0] if sorts else out.data_ptr(), Sorting(*places[1:])
            if sorts:
                steps.route(routing, sorting, sizes.block_m)
            problem = self._problem("up", Input(tokens), up, inner, routing, sorting)
            problem.experts.gathers = True
            first(problem)
            second(
                self._problem(
                    "down", Input(Tokens(inner, stride, rows, matrix.k, matrix.offset)), down, results, routing, sorting
                )
            )
            if sorts:
                steps.combine(results, sorting, routing.weights, routing.top_k, out)

        return run

    def _gemm(self, which: Which, config: Config, source: Source, sizes: Sizes, grid_rows: int = 0) -> GroupedGemm:
        """With `grid_rows`, the grid has that many rows of tiles. Otherwise it is persistent."""
        (kernel,) = driver.load([source], self._index)
        matrix, index, experts, (block_m, block_n) = (
            self._arrangement(which),
            self._index,
            self.layout.experts,
            config.tile,
        )
        across, cluster = ceil_div(matrix.n, block_n), config.cluster
        if grid_rows:
            grid = across * cluster, grid_rows
        else:
            resident = kernel.resident_clusters(config.threads, config.shared, cluster)
            grid = cluster * min(resident, ceil_div(across * sizes.token_tiles, cluster)), 1
        launch = driver.Launch(kernel, grid, config.threads, config.shared, cluster)
        band_bits = (BAND_TOKENS // block_m).bit_length() - 1
        prefetch_k_blocks = ceil_div(int(PREFETCH_BYTES), grid[0] * block_n * BLOCK_K)
        stores_by_tma = dict(source.defines).get("BOX_COLUMNS", "0") != "0"

        def multiply(problem: Problem) -> None:
            problem.band_bits, problem.prefetch_k_blocks = band_bits, prefetch_k_blocks
            n, tail, tail_map = matrix.n, problem.tail_bytes, NO_MAP
            if tail:
                start, stack = problem.weights + problem.whole_k_blocks * n * BLOCK_K, (experts, matrix.code_bytes)
                tail_map = driver.tensor_map(index, start, 1, n, tail, tail, config.weight_slice, BLOCK_K, stack)
            if isinstance(config, Decode):
                return launch(DecodeArguments(tail=tail_map, problem=problem))
            x = problem.tokens
            whole, short = (
                driver.tensor_map(index, x.values, 1, x.rows, x.columns, x.stride, box_rows, BLOCK_K)
                for box_rows in (block_m, block_m // _SHORT_BOXES)
            )
            out = (
                driver.tensor_map(index, problem.out, 2, sizes.positions, n, 2 * n, 16, config.box_columns)
                if stores_by_tma
                else NO_MAP
            )
            launch(PrefillArguments(tail=tail_map, tokens=whole, last_tokens=short, out=out, problem=problem))

        return multiply


class Sm90RoutingExperts(Sm90Experts):
    """For the few tokens that need no sorting, both GEMMs can choose the experts from the router's logits."""

    def __init__(self, layout: ExpertsLayout, signature: ExpertsSignature, index: int) -> None:
        super().__init__(layout, signature, index)
        if signature.top_k <= min(_WARP, signature.known_ids) and signature.known_ids <= _MOST_LOGITS:
            self.most_routed_tokens = heuristics.most_unsorted_tokens(self._layer)

    def sources(self) -> list[Source]:
        chains = (heuristics.chain_for(m + 1, self._layer) for m in range(self.most_routed_tokens))
        return [source for chain in chains for source in self._chain_sources(chain)]

    def _chain_sources(self, chain: Chain) -> tuple[Source, Source]:
        per_lane = ceil_div(self.signature.known_ids, _WARP)
        defines: dict[str, int | str] = {"LOGITS": C_TYPES[self.signature.logits], "LOGITS_PER_LANE": per_lane}
        up, down = super()._chain_sources(chain)
        return up.with_defines(defines), down.with_defines(defines)

    def run_from_logits(self, x: Tensor, logits: Logits, up: Projection, down: Projection, out: Tensor) -> None:
        routing = self._routing(Choices(logits.values, None, logits.expert_map))
        routing.logits, routing.renormalizes = logits.values.data_ptr(), logits.renormalize
        self._run(x, routing, up, down, out)
