"""Stops a tool that does arithmetic on all of a model's buffers, as an EMA does, before it reaches packed weights.

Those buffers cannot defend themselves: compiled code takes only plain tensors, and a subclass would slow every call.
So an empty buffer of each of their types comes before them, which nothing reads and which refuses the write.
"""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from ..errors import Error

_DTYPES = {"packed_tripwire_8": torch.uint8, "packed_tripwire_32": torch.int32}
_COPIES = ("copy_", "_foreach_copy_", "__setitem__")
_KEEP_VALUES = ("detach_", "requires_grad_", "resize_", "set_", "share_memory_")


class Tripwire(Tensor):
    """It can be moved, and overwritten with integers, as tools do that copy or broadcast buffers."""

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            if name in _COPIES:
                is_arithmetic = any(isinstance(leaf, Tensor) and leaf.is_floating_point() for leaf in tree_leaves(args))
            else:  # operators such as += arrive under the names of their methods
                is_arithmetic = name.endswith("_") and not name.endswith("__") and name not in _KEEP_VALUES
            if any(isinstance(leaf, cls) for leaf in tree_leaves((args[:is_arithmetic], kwargs.get("out")))):
                raise Error(
                    "arithmetic on a quantized layer's buffers would destroy its 8-bit weights; leave out those whose "
                    "names start with packed_, as AveragedModel does with use_buffers=False"
                )
            return _armed(function(*args, **kwargs))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.as_subclass(Tensor).__reduce_ex__(protocol)


def tripwires(device: torch.device) -> dict[str, Tensor]:
    return {name: _armed(torch.empty(0, dtype=dtype, device=device)) for name, dtype in _DTYPES.items()}


def _armed(value: Any) -> Any:
    """A view or a moved copy of a tripwire is one too. A tracer's tensors and results such as sums are not."""
    is_like_one = type(value) is Tensor and value.dtype in _DTYPES.values() and not value.numel()
    return Tensor._make_subclass(Tripwire, value) if is_like_one else value
