"""A served weight's life, for linear layers and experts alike.

    DECLARED --tensors arrive--> FILLING --the engine says done--> PACKED
                                    ^  |                             |
                                    |  +--an update fails--> REFUSED |
                                    +------an update begins----------+

Until it is packed, a layer has the parameters that the engine's own method would give it, so model code can fill them
itself. An engine begins an update by putting those parameters back. They may be fresh, or views of the packed bytes.

The first load decides the layout, or that the layer stays UNQUANTIZED, and no update changes that. A layer computes
only while it is PACKED.
"""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from enum import Enum, auto
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..checkpoint.read.companions import check_zero_point
from ..errors import Error, about
from ..quant.schemes import FLOAT_DTYPES, Scheme
from .decision import OnLoad, Stored
from .report import Report, listed

LAYOUT = "fp8linear_layout"
"""A buffer with the layout's key. It travels with the packed tensors, which nothing can read without it."""

MISMATCH = "the config and the weights disagree, so restore the config that the model was published with"

_SAMPLES = 64


class State(Enum):
    DECLARED = auto()
    FILLING = auto()
    PACKED = auto()
    REFUSED = auto()
    UNQUANTIZED = auto()


class Terms(NamedTuple):
    """What the engine's settings ask of every weight."""

    report: Report
    batch_invariant: bool = False
    is_dummy: bool = False  # the first load is random values, which pass through no loader


class Roster:
    """The served weights of one model. An update that fails may have changed any of its tensors, so all of them stop.

    `abandon` makes the engine forget the tensors that it has buffered for the failed update.
    """

    def __init__(self, weights: Sequence["ServedWeight"], abandon: Callable[[], None]) -> None:
        self.weights, self.abandon = list(weights), abandon
        self.is_in_first_load = False
        self.refused: set[ServedWeight] = set()
        for weight in weights:
            weight.roster = self

    @property
    def has_started(self) -> bool:
        return not self.is_in_first_load and all(weight.key for weight in self.weights)

    def start(self) -> None:
        """The first load is over. A layer that it has not packed is one that the model has taken from us."""
        self.weights = [weight for weight in self.weights if weight.key]

    def refuse(self, error: Exception) -> None:
        if self.has_started:
            self.abandon()
            for weight in self.weights:
                weight.refuse(f"{type(error).__name__}: {error}")

    def check(self) -> None:
        """For every step, since a captured graph runs no layer's own check. An engine finishes the layers in order."""
        for weight in self.refused or self.weights[-1:]:
            weight.check()


