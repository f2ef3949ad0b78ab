"""`layer.weight`, for model code that looks at a linear layer's weight without calling the layer."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from ..errors import Error


class WeightView(torch.Tensor):
    """Shape, type and device cost nothing. Computing with it dequantizes. Writing would be lost, so it raises."""

    _dequantize: Callable[[], torch.Tensor]

    def __new__(
        cls, shape: tuple[int, int], dtype: torch.dtype, device: torch.device, dequantize: Callable[[], torch.Tensor]
    ) -> "WeightView":
        view = torch.Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        view._dequantize = dequantize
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
            return cls(args[0].shape, args[0].dtype, args[0].device, args[0]._dequantize)
        for place, formal in enumerate(operator._schema.arguments):
            actual = args[place] if place < len(args) else kwargs.get(formal.name)
            if formal.is_write and any(isinstance(leaf, cls) for leaf in tree_leaves(actual)):
                _refuse()
        args, kwargs = tree_map_only(cls, lambda view: view._dequantize(), (args, kwargs))
        return operator(*args, **kwargs)

    def __setitem__(self, index: Any, value: Any) -> NoReturn:
        _refuse()

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "data":
            _refuse()
        super().__setattr__(name, value)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(self._dequantize())


def _refuse() -> NoReturn:
    raise Error(
        "a quantized layer's weight is read-only; to change it or merge an adapter into it, start from the "
        "unquantized model or call fp8linear.dequantize_model, and quantize the result"
    )
