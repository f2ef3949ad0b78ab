"""What a model computes between its experts' two projections, and whether the kernels can compute that instead.

A family may define that step with any Python. So it is run once on a symbol in place of a tensor, which records a
formula. The step is fused only if that is the very formula of an `Activation`. Sampled values would not do: they can
miss a clamp, or a branch on the data.
"""

import math
from collections.abc import Callable, Mapping
from functools import partial
from itertools import product
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from ...quant.activation import FUNCTIONS, Activation

_MODULE_STATE = frozenset(vars(nn.Module()))
_SCALARS = (int, float, str, type(None))

Reading = tuple[object, str, Any]
"""An object, the name of one of its attributes, and the value that this had."""


def stand_in(owner: nn.Module, kind: type[nn.Module], settings: Mapping[str, Any]) -> Any:
    """An instance of the model's own class, with the members of `owner`. A method can then call others, or `super`."""
    module = kind.__new__(kind)
    nn.Module.__init__(module)
    members = {key: vars(owner)[key] for key in ("_parameters", "_buffers", "_modules", "training")}
    vars(module).update({key: value for key, value in settings.items() if key not in _MODULE_STATE}, **members)
    return module


def apply_gate(module: Any, method: Callable[[Any, Tensor], Tensor] | None, gated: bool, values: Tensor) -> Tensor:
    """As transformers does it. `method` is the class's `_apply_gate`, which Llama 4 lacks."""
    if not gated:
        return module.act_fn(values)
    if method is not None:
        return vars(module)["_apply_gate"](values) if "_apply_gate" in vars(module) else method(module, values)
    gate, up = values.chunk(2, dim=-1)
    return module.act_fn(gate) * up


def study(
    probe: nn.Module, method: Callable[[Any, Tensor], Tensor] | None, gated: bool, interleaved: bool
) -> tuple[Activation | None, tuple[Reading, ...]]:
    """The activation that a stand-in's gate computes, if the kernels have it, and the settings that this rests on.

    Those are the ones that can change without the experts' knowledge: what the gate reads from a config or another
    such object, and the settings of child modules. The stand-in is of no use afterwards.
    """
    readings: list[Reading] = [
        (child, key, value)
        for child in list(probe.modules())[1:]
        for key, value in vars(child).items()
        if key not in _MODULE_STATE and isinstance(value, _SCALARS)
    ]
    own = vars(probe)
    own.update({key: _watched(value, readings) for key, value in own.items() if key not in _MODULE_STATE})
    before = dict(own)
    found = _recognise(partial(apply_gate, probe, method, gated), gated, interleaved)
    keeps_state = any(before.get(key) is not value for key, value in own.items())
    return (found, tuple(readings)) if found and not keeps_state else (None, ())


def _recognise(step: Callable[[Any], Any], gated: bool, interleaved: bool) -> Activation | None:
    """The activation that `step` applies to the first projection's results, if it is one that the kernels have."""
    values = _Symbol("values")
    try:
        formula = step(values).formula
    except Exception:  # it did something that a symbol cannot
        return None
    halves: Any = (values[..., ::2], values[..., 1::2]) if interleaved else values.chunk(2, -1)
    numbers = _numbers_in(formula)
    limits = [math.inf, *(number for number in numbers if number > 0)]
    for function, limit, alpha, beta in product(FUNCTIONS, limits, [1.0, *numbers], [0.0, *numbers]):
        if alpha == 1 or function == "silu":
            candidate: Any = Activation(function, limit, alpha, beta)
            if candidate(*(halves if gated else [values])).formula == formula:
                return candidate
    return None


def _numbers_in(formula: Any) -> set[float]:
    if isinstance(formula, tuple):
        return set().union(*map(_numbers_in, formula))
    return {formula} if isinstance(formula, float) and math.isfinite(formula) else set()


def _refuse(*_: Any) -> NoReturn:
    raise NotImplementedError


def _require(condition: bool) -> None:
    if not condition:
        _refuse()


def _number(value: Any) -> float:
    _require(type(value) in (int, float))  # a tensor may be learned, or changed in place
    return float(value)


def _watched(value: Any, readings: list[Reading]) -> Any:
    return value if isinstance(value, _SCALARS) or callable(value) else _Watched(value, readings)


class _Watched:
    """Stands for an object whose attributes may change later, and notes those that are read. It allows nothing else."""

    __bool__ = __eq__ = __ne__ = __setattr__ = _refuse

    def __init__(self, target: object, readings: list[Reading]) -> None:
        vars(self).update(_target=target, _readings=readings)

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._target, name, None)
        _require(not callable(value))  # a method, such as a dictionary's `get`, could read anything
        self._readings.append((self._target, name, value))
        return _watched(getattr(self._target, name), self._readings)


class _Symbol:
    """A matrix of unknown values. Equal computations give equal formulas, whatever the order of their factors."""

    __bool__ = __eq__ = __ne__ = __getattr__ = _refuse  # so that no branch can depend on it

    def __init__(self, *formula: Any) -> None:
        self.formula = formula

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        _require(isinstance(args[0], cls) and function.__module__.startswith("torch"))
        return getattr(args[0], function.__name__)(*args[1:], **(kwargs or {}))

    def chunk(self, chunks: int, dim: int = 0) -> tuple["_Symbol", "_Symbol"]:
        _require(chunks == 2 and dim in (1, -1))
        return _Symbol("first half", self.formula), _Symbol("second half", self.formula)

    def __getitem__(self, index: Any) -> "_Symbol":
        rows, columns = index
        _require(rows in (..., slice(None)) and (columns.stop, columns.step) == (None, 2))
        return _Symbol("every other", columns.start or 0, self.formula)

    def __mul__(self, other: Any) -> "_Symbol":
        factors = [*self._factors(), *(other._factors() if isinstance(other, _Symbol) else [_number(other)])]
        factors = sorted((factor for factor in factors if factor != 1), key=repr)
        return _Symbol("product", *factors) if len(factors) > 1 else self

    def __add__(self, other: Any) -> "_Symbol":
        return _Symbol("sum", self.formula, _number(other)) if _number(other) else self

    __rmul__, __radd__ = __mul__, __add__

    def _factors(self) -> tuple[Any, ...]:
        return self.formula[1:] if self.formula[0] == "product" else (self.formula,)

    def clamp(self, min: Any = None, max: Any = None) -> "_Symbol":
        ends = -math.inf if min is None else _number(min), math.inf if max is None else _number(max)
        return self if ends == (-math.inf, math.inf) else _Symbol("clamp", self.formula, *ends)

    def sigmoid(self) -> "_Symbol":
        return _Symbol("sigmoid", self.formula)

    def silu(self, inplace: bool = False) -> "_Symbol":
        _require(not inplace)
        return self * self.sigmoid()

    def gelu(self, approximate: str = "none") -> "_Symbol":
        return _Symbol("gelu", approximate, self.formula)

    def relu(self, inplace: bool = False) -> "_Symbol":
        _require(not inplace)
        return _Symbol("relu", self.formula)

    def square(self) -> "_Symbol":
        return self * self

    # The kernels compute in FP32 and return the input's type, so those two casts change nothing.

    @property
    def dtype(self) -> "_Symbol":
        return _Symbol("dtype")

    def to(self, dtype: Any) -> "_Symbol":
        _require(dtype is torch.float32 or dtype.formula == ("dtype",))
        return self

    def float(self) -> "_Symbol":
        return self
