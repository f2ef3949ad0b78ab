"""Following a checkpoint's tensors through a model's `load_weights`, to see where they end up.

Each model maps names to parameters in code of its own, so names cannot tell which 8-bit weights land in 16-bit
parameters, or which tensors beside them the model skips. The operators that the model runs on the tensors can.
"""

from collections.abc import Iterator
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from ..checkpoint.dialects import CODE_DTYPES
from ..errors import Error
from .report import listed
from .stream import Tensors, are_scales

_COPY = torch.ops.aten.copy_.default


class Trace(TorchDispatchMode):
    """While it is entered, notes what becomes of the tensors that have passed through `follow`."""

    def __init__(self, engine: str, dry_run: bool = False) -> None:
        """A dry run passes on only the codes, without their values, and copies none of them."""
        super().__init__()
        self.engine, self.dry_run = engine, dry_run
        self.widened: set[str] = set()  # codes that were copied into 16 bits or more
        self.landed: set[str] = set()  # codes that were copied anywhere
        self.unread: dict[str, bool] = {}  # what may lie beside a weight and no operator has read; True if all zeros
        self.read: set[str] = set()  # the rest of those, but for scales
        # By storage, which views share. What is computed from codes inherits their names.
        self._codes: WeakKeyDictionary[Any, frozenset[str]] = WeakKeyDictionary()
        self._companions: WeakKeyDictionary[Any, str] = WeakKeyDictionary()
        self._unquantized: WeakKeyDictionary[Any, str] = WeakKeyDictionary()

    def follow(self, tensors: Tensors) -> Iterator[tuple[str, Tensor]]:
        for name, tensor in tensors:
            is_companion = are_scales(name) or not name.endswith(("weight", "proj", "bias"))
            is_weight = not is_companion and tensor.dim() > 1 and name.endswith(("weight", "proj"))
            is_codes = is_weight and tensor.dtype in CODE_DTYPES
            if self.dry_run:
                if not is_codes:
                    continue
                tensor = torch.empty_like(tensor, device="cpu")
            is_alone = tensor.untyped_storage().nbytes() == tensor.nbytes
            if is_companion:
                tensor = tensor if is_alone else tensor.clone()
                self.unread[name] = name.endswith("zero_point") and not tensor.float().any()
                self._companions[tensor.untyped_storage()] = name
            elif is_codes and is_alone:
                self._codes[tensor.untyped_storage()] = frozenset([name])
            elif is_weight and is_alone and tensor.itemsize > 1 and tensor.is_floating_point():
                self._unquantized[tensor.untyped_storage()] = name
            yield name, tensor

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.is_view:
            return func(*args, **kwargs or {})
        inputs = [each for given in args for each in (given if isinstance(given, list | tuple) else (given,))]
        storages = [each.untyped_storage() for each in inputs[func is _COPY :] if isinstance(each, Tensor)]
        for name in filter(None, map(self._companions.get, storages)):
            if self.unread.pop(name, None) is not None and not are_scales(name):
                self.read.add(name)
        names = frozenset().union(*(self._codes.get(storage, ()) for storage in storages))
        if func is _COPY and storages:
            self._note_copy(args[0], args[1], names)
            if names and self.dry_run:
                return args[0]
        result = func(*args, **kwargs or {})
        if names and func is not _COPY and isinstance(result, Tensor):
            self._codes[result.untyped_storage()] = names
        return result

    def _note_copy(self, target: Tensor, source: Tensor, names: frozenset[str]) -> None:
        if target.dtype in CODE_DTYPES and (name := self._unquantized.get(source.untyped_storage())):
            raise Error(f'{name} is stored in 16 bits, and the config says 8; name its layer in the "ignore" option')
        self.landed |= names
        if names and target.is_floating_point() and target.itemsize > 1:
            self.widened |= names
            if source.dtype in CODE_DTYPES and not self.dry_run:
                raise Error(
                    f"{listed(sorted(names))} is stored in 8 bits, and {self.engine} would use it without its scales"
                )
