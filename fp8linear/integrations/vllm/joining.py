"""The compiler pass's last part: a layer and the fused step that alone reads its result become one `chain`."""

import operator
from collections import Counter
from typing import Any, NamedTuple

import torch
from torch import fx

from ...ops.chain import Layer, can_follow
from ...ops.fused import flatten, unflatten
from .graphs import (
    RESHAPES,
    are_given,
    call_for_results,
    described,
    erase_if_unread,
    shaped_as_result,
    value_of,
)

_ours = torch.ops.fp8linear


class Row(NamedTuple):
    """One of our operators as the arguments of a chain, with nodes in place of tensors."""

    node: fx.Node
    x: Any
    residual: Any
    layers: list[Layer]

    def commuted(self) -> "Row":
        """Some models add the tokens to the residual, and others the residual to the tokens."""
        return self._replace(x=self.residual, residual=self.x) if self.residual else self

    def outputs(self, index: int) -> list[fx.Node]:
        """The nodes that stand for its result, at index 0, or for its sum."""
        if isinstance(value_of(self.node), torch.Tensor):
            return [self.node][index:]
        return [user for user in self.node.users if user.args[1] == index]


def join_layers(graph: fx.Graph) -> Counter[str]:
    """How many of each step now lie inside a chain."""
    fused = _ours.gate_linear.default, _ours.norm_linear.default
    rows = (_row_of(node) for node in list(graph.nodes) if node.target in fused)
    return Counter(str(row.layers[0].step) for row in rows if row and (_join(row) or _join(row.commuted())))


def _row_of(node: fx.Node) -> Row | None:
    given: Any = node.args
    if node.kwargs or not described(node, *node.all_input_nodes):
        return None
    if node.target is _ours.chain.default:
        return Row(node, given[0], given[1], unflatten(*given[2:]))
    if node.target is _ours.norm_linear.default:
        x, residual, gains, epsilon, codes, scales, bias, key, *offset = given
        return Row(node, x, residual, [Layer(codes, scales, bias, key, "norm", gains, epsilon, *offset)])
    if node.target in (_ours.linear.default, _ours.gate_linear.default):
        x, codes, scales, bias, key = given
        is_gated = node.target is _ours.gate_linear.default
        return Row(node, x, None, [Layer(codes, scales, bias, key, "gate" if is_gated else None)])
    return None


def _row_before(row: Row) -> Row | None:
    """The one whose result, through any reshapes, nothing but this row's step reads."""
    product = row.x
    while product.target in RESHAPES and len(product.users) == 1:
        product = product.all_input_nodes[0]
    if len(product.users) != 1 or row.x is row.residual:
        return None
    before = _row_of(product.args[0] if product.target is operator.getitem else product)
    return before if before and before.outputs(0) == [product] else None


def _join(second: Row) -> bool:
    first, (layer,) = _row_before(second), second.layers
    if first is None or not can_follow(first.layers[-1].key, layer.step, layer.key, value_of(second.x).dtype):
        return False
    if layer.step == "gate":  # it moves up, since the first's sum may have readers between the two
        place, residual, summing = first.node, first.residual, first
        fits = are_given(*second.node.args[1:])
    else:  # the first moves down, to where the residual exists
        place, residual, summing = second.node, first.residual or second.residual, second
        fits = not first.residual or (first.outputs(1) == [second.residual] and len(second.residual.users) == 1)
    if not fits:
        return False

    tensors, description = flatten([*first.layers, layer])
    result, *total = call_for_results(place, _ours.chain.default, first.x, residual, tensors, description)
    new = {node: shaped_as_result(second.node, result, second.x) for node in second.outputs(0)}
    if total:
        new |= dict.fromkeys(summing.outputs(1), total[0])
    for node, replacement in new.items():
        node.replace_all_uses_with(replacement)
    for node in (*new, *total):
        erase_if_unread(node)
    return True
