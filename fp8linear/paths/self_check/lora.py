"""The check of the adapters' kernels, for one shape, with K split and whole."""

from collections.abc import Iterator

import torch

from ...kernels.lora import TILE_TOKENS, Adapters, Assignment, LoraKernels
from .problems import Answer, Chooser, Problem

_SKIPPED, _TOKENS = 3, TILE_TOKENS + 8  # which leave the second tile ragged
_MANY_TOKENS = 2**16


class LoraProblem(Problem):
    """Every sum is exact in FP32, so the only roundings are those of h and of the result."""

    is_large = False

    def __init__(self, kernels: LoraKernels, device: torch.device) -> None:
        choose, (k, widths, rank) = Chooser(), kernels.shape
        self.name, self.device = f"the adapter of rank {rank} on a layer of N={sum(widths)}, K={k}", device

        def made(values: list[float], *size: int) -> torch.Tensor:
            return choose(values, *size).to(device, kernels.dtype)

        self._x, self._before = made([-1, 0, 1], _TOKENS, k), made([-3, 2, 5], _TOKENS, sum(widths))
        a, b = [made([-1, 1], 1, rank, k) for _ in widths], [made([-0.5, 0, 1], 1, n, rank) for n in widths]
        groups = list(range(_TOKENS))[::-1], [0, _SKIPPED, _TOKENS], [-1, 0]
        self._adapters = Adapters(a, b)
        self._assignment = Assignment(*(torch.tensor(each, dtype=torch.int32, device=device) for each in groups))

    def answers(self, kernels: LoraKernels) -> Iterator[Answer]:
        x, dtype = self._x, self._x.dtype
        terms = [
            (x.double() @ a[0].double().T).to(dtype).double() @ b[0].double().T
            for a, b in zip(*self._adapters, strict=True)
        ]
        exact = (self._before + torch.cat(terms, 1)).to(dtype)
        exact[-_SKIPPED:] = self._before[-_SKIPPED:]
        for plan in map(kernels.plan_for, (1, _MANY_TOKENS)):
            out = kernels(x, self._adapters, self._assignment, self._before.clone, plan)
            yield Answer(f"{plan} of {self.name}", out, exact, exact)
