"""Finds what a module's `forward` computes, by running its code on symbols.

The code sees only the module's children, its flags and numbers, and the few functions below. It can change nothing, and
a branch on anything else fails, so the formula holds for every input while those attributes keep their values.
"""

from collections.abc import Callable
from types import FunctionType, SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import nn


class Formula(NamedTuple):
    text: str  # such as "down(act(up(x)))", with the names of the children. Empty if the code does more.
    attributes: dict[str, Any]  # those that the code read


class _Symbol:
    def __init__(self, text: str) -> None:
        self.text = text

    def __mul__(self, other: "_Symbol") -> "_Symbol":
        return _Symbol(f"{self.text} * {other.text}")

    def __bool__(self) -> bool:
        raise TypeError("the code branches on its input")


_FUNCTIONS = SimpleNamespace(sigmoid=lambda x: _Symbol(f"sigmoid({x.text})"))


def formula_of(module: nn.Module, *helpers: tuple[Any, Callable[..., Any]]) -> Formula:
    """`helpers` pairs functions of the engine's that the code may call with what they then compute."""
    stand_ins = {id(torch): _FUNCTIONS, id(torch.nn.functional): _FUNCTIONS} | {id(real): own for real, own in helpers}
    attributes: dict[str, Any] = {}
    calls: list[str] = []

    class Self:
        __slots__ = ()

        def __getattr__(self, name: str) -> Any:
            value = attributes[name] = getattr(module, name)
            if value is None or isinstance(value, int | float | str):
                return value
            if not isinstance(value, nn.Module):
                raise TypeError(f"{name} may change unseen")

            def call(x: _Symbol) -> Any:
                calls.append(f"{name}({x.text})")
                return (_Symbol(calls[-1]), None) if getattr(value, "return_bias", False) else _Symbol(calls[-1])

            return call

    forward: Any = type(module).forward
    try:
        names = {name: stand_ins[id(value)] for name, value in forward.__globals__.items() if id(value) in stand_ins}
        text = FunctionType(forward.__code__, names | {"__builtins__": {}})(Self(), _Symbol("x")).text
    except Exception:  # whatever the code tried, it is not among the few things that it may do
        text = ""
    is_all_used = len(set(calls)) == len(calls) and all(call in text for call in calls)
    return Formula(text if is_all_used else "", attributes)
