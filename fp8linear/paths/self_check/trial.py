"""The trials that a path's dense kernels must pass, and the races that they run."""

import os
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass, replace
from math import inf
from typing import ClassVar

import torch
from torch import Tensor

from ...kernels.problem import Gemm
from ...quant.blocks import block_name
from ...quant.schemes import BLOCK_K, Block, Scheme
from ..base import Path
from .problems import ExactLayer, Problem, Shape, Use
from .verdict import Outcome, Verdict

# The edges are ragged. The long K goes several times round any ring of stages, and the last shape has more tiles than
# a chip has SMs. Its N is a multiple of 16, which cuBLASLt writes directly.
SHAPES = (Shape(3, 328, 8232), Shape(13, 328, 8232), Shape(150, 328, 8232), Shape(2100, 2320, 296))
CONFIG_SHAPES = (
    *(Shape(m, n, k) for n, k in ((328, 8232), (512, 1280)) for m in (3, 7, 13, 29, 61, 150, 530)),
    Shape(2100, 512, 1280),
    SHAPES[-1],
)
"""Those whose N has two halves of whole blocks are for SwiGLU in the epilogue."""
SAMPLE_SHAPES = (SHAPES[0], Shape(150, 512, 1280), SHAPES[-1])
RACE = Shape(4096, 4096, 4096)

NOISE = 1.1  # a path loses only by more than this factor
_ROUNDS, _CALLS = 5, 10
_MOST_THREADS = 16
_LARGE_RESULT = 2**21  # values; one for each thread would take too much of a GPU that a model is filling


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

    def threads(self) -> ThreadPoolExecutor:
        """They compile side by side, and leave behind the caller's stream, autocast, default device and tracers."""
        return ThreadPoolExecutor(min(_MOST_THREADS, len(os.sched_getaffinity(0))), initializer=self.enter_device)


@dataclass(frozen=True)
class Trial(Check):
    """A few problems in the scheme's default block, on the configs that they happen to choose."""

    rival: Path | None
    shapes: tuple[Shape, ...]
    race: Shape

    @property
    def subject(self) -> tuple[object, ...]:
        return self.path.name, self.scheme.name, self.rival and self.rival.name

    def run(self) -> Verdict:
        with self.threads() as pool:
            if mistake := next(filter(None, pool.map(self._solve, self.shapes)), None):
                return self.verdict("wrong", mistake)
            if self.rival is None:
                return self.verdict("passed", f"{len(self.shapes)} problems")
            return pool.submit(self._race, self.rival).result()

    def _problem(self, path: Path, shape: Shape, use: Use) -> Problem:
        return ExactLayer(path, self.scheme, self.scheme.block, shape.n, shape.k, self.device).problem(shape.m, use)

    def _solve(self, shape: Shape) -> str | None:
        problem = self._problem(self.path, shape, "bias")
        return problem.mistake_of(problem.bind())

    def _race(self, rival: Path) -> Verdict:
        problem = self._problem(self.path, self.race, "plain")
        own, other, mistake = _race(problem, _call_of(self._problem(rival, self.race, "plain")))
        if mistake:
            return self.verdict("wrong", mistake)
        times = f"{own:.0f} µs for {self.race.m} tokens, against {other:.0f} on {rival.name}"
        if own > NOISE * other:
            return self.verdict("slower", times)
        return self.verdict("passed", f"{len(self.shapes)} problems; {times}")


