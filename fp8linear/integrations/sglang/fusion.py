"""Gives our kernels the steps around a layer, once a model has loaded: SwiGLU, the residual norms and the top-k.

Single objects get a method of ours in place of their class's, which it calls whenever it cannot do that call's work.
"""

from typing import Any

from torch import nn

from ...kernels.moe.router import Router
from ...paths.selection import is_timed
from . import engine
from .engine import logger
from .experts import ExpertsMethod
from .mlp import fuse_mlp
from .norms import fuse_norms
from .sources import class_of

PLAIN_EXPERT_BLOCKS = (
    "mixtral.MixtralMoE",
    "olmoe.OlmoeMoE",
    "qwen2_moe.Qwen2MoeSparseMoeBlock",
    "qwen3_moe.Qwen3MoeSparseMoeBlock",
)
"""These pass what `topk` returns to `experts`, unopened."""


def fuse(model: nn.Module) -> None:
    modules = list(model.modules())
    counts = [sum(map(step, modules)) for step in (fuse_mlp, fuse_routing, fuse_norms)]  # a norm may join either
    if any(counts):
        logger.info("fp8linear: fused %d MLPs, %d routers and %d norms", *counts)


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
        engine.get_parallel().attn_dp_size > 1,  # whose padding only SGLang's top-k masks
        settings.features.enable_return_routed_experts or settings.moe.expert_distribution_recorder_mode,
        engine.envs.SGLANG_SIMULATE_UNIFORM_EXPERTS.get() or engine.envs.SGLANG_SIMULATE_ROUND_ROBIN_EXPERTS.get(),
    )
    if any(obstacles) or not is_timed(layer.w2_weight.device):
        return False
    if not method.accept_logits(Router(method.served.dtype, renormalize=bool(config.renormalize))):
        return False
    config.output_format = engine.TopKOutputFormat.BYPASSED
    return True