class ServedWeight(ABC):
    """Each of its tensors arrives in pieces: a linear layer's fused parts, or the projections of single experts."""

    code_names: tuple[str, ...]  # of the parameters that hold the codes, or the 16-bit values
    roster: Roster

    def __init__(self, layer: Any, name: str, source: Stored | OnLoad, terms: Terms) -> None:
        self.layer, self.name, self.source, self.terms = layer, name, source, terms
        self.scale_name = source.scale_name if isinstance(source, Stored) else "weight_scale"
        self.state = State.DECLARED
        self.key = ""  # of the layout, once the first load has decided it
        self.refusal = ""
        self._arrived: dict[str, set[Hashable]] = defaultdict(set)
        self._is_planned = False
        self._address = 0
        self._loaded: dict[str, Tensor] = {}  # samples of the last good weights, before they were packed
        self._left: dict[str, Tensor] = {}  # samples of what lies in their place since then
        Roster([self], self._abandon_update)
        layer.fp8linear_weight = self
        terms.report.expect(layer)

    @abstractmethod
    def _pieces(self) -> dict[str, Sequence[Hashable]]:
        """For each parameter that a load must fill, its pieces in the order of their rows."""

    @abstractmethod
    def _split(self, name: str, codes: Tensor) -> Iterable[Tensor]:
        """Matrices of bytes that, taken together, have one row for each piece of `codes`."""

    @abstractmethod
    def _label(self, name: str, piece: Any) -> str: ...

    @abstractmethod
    def _pack(self) -> tuple[str, dict[str, Tensor]]:
        """The layout's key, and the packed tensors by their parameters' names."""

    @abstractmethod
    def _prepare(self) -> None:
        """Compile for the layout, and count the layer in the report. It is called once."""

    @abstractmethod
    def _install(self, name: str, tensor: Tensor) -> None:
        """For an adapter: make the parameter hold `tensor`, at the address that it had before the update."""

    @abstractmethod
    def _abandon_update(self) -> None:
        """For an adapter: a roster's `abandon`, for this layer alone."""

    @property
    def scheme(self) -> Scheme:
        """That of the weight before any re-encoding."""
        return self.source.encoding.scheme if isinstance(self.source, Stored) else self.source.scheme

    @property
    def is_open(self) -> bool:
        """Whether the engine has the declared parameters in place. Packed codes are always uint8."""
        return getattr(self.layer, self.code_names[0]).dtype != torch.uint8

    def check(self) -> None:
        """Raise unless the layer may compute."""
        if self.refusal:
            raise Error(f"the last weight update failed ({self.refusal}); send a whole, good update, or restart")
        if self.is_open:
            raise Error(f"{self.name}: its weights are being loaded; finish the update, or send a whole one again")

    def finish(self) -> None:
        """The engine's signal that a load is over. It may come twice, and for a layer that an update has left out."""
        if self.state == State.UNQUANTIZED or not self.is_open:
            return
        with self._refusing():
            if self.key or not self.terms.is_dummy:
                self._check_complete()
            loaded = self._sample() if isinstance(self.source, Stored) else {}
            declared = {name: getattr(self.layer, name).data.to("meta") for name in loaded}
            with about(self.name):
                with self.terms.report.reencoded.collecting():
                    key, tensors = self._pack()
                if self.key not in ("", key):
                    raise Error(f"the update packs as {key}, and the engine started with {self.key}; restart it")
            for name, tensor in tensors.items():
                self._install(name, tensor)
            codes = getattr(self.layer, self.code_names[0])
            if not hasattr(self.layer, LAYOUT):
                self.layer.register_buffer(LAYOUT, torch.tensor(list(key.encode()), dtype=torch.uint8).to(codes.device))
        self._address, self._loaded = codes.untyped_storage().data_ptr(), loaded
        self._left = self._sample({name: _seen_as(getattr(self.layer, name), like) for name, like in declared.items()})
        self._serve(key)

    def adopt(self) -> None:
        """Serve tensors that another process has packed."""
        if not hasattr(self.layer, LAYOUT):
            raise Error(f"{self.name}: the cached weights are not ours; start the cache with the same flags")
        self._serve(bytes(getattr(self.layer, LAYOUT).tolist()).decode())

    def refuse(self, reason: str) -> None:
        """Stop computing until a whole update arrives. What the failed one has written in place counts for nothing."""
        self.state, self.refusal = State.REFUSED, self.refusal or reason
        self.roster.refused.add(self)
        self._arrived.clear()
        if self.is_open and self._is_in_place():
            for name in self._left:
                getattr(self.layer, name).data.zero_()
                self._left[name] = torch.zeros_like(self._loaded[name])

    def _serve(self, key: str) -> None:
        is_first, self.key, self.state, self.refusal = not self.key, key, State.PACKED, ""
        self._arrived.clear()
        self.roster.refused.discard(self)
        if is_first:
            self._prepare()

    @contextmanager
    def _refusing(self, tensor: Tensor | None = None) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if tensor is None or not tensor.is_meta:  # an engine that plans an update may raise to stop a loader
                self.roster.refuse(error)
            raise

    def _admits(self) -> bool:
        """Whether to load a tensor that this rank needs. One that a first load repeats is passed over."""
        if self.state == State.UNQUANTIZED:
            return True
        if self.is_open:
            self.state = State.FILLING
            return True
        if self.roster.has_started:
            engine = self.terms.report.engine
            raise Error(f"the layer is already packed; update it through {engine}'s reload_weights, not load_weights")
        return False

    def _note(self, name: str, pieces: Iterable[Hashable], param: Tensor, tensor: Tensor) -> None:
        """An engine may first pass a tensor without values, to plan copies that then bypass our loader."""
        self._is_planned |= tensor.is_meta and not param.is_meta
        if not tensor.is_meta and not param.is_meta:
            self._arrived[name].update(pieces)

    def _check_type(self, param: Tensor, tensor: Tensor) -> None:
        if tensor.dtype == param.dtype or (tensor.dtype in FLOAT_DTYPES and param.dtype in FLOAT_DTYPES):
            return
        if self.key or self.state == State.UNQUANTIZED:
            cure = "an update must be stored as the checkpoint that the engine started from"
        elif isinstance(self.source, OnLoad):
            cure = "the config leaves it unquantized, so correct the quantization_config"
        else:
            cure = MISMATCH if param.itemsize == tensor.itemsize else 'name it in the "ignore" option'
        raise Error(f"it is stored as {tensor.dtype}, and its layer holds {param.dtype}; {cure}")

    def _take_unused(self, name: str, place: Tensor, tensor: Tensor) -> None:
        """For what only the engine's own method would use. We scale inputs dynamically, and weights symmetrically."""
        place.view(-1)[:1].copy_(tensor.reshape(-1)[:1])  # by which a planned update knows that it has been loaded
        if name.endswith("weight_zero_point"):
            check_zero_point(name, tensor)

    def _check_complete(self) -> None:
        """An engine does not notice when a quantized checkpoint, or an update, lacks a piece."""
        missing = [
            self._label(name, piece) for name, pieces in self._pieces().items() for piece in self._absent(name, pieces)
        ]
        if missing:
            cure = "an update must hold all of a layer" if self.key else "download or convert the model again"
            raise Error(f"{listed(missing)} never reached the layer's loader; {cure}")

    def _absent(self, name: str, pieces: Sequence[Hashable]) -> list[Hashable]:
        """Model code and planned updates write parameters without our loader, which shows in their bytes."""
        arrived, data = self._arrived[name], getattr(self.layer, name).data
        absent = [piece for piece in pieces if piece not in arrived]
        is_codes = name in self.code_names
        if not absent or (arrived and not (is_codes and self._is_planned)):
            return absent
        if name not in self._left or not self._is_in_place():  # then it started as zeros
            return [] if not arrived and _bytes(data).max() else absent
        left = self._left[name]
        is_stale = ((self._sample({name: data})[name] == left).all(1) & (left != self._loaded[name]).any(1)).tolist()
        stale = {piece for row, piece in enumerate(pieces) if is_stale[row if is_codes else 0]}
        return [piece for piece in absent if piece in stale]

    def _is_in_place(self) -> bool:
        return getattr(self.layer, self.code_names[0]).untyped_storage().data_ptr() == self._address

    def _sample(self, tensors: dict[str, Tensor | None] | None = None) -> dict[str, Tensor]:
        """Some bytes of each piece of the codes, and of each other tensor as a whole."""
        tensors = {name: getattr(self.layer, name).data for name in self._pieces()} if tensors is None else tensors
        return {
            name: torch.cat(
                [_spread(each) for each in (self._split(name, data) if name in self.code_names else [_bytes(data)])]
            )
            for name, data in tensors.items()
            if data is not None
        }


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.reshape(1, -1).view(torch.uint8)


def _spread(rows: Tensor) -> Tensor:
    """The same number of bytes from all over each row."""
    places = torch.arange(_SAMPLES, device=rows.device)
    return rows[:, (places * (rows.shape[1] // _SAMPLES | 1)) % rows.shape[1]].cpu()


def _seen_as(packed: Tensor, declared: Tensor) -> Tensor | None:
    """The packed tensor's memory as an update in place will see it, or None if it is too small for one."""
    memory = packed.new_empty(0, dtype=torch.uint8).set_(packed.untyped_storage())
    memory = memory[packed.storage_offset() * packed.itemsize :][: declared.nbytes]
    return memory.view(declared.dtype).view(declared.shape) if len(memory) == declared.nbytes else None
