"""The layer of experts that a path must get right before it serves any."""

from dataclasses import dataclass, replace
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

from ...kernels.moe.problem import Choices, ExpertsLayer, ExpertsSignature, Projection
from ...quant import reference
from ...quant.activation import Activation
from ...quant.blocks import block_name
from ...quant.experts import ExpertWeights, Grid, Stack
from ...quant.schemes import BLOCK_K, MXFP8, Block, round_up
from ..base import Path
from .problems import Chooser, bounds, exact_tokens, exact_weight, first_mistake
from .trial import Check
from .verdict import Verdict


class ExpertsShape(NamedTuple):
    experts: int
    top_k: int
    hidden: int
    inner: int
    gated: bool = True


SHAPE = ExpertsShape(12, 4, 1160, 200)
TOKENS = (1, 2, 4, 7, 13, 25, 49, 97, 190, 380, 750, 1500)
"""Each is at most twice the one before, so they reach every chain of launches wherever the heuristics switch."""

_FORCED_TOKENS = 300  # the busiest expert then fills more than any tile

# The second quantization cannot be made exact. It moves a value by at most 1/16, and a token's result by about 3%.
_TOKEN_BOUND = 0.07  # of the norm of a token's result
_VALUE_BOUND = 0.5  # of its root mean square

_BF16, _SILU = torch.bfloat16, Activation()


@dataclass(frozen=True)
class ExpertsTrial(Check):
    """The first projection alone must be exact. The whole layer must be within the error of its second quantization."""

    block: Block
    shape: ExpertsShape
    tokens: tuple[int, ...]

    for_experts = True

    @property
    def subject(self) -> tuple[object, ...]:
        return "experts", self.path.name, self.scheme.name, self.block

    def run(self) -> Verdict:
        with self.threads() as pool:
            mistake = pool.submit(self._solve).result()
        blocks = block_name(self.block)
        if mistake:
            return self.verdict("wrong", f"{mistake}; {blocks} scales")
        return self.verdict("passed", f"{len(self.tokens)} numbers of tokens; {blocks} scales")

    def _solve(self, forced: bool = False) -> str | None:
        """If `forced`, with each variant of the layer in place of the heuristics."""
        x, choices, weights = self._problem()
        first, magnitudes, whole = self._answers(x, choices, weights)
        low, high = bounds(first, None if magnitudes is None else 2**-16 * magnitudes)
        layer, up, down = bound_experts(self.path, weights.to(self.device), self.shape.top_k)
        assert choices.weights is not None
        x, ids, shares = (each.to(self.device) for each in (x, choices.ids, choices.weights))
        variants = layer.variants() if forced else {"": layer}
        for (config, variant), m in product(variants.items(), self.tokens):
            tokens = f"{m} tokens in {config}" if config else f"{m} tokens"
            slots = m * self.shape.top_k
            result = variant.project("up", x[:m], Choices(ids[:m], None, None), up).cpu().double()
            right = (low[:slots] <= result) & (result <= high[:slots])
            if not right.all():
                return first_mistake(right, result, first, f"the first projection of {tokens}")
            out = torch.full_like(x[:m], float("nan"))
            variant.run(x[:m], Choices(ids[:m], shares[:m], None), up, down, out)
            result, norms = out.cpu().double(), whole[:m].norm(dim=1, keepdim=True)
            errors = (result - whole[:m]).abs()
            right = errors <= _VALUE_BOUND * norms / self.shape.hidden**0.5
            right &= errors.norm(dim=1, keepdim=True) <= _TOKEN_BOUND * norms
            if not right.all():
                return first_mistake(right, result, whole, f"the whole layer on {tokens}")
        if forced or not layer.variants():
            return None
        # Some epilogues serve only whole K blocks of channels.
        shape = self.shape._replace(inner=round_up(self.shape.inner, BLOCK_K))
        return replace(self, shape=shape, tokens=(min(max(self.tokens), _FORCED_TOKENS),))._solve(forced=True)

    def _problem(self) -> tuple[Tensor, Choices, ExpertWeights]:
        """The routing is uneven, repeats experts, leaves one empty, and has slots with no expert."""
        (count, top_k, hidden, inner, _), m, scheme, choose = self.shape, max(self.tokens), self.scheme, Chooser()
        x, rows = exact_tokens(scheme, m, hidden), exact_weight(scheme, scheme.block, count * 2 * inner, hidden)

        def stack(codes: Tensor, parts: int) -> Stack:
            """The scales are small enough that the gate's values fall on the curved part of SiLU."""
            grid = Grid(codes.shape[1], codes.shape[2], self.block, 1 if self.block[0] == 1 else parts)
            values = [119, 120, 121] if scheme == MXFP8 else [each / 512 for each in (3, 4, 5, 7)]
            return Stack(codes, choose(values, count, *grid.shape).to(scheme.scale_dtype), scheme, grid)

        down = choose([-2, -1, 1, 2], count, hidden, inner).to(scheme.code_dtype)
        weights = ExpertWeights(stack(rows.codes.unflatten(0, (count, -1)), 2), stack(down, 1))
        ids = choose([-1, 0, *range(count - 2), count - 1], m, top_k).int()
        return x, Choices(ids, choose([0.25, 0.375, 0.5], m, top_k), None), weights

    def _answers(self, x: Tensor, choices: Choices, weights: ExpertWeights) -> tuple[Tensor, Tensor | None, Tensor]:
        """In FP64: each slot's first projection; if that is rotated, the sum of its terms' sizes; and the results."""
        ids, top_k = choices.ids.flatten(), self.shape.top_k
        tokens = reference.as_multiplied(x, weights.up.expert(0), self.path.token_scheme(self.scheme), torch.float64)
        first, magnitudes = tokens.new_zeros((2, len(ids), weights.up.grid.n))
        whole = torch.zeros_like(tokens)
        assert choices.weights is not None
        for expert in range(self.shape.experts):
            (slots,) = torch.where(ids == expert)
            a, b = tokens[slots // top_k], weights.up.expert(expert).scaled_codes(torch.float64)
            first[slots] = values = a @ b.T
            if self.scheme.rotated:
                magnitudes[slots] = a.abs() @ b.abs().T
            results = _SILU(*values.chunk(2, 1)) @ weights.down.expert(expert).dequantize(torch.float64).T
            whole.index_add_(0, slots // top_k, results * choices.weights.flatten()[slots, None])
        return first, magnitudes if self.scheme.rotated else None, whole


def bound_experts(path: Path, weights: ExpertWeights, top_k: int) -> tuple[ExpertsLayer, Projection, Projection]:
    """A layer with SiLU for BF16 tokens, with its kernels loaded, and its two packed projections."""
    weights, layout = path.adapt_experts(weights)
    backend = path.experts(layout)
    layer = backend.bind(ExpertsSignature(_BF16, top_k, layout.experts, activation=_SILU), weights.up.codes.device)
    layer.prepare()
    return layer, backend.pack("up", weights.up), backend.pack("down", weights.down)
