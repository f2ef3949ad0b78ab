"""Choosing a few tokens' experts inside our GEMMs, which saves the launch of vLLM's top-k kernel.

vLLM hands the router's logits to a method that calls itself monolithic. For more tokens than our GEMMs can route, such
a method calls the layer's own router, as vLLM would have.
"""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ....ops.moe import run_from_logits
from ....ops.packed_experts import prepare_routing
from ....quant.activation import Activation
from ..engine import FusedTopKRouter, get_current_vllm_config
from .kernel import Packing


@dataclass
class FusedRouting:
    packing: Packing
    router: Any  # vLLM's
    activation: str
    most_tokens: int

    def takes(self, x: Tensor, logits: Tensor) -> bool:
        """A model may give logits of another type than it declared, for which nothing is compiled."""
        return 0 < len(x) <= self.most_tokens and logits.dtype == self.packing.layer.moe_config.router_logits_dtype

    def __call__(self, x: Tensor, logits: Tensor) -> Tensor:
        (up, down, layout), router, expert_map = self.packing.packed(), self.router, self.packing.layer.expert_map
        return run_from_logits(
            x, logits, router.top_k, router.renormalize, expert_map, up, down, layout.key, self.activation
        )


def fused_routing(packing: Packing, activation: Activation | None) -> FusedRouting | None:
    """Only for a plain softmax router, on a rank that keeps its tokens, where nothing else wants to see the choices."""
    config, layer = get_current_vllm_config(), packing.layer
    moe, parallel = layer.moe_config, layer.moe_config.moe_parallel_config
    router: Any = getattr(config.compilation_config.static_forward_context.get(layer.layer_name), "router", None)
    if type(router) is not FusedTopKRouter or router.scoring_func != "softmax" or activation is None:
        return None
    known_ids = packing.layout.experts if layer._expert_map is None else len(layer._expert_map)
    obstacles = (
        layer.apply_router_weight_on_input,
        known_ids != router.global_num_experts,
        parallel.use_all2all_kernels or parallel.dp_size > 1 or parallel.pcp_size > 1,
        router.eplb_state is not None,
        config.aux_output_config.enable_return_routed_experts,
    )
    if any(obstacles):
        return None
    most = prepare_routing(packing.packed(), moe.in_dtype, router.top_k, activation, moe.router_logits_dtype, known_ids)
    return FusedRouting(packing, router, activation.key, most) if most else None
