"""Choosing the experts in our own kernels, in place of vLLM's top-k.

vLLM hands the router's logits to a method that calls itself monolithic. If the router is no longer what we prepared
for, such a method calls it, as vLLM would have.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ....kernels.moe.problem import Logits
from ....kernels.moe.router import Router
from ....ops.router import bind, can_route, run_from_logits
from ....paths.selection import is_timed
from ....quant.activation import Activation
from ..engine import (
    FusedTopKBiasRouter,
    FusedTopKRouter,
    GroupedTopKRouter,
    get_current_vllm_config,
    get_moe_padding_mask,
)
from .kernel import Packing

_EXTRAS = ("eplb_state", "capture_fn", "_routing_replay_out", "_hash_indices_table", "bias_vl")
"""With any of these, a router does more than choose by its logits."""


def rule_of(router: Any, dtype: torch.dtype) -> Router | None:
    """What one of vLLM's routers computes from logits of this type, if our kernels know such a rule."""
    if type(router) not in (FusedTopKRouter, FusedTopKBiasRouter, GroupedTopKRouter):
        return None
    facts = vars(router)
    if any(facts.get(name) is not None for name in _EXTRAS) or facts.get("num_fused_shared_experts"):
        return None
    if router.scoring_func not in ("softmax", "sigmoid") or "_compute_routing" in facts or "select_experts" in facts:
        return None
    groups = facts.get("num_expert_group", 1), facts.get("topk_group", 1)
    scale = float(facts.get("routed_scaling_factor", 1))
    return Router(dtype, router.scoring_func == "sigmoid", bool(router.renormalize), scale, *groups)


def _correction(router: Any) -> Tensor | None:
    return getattr(router, "e_score_correction_bias", None)


@dataclass
class FusedRouting:
    packing: Packing
    router: Any  # vLLM's
    rule: Router
    activation: str

    def takes(self, logits: Tensor) -> bool:
        """A model may give logits of another type than it declared, for which nothing is compiled."""
        correction = _correction(self.router)
        is_readable = correction is None or (correction.dtype, correction.device) == (torch.float32, logits.device)
        return is_readable and rule_of(self.router, logits.dtype) == self.rule

    def __call__(self, x: Tensor, values: Tensor) -> Tensor:
        logits = Logits(values, _correction(self.router), get_moe_padding_mask(len(x)), self.packing.layer.expert_map)
        return run_from_logits(x, logits, self.router.top_k, self.rule, self.packing.packed(), self.activation)


def fused_routing(packing: Packing, activation: Activation | None) -> FusedRouting | None:
    """Only on a rank that keeps its tokens, where nothing else wants to see the choices."""
    config, layer, packed = get_current_vllm_config(), packing.layer, packing.packed()
    moe, parallel = layer.moe_config, layer.moe_config.moe_parallel_config
    runner = config.compilation_config.static_forward_context.get(layer.layer_name)
    router: Any = getattr(runner, "router", None)
    rule = rule_of(router, getattr(getattr(runner, "gate", None), "out_dtype", None) or moe.router_logits_dtype)
    if rule is None or activation is None or not is_timed(packed.up.codes.device):
        return None
    known_ids = packing.layout.experts if layer._expert_map is None else len(layer._expert_map)
    obstacles = (
        layer.apply_router_weight_on_input,
        known_ids != router.global_num_experts,
        parallel.use_all2all_kernels or parallel.dp_size > 1 or parallel.pcp_size > 1,
        config.aux_output_config.enable_return_routed_experts,
    )
    if any(obstacles):
        return None
    ours = bind(packed, moe.in_dtype, router.top_k, known_ids, activation.key, rule)
    if not can_route(ours, packed, _correction(router) is not None):
        return None
    return FusedRouting(packing, router, rule, activation.key)
