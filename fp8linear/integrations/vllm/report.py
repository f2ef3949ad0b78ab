"""What the plugin logs when a model has loaded."""

import logging
from collections import Counter
from typing import Any
from weakref import WeakSet

import torch

from ...ops import Packed
from ...quant.reencoding import Tally
from ...quant.schemes import Scheme

logger = logging.getLogger("vllm.fp8linear")  # vLLM shows only what is logged under its own name


class Report:
    """vLLM has no hook for the end of a load, so this counts layers until none is waiting."""

    def __init__(self) -> None:
        self._waiting: WeakSet[Any] = WeakSet()  # models build some layers only to drop them
        self._layers: Counter[tuple[str, str, str]] = Counter()
        self._handed_over: dict[str, str] = {}
        self._patterns: dict[str, bool] = {}
        self._bytes = self._unquantized_bytes = self._fused = 0
        self.reencoded = Tally()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """A copy of the config belongs to a model that has yet to load."""
        return Report, ()

    def expect(self, layer: torch.nn.Module) -> None:
        if torch.get_default_device().type != "meta":  # where vLLM builds the towers that it will not load
            self._waiting.add(layer)

    def tried(self, pattern: str, matched: bool) -> None:
        self._patterns[pattern] = matched or self._patterns.get(pattern, False)

    def hand_over(self, what: str, method: Any) -> None:
        if method is not None and "Unquantized" not in type(method).__name__:
            self._handed_over[what] = type(method).__name__

    def add(self, layer: Any, source: Scheme, packed: Packed, reason: str, fused: bool) -> None:
        if layer not in self._waiting:  # a reload
            return
        self._waiting.remove(layer)
        layout = packed.layout
        scheme = source.name if layout.scheme == source else f"{layout.scheme.name} (re-encoded from {source.name})"
        self._layers[scheme, layout.path, reason] += 1
        self._fused += fused
        self._bytes += packed.codes.nbytes + packed.scales.nbytes
        self._unquantized_bytes += layout.n * layout.inputs * layer.params_dtype.itemsize

    def log_if_complete(self) -> None:
        # A model may also swap our method for one of its own, which has no report.
        if not self._layers or any(getattr(layer.quant_method, "report", None) is self for layer in self._waiting):
            return
        facts = [
            f"{count} linear layers run {scheme} on path {path} ({reason})"
            for (scheme, path, reason), count in self._layers.items()
        ]
        facts.append(f"their weights take {_size(self._bytes)}, saving {_size(self._unquantized_bytes - self._bytes)}")
        if self._fused:
            facts.append(f"{self._fused} take inputs quantized by vLLM")
        facts += [f"{what} go to vLLM's {method}" for what, method in self._handed_over.items()]
        facts += filter(None, [self.reencoded.take()])
        logger.info("fp8linear: %s", "; ".join(facts))
        if idle := [pattern for pattern, matched in self._patterns.items() if not matched]:
            # Not an error, since another pipeline stage may hold the layer.
            logger.warning("fp8linear: the patterns %s in the options match no layer here; check their spelling", idle)
        self._layers.clear()
        self._bytes = self._unquantized_bytes = self._fused = 0


def _size(count: int) -> str:
    return f"{count / 2**30:.2f} GiB" if abs(count) >= 2**30 else f"{count / 2**20:.1f} MiB"
