"""The check of a small 16-bit layer's kernels, for one shape, in every way that they can run."""

from collections.abc import Iterator

import torch

from ...kernels.problem import Norm
from ...kernels.small import SmallGemm
from .problems import Answer, Chooser, Problem

_TOKENS = 11  # which leave the last tile ragged
_EPSILON, _GAIN_OFFSET = 0.25, 1.0


class SmallProblem(Problem):
    """Every sum is exact, until it is divided by a token's root mean square."""

    is_large = False

    def __init__(self, gemm: SmallGemm, device: torch.device) -> None:
        choose, n, k = Chooser(), gemm.n, gemm.k
        self.name, self.device = f"a small layer of N={n}, K={k}", device
        x = choose([-2, -1, 1, 2], _TOKENS, k) * choose([0.5, 1, 2], _TOKENS, 1)
        others = choose([-1, 0, 1], _TOKENS, k), choose([-0.5, 0, 1], k), choose([-2, -1, 1, 2], n, k)
        self._inputs = [each.to(device, gemm.dtype) for each in (x, *others, choose([-3, 2, 5], n))]

    def answers(self, gemm: SmallGemm) -> Iterator[Answer]:
        x, residual, gains, weight, bias = self._inputs
        total = x.double() + residual
        normed = total * (total.square().mean(1, keepdim=True) + _EPSILON).rsqrt() * (gains + _GAIN_OFFSET)
        for way in (each for each in gemm.ways(_TOKENS) if each.tiling):
            if not gemm.norms:
                yield self._close(f"{way}", gemm(x, None, weight, bias, way), x.double() @ weight.double().T + bias)
                continue
            written = torch.full_like(x, torch.nan), torch.full_like(x, torch.nan)
            out = gemm(x, Norm(residual, written[0], gains, _EPSILON, _GAIN_OFFSET, written[1]), weight, bias, way)
            yield self._close(f"the sum in {way}", written[0], total)
            yield self._close(f"the norm in {way}", written[1], normed)
            yield self._close(f"{way}", out, (normed if way.joined else written[1].double()) @ weight.double().T + bias)

    def _close(self, what: str, result: torch.Tensor, exact: torch.Tensor) -> Answer:
        slack = torch.finfo(result.dtype).eps * exact.abs() + 2**-14 * exact.abs().amax()
        return Answer(f"{what} of {self.name}", result, exact - slack, exact + slack)
