"""Runs a decoder layer's residual norms in the kernels of the layers that read them."""

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor

from ...ops import small
from ...ops.fused import can_fuse
from ...serving.hooks import are_hooked, are_intercepted
from .engine import BatchVariant, RMSNorm, UnquantizedLinearMethod
from .linear import Finished, PackedMethod, operands_of
from .mlp import FusedMlp
from .sources import class_of

PLAIN_DECODERS = {
    "llama.LlamaDecoderLayer": "llama.LlamaAttention",
    "qwen2.Qwen2DecoderLayer": "qwen2.Qwen2Attention",
    "qwen3.Qwen3DecoderLayer": "qwen3.Qwen3Attention",
    "qwen3_moe.Qwen3MoeDecoderLayer": "qwen3_moe.Qwen3MoeAttention",
}
"""With its attention, each passes a norm's output to `qkv_proj` or to the MLP, and reads only its shape."""


def fuse_norms(layer: Any) -> int:
    """How many of the module's norms our kernels now compute."""
    if PLAIN_DECODERS.get(class_of(layer)) != class_of(getattr(layer, "self_attn", None)):
        return 0
    norms: list[FusedNorm] = [PackedNorm(layer.attn_boundary, layer.self_attn, "qkv_proj")]
    if isinstance(layer.mlp.forward, FusedMlp) and layer.mlp.down_proj.bias is None:  # which SGLang may add itself
        norms.append(PackedNorm(layer.ffn_boundary, layer.mlp, "gate_up_proj"))
    elif class_of(layer.mlp) == "qwen3_moe.Qwen3MoeSparseMoeBlock":
        norms.append(RouterNorm(layer.ffn_boundary, layer.mlp, "gate"))
    return sum(norm.take_over() for norm in norms)


class FusedNorm(ABC):
    """A stage's boundary completes the sum over ranks, calls the norm, and may then move tokens between ranks.

    Where nothing follows the norm, it can run `name`, the block's first layer, too.
    """

    def __init__(self, boundary: Any, block: Any, name: str) -> None:
        self.boundary, self.norm, self.block, self.name = boundary, boundary.norm, block, name
        self.linear, self.mlp = getattr(block, name), vars(block).get("forward")
        self.is_last_step = False

    @abstractmethod
    def _prepare_kernel(self) -> bool:
        """False if there is none."""

    @abstractmethod
    def _run(self, x: Tensor, residual: Tensor, gains: Tensor, epsilon: float) -> tuple[Any, Tensor] | None:
        """What stands for the norm's output, and the sum. None leaves this call to SGLang."""

    def take_over(self) -> bool:
        norm = self.norm
        if type(norm) is not RMSNorm or are_intercepted(norm, self.linear):
            return False
        variants = norm.cast_x_before_out_mul, norm.fp32_residual, norm.override_orig_dtype, norm.variance_size_override
        if any(variants) or not self._prepare_kernel():
            return False
        self.boundary.prepare, norm.forward = self.prepare, self.forward
        return True

    def prepare(self, hidden_states: Any, forward_batch: Any, **named: Any) -> Any:
        boundary = self.boundary
        if torch.compiler.is_compiling():
            return type(boundary).prepare(boundary, hidden_states, forward_batch, **named)
        self.is_last_step = (
            boundary.plan.variant_for(forward_batch) == BatchVariant.ORDINARY
            and boundary.reads_quantized(forward_batch)  # SGLang's own test for that
            and not boundary.uses_row_transport(forward_batch)
        )
        try:
            return type(boundary).prepare(boundary, hidden_states, forward_batch, **named)
        finally:
            self.is_last_step = False

    def forward(self, x: Tensor, residual: Any = None, addition: Any = None, *more: Any, **named: Any) -> Any:
        norm, is_plain = self.norm, addition is None and not more and not named and self._takes(x, residual)
        results = self._run(x, residual, norm.weight, norm.variance_epsilon) if is_plain else None
        return results or type(norm).forward(norm, x, residual, addition, *more, **named)

    def _takes(self, x: Tensor, residual: Tensor | None) -> bool:
        """A LoRA puts another module in the layer's place, which reads the input too."""
        return (
            self.is_last_step
            and residual is not None
            and x.dim() == 2
            and len(x) > 0
            and x.shape == residual.shape
            and x.dtype == residual.dtype == self.norm.weight.dtype
            and self.block._modules[self.name] is self.linear
            and vars(self.block).get("forward") is self.mlp
            and not are_hooked(self.norm, self.block, self.linear)
        )


class PackedNorm(FusedNorm):
    """Runs one of our layers, or the whole MLP that it begins, and returns a `Finished`."""

    def _prepare_kernel(self) -> bool:
        method, dtype = self.linear.quant_method, self.norm.weight.dtype
        is_ours = isinstance(method, PackedMethod) and method.served.dtype == dtype
        return is_ours and can_fuse("norm", method.served.key, dtype)

    def _run(self, x: Tensor, *step: Any) -> tuple[Any, Tensor] | None:
        if self.mlp is None and not are_intercepted(self.linear):
            reader = self.linear
            out, total = torch.ops.fp8linear.norm_linear(x, *step, *operands_of(reader))
        elif self.mlp is not None and self.mlp.takes(x):
            reader = self.block.down_proj
            out, total = torch.ops.fp8linear.norm_mlp(x, *step, *operands_of(self.linear), *operands_of(reader))
        else:
            return None
        return Finished(x.shape, reader, out), total


class RouterNorm(FusedNorm):
    """Runs the 16-bit router. The experts read the norm too, so the logits wait until the block asks for them."""

    waiting: tuple[Tensor, Tensor] | None = None  # the normed values, and their logits

    def _prepare_kernel(self) -> bool:
        """Only beside our top-k, and not where results must be the same in every batch."""
        gate, experts = self.linear, self.block.experts.quant_method
        if getattr(experts, "router", None) is None or experts.terms.batch_invariant:
            return False
        is_plain = type(gate.quant_method) is UnquantizedLinearMethod and gate.bias is None
        if not (is_plain and small.is_small(gate.weight) and small.prepare(gate.weight, gate.weight.dtype, True)):
            return False
        gate.forward = self._logits
        return True

    def _run(self, x: Tensor, *step: Any) -> tuple[Any, Tensor] | None:
        weight = self.linear.weight
        gemm = small.bind(weight.device, weight.dtype, weight.dtype, *weight.shape, True)
        if x.dtype != weight.dtype or gemm.way_for(len(x)).tiling is None:  # then cuBLAS is faster
            return None
        logits, normed, total = torch.ops.fp8linear.norm_small_linear(x, *step, weight, None, x.dtype)
        self.waiting = normed, logits
        return normed, total

    def _logits(self, x: Tensor) -> tuple[Tensor, None]:
        if self.waiting is not None:
            (normed, logits), self.waiting = self.waiting, None
            if x.is_set_to(normed):
                return logits, None
        return type(self.linear).forward(self.linear, x)
