"""Runs a module that computes `down(silu(gate) * up)` as one operator."""

from typing import Any

import torch
from torch import Tensor, nn

from ....ops.fused import can_fuse_mlp
from ....serving.formula import formula_of
from ....serving.hooks import are_intercepted
from ..engine import SiluAndMul, maybe_fused_act_quant, tensor_model_parallel_all_reduce
from ..finished import Finished
from .layers import is_plain_column, is_plain_row, operands


def fuse_mlp(module: nn.Module) -> bool:
    """Whether the module is such an MLP, and now has a `FusedMlp` as its `forward`."""
    tests = (is_plain_column, lambda child: type(child) is SiluAndMul, is_plain_row)
    found = [[name for name, child in module.named_children() if test(child)] for test in tests]
    if any(len(names) != 1 for names in found) or "forward" in vars(module):
        return False
    names = [name for (name,) in found]
    gate_up, activation, down = (getattr(module, name) for name in names)
    if not can_fuse_mlp(gate_up.quant_method.key, down.quant_method.key, down.quant_method.dtype):
        return False

    plain = f"{names[2]}({names[1]}({names[0]}(x)))"
    scaled = f"sigmoid(expert_gate(x)) * {plain}"  # Qwen's shared expert
    # Before a layer that asks for no codes, vLLM's helper is just the activation.
    text, attributes = formula_of(module, (maybe_fused_act_quant, lambda activation, x, layer: activation(x)))
    if text not in (plain, scaled):
        return False
    module.forward = FusedMlp(module, (gate_up, activation, down), attributes, text == scaled)
    return True


class FusedMlp:
    def __init__(self, module: Any, parts: tuple[Any, Any, Any], attributes: dict[str, Any], is_scaled: bool) -> None:
        self.module, self.parts, self.attributes, self.is_scaled = module, parts, attributes, is_scaled
        self.gate_up, _, self.down = parts

    def takes(self, x: Any) -> bool:
        """Whether the operator does, on this call, all that the module's own `forward` would."""
        return (
            type(x) is Tensor
            and all(getattr(self.module, name) is value for name, value in self.attributes.items())
            and is_plain_column(self.gate_up)
            and is_plain_row(self.down)
            and x.dtype == self.down.quant_method.dtype
            and not are_intercepted(*self.parts)
        )

    def weights(self) -> tuple[Any, ...]:
        return *operands(self.gate_up), *operands(self.down)

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        x = arguments[0] if len(arguments) == 1 and not named else None
        if isinstance(x, Finished):
            out = x.output_of(self.module)
        elif not torch.compiler.is_compiling() and self.takes(x):
            out = torch.ops.fp8linear.mlp(x, *self.weights())
        else:
            return type(self.module).forward(self.module, *arguments, **named)
        if self.down.reduce_results and self.down.tp_size > 1:
            out = tensor_model_parallel_all_reduce(out)
        if self.is_scaled:
            gate = self.module.expert_gate(x)
            return (gate[0] if isinstance(gate, tuple) else gate).sigmoid() * out
        return out
