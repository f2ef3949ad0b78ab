"""Problems whose answers are known, because no sum in them rounds in any order."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...quant.grid import scale_grid
from ...quant.quantized import Quantized
from ...quant.rotation import rotate
from ...quant.schemes import BLOCK_K, FP8_BLOCK, MXFP8, Block, Scheme, ceil_div


class Answer(NamedTuple):
    """A result, and the least and the greatest right value for each of its elements."""

    name: str
    result: Tensor
    low: Tensor
    high: Tensor

    def right(self) -> Tensor:
        return (self.low <= self.result) & (self.result <= self.high)

    def mistake(self) -> str | None:
        if (right := self.right()).all():
            return None
        row, column = (~right).nonzero()[0].tolist()
        result, low, high = (each[row, column].item() for each in (self.result, self.low, self.high))
        wanted = f"{low:g}" if low == high else f"from {low:g} to {high:g}"
        count = f"{int((~right).sum())} of {right.numel()} values"
        return f"[{row}, {column}] is {result:g}, not {wanted}; {count} for {self.name}"


class Problem(ABC):
    """Inputs on a device, and the bounds of right results."""

    name: str
    device: torch.device
    is_large: bool  # a result for each thread would take too much of a GPU that a model is filling
    count = 1  # of the sizes that it is posed in

    @abstractmethod
    def answers(self, kernels: Any) -> Iterator[Answer]:
        """Launches the kernels, and gives each of their results."""

    def solved_by(self, kernels: Any) -> Tensor:
        """Whether every answer is right, as a tensor, so that nobody has to wait for the device yet."""
        right = torch.ones((), dtype=torch.bool, device=self.device)
        for answer in self.answers(kernels):
            right &= answer.right().all()
        return right

    def mistake_of(self, kernels: Any) -> str | None:
        return next(filter(None, (answer.mistake() for answer in self.answers(kernels))), None)

    def failure_of(self, kernels: Any) -> str | None:
        """The whole check, for a problem that is posed alone. None if the kernels solve it."""
        with torch.no_grad(), torch.autocast(self.device.type, enabled=False):
            return None if self.solved_by(kernels) else self.explain(kernels)

    def explain(self, kernels: Any) -> str:
        """After a wrong answer, which a second run may not repeat."""
        return self.mistake_of(kernels) or f"only now and then, for {self.name}"


class Chooser:
    """Makes tensors on the CPU from given values, the same in every run."""

    def __init__(self, seed: int = 0) -> None:
        self._generator = torch.Generator().manual_seed(seed)

    def __call__(self, values: Sequence[float], *size: int) -> Tensor:
        places = torch.randint(len(values), size, generator=self._generator, device="cpu")
        return torch.tensor(values, dtype=torch.float32, device="cpu")[places]


def _anchors(k: int) -> list[int]:
    """A column of each K block. It holds the largest code in every token, which then quantizes without loss.

    FP8 tensor cores keep about 14 bits, so the weights there are zero.
    """
    return [min(k - 1, k_block * BLOCK_K + 37 * k_block % BLOCK_K) for k_block in range(ceil_div(k, BLOCK_K))]


def exact_tokens(scheme: Scheme, m: int, k: int, per_token: bool = False) -> Tensor:
    """Small integers times short scales, in BF16. For a rotated scheme, they are close to that once rotated."""
    choose, k_blocks = Chooser(1), ceil_div(k, BLOCK_K)
    x = choose([-3, -2, -1, 1, 2, 3], m, k)
    x[:, _anchors(k)] = scheme.largest_code
    scales = choose([0.75, 1, 1.5] if scheme == FP8_BLOCK else [0.5, 1, 2], m, 1 if per_token else k_blocks)
    x *= scales.expand(m, k_blocks).repeat_interleave(BLOCK_K, 1)[:, :k]
    return (rotate(x) if scheme.rotated else x).to(torch.bfloat16)


def exact_weight(scheme: Scheme, block: Block, n: int, k: int) -> Quantized:
    choose = Chooser(2)
    codes = choose([-2, -1, 1, 2], n, k)
    codes[:, _anchors(k)] = 0
    scales = choose([125, 126, 127] if scheme == MXFP8 else [0.25, 0.75, 1, 1.25, 1.75], *scale_grid((n, k), block))
    return Quantized(codes.to(scheme.code_dtype), scales.to(scheme.scale_dtype), block, rotated=scheme.rotated)


def bounds(exact: Tensor, slack: Tensor | None) -> tuple[Tensor, Tensor]:
    """The least and the greatest right value in BF16. Where a step is irrational, `slack` allows one more rounding."""
    if slack is None:
        return (rounded := exact.to(torch.bfloat16)), rounded
    slack = slack + 2**-8 * exact.abs()
    return (exact - slack).to(torch.bfloat16), (exact + slack).to(torch.bfloat16)
