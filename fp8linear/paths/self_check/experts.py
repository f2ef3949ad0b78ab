"""The problem of a layer of experts."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ...kernels.moe.problem import Choices, ExpertsLayer, ExpertsSignature
from ...quant import reference
from ...quant.activation import Activation
from ...quant.experts import ExpertWeights
from ...quant.grid import Grid
from ...quant.quantized import Quantized
from ...quant.schemes import MXFP8, Block, Scheme
from ..base import Path
from .problems import Answer, Chooser, Problem, bounds, exact_tokens, exact_weight

# The second quantization cannot be made exact. It moves a value by at most 1/16, and a token's result by about 3%.
_TOKEN_BOUND = 0.07  # of the norm of a token's result
_VALUE_BOUND = 0.5  # of its root mean square

_SILU = Activation()


class ExpertsProblem(Problem):
    """The first projection alone must be exact. The whole layer must be within the error of its second quantization.

    The routing is uneven, repeats experts, leaves one empty, and has slots with no expert.
    """

    is_large = True

    def __init__(
        self,
        path: Path,
        scheme: Scheme,
        block: Block,
        device: torch.device,
        experts: int,
        top_k: int,
        hidden: int,
        inner: int,
        tokens: tuple[int, ...],
    ) -> None:
        self.name, self.device, self.count, self._tokens = f"{experts} experts", device, len(tokens), tokens
        choose, m = Chooser(), max(tokens)
        x, weights = exact_tokens(scheme, m, hidden), _weights(choose, scheme, block, experts, hidden, inner)
        ids, shares = (
            choose([-1, 0, *range(experts - 2), experts - 1], m, top_k).int(),
            choose([0.25, 0.375, 0.5], m, top_k),
        )
        first, slack, whole = _exact_results(path, x, ids, shares, weights)
        self._inputs = [each.to(device) for each in (x, ids, shares)]
        self._first, self._whole = [each.to(device) for each in bounds(first, slack)], whole.float().to(device)

        weights, layout = path.adapt_experts(weights.to(device))
        backend = path.experts(layout)
        self._up, self._down = backend.pack("up", weights.up), backend.pack("down", weights.down)
        self.layer = backend.bind(ExpertsSignature(x.dtype, top_k, experts, activation=_SILU), device)
        self.layer.prepare()

    def answers(self, kernels: ExpertsLayer) -> Iterator[Answer]:
        for m in self._tokens:
            x, ids, shares, exact = (each[:m] for each in (*self._inputs, self._whole))
            first = kernels.project("up", x, Choices(ids, None, None), self._up)
            yield Answer(f"the first projection of {m} tokens", first, *(each[: ids.numel()] for each in self._first))

            out, norms = torch.full_like(x, float("nan")), exact.norm(dim=1, keepdim=True)
            kernels.run(x, Choices(ids, shares, None), self._up, self._down, out)
            slack, errors = _VALUE_BOUND * norms / x.shape[1] ** 0.5, (out - exact).norm(dim=1, keepdim=True)
            yield Answer(f"the whole layer on {m} tokens", out, exact - slack, exact + slack)
            yield Answer(f"the error of each of {m} tokens", errors, torch.zeros_like(norms), _TOKEN_BOUND * norms)


def _weights(choose: Chooser, scheme: Scheme, block: Block, experts: int, hidden: int, inner: int) -> ExpertWeights:
    def stack(codes: Tensor, parts: int) -> Quantized:
        """The scales are small enough that the gate's values fall on the curved part of SiLU."""
        grid = Grid(codes.shape[1], codes.shape[2], block, 1 if block[0] == 1 else parts)
        values = [119, 120, 121] if scheme == MXFP8 else [each / 512 for each in (3, 4, 5, 7)]
        return Quantized.on_grid(grid, scheme, codes, choose(values, experts, *grid.shape).to(scheme.scale_dtype))

    up = exact_weight(scheme, scheme.block, experts * 2 * inner, hidden).codes.unflatten(0, (experts, -1))
    down = choose([-2, -1, 1, 2], experts, hidden, inner).to(scheme.code_dtype)
    return ExpertWeights(stack(up, 2), stack(down, 1))


def _exact_results(
    path: Path, x: Tensor, ids: Tensor, shares: Tensor, weights: ExpertWeights
) -> tuple[Tensor, Tensor | None, Tensor]:
    """In FP64: each slot's first projection; its slack, if a rotation makes it irrational; and the layer's results."""
    scheme, top_k = weights.up.scheme, ids.shape[1]
    tokens = reference.as_multiplied(x, weights.up.expert(0), path.token_scheme(scheme), torch.float64)
    first, magnitudes = tokens.new_zeros((2, ids.numel(), weights.up.codes.shape[1]))
    whole = torch.zeros_like(tokens)
    for expert in range(len(weights.up)):
        (slots,) = torch.where(ids.flatten() == expert)
        a, b = tokens[slots // top_k], weights.up.expert(expert).scaled_codes(torch.float64)
        first[slots] = values = a @ b.T
        if scheme.rotated:
            magnitudes[slots] = a.abs() @ b.abs().T
        results = _SILU(*values.chunk(2, 1)) @ weights.down.expert(expert).dequantize(torch.float64).T
        whole.index_add_(0, slots // top_k, results * shares.flatten()[slots, None])
    return first, 2**-16 * magnitudes if scheme.rotated else None, whole
