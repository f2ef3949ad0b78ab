"""The check of a refined head. It runs on the head's own weight, in each config that the head will launch."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...kernels import head
from ...kernels.problem import Gemm
from ...quant import reference
from ...quant.quantized import Quantized
from ...quant.schemes import CHANNEL, Block
from ..base import Path
from .problems import Answer, Problem, exact_tokens

_DISTINCT_TOKENS = 13  # a larger batch repeats them
_VALUES_AT_ONCE = 2**23  # of the weight, in FP64
_GEMM_SLACK, _REDONE_SLACK = 2**-16, 2**-18  # of the sum of the products' magnitudes
_F64 = torch.float64


@dataclass(eq=False)
class HeadProblem(Problem):
    """Its `kernels` are the GEMM and the refiner."""

    path: Path
    quantized: Quantized
    packed: tuple[Tensor, Tensor]
    weight: Tensor
    bias: Tensor | None
    batches: Sequence[int]

    def __post_init__(self) -> None:
        self.name, self.device, self.is_large = (
            "a head of N={}, K={}".format(*self.weight.shape),
            self.weight.device,
            True,
        )

    def answers(self, kernels: tuple[Gemm, Callable[..., None]]) -> Iterator[Answer]:
        (gemm, refiner), (n, k) = kernels, self.weight.shape
        known = {block: self._known(block) for block in set(map(gemm.layout.token_block, self.batches))}
        for m in self.batches:
            tokens, low, high = known[gemm.layout.token_block(m)]
            x = tokens[torch.arange(m, device=self.device) % len(tokens)]
            logits = x.new_full((m, n), torch.nan, dtype=torch.float32)
            gemm.linear(x, *self.packed, self.bias, logits)
            for rows in logits.split(len(tokens)):
                yield Answer(f"M={m}, N={n}, K={k}", rows, low[: len(rows)], high[: len(rows)])

            last = slice(-len(tokens), None)
            rough = logits[last].clone()
            gemm.linear(x, *self.packed, self.bias, logits.fill_(torch.nan))  # so that the two launches overlap
            refiner(logits, x, self.weight, self.bias, n)
            yield Answer(f"the redone logits of M={m}, N={n}, K={k}", logits[last], *self._redone(rough, x[last]))

    def _known(self, block: Block) -> tuple[Tensor, Tensor, Tensor]:
        """Tokens, and the least and the greatest right 8-bit logits if they are quantized in this block."""
        weight, (n, k), per_token = self.quantized, self.weight.shape, block == CHANNEL
        tokens = exact_tokens(weight.scheme, _DISTINCT_TOKENS, k, per_token).to(self.weight.dtype)
        a = reference.as_multiplied(tokens, weight, self.path.token_scheme(weight.scheme), _F64, per_token)
        a, step, low, high = a.to(self.device), max(1, _VALUES_AT_ONCE // k), [], []
        for first in range(0, n, step):
            b = weight.rows(first, min(n, first + step)).scaled_codes(_F64)
            bias = a.new_zeros(()) if self.bias is None else self.bias[first : first + step].double()
            exact, slack = a @ b.T + bias, _GEMM_SLACK * (a.abs() @ b.abs().T + bias.abs().nan_to_num(posinf=0))
            low.append((exact - slack).float())
            high.append((exact + slack).float())
        return tokens.to(self.device), torch.cat(low, 1), torch.cat(high, 1)

    def _redone(self, rough: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        """The bounds after refining. A logit that is no candidate keeps its bits."""
        ids = head.candidates(rough)
        exact = head.redone(ids, x, self.weight, self.bias)
        slack = _REDONE_SLACK * ((self.weight[ids].float() * x[:, None]).abs().sum(2) + exact.abs())
        low, high = (pad(rough, (0, 1)) for _ in range(2))  # whose last column is that of id -1
        tokens = torch.arange(len(ids), device=self.device)[:, None]
        low[tokens, ids], high[tokens, ids] = (exact - slack).float(), (exact + slack).float()
        return low[:, :-1], high[:, :-1]
