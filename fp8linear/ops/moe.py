"""The operators of a layer of routed experts.

    torch.ops.fp8linear.experts(x, ids, weights, expert_map, up_codes, up_scales, up_bias,
                                down_codes, down_scales, down_bias, layout, activation)
    torch.ops.fp8linear.expert_linear(x, ids, weights, expert_map, codes, scales, bias, layout, which)

`ids` and `weights` are the router's, M × top_k. `expert_map`, if given, turns an id into the expert's index on this
GPU. A slot whose id names no expert here adds nothing, whatever its weight and its token hold.

`experts` is the whole layer, from M×H to M×H. It has no gradient.

`expert_linear` is one projection, so any activation can run between two calls. "up" takes M×H and "down" takes
M × top_k × I. Without `weights` the result is M × top_k × N; with them it is each token's weighted sum, M×N.
It passes gradients to `x`, `weights` and `bias`.
"""

from typing import Any

import torch
from torch import Tensor

from ..errors import Error
from ..kernels.moe.problem import Choices, ExpertsLayout, Projection, Which, parse_experts_layout
from . import packed_experts
from .library import WEIGHT, define


def run_experts(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    expert_map: Tensor | None,
    up: Projection,
    down: Projection,
    key: str,
    activation: str,
    out: Tensor | None = None,
) -> Tensor:
    """The body of the operator `experts`. Calling it directly skips the dispatcher. `out` may be `x` itself."""
    layout = parse_experts_layout(key)
    _check(x, ids, weights, expert_map, up.codes, (layout.hidden,))
    biases = up.bias is not None, down.bias is not None
    layer = packed_experts.bind(key, x.device, x.dtype, ids.shape[1], count_ids(layout, expert_map), biases, activation)
    if out is None:
        out = x.new_empty(x.shape)
    elif (out.shape, out.dtype, out.device) != (x.shape, x.dtype, x.device) or not out.is_contiguous():
        raise Error(f"out is {tuple(out.shape)} {out.dtype} on {out.device}; pass a contiguous tensor like the input")
    if len(x):
        layer.run(x, as_choices(ids, weights, expert_map), up, down, out)
    return out


def _experts(x: Tensor, ids: Tensor, weights: Tensor, expert_map: Tensor | None, *others: Any) -> Tensor:
    return run_experts(x, ids, weights, expert_map, Projection(*others[:3]), Projection(*others[3:6]), *others[6:])


def _fake_experts(x: Tensor, ids: Tensor, weights: Tensor, expert_map: Tensor | None, *others: Any) -> Tensor:
    _check(x, ids, weights, expert_map, others[0], (parse_experts_layout(others[6]).hidden,))
    return x.new_empty(x.shape)


def run_expert_linear(
    x: Tensor,
    ids: Tensor,
    weights: Tensor | None,
    expert_map: Tensor | None,
    codes: Tensor,
    scales: Tensor,
    bias: Tensor | None,
    key: str,
    which: Which,
) -> Tensor:
    """The body of the operator `expert_linear`."""
    shape = _projected_shape(x, ids, weights, expert_map, codes, key, which)
    known_ids, biases = count_ids(parse_experts_layout(key), expert_map), (bias is not None, bias is not None)
    layer = packed_experts.bind(key, x.device, x.dtype, ids.shape[1], known_ids, biases, None)
    if not len(x):
        return x.new_empty(shape)
    choices, weight = as_choices(ids, weights, expert_map), Projection(codes, scales, bias)
    return layer.project(which, x.flatten(0, -2), choices, weight).view(shape)


def _projected_shape(
    x: Tensor, ids: Tensor, weights: Tensor | None, expert_map: Tensor | None, codes: Tensor, key: str, which: Which
) -> tuple[int, ...]:
    if which not in ("up", "down"):
        raise Error(f"unknown projection {which!r}; choose up or down")
    grid = parse_experts_layout(key).grid(which)
    _check(x, ids, weights, expert_map, codes, (grid.inputs,) if which == "up" else (*ids.shape[1:], grid.inputs))
    return (*ids.shape, grid.n) if weights is None else (ids.shape[0], grid.n)


def _check(
    x: Tensor, ids: Tensor, weights: Tensor | None, expert_map: Tensor | None, codes: Tensor, row: tuple[int, ...]
) -> None:
    if ids.dim() != 2 or ids.shape[1] == 0 or ids.is_floating_point():
        raise Error(f"the expert ids are {tuple(ids.shape)} {ids.dtype}; pass integers of shape (tokens, top_k)")
    if x.shape != (shape := (ids.shape[0], *row)):
        raise Error(f"the input has shape {tuple(x.shape)}; with these expert ids it must be {shape}")
    if weights is not None and weights.shape != ids.shape:
        raise Error(f"the router's weights have shape {tuple(weights.shape)}; pass one for each id, {tuple(ids.shape)}")
    if expert_map is not None and (expert_map.dim() != 1 or not len(expert_map) or expert_map.is_floating_point()):
        raise Error(f"the expert map is {tuple(expert_map.shape)} {expert_map.dtype}; pass one integer for each id")
    check_devices(codes, x, ids, weights, expert_map)


def check_devices(codes: Tensor, *inputs: Tensor | None) -> None:
    device = codes.device
    for tensor in inputs:
        if tensor is not None and tensor.device != device:
            raise Error(f"an input is on {tensor.device} and the experts on {device}; move one of them with .to()")


def count_ids(layout: ExpertsLayout, expert_map: Tensor | None) -> int:
    return layout.experts if expert_map is None else len(expert_map)


def as_choices(ids: Tensor, weights: Tensor | None, expert_map: Tensor | None) -> Choices:
    if ids.dtype == torch.uint32:  # as some of vLLM's routers give them
        ids = ids.view(torch.int32)
    return Choices(
        (ids if ids.dtype == torch.int64 else ids.int()).contiguous(),
        None if weights is None else weights.float().contiguous(),
        None if expert_map is None else expert_map.int().contiguous(),
    )


_UP, _DOWN = (f"Tensor {which}_codes, Tensor {which}_scales, Tensor? {which}_bias" for which in ("up", "down"))
_PROJECTION = f"Tensor x, Tensor ids, Tensor? weights, Tensor? expert_map, {WEIGHT}, str which"
define(
    f"experts(Tensor x, Tensor ids, Tensor weights, Tensor? expert_map, {_UP}, {_DOWN}, str layout, str activation)"
    " -> Tensor",
    _experts,
    _fake_experts,
)
define(
    f"expert_linear({_PROJECTION}) -> Tensor",
    run_expert_linear,
    lambda *arguments: arguments[0].new_empty(_projected_shape(*arguments[:5], *arguments[7:])),
)
