"""`layer.weight`, for model code that looks at a linear layer's weight without calling the layer."""

from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from ..errors import Error

HOW_TO_MERGE = "merge an adapter into the 16-bit weights with `fp8linear convert BASE DEST --adapter DIR`"


class WeightView(Tensor):
    """Shape, type and device cost nothing. Computing with it dequantizes.

    A write would be lost, so it raises, and so does a write to any view of this one. Such a view has memory with
    the dequantized values, so that `other.data = layer.weight.data` gives a sound tensor.
    """

    _values: Callable[[], Tensor]

    def __new__(
        cls, shape: tuple[int, int], dtype: torch.dtype, device: torch.device, values: Callable[[], Tensor]
    ) -> "WeightView":
        view = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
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
        _check_not_written(lambda leaf: isinstance(leaf, cls), operator, args, kwargs)
        if operator.is_view and isinstance(args[0], cls):
            with torch.inference_mode(args[0].is_inference()):  # a view is of the same kind as its base
                whole = args[0]._values()
                return tree_map_only(Tensor, partial(cls._part_of, whole), operator(whole, *args[1:], **kwargs))
        args, kwargs = tree_map_only(cls, lambda view: view._values(), (args, kwargs))
        return operator(*args, **kwargs)

    @classmethod
    def _part_of(cls, whole: Tensor, part: Tensor) -> Tensor:
        if not torch._C._is_alias_of(part, whole):  # type: ignore[attr-defined]
            return part  # as `to` and `reshape` may give
        view = Tensor._make_subclass(cls, part)
        view._values = lambda: part
        return view

    def __setitem__(self, *arguments: Any) -> NoReturn:
        refuse_write()

    apply_ = map_ = map2_ = __setitem__  # type: ignore[assignment]  # these write without an operator

    def __dlpack__(self, *arguments: Any, **options: Any) -> NoReturn:
        raise Error("a quantized weight has no memory that another library could share; pass its .clone()")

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

    def __format__(self, specification: str) -> str:
        return format(self._values(), specification)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(self._values())


class TracedWeight(Tensor):
    """`WeightView` for compiled code, which can trace only a subclass that lists the tensors inside it.

    It raises while the code is traced, and leaves nothing in the graph but the operators on the plain tensor.
    """

    _plain: Tensor

    def __new__(cls, values: Tensor) -> "TracedWeight":
        return Tensor._make_wrapper_subclass(
            cls, values.shape, values.stride(), values.storage_offset(), dtype=values.dtype, device=values.device
        )

    def __init__(self, values: Tensor) -> None:
        self._plain = values

    def __tensor_flatten__(self) -> tuple[list[str], None]:
        return ["_plain"], None

    @classmethod
    def __tensor_unflatten__(cls, inner: dict[str, Tensor], *others: Any) -> "TracedWeight":
        return cls(inner["_plain"])

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        _check_not_written(lambda leaf: isinstance(leaf, cls), operator, args, kwargs or {})
        plain, options = tree_map_only(cls, lambda weight: weight._plain, (args, kwargs or {}))
        result = operator(*plain, **options)
        return tree_map_only(Tensor, cls, result) if operator.is_view and isinstance(args[0], cls) else result

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "data":
            refuse_write()
        super().__setattr__(name, value)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(self._plain)


class ExportedWeight(TracedWeight):
    """`torch.export` records operators before any subclass dispatches them, so this one steps aside before that."""

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling():  # a strict export, which then runs Dynamo's graph as any other code
            with torch._C.DisableTorchFunctionSubclass():
                return function(*args, **(kwargs or {}))
        guard = _ReadOnly([leaf._plain for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, cls)])
        plain, options = tree_map_only(cls, lambda weight: weight._plain, (args, kwargs or {}))
        with guard:
            result = function(*plain, **options)
        return tree_map_only(guard.covers, cls, result)


class _ReadOnly(TorchDispatchMode):
    def __init__(self, weights: list[Tensor]) -> None:
        super().__init__()
        self._weights = weights

    def covers(self, leaf: Any) -> bool:
        return isinstance(leaf, Tensor) and any(torch._C._is_alias_of(leaf, each) for each in self._weights)  # type: ignore[attr-defined]

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        _check_not_written(self.covers, operator, args, kwargs or {})
        return operator(*args, **(kwargs or {}))


def _check_not_written(is_weight: Callable[[Any], bool], operator: Any, args: Any, kwargs: Any) -> None:
    for place, formal in enumerate(operator._schema.arguments):
        actual = args[place] if place < len(args) else kwargs.get(formal.name)
        is_written = formal.is_write or (place == 0 and operator.namespace == "c10d")  # collectives do not say so
        if is_written and any(map(is_weight, tree_leaves(actual))):
            refuse_write()


def refuse_write() -> NoReturn:
    raise Error(f"a quantized weight is read-only; change the unquantized model and quantize that, or {HOW_TO_MERGE}")
