"""What is timed, and the figures that come of it."""

import copy
import statistics
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import Any, Generic, TypeVar

import torch

from ..errors import Error
from ..nn.linear import QuantLinear, layer_class
from ..ops.functional import quantize
from ..paths import select_path
from ..quant.blocks import weight_block
from ..quant.schemes import CHANNEL, Block, get_scheme
from . import precompile, timing
from .shapes import BANDS, FLASHINFER_TOKENS, ExpertsShape, Shape

BY_ROW = {"fp8-block": "cutlass_channel", "int8-block": "cutlass_channel_int8"}
"""What stock vLLM runs for each scheme with a scale for each row. The other rivals but Humming are blockwise FP8."""

Builder = Callable[[torch.Tensor], Callable[[torch.Tensor], torch.Tensor]]
"""Makes a layer with its own copy of a BF16 weight."""


@dataclass
class Timing:
    microseconds: float
    error: float  # the norm of the difference from the unquantized product, over that product's


class Compared:
    """Our time on one problem, and the other contenders'."""

    m: int
    floor: float
    microseconds: float
    others: dict[str, Timing]
    refusals: dict[str, str]

    def speedup(self, over: str) -> float | None:
        """The time of another contender, of the "best" rival or of the best "blockwise" one, over ours."""
        if over in ("best", "blockwise"):
            left_out = ("bf16", *((*BY_ROW.values(), "humming") if over == "blockwise" else ()))
            rivals = [other.microseconds for name, other in self.others.items() if name not in left_out]
            return min(rivals) / self.microseconds if rivals else None
        return self.others[over].microseconds / self.microseconds if over in self.others else None


AnyCase = TypeVar("AnyCase", bound=Compared)


@dataclass
class Case(Compared):
    n: int
    k: int
    m: int
    microseconds: float
    error: float
    tflops: float
    gbps: float  # weights at a byte each, tokens in and results out
    others: dict[str, Timing] = field(default_factory=dict)  # "bf16", and each rival that ran
    refusals: dict[str, str] = field(default_factory=dict)
    layer: str = ""  # the model's layer that has this shape, if it is one of the defaults
    floor: float = 0  # microseconds to read the codes or to multiply, whichever is longer, at the ceilings

    def speedup(self, over: str) -> float | None:
        """`over` may also be "stock" vLLM's choice."""
        if over == "stock":
            over = "flashinfer" if self.m < FLASHINFER_TOKENS else "deepgemm"
        return super().speedup(over)


@dataclass
class Measurements(Generic[AnyCase]):
    device: str
    versions: dict[str, str]
    scheme: str
    block: Block
    path: str
    rivals: list[str]
    peak_gbps: float
    peak_tflops: float
    cases: list[AnyCase] = field(default_factory=list)

    def mean_speedups(self, over: str) -> dict[int, float]:
        """The geometric mean over the shapes on which that contender ran, for each number of tokens."""
        ratios: dict[int, list[float]] = {}
        for case in self.cases:
            if ratio := case.speedup(over):
                ratios.setdefault(case.m, []).append(ratio)
        return {m: statistics.geometric_mean(values) for m, values in ratios.items()}

    def means(self) -> dict[str, dict[str, float]]:
        """Our time over the "floor", and each contender's over ours; by the number of tokens, and by bands."""
        ratios = {"floor": [(case.m, case.microseconds / case.floor) for case in self.cases if case.floor]}
        for over in ("bf16", *self.rivals, "stock", "best"):
            ratios[over] = [(case.m, ratio) for case in self.cases if (ratio := case.speedup(over))]
        spans = {str(case.m): (case.m, case.m) for case in self.cases} | {f"{a}-{b}": (a, b) for a, b in BANDS}
        return {
            over: {
                name: statistics.geometric_mean(values)
                for name, (first, last) in spans.items()
                if (values := [ratio for m, ratio in pairs if first <= m <= last])
            }
            for over, pairs in ratios.items()
            if pairs
        }

    def floor(self, weight_bytes: float, products: float) -> float:
        return max(1e-3 * weight_bytes / self.peak_gbps, 2e-6 * products / self.peak_tflops)


