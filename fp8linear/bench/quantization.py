"""The time to quantize a BF16 square to MXFP8, beside a plain cast to FP8."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial

import torch

from ..errors import Error
from ..ops.mx import quantize_mxfp8
from . import timing

SIDES = (256, 512, 1024, 2048, 4096, 8192)
CONTENDERS: dict[str, timing.Call] = {
    "cast": lambda x: x.to(torch.float8_e4m3fn),
    "rows": quantize_mxfp8,
    "columns": partial(quantize_mxfp8, rows=False, columns=True),
    "both": partial(quantize_mxfp8, columns=True),
}
_MOST_COPIES = 200


@dataclass
class Square:
    side: int
    microseconds: dict[str, float]  # of each contender

    def over_cast(self, name: str) -> float:
        return self.microseconds[name] / self.microseconds["cast"]


@dataclass
class QuantizationMeasurements:
    device: str
    versions: dict[str, str]
    squares: list[Square] = field(default_factory=list)


class QuantizationBenchmark:
    """`report` grows as `run` goes."""

    def __init__(self) -> None:
        timing.check_gpu()
        self.report = QuantizationMeasurements(torch.cuda.get_device_name(), timing.versions())

    def run(self, sides: Iterable[int]) -> Iterator[Square]:
        for side in sides:
            try:
                square = time_square(side)
            except torch.OutOfMemoryError:
                raise Error(f"copies of a {side}×{side} matrix do not fit the GPU; free it, and try again") from None
            self.report.squares.append(square)
            yield square


def time_square(side: int, device: str = "cuda") -> Square:
    """Each contender walks through the same copies of the input, so that it reads from DRAM."""
    count = min(_MOST_COPIES, timing.copies_needed(2 * side**2))
    inputs = [torch.randn(side, side, device=device, dtype=torch.bfloat16) for _ in range(count)]
    calls = {name: [_on(x, contender) for x in inputs] for name, contender in CONTENDERS.items()}
    return Square(side, {name: timing.microseconds(each, inputs[0]) for name, each in calls.items()})


def _on(x: torch.Tensor, contender: timing.Call) -> Callable[[torch.Tensor], object]:
    return lambda _: contender(x)
