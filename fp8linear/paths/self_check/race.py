"""The race between the grouped kernels and another way to run experts, on a GPU that they were never timed on."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ...kernels.moe.problem import Choices
from ...quant.experts import ExpertWeights, Grid, Stack
from ...quant.schemes import MXFP8, Block, Scheme, ceil_div, round_up
from .experts_trial import ExpertsShape, bound_experts
from .trial import NOISE, Check
from .verdict import Verdict

Call = Callable[[Tensor, Tensor, Tensor], object]
"""A layer of experts, on BF16 tokens, int32 ids and the router's FP32 weights."""

_MOST_BYTES = 2**28  # of codes: several times any L2, and little beside a model
_SLOTS_PER_EXPERT = (8, 128)  # where DRAM is the limit, and near where the tensor cores become it
_ROUNDS, _CALLS = 3, 4
_HEAD_START = 5_000_000  # clocks for which the GPU idles while the host queues the calls


class Rival(NamedTuple):
    name: str  # stored verdicts go by it
    build: Callable[[ExpertWeights], Call]  # from random weights, of which it may ignore all but the shapes


def bf16_experts(up: Tensor, down: Tensor) -> Call:
    """E×2I×H (or E×I×H) and E×H×I weights on PyTorch's grouped GEMM, as transformers runs unquantized experts."""
    experts = torch.arange(len(up), device=up.device, dtype=torch.int32)

    def call(x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        owners, slots = ids.flatten().sort()
        ends = torch.searchsorted(owners, experts, right=True, out_int32=True)
        values = torch._grouped_mm(x[slots // ids.shape[1]], up.mT, ends)
        gate, *other = values.split(down.shape[2], 1)
        inner = torch.nn.functional.silu(gate)
        results = torch._grouped_mm(inner * other[0] if other else inner, down.mT, ends)
        results = torch.empty_like(results).index_copy_(0, slots, results).unflatten(0, ids.shape)
        return (results * weights.to(x.dtype)[..., None]).sum(1)

    return call


def _widened(weights: ExpertWeights) -> Call:
    return bf16_experts(weights.up.codes.bfloat16(), weights.down.codes.bfloat16())


BF16 = Rival("BF16", _widened)


@dataclass(frozen=True)
class Race(Check):
    """`scheme` is the checkpoint's, which the rival gets. The path runs the scheme that it would hold."""

    shape: ExpertsShape
    rival: Rival

    for_experts = True

    @property
    def subject(self) -> tuple[object, ...]:
        return "race", self.path.name, self.scheme.name, tuple(self.shape), self.rival.name

    def run(self) -> Verdict:
        """In the caller's thread and process, because a rival may need what an engine has set up there."""
        try:
            with torch.no_grad(), torch.cuda.device(self.device.index if self.device.type == "cuda" else -1):
                tokens, own, other = self._microseconds()
        except Exception as error:  # a rival may raise anything, and nothing is lost without a race
            words = str(error).strip().partition("\n")[0]
            return self.verdict("unfinished", f"{type(error).__name__}: {words}")
        finally:
            torch.cuda.empty_cache()
        ours, theirs, sizes = (", ".join(f"{each:.0f}" for each in row) for row in (own, other, tokens))
        lost = statistics.geometric_mean(own) > NOISE * statistics.geometric_mean(other)
        detail = f"{ours} µs for {sizes} tokens, against {theirs} on {self.rival.name}"
        return self.verdict("slower" if lost else "passed", detail)

    def _microseconds(self) -> tuple[list[int], list[float], list[float]]:
        """The numbers of tokens, and each side's best round. They take turns, so that a busy moment costs neither."""
        count, top_k, hidden, inner, gated = self.shape
        hidden, inner, device = round_up(hidden, 8), round_up(inner, 8), self.device
        count = min(count, max(top_k, _MOST_BYTES // ((2 + gated) * hidden * inner)))
        shape, generator = ExpertsShape(count, min(top_k, count), hidden, inner, gated), torch.Generator(device)
        held = self.path.held_scheme(self.scheme)
        weights = _random_weights(self.scheme, self.scheme.block, shape, generator)
        theirs = self.rival.build(weights)
        if held != self.scheme:
            weights = _random_weights(held, (1, held.block[1]), shape, generator)
        layer, up, down = bound_experts(self.path, weights, shape.top_k)
        del weights

        def ours(x: Tensor, ids: Tensor, shares: Tensor) -> None:
            layer.run(x, Choices(ids, shares, None), up, down, torch.empty_like(x))

        tokens, times = [1, *(ceil_div(slots * count, shape.top_k) for slots in _SLOTS_PER_EXPERT)], []
        for m in tokens:
            x = torch.randn(m, hidden, generator=generator, device=device, dtype=torch.bfloat16)
            scores = torch.rand(_CALLS, m, count, generator=generator, device=device, dtype=torch.float32)
            shares, ids = scores.topk(shape.top_k)
            sides = [partial(_time, call, x, ids.int(), shares) for call in (ours, theirs)]
            rounds = [[side() for side in sides] for _ in range(1 + _ROUNDS)]
            times.append([min(each) for each in zip(*rounds, strict=True)])
        return tokens, [own for own, _ in times], [other for _, other in times]


def _random_weights(scheme: Scheme, block: Block, shape: ExpertsShape, generator: torch.Generator) -> ExpertWeights:
    def stack(n: int, k: int, parts: int) -> Stack:
        codes = torch.empty((shape.experts, n, k), dtype=torch.uint8, device=generator.device)
        codes.random_(generator=generator).bitwise_and_(0xEF)  # which leaves no NaN
        grid = Grid(n, k, block, 1 if block[0] == 1 else parts)
        scale = 115 if scheme == MXFP8 else 2**-12
        scales = codes.new_full((shape.experts, *grid.shape), scale, dtype=scheme.scale_dtype)
        return Stack(codes.view(scheme.code_dtype), scales, scheme, grid)

    parts = 1 + shape.gated
    return ExpertWeights(stack(parts * shape.inner, shape.hidden, parts), stack(shape.hidden, shape.inner, 1))


def _time(call: Call, x: Tensor, ids: Tensor, weights: Tensor) -> float:
    """The GPU's time for a call, each with another routing. A CUDA graph would not take a rival that synchronizes."""
    if not x.is_cuda:
        start = time.perf_counter()
        for routing in zip(ids, weights, strict=True):
            call(x, *routing)
        return 1e6 * (time.perf_counter() - start) / len(ids)
    before, after = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(_HEAD_START)
    before.record()
    for routing in zip(ids, weights, strict=True):
        call(x, *routing)
    after.record()
    after.synchronize()
    return 1e3 * before.elapsed_time(after) / len(ids)
