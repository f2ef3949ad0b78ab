"""A compiler pass that hands the SiLU gate or the RMSNorm before a layer to the kernel that quantizes its input.

small_fusion.py then takes the norms before small 16-bit layers, and joining.py joins layers that follow each other.
"""

import inspect
import sys
from collections import Counter
from typing import Any

import torch
from torch import fx

from ...ops.fused import can_fuse
from ...quant.schemes import FLOAT_DTYPES
from ...serving.decision import Rules
from ...version import __version__
from . import graphs, joining, small_fusion
from .engine import CompilationMode, InductorPass, get_pass_context
from .graphs import (
    RESHAPES,
    are_given,
    call,
    call_for_results,
    described,
    erase_if_unread,
    known_equal,
    norm_ending_in,
    shaped_as_result,
    value_of,
)
from .identity import logger
from .small import serves_small_layers

_HOOK = "post_grad_custom_post_pass"  # vLLM runs this after its own fusions, and before it drops dead nodes
_aten, _ours = torch.ops.aten, torch.ops.fp8linear

# As the versions of PyTorch spell it.
_SILUS = ("silu(gate)", "mul(gate, sigmoid(gate))", "div(gate, add(exp(neg(gate)), 1))")
_GATES = {f"mul({silu}, up)" for silu in _SILUS}
_STEPS = {_aten.silu, _aten.sigmoid, _aten.mul, _aten.div, _aten.add, _aten.exp, _aten.neg}
_DEEPEST = 8  # casts included


def install(vllm_config: Any) -> None:
    """Add the pass, once, to an engine that compiles under our flag, behind any that its operator gave."""
    rules, compilation = getattr(vllm_config.quant_config, "rules", None), vllm_config.compilation_config
    if not isinstance(rules, Rules) or not rules.options.fuse_steps:
        return
    settings = compilation.inductor_compile_config
    if compilation.mode == CompilationMode.VLLM_COMPILE and not isinstance(settings.get(_HOOK), FusionPass):
        splits_at_experts = any("moe_forward" in name for name in compilation.splitting_ops or ())
        small = serves_small_layers(vllm_config, rules.options)
        settings[_HOOK] = FusionPass(settings.get(_HOOK), small, small and not splits_at_experts)


class FusionPass(InductorPass):
    def __init__(self, earlier: InductorPass | None = None, small: bool = False, routers: bool = False) -> None:
        """It also takes the norms before `small` layers of the graph, and those before `routers`, if told to."""
        self.earlier, self.small, self.routers = earlier, small, routers

    def uuid(self) -> str:
        earlier = self.earlier and self.earlier.uuid()
        source = [inspect.getsource(module) for module in (sys.modules[__name__], graphs, joining, small_fusion)]
        takes = self.small, self.routers
        return self.hash_dict({"fp8linear": __version__, "source": source, "takes": takes, "earlier": earlier})

    def __call__(self, graph: fx.Graph) -> None:
        if self.earlier is not None and self.earlier.is_applicable_for_range(get_pass_context().compile_range):
            self.earlier(graph)
        fused: Counter[str] = Counter()
        for layer in graph.find_nodes(op="call_function", target=_ours.linear.default):
            if step := _step_before(layer):
                fused.update(gates=_fuse_gate(step, layer), norms=_fuse_norm(step, layer))
                erase_if_unread(layer)
        if self.small and (norms := small_fusion.fuse_norms(graph, self.routers)):
            logger.info("fp8linear: fused into the small 16-bit layers of one graph: %d norms", norms)
        if fused.total():
            joined = joining.join_layers(graph)
            logger.info(
                "fp8linear: fused into the layers of one graph: %d norms, %d gates, %d whole MLPs; "
                "%d of the norms also have the layer before them",
                *(fused["norms"], fused["gates"], joined["gate"], joined["norm"]),
            )


def _step_before(layer: fx.Node) -> fx.Node | None:
    """What makes the layer's tokens, seen through a reshape, unless something else reads them too."""
    step = tokens = layer.all_input_nodes[0]
    if tokens.target in RESHAPES:
        step = tokens.all_input_nodes[0]
    alone = len(tokens.users) == len(step.users) == 1
    if not alone or not described(layer, tokens, step):
        return None
    return step if known_equal(value_of(step).shape[-1:], value_of(tokens).shape[-1:]) else None


def _fuse_gate(step: fx.Node, layer: fx.Node) -> bool:
    halved: set[fx.Node] = set()
    if _formula(step, halved, _DEEPEST) not in _GATES or len(halved) != 1:
        return False
    (x,) = halved
    if value_of(x).dtype != value_of(layer).dtype or not _can_fuse("gate", layer):
        return False
    with layer.graph.inserting_before(layer):
        result = call(layer.graph, _ours.gate_linear.default, x, *layer.args[1:])
    layer.replace_all_uses_with(shaped_as_result(layer, result))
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
    if operation is _aten.slice and len(node.args) == 4 and described(node.args[0]):
        whole, axis, start, stop = node.all_input_nodes[0], *node.args[1:]
        *others, width = value_of(whole).shape
        if axis in (-1, len(others)) and isinstance(width, int) and isinstance(stop, int) and width % 2 == 0:
            halved.add(whole)
            columns = start, min(stop, width)
            return "gate" if columns == (0, width // 2) else "up" if columns == (width // 2, width) else "?"
    return "?"


def _fuse_norm(step: fx.Node, layer: fx.Node) -> bool:
    norm = norm_ending_in(step)
    if norm is None or not are_given(*layer.args[1:]) or not _can_fuse("norm", layer):
        return False
    operands = *norm.operands, *layer.args[1:], norm.gain_offset
    result, total = call_for_results(norm.adder, _ours.norm_linear.default, *operands)
    norm.hand_sum_to(total)
    layer.replace_all_uses_with(shaped_as_result(layer, result))
    return True


def _can_fuse(step: Any, layer: fx.Node) -> bool:
    return can_fuse(step, str(layer.args[-1]), value_of(layer).dtype)
