"""A compiler pass that hands the SiLU gate or the RMSNorm before a layer to the kernel that quantizes its input.

Where a gate reads the whole output of another layer of ours, and nothing else does, the two layers become one operator.
"""

import inspect
import operator
import sys
from collections import Counter
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from ...ops.fused import can_fuse, can_fuse_mlp
from ...quant.schemes import FLOAT_DTYPES
from ...serving.decision import Rules
from ...version import __version__
from .engine import CompilationMode, InductorPass, get_pass_context
from .identity import logger

_HOOK = "post_grad_custom_post_pass"  # vLLM runs this after its own fusions, and before it drops dead nodes
_aten, _ours = torch.ops.aten, torch.ops.fp8linear

# As the versions of PyTorch spell it.
_SILUS = ("silu(gate)", "mul(gate, sigmoid(gate))", "div(gate, add(exp(neg(gate)), 1))")
_GATES = {f"mul({silu}, up)" for silu in _SILUS}
_STEPS = {_aten.silu, _aten.sigmoid, _aten.mul, _aten.div, _aten.add, _aten.exp, _aten.neg}
_RESHAPES = (_aten.reshape.default, _aten.view.default)
_DEEPEST = 8  # casts included


def install(vllm_config: Any) -> None:
    """Add the pass, once, to an engine that compiles under our flag, behind any that its operator gave."""
    rules, compilation = getattr(vllm_config.quant_config, "rules", None), vllm_config.compilation_config
    wanted = isinstance(rules, Rules) and rules.options.fuse_steps
    settings = compilation.inductor_compile_config
    if wanted and compilation.mode == CompilationMode.VLLM_COMPILE and not isinstance(settings.get(_HOOK), FusionPass):
        settings[_HOOK] = FusionPass(settings.get(_HOOK))


class FusionPass(InductorPass):
    def __init__(self, earlier: InductorPass | None = None) -> None:
        self.earlier = earlier

    def uuid(self) -> str:
        earlier = self.earlier and self.earlier.uuid()
        source = inspect.getsource(sys.modules[__name__])
        return self.hash_dict({"fp8linear": __version__, "source": source, "earlier": earlier})

    def __call__(self, graph: fx.Graph) -> None:
        if self.earlier is not None and self.earlier.is_applicable_for_range(get_pass_context().compile_range):
            self.earlier(graph)
        fused: Counter[str] = Counter()
        for layer in graph.find_nodes(op="call_function", target=_ours.linear.default):
            if step := _step_before(layer):
                fused.update(gates=_fuse_gate(step, layer), norms=_fuse_norm(step, layer))
                _erase_if_unread(layer)
        if fused.total():
            mlps = sum(map(_join_mlp, graph.find_nodes(op="call_function", target=_ours.gate_linear.default)))
            counts = fused["norms"], fused["gates"], mlps
            logger.info("fp8linear: fused into the layers of one graph: %d norms, %d gates, %d whole MLPs", *counts)


def _step_before(layer: fx.Node) -> fx.Node | None:
    """What makes the layer's tokens, seen through a reshape, unless something else reads them too."""
    step = tokens = layer.all_input_nodes[0]
    if tokens.target in _RESHAPES:
        step = tokens.all_input_nodes[0]
    alone = len(tokens.users) == len(step.users) == 1
    if not alone or not _described(layer, tokens, step):
        return None
    return step if _known_equal(_value(step).shape[-1:], _value(tokens).shape[-1:]) else None


def _fuse_gate(step: fx.Node, layer: fx.Node) -> bool:
    halved: set[fx.Node] = set()
    if _formula(step, halved, _DEEPEST) not in _GATES or len(halved) != 1:
        return False
    (x,) = halved
    if _value(x).dtype != _value(layer).dtype or not _can_fuse("gate", layer):
        return False
    with layer.graph.inserting_before(layer):
        _replace(layer, _call(layer.graph, _ours.gate_linear.default, x, *layer.args[1:]))
    return True


