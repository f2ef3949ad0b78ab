"""FP8 weights as INT8, for GPUs whose tensor cores have no FP8, and the log line that owns up to it."""

import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

import torch

from . import reference
from .quantized import Quantized, scale_grid
from .schemes import GROUP, INT8_BLOCK, round_up

_BLOCK = (1, GROUP)  # 128×128 blocks would lose the small weights that FP8's exponent keeps
_ELEMENTS_AT_ONCE = 2**22

_log = logging.getLogger("fp8linear")
_collector: ContextVar["Tally | None"] = ContextVar("collector", default=None)
_warned: set[str] = set()


@dataclass
class Tally:
    """What has been re-encoded since the last `take`."""

    layers: int = 0
    schemes: set[str] = field(default_factory=set)
    squared_error: float = 0.0
    squared_weights: float = 0.0

    @contextmanager
    def collecting(self) -> Iterator[None]:
        """Layers that are re-encoded meanwhile count here, and log nothing themselves."""
        token = _collector.set(self)
        try:
            yield
        finally:
            _collector.reset(token)

    def take(self) -> str:
        """The sentence to log, if there is anything to say. The count starts again."""
        error = math.sqrt(self.squared_error / (self.squared_weights or 1))
        sentence = self.layers and (
            f"re-encoded {self.layers} {' and '.join(sorted(self.schemes))} layer{'s' * (self.layers > 1)} as "
            f"{INT8_BLOCK.name} for INT8 tensor cores, which adds an error of {error:.2%} to the weights; "
            "the path weight-only (FP8LINEAR_PATH=weight-only) runs them exactly"
        )
        vars(self).update(vars(Tally()))
        return sentence or ""


@contextmanager
def logged_once() -> Iterator[None]:
    """One line for all the layers that are re-encoded inside."""
    tally = Tally()
    with tally.collecting():
        yield
    if sentence := tally.take():
        _log.warning("fp8linear: %s", sentence)


def as_int8(weight: Quantized) -> Quantized:
    """The nearest `int8-block` weight. It is made in strips, so the FP32 values never exist all at once."""
    n, k = weight.shape
    codes = weight.codes.new_empty((n, k), dtype=torch.int8)
    scales = weight.scales.new_empty(scale_grid((n, k), _BLOCK, weight.offset), dtype=torch.float32)
    norms, step = [], round_up(max(1, _ELEMENTS_AT_ONCE // k), GROUP)
    for start in range(0, n, step):
        values = weight.rows(start, start + step).dequantize()
        strip = reference.quantize(values, INT8_BLOCK, _BLOCK, weight.offset)
        codes[start : start + step], scales[start : start + step] = strip.codes, strip.scales
        norms.append(torch.stack([(strip.dequantize() - values).norm(), values.norm()]))
    _count(weight.scheme.name, *torch.stack(norms).double().square().sum(0).tolist())
    return Quantized(codes, scales, _BLOCK, weight.offset)


def _count(scheme: str, squared_error: float, squared_weights: float) -> None:
    tally = _collector.get() or Tally()
    tally.layers += 1
    tally.schemes.add(scheme)
    tally.squared_error += squared_error
    tally.squared_weights += squared_weights
    if _collector.get() is None:
        # `model.cuda()` brings a model's layers one by one, and one warning is enough.
        _log.log(logging.INFO if scheme in _warned else logging.WARNING, "fp8linear: %s", tally.take())
        _warned.add(scheme)
