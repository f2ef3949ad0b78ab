"""Operators that run layers together with the steps around them, which then cost no pass over memory of their own.

    torch.ops.fp8linear.gate_linear(x, codes, scales, bias, layout)
    torch.ops.fp8linear.norm_linear(x, residual, gains, epsilon, codes, scales, bias, layout, gain_offset=0.0)
    torch.ops.fp8linear.mlp(x, *gate_up, *down)
    torch.ops.fp8linear.norm_mlp(x, residual, gains, epsilon, *gate_up, *down, gain_offset=0.0)
    torch.ops.fp8linear.chain(x, residual, tensors, description)

`gate_linear` takes 2K columns, and multiplies `silu(x[..., :K]) * x[..., K:]`. `norm_linear` multiplies the RMS norm
of `x + residual`, whose gains are `gains + gain_offset`, and also returns that sum. `mlp` is `linear` and then
`gate_linear`, each with its codes, scales, bias and layout, and `norm_mlp` starts with `norm_linear`. `chain` is any
such row of layers, as `flatten` gives it, and returns a list: the result, and the last sum if there is a norm.
The steps are done in FP32. No operator here has a gradient.
"""

import json
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from . import chain
from .chain import Layer, can_fuse
from .library import WEIGHT, define
from .linear import empty_product

__all__ = ["can_fuse", "can_fuse_mlp", "flatten", "run_norm_linear", "unflatten"]

_TENSORS = ("codes", "scales", "bias", "gains")
_parsed = cache(json.loads)


def can_fuse_mlp(up_key: str, down_key: str, dtype: torch.dtype) -> bool:
    """Whether `mlp` takes these layouts. `norm_mlp` also needs the first to fuse a norm."""
    return chain.can_follow(up_key, "gate", down_key, dtype)


def flatten(layers: Sequence[Layer]) -> tuple[list[Any], str]:
    """The layers' tensors, and a description of all else. A graph's nodes may stand in for the tensors."""
    tensors, described = [], []
    for layer in layers:
        fields = {name: value for name, value in layer._asdict().items() if value is not None}
        present = [name for name in _TENSORS if name in fields]
        tensors += [fields.pop(name) for name in present]
        described.append((present, fields))
    return tensors, json.dumps(described)


def unflatten(tensors: Sequence[Any], description: str) -> list[Layer]:
    remaining = iter(tensors)
    return [
        Layer(**{"bias": None, **fields, **{name: next(remaining) for name in present}})
        for present, fields in _parsed(description)
    ]


def _chain(x: Tensor, residual: Tensor | None, tensors: list[Tensor], description: str) -> list[Tensor]:
    out, total = chain.run(x, residual, unflatten(tensors, description))
    return [out] if total is None else [out, total]


def _fake_chain(x: Tensor, residual: Tensor | None, tensors: list[Tensor], description: str) -> list[Tensor]:
    layers = unflatten(tensors, description)
    out, has_norm = empty_product(x, layers[-1].key, x.dtype), any(layer.step == "norm" for layer in layers)
    return [out, x.new_empty(residual.shape)] if has_norm and residual is not None else [out]


def _gate_linear(x: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None, key: str) -> Tensor:
    return chain.run(x, None, [Layer(codes, scales, bias, key, "gate")])[0]


def run_norm_linear(
    x: Tensor,
    residual: Tensor,
    gains: Tensor,
    epsilon: float,
    codes: Tensor,
    scales: Tensor,
    bias: Tensor | None,
    key: str,
    gain_offset: float = 0.0,
    normed: Tensor | None = None,
) -> tuple[Tensor, Any]:
    """The body of `norm_linear`. It also writes the norm to `normed`, a new contiguous tensor like `x`, if given."""
    return chain.run(x, residual, [Layer(codes, scales, bias, key, "norm", gains, epsilon, gain_offset)], normed)


def _mlp(x: Tensor, *weights: Any) -> Tensor:
    return chain.run(x, None, [Layer(*weights[:4]), Layer(*weights[4:])._replace(step="gate")])[0]


def _norm_mlp(x: Tensor, residual: Tensor, gains: Tensor, epsilon: float, *others: Any) -> tuple[Tensor, Any]:
    offset = others[8] if len(others) > 8 else 0.0  # the dispatcher leaves out a default
    up = Layer(*others[:4])._replace(step="norm", gains=gains, epsilon=epsilon, gain_offset=offset)
    return chain.run(x, residual, [up, Layer(*others[4:8])._replace(step="gate")])


_NORM = "Tensor x, Tensor residual, Tensor gains, float epsilon"
_MLP = f"Tensor up_codes, Tensor up_scales, Tensor? up_bias, str up_layout, {WEIGHT}"

define(
    f"gate_linear(Tensor x, {WEIGHT}) -> Tensor",
    _gate_linear,
    lambda x, *weight: empty_product(x, weight[-1], x.dtype),
)
define(
    f"norm_linear({_NORM}, {WEIGHT}, float gain_offset=0.0) -> (Tensor, Tensor)",
    run_norm_linear,
    lambda x, *others: (empty_product(x, others[6], x.dtype), x.new_empty(x.shape)),
)
define(f"mlp(Tensor x, {_MLP}) -> Tensor", _mlp, lambda x, *weights: empty_product(x, weights[-1], x.dtype))
define(
    f"norm_mlp({_NORM}, {_MLP}, float gain_offset=0.0) -> (Tensor, Tensor)",
    _norm_mlp,
    lambda x, *others: (empty_product(x, others[10], x.dtype), x.new_empty(x.shape)),
)
define("chain(Tensor x, Tensor? residual, Tensor[] tensors, str description) -> Tensor[]", _chain, _fake_chain)