class BaseBenchmark(ExitStack, ABC, Generic[AnyCase]):
    """Use as a context, which holds the rivals' settings. `report` grows as `run` goes."""

    for_experts = False

    def __init__(
        self,
        scheme: str,
        block: Block | None = None,
        path: str = "auto",
        rivals: bool | Collection[str] = True,
        device: str = "cuda",
    ) -> None:
        """`rivals` may name some. True means the usual ones for this kind of layer, if vLLM is installed."""
        super().__init__()
        self._scheme, self._path, self._device = get_scheme(scheme), path, device
        self._block = weight_block(self._scheme, block)
        timing.check_gpu()
        experts: bool | Block
        experts, dense = (self._block, None) if self.for_experts else (False, self._block)
        self._chosen = chosen = select_path(scheme, device=device, path=path, experts=experts, block=dense).name
        versions = timing.versions()
        self._others: dict[str, Any] = {"bf16": self._baseline()}
        if rivals and not isinstance(rivals, bool) and not find_spec("vllm"):
            raise Error("the rivals are vLLM's kernels, and it is not installed; install it, or drop --rival")
        if rivals and find_spec("vllm"):
            from ..integrations.vllm import rivals as installed

            builders, usual = self._rivals()
            for name in usual if isinstance(rivals, bool) else rivals:
                if name not in builders:
                    self.close()
                    raise Error(f"there is no rival {name!r}; choose among {', '.join(builders)}")
                self._others[name] = builders[name]
            versions["vllm"] = installed.VERSION
        name, others = torch.cuda.get_device_name(), list(self._others)[1:]
        self.report: Measurements[AnyCase] = Measurements(
            name, versions, scheme, self._block, chosen, others, *timing.ceilings()
        )

    def _precompile(self, shapes: Sequence[Shape] | Sequence[ExpertsShape], tokens: Sequence[int]) -> None:
        if self._device != "cpu" and (names := [name for name in precompile.RIVALS if name in self._others]):
            precompile.in_parallel(shapes, tokens, names)

    @abstractmethod
    def _baseline(self) -> Any:
        """What builds the BF16 contender."""

    @abstractmethod
    def _rivals(self) -> tuple[dict[str, Any], Sequence[str]]:
        """What builds each of vLLM's, and which of them are timed unless others are named."""


class Benchmark(BaseBenchmark[Case]):
    def _baseline(self) -> Builder:
        return _bf16

    def _rivals(self) -> tuple[dict[str, Builder], Sequence[str]]:
        from ..integrations.vllm import rivals

        names = [] if self._block == CHANNEL and self._scheme.name in BY_ROW else list(rivals.BLOCKWISE)
        names += ["humming"] if names or self._chosen == "weight-only" else []
        names += BY_ROW.values() if self._block == CHANNEL else []
        return self.enter_context(rivals.builders()), names

    def run(self, shapes: Sequence[Shape], tokens: Sequence[int]) -> Iterator[Case]:
        self._precompile(shapes, tokens)
        for n, k, layer in shapes:
            try:
                yield from self._run_shape(n, k, layer, tokens)
            except torch.OutOfMemoryError:
                raise Error(f"copies of a {n}×{k} weight do not fit the GPU; free it, or choose other shapes") from None

    def _run_shape(self, n: int, k: int, layer: str, tokens: Sequence[int]) -> Iterator[Case]:
        generator = torch.Generator(self._device).manual_seed(0)
        weight = 0.02 * torch.randn(n, k, device=self._device, dtype=torch.bfloat16, generator=generator)
        copies = timing.copies_needed(n * k, min(tokens))
        first = layer_class(self._scheme)(quantize(weight, self._scheme, block=self.report.block), path=self._path)
        ours: list[QuantLinear] = [first, *(copy.deepcopy(first) for _ in range(copies - 1))]
        built: dict[str, list] = {}
        for m in tokens:
            x = torch.randn(m, k, device=self._device, dtype=torch.bfloat16, generator=generator)
            exact, used = x.float() @ weight.float().T, timing.copies_needed(n * k, m)
            own = _time(ours[:used], x, exact)
            moved = n * k + 2 * m * (n + k)
            tflops, gbps = 2e-6 * m * n * k / own.microseconds, 1e-3 * moved / own.microseconds
            case = Case(n, k, m, own.microseconds, own.error, tflops, gbps, layer=layer)
            case.floor = self.report.floor(n * k, m * n * k)
            for name, build in self._others.items():
                if name == "flashinfer" and m >= FLASHINFER_TOKENS:  # vLLM found it inaccurate there
                    continue
                try:
                    if name not in built:
                        built[name] = [build(weight) for _ in range(copies)]
                    case.others[name] = _time(built[name][:used], x, exact)
                except Exception as refusal:  # each rival turns shapes and cards down in its own way
                    case.refusals[name] = reason_for(refusal)
            self.report.cases.append(case)
            yield case


def reason_for(refusal: Exception) -> str:
    return f"{type(refusal).__name__}: {refusal}".splitlines()[0][:200]


def _time(layers: Sequence[Callable[[torch.Tensor], torch.Tensor]], x: torch.Tensor, exact: torch.Tensor) -> Timing:
    error = ((layers[0](x) - exact).norm() / exact.norm()).item()
    return Timing(timing.microseconds(layers, x), error)


def _bf16(weight: torch.Tensor) -> Callable[[torch.Tensor], torch.Tensor]:
    own = weight.clone()
    return lambda x: torch.nn.functional.linear(x, own)
