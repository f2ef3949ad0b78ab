"""Gives our kernels the steps around a layer, once a model has loaded: SwiGLU, the residual norms and the top-k.

Single objects get a method of ours in place of their class's, which it calls whenever it cannot do that call's work.
"""

from typing import Any

import torch
from torch import Tensor, nn

from ...ops.fused import can_fuse
from ...serving.hooks import are_hooked, are_intercepted
from . import engine
from .engine import BatchVariant, RMSNorm, logger
from .experts import ExpertsMethod
from .linear import Finished, PackedMethod, operands_of
from .mlp import FusedMlp, fuse_mlp
from .sources import class_of

PLAIN_DECODERS = {
    "llama.LlamaDecoderLayer": "llama.LlamaAttention",
    "qwen2.Qwen2DecoderLayer": "qwen2.Qwen2Attention",
    "qwen3.Qwen3DecoderLayer": "qwen3.Qwen3Attention",
    "qwen3_moe.Qwen3MoeDecoderLayer": "qwen3_moe.Qwen3MoeAttention",
}
"""With its attention, each passes a norm's output to `qkv_proj` or to the MLP, and reads only its shape."""

PLAIN_EXPERT_BLOCKS = (
    "mixtral.MixtralMoE",
    "olmoe.OlmoeMoE",
    "qwen2_moe.Qwen2MoeSparseMoeBlock",
    "qwen3_moe.Qwen3MoeSparseMoeBlock",
)
"""These pass what `topk` returns to `experts`, unopened."""


def fuse(model: nn.Module) -> None:
    modules = list(model.modules())
    counts = [sum(map(step, modules)) for step in (fuse_mlp, fuse_norms, fuse_routing)]  # a norm may join its MLP
    if any(counts):
        logger.info("fp8linear: fused %d MLPs, %d norms and %d routers", *counts)


def fuse_norms(layer: Any) -> int:
    """How many of the module's norms our kernels now compute."""
    attention = getattr(layer, "self_attn", None)
    if PLAIN_DECODERS.get(class_of(layer)) != class_of(attention):
        return 0
    count = _take_over(layer.attn_boundary, layer.self_attn, "qkv_proj")
    if isinstance(layer.mlp.forward, FusedMlp) and layer.mlp.down_proj.bias is None:  # which SGLang may add itself
        count += _take_over(layer.ffn_boundary, layer.mlp, "gate_up_proj")
    return count


def _take_over(boundary: Any, block: Any, name: str) -> bool:
    norm, method = boundary.norm, getattr(block, name).quant_method
    if type(norm) is not RMSNorm or not isinstance(method, PackedMethod) or are_intercepted(norm):
        return False
    variants = norm.cast_x_before_out_mul, norm.fp32_residual, norm.override_orig_dtype, norm.variance_size_override
    served = method.served
    if any(variants) or norm.weight.dtype != served.dtype or not can_fuse("norm", served.key, served.dtype):
        return False
    fused = FusedNorm(boundary, block, name)
    boundary.prepare, norm.forward = fused.prepare, fused.forward
    return True


class FusedNorm:
    """A stage's boundary completes the sum over ranks, calls the norm, and may then move tokens between ranks.

    Where nothing follows the norm, it runs the block's first layer too, or the whole MLP, and returns a `Finished`.
    """

    def __init__(self, boundary: Any, block: Any, name: str) -> None:
        self.boundary, self.norm, self.block, self.name = boundary, boundary.norm, block, name
        self.linear, self.mlp = getattr(block, name), vars(block).get("forward")
        self.is_last_step = False

    def prepare(self, hidden_states: Any, forward_batch: Any, **named: Any) -> Any:
        boundary = self.boundary
        if not torch.compiler.is_compiling():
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
        norm = self.norm
        if more or named or addition is not None or not self._takes(x, residual):
            return type(norm).forward(norm, x, residual, addition, *more, **named)
        step = x, residual, norm.weight, norm.variance_epsilon, *operands_of(self.linear)
        if self.mlp is None:
            reader, (out, total) = self.linear, torch.ops.fp8linear.norm_linear(*step)
        else:
            reader = self.block.down_proj
            out, total = torch.ops.fp8linear.norm_mlp(*step, *operands_of(reader))
        return Finished(x.shape, reader, out), total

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
            and not are_hooked(self.norm, self.block)
            and not are_intercepted(self.linear)
            and (self.mlp is None or self.mlp.takes(x))
        )


def fuse_routing(block: Any) -> bool:
    """Has the block's `topk` pass the router's logits on, as it does for those of SGLang's kernels that route."""
    if class_of(block) not in PLAIN_EXPERT_BLOCKS or getattr(block, "enable_shared_expert_fusion", False):
        return False
    layer, config, settings = block.experts, block.topk.topk_config, engine.get_exec()
    method = layer.quant_method
    if not isinstance(method, ExpertsMethod) or type(block.topk) is not engine.TopK:
        return False
    obstacles = (
        config.scoring_func != "softmax" or config.use_grouped_topk or config.correction_bias is not None,
        config.custom_routing_function or config.num_shared_topk_slots or block.topk.enable_waterfill,
        config.routed_scaling_factor or method.factor != 1 or config.top_k != method.top_k,
        layer.moe_ep_size > 1 or settings.moe.ep_num_redundant_experts,  # SGLang makes only chosen ids local
        settings.features.enable_return_routed_experts or settings.moe.expert_distribution_recorder_mode,
        engine.envs.SGLANG_SIMULATE_UNIFORM_EXPERTS.get() or engine.envs.SGLANG_SIMULATE_ROUND_ROBIN_EXPERTS.get(),
    )
    if any(obstacles) or not method.accept_logits():
        return False
    config.output_format = engine.TopKOutputFormat.BYPASSED
    return True
