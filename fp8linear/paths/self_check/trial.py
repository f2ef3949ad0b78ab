"""One check of a path's kernels: which problems they must solve, and how those are run."""

import os
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...quant.schemes import BLOCK_K, Block, Scheme, block_name, round_up
from ..base import Path
from .dense import ExactLayer, Use
from .experts import ExpertsProblem
from .problems import Problem
from .verdict import Outcome, Verdict

Shapes = tuple[tuple[int, int, int], ...]
"""Each is M, N and K."""

_BY_TOKENS = [(m, n, k) for n, k in ((328, 8232), (512, 1280)) for m in (3, 7, 13, 29, 61, 150, 530)]


class Sizes(NamedTuple):
    """Of the problems. The edges are ragged, and the long K goes several times round any ring of stages.

    M=2100 gives more tiles than a chip has SMs. N=2320 is a multiple of 16, which cuBLASLt writes directly. An N with
    two halves of whole blocks is for SwiGLU in the epilogue.
    """

    with_bias: Shapes = ((3, 328, 8232), (13, 328, 8232), (150, 328, 8232), (2100, 2320, 296))
    every_config: Shapes = (*_BY_TOKENS, (2100, 512, 1280), (2100, 2320, 296))
    sample: Shapes = ((3, 328, 8232), (150, 512, 1280), (2100, 2320, 296))
    under_load: Shapes = ((4096, 4096, 4096),)
    experts: tuple[int, int, int, int] = (12, 4, 1160, 200)  # how many, top-k, H and I
    # Each is at most twice the one before, so they reach every chain of launches wherever the heuristics switch.
    experts_tokens: tuple[int, ...] = (1, 2, 4, 7, 13, 25, 49, 97, 190, 380, 750, 1500)
    forced_experts_tokens: int = 300  # the busiest expert then fills more than any tile


SIZES = Sizes()
_MOST_THREADS = 16


class Attempt(NamedTuple):
    problem: Problem
    kernels: Any  # a Gemm or an ExpertsLayer
    config: str = ""  # that they were forced to


@dataclass(frozen=True)
class Trial:
    """Without a `block`, a few problems with a bias. With one, the kernels of dense layers or experts with such scales.

    Those dense problems are in BF16 and have no bias, as most models' layers, which then find their kernels compiled.
    """

    path: Path
    scheme: Scheme
    device: torch.device
    block: Block | None = None
    experts: bool = False
    every_config: bool = True  # that any layer could choose, and a long run; or only those that a few problems choose
    sizes: Sizes = field(default_factory=lambda: SIZES)

    @property
    def subject(self) -> tuple[object, ...]:
        """What the stored verdict goes by, besides the GPU and the software."""
        return self.path.name, self.scheme.name, self.block, self.experts, self.every_config, self.sizes

    def verdict(self, outcome: Outcome, detail: str) -> Verdict:
        block = block_name(self.block) if self.block else ""
        return Verdict(self.path.name, outcome, detail, self.scheme.name, self.experts, block)

    def enter_device(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)

    def run(self) -> Verdict:
        """Its threads compile side by side, and are free of the caller's stream, autocast, device and tracers."""
        batches, problems, configs = self.batches(), 0, set()
        threads = min(_MOST_THREADS, len(os.sched_getaffinity(0)))
        with ThreadPoolExecutor(threads, initializer=self.enter_device) as pool:
            while (attempts := pool.submit(next, batches, None).result()) is not None:
                if mistake := _first_mistake(attempts, pool):
                    return self.verdict("wrong", mistake)
                problems += sum(problem.count for problem in {each.problem for each in attempts})
                configs |= {each.config for each in attempts if each.config}
                attempts.clear()
        return self.verdict("passed", f"{problems} problems" + (f" in {len(configs)} configs" if configs else ""))

    def batches(self) -> Iterator[list[Attempt]]:
        """Only one at a time is in the device's memory."""
        if self.experts:
            yield from self._of_experts()
            return
        if self.block:
            yield self._of_each_use(self.sizes.every_config if self.every_config else self.sizes.sample)
        else:
            yield self._of_one_use(self.sizes.with_bias, "bias")
        if self.every_config:
            yield self._of_one_use(self.sizes.under_load, "repeated")

    def _layer(self, n: int, k: int) -> ExactLayer:
        return ExactLayer(self.path, self.scheme, self.block or self.scheme.block, n, k, self.device)

    def _of_one_use(self, shapes: Shapes, use: Use) -> list[Attempt]:
        problems = (self._layer(n, k).problem(m, use) for m, n, k in shapes)
        return [Attempt(problem, problem.bind()) for problem in problems]

    def _of_each_use(self, shapes: Shapes) -> list[Attempt]:
        layers = {size: self._layer(*size) for size in {shape[1:] for shape in shapes}}
        attempts: list[Attempt] = []
        for m, n, k in shapes:
            layer, gated = layers[n, k], n % (2 * BLOCK_K) == 0
            uses: list[Use] = ["plain", "norm", "gate"] if self.path.fuses(layer.layout) else ["plain"]
            uses = uses[:2] if gated else [*uses, "codes"]
            posed = [(use, gated) for use in uses]
            if gated and layer.fed and m in layer.fed.tokens:
                posed += [("fed", True), ("fed", False), ("feeds", False)]
            for use, swiglu in posed:
                problem = layer.problem(m, use, swiglu)
                gemm = problem.bind()
                gemms = gemm.variants(m) if self.every_config and use != "codes" else {"": gemm}
                attempts += [
                    Attempt(problem, each, name) for name, each in gemms.items() if each.with_swiglu or not swiglu
                ]
        return attempts

    def _of_experts(self) -> Iterator[list[Attempt]]:
        assert self.block
        subject, (count, top_k, hidden, inner) = (self.path, self.scheme, self.block, self.device), self.sizes.experts
        problem = ExpertsProblem(*subject, count, top_k, hidden, inner, self.sizes.experts_tokens)
        yield [Attempt(problem, problem.layer)]
        if problem.layer.variants():
            whole_blocks = round_up(inner, BLOCK_K)  # which alone some epilogues serve
            problem = ExpertsProblem(*subject, count, top_k, hidden, whole_blocks, (self.sizes.forced_experts_tokens,))
            yield [Attempt(problem, layer, name) for name, layer in problem.layer.variants().items()]


def _first_mistake(attempts: list[Attempt], pool: ThreadPoolExecutor) -> str | None:
    """It waits for the device once, since on a shared GPU each wait costs a time slice."""
    one_at_a_time = threading.Lock()

    def solve(attempt: Attempt) -> Tensor:
        with one_at_a_time if attempt.problem.is_large else nullcontext():
            return attempt.problem.solved_by(attempt.kernels)

    flags = list(pool.map(solve, attempts))
    right = pool.submit(lambda: torch.stack(flags).tolist() if flags else []).result()
    if all(right):
        return None
    problem, kernels, config = attempts[right.index(False)]
    mistake = pool.submit(problem.explain, kernels).result()
    return f"{mistake} in {config}" if config else mistake
