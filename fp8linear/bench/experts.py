"""Timing whole layers of routed experts: the sort, both quantizations, SwiGLU and the weighted sum, but no router."""

import copy
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import cycle
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..errors import Error
from ..nn.experts import QuantExperts
from ..ops.functional import quantize_stack
from ..quant.activation import Activation
from ..quant.schemes import ceil_div, round_up
from . import timing
from .cases import BaseBenchmark, Compared, Timing, reason_for
from .shapes import ExpertsShape

ExpertsCall = Callable[[Tensor, Tensor, Tensor], Any]
ExpertsBuilder = Callable[[Tensor, Tensor, int], ExpertsCall]
"""Makes a layer with its own copy of E×2I×H and E×H×I weights in BF16, for a top-k."""

_POPULARITY = 0.2  # the standard deviation of the experts' logits, where that of a token's own preference is 1
_LEAST_CALLS, _MOST_COPIES = 8, 32
_CHECKED_TOKENS = 32


@dataclass
class ExpertsCase(Compared):
    experts: int
    top_k: int
    hidden: int
    inner: int
    m: int
    floor: float  # microseconds to read the touched experts' codes or to multiply, whichever is longer, at the ceilings
    microseconds: float
    error: float
    others: dict[str, Timing] = field(default_factory=dict)
    refusals: dict[str, str] = field(default_factory=dict)
    layer: str = ""


class Workload(NamedTuple):
    """The calls of one CUDA graph."""

    x: Tensor
    routings: list[tuple[Tensor, Tensor]]  # ids and weights
    copies: int  # of the layer, which the calls take in turn
    touched_bytes: float  # of codes, in one call
    exact: Tensor  # the first call's first results, unquantized


class ExpertsBenchmark(BaseBenchmark[ExpertsCase]):
    for_experts = True

    def _baseline(self) -> ExpertsBuilder:
        return _bf16

    def _rivals(self) -> tuple[dict[str, ExpertsBuilder], Sequence[str]]:
        from ..integrations.vllm import expert_rivals

        return self.enter_context(expert_rivals.builders(self._device)), expert_rivals.USUAL

    def run(self, shapes: Sequence[ExpertsShape], tokens: Sequence[int]) -> Iterator[ExpertsCase]:
        self._precompile(shapes, tokens)
        for shape in shapes:
            try:
                cases = self._run_shape(shape, tokens)
            except torch.OutOfMemoryError:
                name = "x".join(map(str, shape[:4]))
                raise Error(f"copies of the experts {name} do not fit the GPU; free it, or pass --shape") from None
            self.report.cases += cases
            yield from cases

    @torch.no_grad()
    def _run_shape(self, shape: ExpertsShape, tokens: Sequence[int]) -> list[ExpertsCase]:
        """One contender at a time, since the copies of each take gigabytes."""
        count, top_k, hidden, inner, name = shape
        generator, report = torch.Generator(self._device).manual_seed(0), self.report
        up, down = (
            torch.empty(count, n, k, dtype=torch.bfloat16, device=self._device).normal_(0, k**-0.5, generator=generator)
            for n, k in ((2 * inner, hidden), (hidden, inner))
        )
        loads = [_workload(up, down, top_k, m, generator) for m in tokens]
        copies = max(load.copies for load in loads)

        layers: list[ExpertsCall] = [self._ours(up, down, top_k)]
        layers += [copy.deepcopy(layers[0]) for _ in range(copies - 1)]
        cases = []
        for m, load in zip(tokens, loads, strict=True):
            floor = report.floor(load.touched_bytes, 3 * m * top_k * hidden * inner)
            own = _time(layers, load)
            cases.append(ExpertsCase(count, top_k, hidden, inner, m, floor, own.microseconds, own.error, layer=name))
        for other, build in self._others.items():
            layers = []
            for case, load in zip(cases, loads, strict=True):
                try:
                    layers += [build(up, down, top_k) for _ in range(load.copies - len(layers))]
                    case.others[other] = _time(layers, load)
                except Exception as refusal:  # each rival turns shapes and cards down in its own way
                    case.refusals[other] = reason_for(refusal)
        return cases

    def _ours(self, up: Tensor, down: Tensor, top_k: int) -> QuantExperts:
        first, second = (quantize_stack(*each, self._scheme, self.report.block) for each in ((up, 2), (down, 1)))
        return QuantExperts.from_quantized(
            first.codes, first.scales, second.codes, second.scales, scheme=self._scheme, path=self._path, top_k=top_k
        )


def _workload(up: Tensor, down: Tensor, top_k: int, m: int, generator: torch.Generator) -> Workload:
    random = partial(torch.randn, generator=generator, device=up.device, dtype=torch.float32)

    def routing() -> tuple[Tensor, Tensor]:
        logits, ids = (_POPULARITY * random(len(up)) + random(m, len(up))).topk(top_k)
        return ids.int(), logits.softmax(-1)

    x, routings = random(m, up.shape[2]).bfloat16(), [routing() for _ in range(_LEAST_CALLS)]
    touched = statistics.fmean(len(ids.unique()) for ids, _ in routings) * (up[0].numel() + down[0].numel())
    copies = min(_MOST_COPIES, max(2, ceil_div(timing.cold_bytes(), int(touched))))
    routings += [routing() for _ in range(round_up(_LEAST_CALLS, copies) - _LEAST_CALLS)]
    exact = _unquantized(up, down, *(each[:_CHECKED_TOKENS] for each in (x, *routings[0])))
    return Workload(x, routings, copies, touched, exact)


def _unquantized(up: Tensor, down: Tensor, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    x = x.float()
    total = torch.zeros_like(x)
    for expert in ids.unique().tolist():
        results = Activation()(*(x @ up[expert].float().T).chunk(2, 1)) @ down[expert].float().T
        total += results * (weights * (ids == expert)).sum(1, keepdim=True)
    return total


def _time(layers: Sequence[ExpertsCall], load: Workload) -> Timing:
    def call(layer: ExpertsCall, routing: tuple[Tensor, Tensor], x: Tensor) -> Any:
        return layer(x, *routing)

    calls = [partial(call, *each) for each in zip(cycle(layers[: load.copies]), load.routings, strict=False)]
    error = (calls[0](load.x)[: len(load.exact)] - load.exact).norm() / load.exact.norm()
    for each in calls[1 : load.copies]:  # a rival may set a layer up in its first call, which a graph cannot capture
        each(load.x)
    return Timing(timing.microseconds(calls, load.x), error.item())


def _bf16(up: Tensor, down: Tensor, top_k: int) -> ExpertsCall:
    """On PyTorch's grouped GEMM, as transformers runs unquantized experts."""
    if up.is_cuda and torch.cuda.get_device_capability(up.device)[0] not in (9, 10):
        raise Error("on this GPU PyTorch's grouped GEMM reads the routing on the host, so no CUDA graph can hold it")
    up, down, experts = up.clone(), down.clone(), torch.arange(len(up), device=up.device, dtype=torch.int32)

    def call(x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        owners, slots = ids.flatten().sort()
        ends = torch.searchsorted(owners, experts, right=True, out_int32=True)
        gate, other = torch._grouped_mm(x[slots // top_k], up.mT, ends).chunk(2, 1)
        results = torch._grouped_mm(torch.nn.functional.silu(gate) * other, down.mT, ends)
        results = torch.empty_like(results).index_copy_(0, slots, results).unflatten(0, ids.shape)
        return (results * weights.to(x.dtype)[..., None]).sum(1)

    return call
