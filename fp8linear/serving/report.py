"""What an operator is told of a model's layers: what served them, and why any went elsewhere."""

import logging
from collections import Counter
from collections.abc import Sequence
from typing import Any
from weakref import WeakSet

import torch

from ..errors import Error
from ..ops import Packed
from ..ops.packed_experts import PackedExperts
from ..policy import Patterns, sensitive_role
from ..quant.reencoding import Tally
from ..quant.schemes import CHANNEL, Scheme

_NAMES_SHOWN = 8


class Report:
    """An engine has no hook for the end of a load, so this counts layers until none is waiting."""

    def __init__(self, engine: str, logger: logging.Logger, is_strict: bool = False) -> None:
        self.engine, self.logger, self.is_strict = engine, logger, is_strict
        self._waiting: WeakSet[Any] = WeakSet()  # models build some layers only to drop them
        self._layers: Counter[tuple[str, str, str, str]] = Counter()
        self._handed_over: dict[str, str] = {}
        self._said: set[str] = set()
        self._unquantized: list[str] = []
        self._patterns: dict[Patterns, set[str]] = {}  # those of each option that have picked no layer so far
        self._bytes = self._unquantized_bytes = self.fused_inputs = 0
        self.reencoded = Tally()
        self.warns_of_patterns, self.wants_16_bit_inputs = True, False

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the config belongs to a model that has yet to load."""
        return Report, (self.engine, self.logger, self.is_strict)

    def expect(self, layer: torch.nn.Module) -> None:
        if torch.get_default_device().type != "meta":  # where an engine builds the towers that it will not load
            self._waiting.add(layer)

    def forget(self, layer: torch.nn.Module) -> None:
        self._waiting.discard(layer)

    def tried(self, names: Sequence[str], *options: Patterns) -> None:
        for patterns in filter(None, options):
            if patterns not in self._patterns:
                self._patterns[patterns] = set(patterns)
            self._patterns[patterns].difference_update(patterns.matching(*names))

    def hand_over(self, what: str, method: Any) -> None:
        if method is not None and "Unquantized" not in type(method).__name__:
            self._handed_over[what] = type(method).__name__

    def hand_over_model(self, method: str) -> None:
        self._fall_short(f"this whole model goes to {self.engine}'s {method}; it runs the same without the flag")

    def hand_over_linear(self, method: Any, reason: str, is_asked_for: bool = False) -> None:
        """Said at once, since no layer may be left for us."""
        taker = "own method" if "Unquantized" in type(method).__name__ else type(method).__name__
        self._fall_short(f"some linear layers go to {self.engine}'s {taker} ({reason})", is_asked_for)

    def hand_over_experts(self, method: Any, reason: str, is_asked_for: bool = False) -> None:
        taker = "own method" if method is None else type(method).__name__
        self._fall_short(f"experts go to {self.engine}'s {taker} ({reason})", is_asked_for)

    def leave_linear(self, reason: str) -> None:
        self._fall_short(f"some linear layers are served in 16 bits, because {reason}")

    def leave_experts(self, reason: str) -> None:
        self._fall_short(f"experts are served in 16 bits, because {reason}")

    def leave_head(self, reason: str) -> None:
        self._fall_short(f"the output head is served in 16 bits, because {reason}")

    def pass_over_head(self, reason: str) -> None:
        """Nobody asked for a refined head."""
        self.logger.info("fp8linear: the output head is not refined, because %s", reason)

    def refine_head(self, copy: Packed, most_tokens: int) -> None:
        size, path = _size(copy.codes.nbytes + copy.scales.nbytes), copy.layout.path
        message = "fp8linear: the output head is refined for up to %d tokens, on path %s; its 8-bit copy takes %s"
        self.logger.info(message, most_tokens, path, size)

    def dequantize(self, weights: Sequence[str], is_asked_for: bool) -> None:
        self._fall_short(f"dequantized, because {self.engine} builds them in 16 bits: {listed(weights)}", is_asked_for)

    def keep_unquantized(self, layer: Any, name: str) -> None:
        self.forget(layer)
        self._unquantized.append(name)

    def add(self, layer: Any, source: Scheme, packed: Packed, reason: str, dtype: torch.dtype) -> None:
        if self._count("linear layers", layer, source, packed.layout, reason):
            self._bytes += packed.codes.nbytes + packed.scales.nbytes
            self._unquantized_bytes += packed.layout.n * packed.layout.inputs * dtype.itemsize

    def add_copy(self, layer: Any, packed: Packed, reason: str) -> None:
        """For a layer that also keeps its 16-bit weight."""
        if self._count("linear layers", layer, packed.layout.scheme, packed.layout, reason):
            self._bytes += packed.codes.nbytes + packed.scales.nbytes

    def add_experts(self, layer: Any, source: Scheme, packed: PackedExperts, reason: str, dtype: torch.dtype) -> None:
        layout = packed.layout
        if self._count("layers of experts", layer, source, layout, reason):
            self._bytes += sum(each.codes.nbytes + each.scales.nbytes for each in (packed.up, packed.down))
            weights = layout.experts * (layout.up.n + layout.inner) * layout.hidden
            self._unquantized_bytes += weights * dtype.itemsize

    def _count(self, kind: str, layer: Any, source: Scheme, layout: Any, reason: str) -> bool:
        """False for a layer that was built only to be dropped."""
        if layer not in self._waiting:
            return False
        self._waiting.remove(layer)
        scheme = layout.scheme.name + " by row" * (getattr(layout, "up", layout).block == CHANNEL)
        if layout.scheme != source:
            scheme += f" (re-encoded from {source.name})"
        self._layers[kind, scheme, layout.path, reason] += 1
        return True

    def log_if_complete(self) -> None:
        # A model may also swap our method for one of its own, which has no report.
        if any(getattr(layer.quant_method, "report", None) is self for layer in self._waiting):
            return
        if self._unquantized:
            message = f"the config says 8 bits, but these layers hold 16: {listed(self._unquantized)}"
            self._fall_short(message, is_asked_for=all(map(sensitive_role, self._unquantized)))  # such as routers
        if not self._layers:
            return
        facts = [
            f"{count} {kind} run {scheme} on path {path} ({reason})"
            for (kind, scheme, path, reason), count in sorted(self._layers.items(), reverse=True)
        ]
        facts.append(f"their weights take {_size(self._bytes)}, saving {_size(self._unquantized_bytes - self._bytes)}")
        if self.fused_inputs:
            facts.append(f"{self.fused_inputs} take inputs quantized by {self.engine}")
        facts += [f"{what} go to {self.engine}'s {method}" for what, method in self._handed_over.items()]
        facts += filter(None, [self.reencoded.take()])
        self.logger.info("fp8linear: %s", "; ".join(facts))
        if self.wants_16_bit_inputs and any(path == "weight-only" for _, _, path, _ in self._layers):
            self._warn_once(
                "the checkpoint was made for 16-bit inputs, so it runs on the path weight-only; for faster prefill "
                'with 8-bit inputs, name the GPU\'s own path in the "path" option'
            )
        idle = sorted(set().union(*self._patterns.values()))
        if idle and self.warns_of_patterns:  # not an error, since another pipeline stage may hold the layer
            self._warn_once(f"the patterns {idle} in the options match no layer here; check their spelling")
        self._layers.clear()
        self._bytes = self._unquantized_bytes = self.fused_inputs = 0

    def _fall_short(self, message: str, is_asked_for: bool = False) -> None:
        """For a layer that our kernels do not serve after all."""
        if self.is_strict and not is_asked_for:
            raise Error(f'{message}; the option "strict" forbids that, so remove the cause or drop the option')
        self._warn_once(message)

    def _warn_once(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            self.logger.warning("fp8linear: %s", message)


def listed(names: Sequence[str]) -> str:
    more = len(names) - _NAMES_SHOWN
    return ", ".join(names[:_NAMES_SHOWN]) + (f" and {more} more" if more > 0 else "")


def _size(count: int) -> str:
    return f"{count / 2**30:.2f} GiB" if abs(count) >= 2**30 else f"{count / 2**20:.1f} MiB"
