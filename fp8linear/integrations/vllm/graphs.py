"""Reading and editing the graphs that vLLM's compiler hands to a pass."""

import operator
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

_aten = torch.ops.aten
RESHAPES = (_aten.reshape.default, _aten.view.default)


class ResidualNorm(NamedTuple):
    """A residual sum and the RMS norm of it."""

    adder: fx.Node  # the first of its nodes
    result: fx.Node
    sums: list[fx.Node]  # the nodes that stand for the sum
    operands: tuple[Any, ...]  # the tokens, the residual, the gains and epsilon
    gain_offset: float

    def hand_sum_to(self, total: fx.Node) -> None:
        for node in self.sums:
            node.replace_all_uses_with(total)
            erase_if_unread(node)


def norm_ending_in(step: fx.Node) -> ResidualNorm | None:
    """vLLM's own models add and norm in one operator, and its Transformers back end in two."""
    if not step.all_input_nodes or not described(step):
        return None
    adder, norms = step.all_input_nodes[0], torch.ops.vllm_ir
    if step.target is norms.rms_norm.default and adder.target is _aten.add.Tensor:
        arguments, sums = (*adder.args, *step.args[1:]), [adder]
    elif adder.target is norms.fused_add_rms_norm.default and step.args[1:] == (0,):
        arguments, sums = adder.args, [user for user in adder.users if user is not step]
        if any(user.args[1:] != (1,) for user in sums):
            return None
    else:
        return None
    x, residual, gains, epsilon, *variance_size = arguments
    if step.kwargs or adder.kwargs or any(variance_size) or not isinstance(epsilon, float):
        return None
    gains, gain_offset = _split_gains(gains)
    dtype, shape = value_of(step).dtype, value_of(step).shape
    for each, wanted in ((x, shape), (residual, shape), (gains, shape[-1:])):
        if not described(each) or value_of(each).dtype != dtype or not known_equal(value_of(each).shape, wanted):
            return None
    return ResidualNorm(adder, step, sums, (x, residual, gains, epsilon), gain_offset) if are_given(gains) else None


def _split_gains(gains: Any) -> tuple[Any, float]:
    """Gemma's and Qwen3-Next's norms multiply by `weight.float() + 1`."""
    if getattr(gains, "target", None) is _aten.add.Tensor and not gains.kwargs:
        cast, offset = gains.args
        is_cast = getattr(cast, "target", None) is torch.ops.prims.convert_element_type.default
        if is_cast and cast.args[1] == torch.float32 and isinstance(offset, int | float):
            return cast.args[0], float(offset)
    return gains, 0.0


def are_given(*weights: Any) -> bool:
    """A layer moves up to the place of the step before it, where its weights must already exist."""
    return all(each.op == "placeholder" for each in weights if isinstance(each, fx.Node))


def erase_if_unread(node: fx.Node) -> None:
    """Also what only it read, so that what is left has its true number of readers."""
    if node.op == "call_function" and not node.users and not node._erased and not node.is_impure():
        inputs = node.all_input_nodes
        node.graph.erase_node(node)
        for each in inputs:
            erase_if_unread(each)


def call(graph: fx.Graph, target: Any, *arguments: Any) -> fx.Node:
    node = graph.call_function(target, arguments)
    node.meta["val"] = target(*fx.map_arg(arguments, value_of))
    return node


def call_for_results(place: fx.Node, target: Any, *arguments: Any) -> list[fx.Node]:
    with place.graph.inserting_before(place):
        results = call(place.graph, target, *arguments)
        return [call(place.graph, operator.getitem, results, index) for index in range(len(value_of(results)))]


def shaped_as_result(layer: fx.Node, result: fx.Node, tokens: fx.Node | None = None) -> fx.Node:
    """`result` is the layer's, but for any reshape of the layer's tokens, which this repeats."""
    tokens = tokens or layer.all_input_nodes[0]
    if tokens.target not in RESHAPES:
        return result
    sizes: Any = tokens.args[1]
    with layer.graph.inserting_before(layer):
        return call(layer.graph, _aten.reshape.default, result, [*sizes[:-1], value_of(result).shape[-1]])


def described(*nodes: Any) -> bool:
    """Nodes that another pass has added may lack what `value_of` returns. Their steps stay as they are."""
    return all(isinstance(node, fx.Node) and "val" in node.meta for node in nodes)


def value_of(node: Any) -> Any:
    """A tensor with the node's shape and type, but no memory."""
    return node.meta["val"]


def known_equal(shape: Any, other: Any) -> bool:
    return statically_known_true(sym_eq(shape, other))
