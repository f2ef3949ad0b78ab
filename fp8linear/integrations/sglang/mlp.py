"""Runs a whole MLP as one operator. The down projection's own `forward` still does the all-reduce after it."""

from typing import Any

import torch
from torch import Tensor, nn

from ...ops.fused import can_fuse_mlp
from ...serving.hooks import are_intercepted
from .engine import SiluAndMul, get_forward
from .linear import Finished, MlpInput, PackedMethod, operands_of
from .sources import class_of

PLAIN_MLPS = (
    "deepseek_v2.DeepseekV2MLP",
    "glm4_moe.Glm4MoeMLP",
    "llama.LlamaMLP",
    "qwen2.Qwen2MLP",
    "qwen2_moe.Qwen2MoeMLP",
)
"""Around our layers, these compute `down_proj(act_fn(gate_up_proj(x)))` and nothing else."""


def fuse_mlp(module: Any) -> bool:
    """Whether the module is such an MLP, and now has a `FusedMlp` as its `forward`."""
    if class_of(module) not in PLAIN_MLPS or type(module.act_fn) is not SiluAndMul or "forward" in vars(module):
        return False
    up, down = (getattr(layer, "quant_method", None) for layer in (module.gate_up_proj, module.down_proj))
    if not (isinstance(up, PackedMethod) and isinstance(down, PackedMethod)):
        return False
    if not can_fuse_mlp(up.served.key, down.served.key, down.served.dtype):
        return False
    module.forward = FusedMlp(module)
    return True


class FusedMlp:
    def __init__(self, module: Any) -> None:
        self.module, self.parts = module, _parts(module)
        self.dtype = module.down_proj.quant_method.served.dtype
        self.passes_batch = type(module).__name__ == "Qwen2MLP"  # by which the all-reduce may be quantized

    def __call__(self, x: Any, *arguments: Any, **named: Any) -> Any:
        gate_up, _, down = self.parts
        if not isinstance(x, Finished):
            if not self.takes(x) or len(arguments) > 2 or named.get("gateup_pre_quant") is not None:
                return type(self.module).forward(self.module, x, *arguments, **named)
            x = MlpInput(x, operands_of(gate_up))
        batch = (arguments[0] if arguments else named.get("forward_batch")) if self.passes_batch else None
        return down(x, forward_batch=batch)[0]

    def takes(self, x: Any) -> bool:
        """A LoRA replaces the module's children, and sequence parallelism gathers tokens inside them."""
        return (
            type(x) is Tensor
            and x.dtype == self.dtype
            and not torch.compiler.is_compiling()
            and len(x) > 0
            and _parts(self.module) == self.parts
            and not get_forward().sp_active
            and not are_intercepted(*self.parts)
        )


def _parts(module: nn.Module) -> tuple[Any, ...]:
    children = module._modules
    return children["gate_up_proj"], children["act_fn"], children["down_proj"]
