"""`layer.weight`, for model code that looks at a linear layer's weight without calling the layer."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from ..errors import Error

HOW_TO_MERGE = "merge an adapter into the 16-bit weights with `fp8linear convert BASE DEST --adapter DIR`"


class WeightView(Tensor):
    """Shape, type and device cost nothing. Computing with it dequantizes.

    A write would be lost, so it raises, and so does a write to any view of this one.
    """

    _values: Callable[[], Tensor]

    def __new__(
        cls,
        shape: tuple[int, ...],
        dtype: torch.dtype,
        device: torch.device,
        values: Callable[[], Tensor],
        strides: tuple[int, ...] | None = None,
    ) -> "WeightView":
        view = Tensor._make_wrapper_subclass(cls, shape, strides, dtype=dtype, device=device)
        view._values = values
        return view

    def __init__(self, *arguments: Any) -> None:
        pass

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Changes no result. PyTorch's fused attention and encoder paths stand aside for a tensor that has this."""
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if operator is torch.ops.aten.detach.default:
            return args[0]._view(args[0], args[0]._values)
        for place, formal in enumerate(operator._schema.arguments):
            actual = args[place] if place < len(args) else kwargs.get(formal.name)
            if formal.is_write and any(isinstance(leaf, cls) for leaf in tree_leaves(actual)):
                refuse_write()
        plain, kwargs = tree_map_only(cls, lambda view: view._values(), (args, kwargs))
        result = operator(*plain, **kwargs)
        if not (operator.is_view and isinstance(args[0], cls)):
            return result

        def read_only(part: Tensor) -> Tensor:
            is_copy = not torch._C._is_alias_of(part, plain[0])  # type: ignore[attr-defined]
            return part if is_copy else args[0]._view(part, lambda: part)

        return tree_map_only(Tensor, read_only, result)

    def _view(self, like: Tensor, values: Callable[[], Tensor]) -> "WeightView":
        with torch.inference_mode(self.is_inference()):  # a view is of the same kind as its base
            return WeightView(like.shape, like.dtype, like.device, values, like.stride())

    def __setitem__(self, index: Any, value: Any) -> NoReturn:
        refuse_write()

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "data":
            refuse_write()
        if name == "_is_param":  # `nn.Parameter(view)` marks a new view so. It becomes a parameter with its own values.
            torch.utils.swap_tensors(self, torch.nn.Parameter(self._values().clone(), self.requires_grad))
        else:
            super().__setattr__(name, value)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._values().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self._values().clone()

    def tolist(self) -> Any:
        return self._values().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        array = self._values().numpy(force=force)
        array.flags.writeable = False
        return array

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(self._values())


def refuse_write() -> NoReturn:
    raise Error(f"a quantized weight is read-only; change the unquantized model and quantize that, or {HOW_TO_MERGE}")