@dataclass(frozen=True)
class ConfigsTrial(Check):
    """Every config that a layer with scales in `block` could choose, whatever its shape, plain and fused.

    The problems are in BF16 and have no bias, as most models' layers. So those layers find their kernels compiled.
    """

    block: Block
    shapes: tuple[Shape, ...]
    race: Shape | None  # against BF16
    every: bool = True  # or only the configs that these shapes choose

    @property
    def subject(self) -> tuple[object, ...]:
        return "configs", self.path.name, self.scheme.name, self.block, self.shapes, self.race, self.every

    def verdict(self, outcome: Outcome, detail: str) -> Verdict:
        return Verdict(self.path.name, outcome, detail, block=block_name(self.block))

    def run(self) -> Verdict:
        with self.threads() as pool:
            runs = pool.submit(self.runs).result()
            if mistake := _first_mistake(runs, pool):
                return self.verdict("wrong", mistake)
            solved = f"{len({id(problem) for problem, _, _ in runs})} problems"
            if configs := {config for _, _, config in runs if config}:
                solved += f" in {len(configs)} configs"
            del runs
            return pool.submit(self._race, self.race, solved).result() if self.race else self.verdict("passed", solved)

    def runs(self) -> list[tuple[Problem, Gemm, str]]:
        """Each problem with each GEMM that must solve it, and the name of that GEMM's config."""
        layers = {size: self._layer(*size) for size in {shape[1:] for shape in self.shapes}}
        runs: list[tuple[Problem, Gemm, str]] = []
        for m, n, k in self.shapes:
            layer, gated = layers[n, k], n % (2 * BLOCK_K) == 0
            uses: list[Use] = ["plain", "norm", "gate"] if self.path.fuses(layer.layout) else ["plain"]
            uses = uses[:2] if gated else [*uses, "codes"]
            for use in uses:
                problem = layer.problem(m, use, gated)
                variants = problem.bind().variants(m) if self.every and use != "codes" else {"": problem.bind()}
                runs += [(problem, gemm, name) for name, gemm in variants.items() if gemm.with_swiglu or not gated]
        return runs

    def _layer(self, n: int, k: int) -> ExactLayer:
        return ExactLayer(self.path, self.scheme, self.block, n, k, self.device)

    def _race(self, shape: Shape, solved: str) -> Verdict:
        problem = self._layer(shape.n, shape.k).problem(shape.m, "plain")
        x, out = problem.x, problem.blank()
        assert isinstance(x, Tensor)
        weight = x[torch.arange(shape.n, device=x.device) % shape.m]
        own, bf16, mistake = _race(problem, lambda: torch.mm(x, weight.T, out=out))
        if mistake:
            return self.verdict("wrong", mistake)
        verdict = self.verdict("passed", f"{solved}; {own:.0f} µs for {shape.m} tokens, against {bf16:.0f} in BF16")
        return replace(verdict, slower_than_bf16=own > NOISE * bf16)


def _first_mistake(runs: list[tuple[Problem, Gemm, str]], pool: ThreadPoolExecutor) -> str | None:
    """It waits for the device once, since on a shared GPU each wait costs a time slice."""
    one_at_a_time = threading.Lock()

    def solve(problem: Problem, gemm: Gemm, _: str) -> Tensor:
        with one_at_a_time if problem.low.numel() > _LARGE_RESULT else nullcontext():
            return problem.solved_by(gemm)

    flags = list(pool.map(lambda run: solve(*run), runs))
    right = pool.submit(lambda: torch.stack(flags).tolist() if flags else []).result()
    if all(right):
        return None
    problem, gemm, config = runs[right.index(False)]
    return pool.submit(problem.mistake_of, gemm, config).result() or f"only now and then, for {problem.name(config)}"


def _call_of(problem: Problem) -> Callable[[], Tensor]:
    gemm, x, out = problem.bind(), problem.x, problem.blank()
    assert isinstance(x, Tensor)

    def call() -> Tensor:
        gemm.linear(x, *problem.layer.packed, None, out)
        return out

    return call


def _race(problem: Problem, rival: Callable[[], Tensor]) -> tuple[float, float, str | None]:
    """Each side's best round in microseconds, and any mistake in the result that a round of ours left.

    They take turns, so that a busy moment costs neither the race.
    """
    ours, own, other, mistake = _call_of(problem), inf, inf, None
    for _ in range(_ROUNDS):
        microseconds, out = _time(ours)
        mistake = mistake or problem.mistake_in(out, "the timed run")
        own, other = min(own, microseconds), min(other, _time(rival)[0])
    return own, other, mistake


def _time(call: Callable[[], Tensor]) -> tuple[float, Tensor]:
    start = time.perf_counter()
    for _ in range(_CALLS):
        out = call()
    out[0, 0].item()  # waits for the device
    return 1e6 * (time.perf_counter() - start) / _CALLS, out
