"""Standing between an engine and a model's `load_weights`, for the first load and for every update."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext, suppress
from functools import wraps
from typing import Any

import torch
from torch import Tensor

from ..checkpoint.architecture.roles import expert_block
from ..checkpoint.dialects import CODE_DTYPES, unguarded
from ..errors import Error
from .decision import Rules
from .life import Roster
from .report import listed
from .stream import Stream, Tensors, are_scales
from .tracing import Trace


class Intake:
    """Takes the place of one model's `load_weights`, because trainers pass their updates straight to that.

    The first load also finds the 8-bit weights that the model holds in 16 bits.
    """

    def __init__(self, model: Any, rules: Rules, stream: Stream | None, roster: Roster) -> None:
        self.rules, self.stream, self.roster = rules, stream, roster
        self._trace: Trace | None = None
        self._arriving: tuple[str, tuple[int, ...]] | None = None
        self._first: dict[str, tuple[torch.dtype, tuple[int, ...]]] = {}  # how each matrix of the first load was stored
        load_weights = model.load_weights

        @wraps(load_weights)
        def adapted(weights: Tensors, *more: Any, **others: Any) -> Any:
            has_values = True

            def watched() -> Iterator[tuple[str, Tensor]]:
                nonlocal has_values
                for name, tensor in weights:
                    has_values = not tensor.is_meta  # an engine that plans an update may raise to stop a loader
                    yield name, tensor

            tensors = watched() if stream is None else stream.adapt(watched())
            try:
                return load_weights(tensors if self._trace is None else self._trace.follow(tensors), *more, **others)
            except Exception as error:
                if stream is not None:
                    stream.forget_halves()
                if has_values:
                    roster.refuse(error)
                raise

        self._load_weights = model.load_weights = adapted

    def run_first(self, load: Callable[[], None], read: Callable[[], Tensors]) -> None:
        """A checkpoint that loads as it would without us is read once. Any other gets a dry run and a second try."""
        self.roster.is_in_first_load = True
        self._load_widening(load, read)
        self.roster.is_in_first_load = False

    def _load_widening(self, load: Callable[[], None], read: Callable[[], Tensors]) -> None:
        try:
            return self._attempt(load)
        except Exception:  # a scale without a parameter is a KeyError, ValueError or AttributeError, by model
            if self.stream is None or not (widened := self._find_widened(read)):
                raise
        self.stream.widen(widened)
        self._attempt(load)
        if self.stream.codes:
            raise Error(
                f"the checkpoint lacks the scales of {listed(sorted(self.stream.codes))}; "
                "download or convert the model again"
            )
        is_asked_for = all(self.rules.policy.ignore.picks(name.removesuffix(".weight")) for name in widened)
        self.rules.report.dequantize(sorted(widened), is_asked_for)

    def announce(self, tensors: Tensors) -> Iterator[tuple[str, Tensor]]:
        """For the first load's tensors as they are read, so that an error can name the last of them."""
        for name, tensor in tensors:
            self._arriving = name, tuple(tensor.shape)
            if tensor.dim() > 1 and not are_scales(name):
                self._first[name] = tensor.dtype, tuple(unguarded(tensor).shape)
            yield name, tensor
            self._arriving = None

    def vet(self, update: Tensors) -> None:
        """Raise if a weight is not stored as in the first load. The model has then not changed, and goes on serving."""
        widened = self.stream.widened if self.stream else ()  # whose layers also take 16 bits
        for name, tensor in update:
            if name in self._first and name not in widened:
                (dtype, shape), found = self._first[name], tuple(unguarded(tensor).shape)
                is_other_type = dtype != tensor.dtype and (dtype in CODE_DTYPES or tensor.dtype in CODE_DTYPES)
                if is_other_type or (dtype in CODE_DTYPES and found != shape):
                    raise Error(
                        f"{name} is {found} {tensor.dtype}, and the engine started with {shape} {dtype}, so nothing "
                        "that came with it was loaded; store the update as that checkpoint is stored"
                    )

    def _attempt(self, load: Callable[[], None]) -> None:
        engine = self.rules.report.engine
        self._trace = trace = None if self.stream is None else Trace(engine)
        try:
            with trace or nullcontext():
                load()
        except (AssertionError, RuntimeError, KeyError, ValueError) as error:
            if self._arriving is None or not (cure := _cure(self._arriving[0], error, engine)):
                raise
            name, shape = self._arriving
            cause = str(error) or "it does not fit the model"
            raise Error(f"{engine} stopped at {name}, of shape {shape}: {cause}; {cure}") from error
        finally:
            self._trace = None
        if trace is not None and self.stream is not None:
            self.stream.settle(trace.landed, trace.unread, trace.read)

    def _find_widened(self, read: Callable[[], Tensors]) -> set[str]:
        self._trace = trace = Trace(self.rules.report.engine, dry_run=True)
        # A model may well object, at the end, to a load that has only codes. Any other fault shows in the next try.
        with trace, suppress(Exception):
            self._load_weights(read())
        self._trace = None
        return trace.widened


def _cure(tensor: str, error: Exception, engine: str) -> str:
    """What to do about an error that came as this tensor arrived. Empty if the tensor may not be its cause."""
    is_misfit = isinstance(error, AssertionError) or "must match the size" in str(error)
    if are_scales(tensor) and (is_misfit or isinstance(error, KeyError | ValueError)):
        layers = '"experts"' if expert_block(tensor) else "the layer"
        return (
            f"if the config belongs to these weights, {engine}'s code for this model cannot load such scales, "
            f'so name {layers} in the "ignore" option to serve 16 bits there'
        )
    return "check that the config belongs to these weights" if is_misfit else ""
