"""The problems that a path must solve exactly, and the race that an untried path must not lose."""

import os
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch

from ...kernels.problem import Layout, Signature
from ...quant import reference
from ...quant.quantized import Quantized, scale_grid
from ...quant.schemes import BLOCK_K, FP8_BLOCK, MXFP8, Block, Scheme, ceil_div
from ..base import Path
from .verdict import Outcome, Verdict


class Shape(NamedTuple):
    m: int
    n: int
    k: int


# Every edge is ragged. The long K goes several times round any ring of stages, and the last shape has more tiles than
# a chip has SMs.
SHAPES = (Shape(3, 328, 8232), Shape(13, 328, 8232), Shape(150, 328, 8232), Shape(2100, 2312, 296))
RACE = Shape(4096, 4096, 4096)

NOISE = 1.1  # a path loses only by more than this factor
_ROUNDS, _CALLS = 5, 10
_BF16 = torch.bfloat16


@dataclass(frozen=True)
class Check(ABC):
    """Something to find out once about a path's kernels for a scheme, on a device."""

    path: Path
    scheme: Scheme
    device: torch.device

    for_experts: ClassVar[bool] = False

    @property
    @abstractmethod
    def subject(self) -> tuple[object, ...]:
        """What the stored verdict goes by, besides the GPU and the software."""

    @abstractmethod
    def run(self) -> Verdict: ...

    def verdict(self, outcome: Outcome, detail: str) -> Verdict:
        return Verdict(self.path.name, outcome, detail, self.for_experts)

    def enter_device(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)


@dataclass(frozen=True)
class Trial(Check):
    rival: Path | None
    shapes: tuple[Shape, ...]
    race: Shape

    @property
    def subject(self) -> tuple[object, ...]:
        return self.path.name, self.scheme.name, self.rival and self.rival.name

    def run(self) -> Verdict:
        """Threads compile side by side, and leave behind the caller's stream, autocast, default device and tracers."""
        problems = [(shape, block) for block in self.scheme.blocks[:2] if block[1] <= BLOCK_K for shape in self.shapes]
        with ThreadPoolExecutor(len(os.sched_getaffinity(0)), initializer=self.enter_device) as pool:
            mistakes = list(filter(None, pool.map(lambda problem: self._solve(*problem), problems)))
        if mistakes:
            return self.verdict("wrong", mistakes[0])
        solved = f"{len(problems)} problems"
        if self.rival is None:
            return self.verdict("passed", solved)
        own, other = self._microseconds(self.path, self.rival)
        times = f"{own:.0f} µs for {self.race.m} tokens, against {other:.0f} on {self.rival.name}"
        if own > NOISE * other:
            return self.verdict("slower", times)
        return self.verdict("passed", f"{solved}; {times}")

    def _solve(self, shape: Shape, block: Block) -> str | None:
        """What is wrong with the path's answer, if anything."""
        x, weight, bias = exact_problem(self.scheme, block, shape)
        result = self._bind(self.path, x, weight, bias)().cpu().double()
        a = reference.as_multiplied(x, weight, self.path.token_scheme(self.scheme), torch.float64)
        b = weight.scaled_codes(torch.float64)
        exact = a @ b.T + bias
        right = is_exact(result, exact, a.abs() @ b.abs().T if self.scheme.rotated else None)
        problem = f"M={shape.m}, N={shape.n}, K={shape.k} and blocks of {block[0]}×{block[1]}"
        return None if right.all() else first_mistake(right, result, exact, problem)

    def _bind(self, path: Path, x: torch.Tensor, weight: Quantized, bias: torch.Tensor) -> Callable[[], torch.Tensor]:
        """A call of the layer, on the device."""
        x, bias, weight = x.to(self.device), bias.to(self.device), path.adapt(weight).to(self.device)
        n, k = weight.shape
        gemm = path.bind(
            Layout(path.name, weight.scheme, n, k, weight.block), Signature(_BF16, _BF16, _BF16), self.device
        )
        codes, scales = path.pack(weight)
        out = x.new_full((len(x), n), float("nan"))

        def call() -> torch.Tensor:
            gemm.linear(x, codes, scales, bias, out)
            return out

        return call

    def _microseconds(self, *paths: Path) -> list[float]:
        """Each path's best round. They take turns, so that a busy moment costs neither the race."""
        problem = exact_problem(self.scheme, self.scheme.block, self.race)
        calls = [self._bind(path, *problem) for path in paths]
        rounds = [[_time(call) for call in calls] for _ in range(_ROUNDS)]
        return [min(times) for times in zip(*rounds, strict=True)]


def _time(call: Callable[[], torch.Tensor]) -> float:
    start = time.perf_counter()
    for _ in range(_CALLS):
        out = call()
    out[0, 0].item()  # waits for the device
    return 1e6 * (time.perf_counter() - start) / _CALLS


def is_exact(result: torch.Tensor, exact: torch.Tensor, magnitudes: torch.Tensor | None) -> torch.Tensor:
    """For each value. A rotation is irrational, so there the sum of the terms' `magnitudes` sets a bound instead."""
    if magnitudes is None:
        return result == exact.to(_BF16)
    return (result - exact).abs() <= 2**-7 * exact.abs() + 2**-16 * magnitudes


def first_mistake(right: torch.Tensor, result: torch.Tensor, exact: torch.Tensor, problem: str) -> str:
    row, column = (~right).nonzero()[0].tolist()
    return (
        f"{int((~right).sum())} of {right.numel()} values for {problem}; "
        f"[{row}, {column}] is {result[row, column]:g}, not {exact[row, column]:g}"
    )


class Chooser:
    """Makes tensors on the CPU from given values, the same in every run."""

    def __init__(self) -> None:
        self._generator = torch.Generator().manual_seed(0)

    def __call__(self, values: Sequence[float], *size: int) -> torch.Tensor:
        places = torch.randint(len(values), size, generator=self._generator, device="cpu")
        return torch.tensor(values, dtype=torch.float32, device="cpu")[places]


def exact_problem(scheme: Scheme, block: Block, shape: Shape) -> tuple[torch.Tensor, Quantized, torch.Tensor]:
    """Tokens, a weight and a bias of small integers times short scales, so that no sum rounds in any order.

    FP8 tensor cores keep about 14 bits. So the largest code, which each K block of a token needs in order to quantize
    without loss, meets a weight of zero.
    """
    (m, n, k), choose = shape, Chooser()
    k_blocks = ceil_div(k, BLOCK_K)
    anchors = [min(k - 1, k_block * BLOCK_K + 37 * k_block % BLOCK_K) for k_block in range(k_blocks)]
    x, codes = choose([-3, -2, -1, 1, 2, 3], m, k), choose([-2, -1, 1, 2], n, k)
    x[:, anchors], codes[:, anchors] = scheme.largest_code, 0
    x *= choose([0.75, 1, 1.5] if scheme == FP8_BLOCK else [0.5, 1, 2], m, k_blocks).repeat_interleave(BLOCK_K, 1)[
        :, :k
    ]
    scales = choose([125, 126, 127] if scheme == MXFP8 else [0.25, 0.75, 1, 1.25, 1.75], *scale_grid((n, k), block))
    weight = Quantized(codes.to(scheme.code_dtype), scales.to(scheme.scale_dtype), block, rotated=scheme.rotated)
    return x.to(_BF16), weight, choose([-7, -2, 3, 5], n).to(_BF16)
