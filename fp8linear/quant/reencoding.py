"""FP8 weights as INT8, for GPUs whose tensor cores have no FP8, and the log line that owns up to changed weights."""

import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

import torch

from . import reference
from .grid import scale_grid
from .quantized import Quantized
from .schemes import BLOCK_K, CHANNEL, INT8_BLOCK, INT8_ROTATED, MXFP8, Block, Scheme, round_up

_BLOCK = (1, BLOCK_K)  # 128×128 blocks would lose the small weights that FP8's exponent keeps
_ELEMENTS_AT_ONCE = 2**22
_EXACT = "the path weight-only (FP8LINEAR_PATH=weight-only) runs them exactly"

_log = logging.getLogger("fp8linear")
_collector: ContextVar["Tally | None"] = ContextVar("collector", default=None)
_warned: set[str] = set()


@dataclass
class Tally:
    """What has been re-encoded since the last `take`."""

    layers: int = 0
    schemes: set[str] = field(default_factory=set)
    targets: set[str] = field(default_factory=set)
    squared_error: float = 0.0
    squared_weights: float = 0.0
    folded_layers: int = 0
    folded_weights: int = 0
    changed_weights: int = 0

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
        facts = []
        if self.layers:
            schemes, targets = (" and ".join(sorted(names)) for names in (self.schemes, self.targets))
            facts.append(
                f"re-encoded {_layers(self.layers, schemes)} as {targets} "
                f"for INT8 tensor cores, which adds an error of {error:.2%} to the weights"
            )
        if self.changed_weights:
            facts.append(
                f"folded the exponents of {_layers(self.folded_layers, MXFP8.name)} into one for each {BLOCK_K} "
                f"weights, which changes {self.changed_weights:,} of {self.folded_weights:,}"
            )
        vars(self).update(vars(Tally()))
        return "; ".join([*facts, _EXACT]) if facts else ""


def _layers(count: int, scheme: str) -> str:
    return f"{count} {scheme} layer{'s' * (count > 1)}"


@contextmanager
def logged_once() -> Iterator[None]:
    """One line for all the layers that are re-encoded inside."""
    tally = Tally()
    with tally.collecting():
        yield
    if sentence := tally.take():
        _log.warning("fp8linear: %s", sentence)


def strips(weight: Quantized) -> Iterator[torch.Tensor]:
    """The weight's FP32 values, some rows at a time, so that they never exist all at once."""
    n, k = weight.shape
    step = round_up(max(1, _ELEMENTS_AT_ONCE // k), BLOCK_K)
    return (weight.rows(start, start + step).dequantize() for start in range(0, n, step))


def as_int8(weight: Quantized) -> Quantized:
    """The nearest `int8-block` weight."""
    return _reencode(weight, INT8_BLOCK, _BLOCK, weight.offset)


def as_rotated(weight: Quantized, block: Block = CHANNEL) -> Quantized:
    """The nearest `int8-rotated` weight, with a scale a row or in blocks of 1×128.

    A shard is rotated as a matrix of its own, from its first column, so the result has no offset and no margins.
    """
    return _reencode(weight, INT8_ROTATED, block, 0)


def _reencode(weight: Quantized, scheme: Scheme, block: Block, offset: int) -> Quantized:
    if weight.is_stack:
        return weight.with_flat(_reencode(weight.flat(), scheme, block, offset))
    codes = weight.codes.new_empty(weight.shape, dtype=torch.int8)
    scales = weight.scales.new_empty(scale_grid(weight.shape, block, offset), dtype=torch.float32)
    norms, start = [], 0
    for values in strips(weight):
        strip, stop = reference.quantize(values, scheme, block, offset), start + len(values)
        codes[start:stop], scales[start:stop], start = strip.codes, strip.scales, stop
        norms.append(torch.stack([(strip.dequantize() - values).norm(), values.norm()]))
    _count(weight.scheme.name, scheme.name, *torch.stack(norms).double().square().sum(0).tolist())
    return Quantized(codes, scales, block, offset, scheme.rotated)


def _count(scheme: str, target: str, squared_error: float, squared_weights: float) -> None:
    tally = _collector.get() or Tally()
    tally.layers += 1
    tally.schemes.add(scheme)
    tally.targets.add(target)
    tally.squared_error += squared_error
    tally.squared_weights += squared_weights
    _log_if_alone(tally, scheme)


def count_fold(changed: int, weights: int) -> None:
    tally = _collector.get() or Tally()
    tally.folded_layers += 1
    tally.folded_weights += weights
    tally.changed_weights += changed
    _log_if_alone(tally, MXFP8.name)


def _log_if_alone(tally: Tally, scheme: str) -> None:
    if _collector.get() is None and (sentence := tally.take()):
        # `model.cuda()` brings a model's layers one by one, and one warning is enough.
        _log.log(logging.INFO if scheme in _warned else logging.WARNING, "fp8linear: %s", sentence)
        _warned.add(scheme)