def _formula(node: Any, halved: set[fx.Node], depth: int) -> str:
    """How `node` comes of the two halves of some tensors, which are added to `halved`. Casts are left out."""
    if not isinstance(node, fx.Node):
        return str(node)
    operation = getattr(node.target, "overloadpacket", None)
    if node.kwargs or not depth:
        return "?"
    if operation is torch.ops.prims.convert_element_type and node.args[1] in FLOAT_DTYPES:
        return _formula(node.args[0], halved, depth - 1)
    if operation in _STEPS:
        return f"{operation.__name__}({', '.join(_formula(each, halved, depth - 1) for each in node.args)})"
    if operation is _aten.slice and len(node.args) == 4 and _described(node.args[0]):
        whole, axis, start, stop = node.all_input_nodes[0], *node.args[1:]
        *others, width = _value(whole).shape
        if axis in (-1, len(others)) and isinstance(width, int) and isinstance(stop, int) and width % 2 == 0:
            halved.add(whole)
            columns = start, min(stop, width)
            return "gate" if columns == (0, width // 2) else "up" if columns == (width // 2, width) else "?"
    return "?"


def _fuse_norm(step: fx.Node, layer: fx.Node) -> bool:
    """vLLM's own models add and norm in one operator, and its Transformers back end in two."""
    if not step.all_input_nodes:
        return False
    adder, norms = step.all_input_nodes[0], torch.ops.vllm_ir
    if step.target is norms.rms_norm.default and adder.target is _aten.add.Tensor:
        arguments, sums = (*adder.args, *step.args[1:]), [adder]
    elif adder.target is norms.fused_add_rms_norm.default and step.args[1:] == (0,):
        arguments, sums = adder.args, [user for user in adder.users if user is not step]
        if any(user.args[1:] != (1,) for user in sums):
            return False
    else:
        return False
    x, residual, gains, epsilon, *variance_size = arguments
    if step.kwargs or adder.kwargs or any(variance_size) or not isinstance(epsilon, float):
        return False
    gains, gain_offset = _split_gains(gains)
    dtype, shape = _value(step).dtype, _value(step).shape
    for each, wanted in ((x, shape), (residual, shape), (gains, shape[-1:])):
        if not _described(each) or _value(each).dtype != dtype or not _known_equal(_value(each).shape, wanted):
            return False
    if not _are_given(gains, *layer.args[1:]) or not _can_fuse("norm", layer):
        return False

    result, total = _call_for_pair(
        adder, _ours.norm_linear.default, x, residual, gains, epsilon, *layer.args[1:], gain_offset
    )
    for node in sums:
        node.replace_all_uses_with(total)
    _replace(layer, result)
    return True


def _split_gains(gains: Any) -> tuple[Any, float]:
    """Gemma's and Qwen3-Next's norms multiply by `weight.float() + 1`."""
    if getattr(gains, "target", None) is _aten.add.Tensor and not gains.kwargs:
        cast, offset = gains.args
        is_cast = getattr(cast, "target", None) is torch.ops.prims.convert_element_type.default
        if is_cast and cast.args[1] == torch.float32 and isinstance(offset, int | float):
            return cast.args[0], float(offset)
    return gains, 0.0


def _join_mlp(down: fx.Node) -> bool:
    """`down` is a `gate_linear`. The layer before it is a `linear`, or the first result of a `norm_linear`."""
    product = down.all_input_nodes[0]
    while product.target in _RESHAPES and len(product.users) == 1:
        product = product.all_input_nodes[0]
    is_normed = product.target is operator.getitem and product.args[1] == 0
    up = product.all_input_nodes[0] if is_normed else product
    if len(product.users) != 1 or up.target is not (_ours.norm_linear if is_normed else _ours.linear).default:
        return False
    arguments = up.args[:8]  # up to the layout
    if not _described(*up.all_input_nodes) or not _are_given(*down.args[1:]):
        return False
    if not can_fuse_mlp(str(arguments[-1]), str(down.args[-1]), _value(down).dtype):
        return False

    if is_normed:
        result, total = _call_for_pair(up, _ours.norm_mlp.default, *arguments, *down.args[1:], *up.args[8:])
        for user in [user for user in up.users if user.args[1] == 1]:
            user.replace_all_uses_with(total)
            _erase_if_unread(user)
    else:
        with up.graph.inserting_before(up):
            result = _call(up.graph, _ours.mlp.default, *arguments, *down.args[1:])
    _replace(down, result)
    _erase_if_unread(down)
    return True


def _are_given(*weights: Any) -> bool:
    """A layer moves up to the place of the step before it, where its weights must already exist."""
    return all(each.op == "placeholder" for each in weights if isinstance(each, fx.Node))


def _erase_if_unread(node: fx.Node) -> None:
    """Also what only it read, so that what is left has its true number of readers."""
    if node.op == "call_function" and not node.users and not node._erased and not node.is_impure():
        inputs = node.all_input_nodes
        node.graph.erase_node(node)
        for each in inputs:
            _erase_if_unread(each)


def _replace(layer: fx.Node, result: fx.Node) -> None:
    """`result` is the layer's, but for any reshape of its tokens."""
    tokens = layer.all_input_nodes[0]
    if tokens.target in _RESHAPES:
        sizes: Any = tokens.args[1]
        with layer.graph.inserting_before(layer):
            result = _call(layer.graph, _aten.reshape.default, result, [*sizes[:-1], _value(layer).shape[-1]])
    layer.replace_all_uses_with(result)


def _call(graph: fx.Graph, target: Any, *arguments: Any) -> fx.Node:
    node = graph.call_function(target, arguments)
    node.meta["val"] = target(*fx.map_arg(arguments, _value))
    return node


def _call_for_pair(place: fx.Node, target: Any, *arguments: Any) -> list[fx.Node]:
    with place.graph.inserting_before(place):
        both = _call(place.graph, target, *arguments)
        return [_call(place.graph, operator.getitem, both, index) for index in (0, 1)]


def _described(*nodes: Any) -> bool:
    """Nodes that another pass has added may lack what `_value` returns. Their steps stay as they are."""
    return all(isinstance(node, fx.Node) and "val" in node.meta for node in nodes)


def _value(node: Any) -> Any:
    """A tensor with the node's shape and type, but no memory."""
    return node.meta["val"]


def _known_equal(shape: Any, other: Any) -> bool:
    return statically_known_true(sym_eq(shape, other))


def _can_fuse(step: Any, layer: fx.Node) -> bool:
    return can_fuse(step, str(layer.args[-1]), _value(layer).dtype)
