"""The compiler pass's part for a residual norm that a small 16-bit layer reads, among others.

vLLM hides a router from the compiler, inside the operator for its layer of experts. The norm then moves in there too:

    torch.ops.fp8linear.norm_vllm_experts(x, residual, gains, epsilon, gain_offset, has_shared, input_ids, layer_name)

It returns the sum, and then what vLLM's operator would have for a matrix of the tokens.
"""

import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, fx
from torch._higher_order_ops.auto_functionalize import auto_functionalized
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.nn.functional import rms_norm

from ...cuda.device import resolve
from ...ops import small
from ...ops.library import define
from . import graphs
from .engine import (
    MoERunner,
    _layer_name_type,
    _resolve_layer_name,
    get_forward_context,
    get_layer_from_name,
    is_forward_context_available,
)
from .graphs import RESHAPES, ResidualNorm, value_of
from .small import small_layer_of

_aten, _ours, _vllm = torch.ops.aten, torch.ops.fp8linear, torch.ops.vllm


def _norm_vllm_experts(
    x: Tensor,
    residual: Tensor,
    gains: Tensor,
    epsilon: float,
    gain_offset: float,
    has_shared: bool,
    input_ids: Tensor | None,
    layer_name: _layer_name_type,
) -> list[Tensor]:
    runner = get_layer_from_name(_resolve_layer_name(layer_name))
    router, shape = small_layer_of(getattr(runner, "gate", None)), x.shape
    x, residual = x.flatten(0, -2), residual.flatten(0, -2)
    if router is not None and router.takes_norm(x, residual, gains):
        normed, total = router.after_norm(x, residual, gains, epsilon, gain_offset)
    else:  # a hook has come since the graph was compiled, or the like
        wide = (x.float() + residual).contiguous()
        normed, total = rms_norm(wide, gains.shape, gains.float() + gain_offset, epsilon).to(x.dtype), wide.to(x.dtype)
    results = runner._forward_impl(normed, normed, normed if has_shared else None, input_ids)
    return [total.view(shape), *(results if has_shared else [results])]


def _empty_results(x: Tensor, has_shared: bool) -> list[Tensor]:
    return [x.new_empty(x.shape), *(x.new_empty(x.flatten(0, -2).shape) for _ in range(1 + has_shared))]


define(
    f"norm_vllm_experts{torch.library.infer_schema(_norm_vllm_experts, mutates_args=())}",
    _norm_vllm_experts,
    lambda x, *others: _empty_results(x, others[4]),
)


def fuse_norms(graph: fx.Graph, with_routers: bool) -> int:
    """How many norms now run with a small layer."""
    norms = filter(None, map(graphs.norm_ending_in, list(graph.nodes)))
    with_routers = with_routers and _are_routers_ours()
    return sum((with_routers and _join_experts(norm)) or _join_layer(norm) for norm in norms)


def _are_routers_ours() -> bool:
    """All of them, since layers that look alike share one compiled graph."""
    layers = get_forward_context().no_compile_layers.values() if is_forward_context_available() else ()
    return {small_layer_of(layer.gate) is not None for layer in layers if isinstance(layer, MoERunner)} == {True}


def _views(node: fx.Node) -> Iterator[fx.Node]:
    """The node, and its reshapes that keep each token whole."""
    yield node
    for user in node.users:
        is_view = user.target in RESHAPES and graphs.described(user)
        if is_view and graphs.known_equal(value_of(user).shape[-1:], value_of(node).shape[-1:]):
            yield from _views(user)


def _join_experts(norm: ResidualNorm) -> bool:
    views = set(_views(norm.result))
    readers = {user for view in views for user in view.users} - views
    if len(readers) != 1:
        return False
    (experts,) = readers
    has_shared = experts.target is _vllm.moe_forward_shared.default
    if has_shared:
        names = (each.name for each in _vllm.moe_forward_shared.default._schema.arguments)
        given: dict[str, Any] = dict(zip(names, experts.args, strict=False)) | experts.kwargs
    elif experts.target is auto_functionalized and experts.args == (_vllm.moe_forward.default,):
        given = dict(experts.kwargs)
    else:
        return False
    shared = given["shared_experts_input"]
    if not {given["hidden_states"], given["router_logits"]} <= views or not (
        shared in views if has_shared else shared is None
    ):
        return False
    results: list[Any] = [user for user in experts.users if user.target is not operator.getitem or user.users]
    if given["hidden_dim_unpadded"] or any(user.args[1:] not in [(0,), (1,)][: 1 + has_shared] for user in results):
        return False
    if value_of(given["hidden_states"]).dim() != 2:
        return False
    if any(user < experts for total in norm.sums for user in total.users if user is not norm.result):
        return False

    arguments = *norm.operands, norm.gain_offset, has_shared, given["input_ids"], given["layer_name"]
    with experts.graph.inserting_before(experts):
        call = experts.graph.call_function(_ours.norm_vllm_experts.default, arguments)
        call.meta["val"] = _empty_results(value_of(norm.result), has_shared)
        total, *others = (graphs.call(call.graph, operator.getitem, call, index) for index in range(2 + has_shared))
    norm.hand_sum_to(total)
    for user in results:
        user.replace_all_uses_with(others[user.args[1]])
    for user in list(experts.users):
        graphs.erase_if_unread(user)
    return True


def _weight_and_bias(node: Any, tokens: set[fx.Node]) -> tuple[Any, Any] | None:
    """If the node is a 16-bit layer's product of these tokens."""
    if node.kwargs:
        return None
    if str(node.target) == "vllm.cuda_skinny_unquantized_gemm.default":
        return (node.args[1], None) if node.args[0] in tokens and value_of(node.args[0]).dim() == 2 else None
    if node.target not in (_aten.mm.default, _aten.addmm.default):
        return None
    bias, (x, transposed) = node.args[0] if len(node.args) == 3 else None, node.args[-2:]
    is_transposed = transposed.target is _aten.permute.default and list(transposed.args[1]) == [1, 0]
    return (transposed.args[0], bias) if is_transposed and x in tokens else None


def _join_layer(norm: ResidualNorm) -> bool:
    views, dtype = dict.fromkeys(_views(norm.result)), value_of(norm.result).dtype
    for layer in [user for view in views for user in view.users]:
        weight, bias = _weight_and_bias(layer, set(views)) or (None, None)
        if not graphs.described(layer, weight) or not graphs.are_given(weight, bias):
            continue
        matrix = value_of(weight)
        if not all(isinstance(size, int) for size in matrix.shape) or not small.is_small(matrix):
            continue
        if matrix.dtype != dtype or (bias is not None and value_of(bias).shape != matrix.shape[:1]):
            continue
        with unset_fake_temporarily():
            if not small.prepare(matrix, dtype, True, resolve(None)):
                continue
        operands = *norm.operands, weight, bias, dtype, norm.gain_offset
        product, normed, total = graphs.call_for_results(norm.adder, _ours.norm_small_linear.default, *operands)
        if value_of(product).dim() != 2:
            with layer.graph.inserting_before(layer):
                product = graphs.call(layer.graph, _aten.reshape.default, product, [-1, len(matrix)])
        layer.replace_all_uses_with(product)
        norm.hand_sum_to(total)
        norm.result.replace_all_uses_with(normed)
        for node in (layer, norm.result):
            graphs.erase_if_unread(node)
        return True
    return False
