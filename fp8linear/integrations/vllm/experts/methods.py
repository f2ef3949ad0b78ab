"""The experts' methods: what vLLM calls when a layer is built, when its weights have loaded, and when it runs."""

from typing import Any

import torch
from torch import Tensor

from ....errors import about
from ....quant.schemes import FP8_BLOCK
from ....serving.decision import OnLoad, Rules, Stored
from ..engine import FusedMoEMethodBase, OnlineMoEMethodBase, initialize_online_processing, is_weights_pre_processed
from ..weights import ExpertsWeight, current_terms
from . import kernel
from .routing import FusedRouting, fused_routing


class ExpertsMethod(FusedMoEMethodBase):
    """Serves one layer of stored experts. vLLM's loader looks for "compressed" and "ModelOpt" in this class's name."""

    supports_pre_processed_weights = supports_eplb = True
    routing: FusedRouting | None = None
    moe_kernel: Any
    moe_quant_config: Any

    def __init__(self, moe: Any, source: Stored | OnLoad, rules: Rules) -> None:
        super().__init__(moe)
        self.source, self.report, self.may_route = source, rules.report, rules.options.fuse_steps
        self.terms = current_terms(rules.report)
        if isinstance(source, Stored):  # by which gpt-oss loads Quark's
            self.weight_dtype = "fp8" if source.encoding.scheme == FP8_BLOCK else source.encoding.scheme.name

    def create_weights(
        self,
        layer: Any,
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        params_dtype: torch.dtype,
        **extra_weight_attrs: Any,
    ) -> None:
        layer.num_experts, layer.orig_dtype = num_experts, params_dtype  # as stock's methods do; model code reads them
        sizes, loader = (num_experts, hidden_size, intermediate_size_per_partition), extra_weight_attrs["weight_loader"]
        self.served = ExpertsWeight(layer, self.source, self.terms, *sizes, params_dtype, loader)
        self.served.declare("meta" if self.uses_meta_device else None)
        if self.uses_meta_device:
            initialize_online_processing(layer)

    def process_weights_after_loading(self, layer: Any) -> None:
        if is_weights_pre_processed():  # as with `--load-format ipc_cache`
            self.served.adopt()
        else:
            self.served.finish()
        if self.moe_kernel is None:  # an update keeps it, and with it the buffers of the all-to-all kernels
            with about(layer.layer_name):
                self.moe_quant_config = kernel.describe(self.served)
                self.moe_kernel = kernel.build(self.moe_quant_config)
                if self.may_route:
                    self.routing = fused_routing(self.moe_quant_config, self.moe_kernel.fused_experts.fused)
        self.report.log_if_complete()

    def get_fused_moe_quant_config(self, layer: Any) -> Any:
        return self.moe_quant_config

    def apply(
        self,
        layer: Any,
        x: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        shared_experts: Any,
        shared_experts_input: Tensor | None,
    ) -> Any:
        return self.moe_kernel.apply(
            x,
            layer.w13_weight,
            layer.w2_weight,
            topk_weights,
            topk_ids,
            activation=layer.activation,
            global_num_experts=layer.global_num_experts,
            expert_map=layer.expert_map,
            apply_router_weight_on_input=layer.apply_router_weight_on_input,
            shared_experts=shared_experts,
            shared_experts_input=shared_experts_input,
        )

    @property
    def is_monolithic(self) -> bool:
        return self.routing is not None

    def apply_monolithic(self, layer: Any, x: Tensor, router_logits: Tensor, input_ids: Tensor | None = None) -> Any:
        assert self.routing
        if self.routing.takes(router_logits):
            return self.routing(x, router_logits)
        weights, ids = self.routing.router.select_experts(
            x, router_logits, self.topk_indices_dtype, input_ids=input_ids
        )
        return self.apply(layer, x, weights, ids, None, None)  # only an all-to-all kernel overlaps the shared experts


class OnLoadExperts(ExpertsMethod, OnlineMoEMethodBase):
    """For 16-bit experts. vLLM gives a layer memory when its last expert arrives, and we quantize it at once."""

    def __init__(self, moe: Any, source: OnLoad, rules: Rules, needs_memory: bool) -> None:
        """A layer `needs_memory` from the start if it is to be offloaded, or if the model fills it itself."""
        super().__init__(moe, source, rules)
        self.uses_meta_device = not needs_memory
