"""A compiler pass that hands the SiLU gate or the RMSNorm before a layer to the kernel that quantizes its input."""

import operator
from collections import Counter
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq
from vllm.compilation.passes.inductor_pass import InductorPass, get_pass_context
from vllm.config import CompilationMode

from ... import fusion
from ...schemes import FLOAT_DTYPES
from ...version import __version__
from .report import logger

_HOOK = "post_grad_custom_post_pass"  # vLLM runs this after its own fusions, and before it lowers its norms
_aten = torch.ops.aten

# As the versions of PyTorch spell it.
_SILUS = ("silu(gate)", "mul(gate, sigmoid(gate))", "div(gate, add(exp(neg(gate)), 1))")
_GATES = {f"mul({silu}, up)" for silu in _SILUS}
_STEPS = {_aten.silu, _aten.sigmoid, _aten.mul, _aten.div, _aten.add, _aten.exp, _aten.neg}
_DEEPEST = 8  # casts included


def install(compilation_config: Any) -> None:
    """Add the pass to an engine that compiles, once, behind any that its operator gave."""
    settings = compilation_config.inductor_compile_config
    if compilation_config.mode == CompilationMode.VLLM_COMPILE and not isinstance(settings.get(_HOOK), FusionPass):
        settings[_HOOK] = FusionPass(settings.get(_HOOK))


class FusionPass(InductorPass):
    def __init__(self, earlier: InductorPass | None = None) -> None:
        self.earlier = earlier

    def uuid(self) -> str:
        earlier = self.earlier and self.earlier.uuid()
        return self.hash_dict({"fp8linear": __version__, "source": super().uuid(), "earlier": earlier})

    def __call__(self, graph: fx.Graph) -> None:
        if self.earlier is not None and self.earlier.is_applicable_for_range(get_pass_context().compile_range):
            self.earlier(graph)
        fused: Counter[str] = Counter()
        for layer in graph.find_nodes(op="call_function", target=torch.ops.fp8linear.linear.default):
            if len(layer.all_input_nodes[0].users) == 1:  # otherwise the step would be done twice
                fused.update(gates=_fuse_gate(layer), norms=_fuse_norm(graph, layer))
        if fused.total():
            logger.info("fp8linear: fused into the layers of one graph: %(norms)d norms, %(gates)d gates", dict(fused))


def _fuse_gate(layer: fx.Node) -> bool:
    halved: set[fx.Node] = set()
    if _formula(layer.args[0], halved, _DEEPEST) not in _GATES or len(halved) != 1:
        return False
    (x,) = halved
    if x.meta["val"].dtype != layer.meta["val"].dtype or not _can_fuse("gate", layer):
        return False
    layer.target = torch.ops.fp8linear.gate_linear.default
    layer.update_arg(0, x)
    layer.meta.pop("eager_input_vals", None)  # Inductor would give the new input the strides of the old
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
    if operation is _aten.slice and len(node.args) == 4:
        whole, axis, start, stop = node.all_input_nodes[0], *node.args[1:]
        *others, width = whole.meta["val"].shape
        if axis in (-1, len(others)) and isinstance(width, int) and isinstance(stop, int) and width % 2 == 0:
            halved.add(whole)
            columns = start, min(stop, width)
            return "gate" if columns == (0, width // 2) else "up" if columns == (width // 2, width) else "?"
    return "?"


def _fuse_norm(graph: fx.Graph, layer: fx.Node) -> bool:
    normed, *weight = layer.args
    assert isinstance(normed, fx.Node)
    if normed.target is not operator.getitem or normed.args[1] != 0:
        return False
    norm = normed.all_input_nodes[0]
    if norm.target is not torch.ops.vllm_ir.fused_add_rms_norm.default or norm.kwargs:
        return False
    x, residual, gains, epsilon, *variance_size = norm.args
    if any(variance_size) or not isinstance(epsilon, float) or not _can_fuse("norm", layer):
        return False
    result = normed.meta["val"]
    for each, shape in ((x, result.shape), (residual, result.shape), (gains, result.shape[-1:])):
        if not isinstance(each, fx.Node) or each.meta["val"].dtype != result.dtype:
            return False
        if not statically_known_true(sym_eq(each.meta["val"].shape, shape)):
            return False
    alone = [user for user in norm.users if user.args[1:] != (1,)] == [normed]
    if not alone or any(isinstance(each, fx.Node) and each.op != "placeholder" for each in weight):
        return False  # the layer moves up to the norm's place, where its weight must already exist

    norm.target, norm.args = torch.ops.fp8linear.norm_linear.default, (x, residual, gains, epsilon, *weight)
    norm.meta["val"], normed.meta["val"] = (layer.meta["val"], norm.meta["val"][1]), layer.meta["val"]
    norm.meta.pop("eager_input_vals", None)
    normed.meta.pop("tensor_meta", None)
    layer.replace_all_uses_with(normed)
    graph.erase_node(layer)
    return True


def _can_fuse(step: Any, layer: fx.Node) -> bool:
    return fusion.can_fuse(step, str(layer.args[-1]), layer.meta["val"].dtype)
