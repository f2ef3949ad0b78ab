"""The experts' methods: what happens to a layer when it is built, when its weights have loaded, and when it runs."""

from abc import abstractmethod
from typing import Any

import torch
from torch import Tensor

from ....errors import Error, about
from ....kernels.moe.problem import ExpertsLayout, parse_experts_layout
from ....ops.packed_experts import pack_experts
from ....paths import select_path
from ....quant.experts import ExpertWeights
from ....quant.schemes import FP8_BLOCK, Block, Scheme
from ..engine import (
    FusedMoEMethodBase,
    OnlineMoEMethodBase,
    envs,
    get_current_vllm_config,
    initialize_online_processing,
    is_weights_pre_processed,
    replace_parameter,
)
from ..options import Options
from ..report import Report, listed
from ..shard import Storage
from . import kernel
from .kernel import STACKS
from .routing import FusedRouting, fused_routing
from .shard import Shard, StoredShard

_LAYOUT = "fp8linear_layout"
"""A buffer with the layout's key. It travels with the packed tensors, which nothing can read without it."""


class ExpertsMethod(FusedMoEMethodBase):
    """Serves one layer. Once loaded, its parameters hold the packed tensors, each with one row for each expert.

    Nothing else describes a single expert, so the load balancer can move one by copying its rows. vLLM's loader looks
    for "compressed" and "ModelOpt" in the names of these classes.
    """

    supports_pre_processed_weights = supports_eplb = True
    scale_name = "weight_scale"
    routing: FusedRouting | None = None
    moe_kernel: Any
    moe_quant_config: Any

    def __init__(self, moe: Any, scheme: Scheme, options: Options, report: Report) -> None:
        super().__init__(moe)
        self.scheme, self.path, self.report, self.may_route = scheme, options.path, report, options.fuse_steps
        self.expects_tensors = get_current_vllm_config().load_config.load_format != "dummy"

    def create_weights(
        self,
        layer: Any,
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        params_dtype: torch.dtype,
        **extra_weight_attrs: Any,
    ) -> None:
        # Stock vLLM's methods set these, and model code reads them.
        layer.num_experts, layer.orig_dtype, layer.weight_block_size = num_experts, params_dtype, None
        loader = extra_weight_attrs["weight_loader"]
        self.create_shard(layer, num_experts, hidden_size, intermediate_size_per_partition, loader)
        self.report.expect(layer)

    @abstractmethod
    def create_shard(self, *placement: Any) -> None:
        """Give the layer its `Shard`, made of these arguments, and its parameters."""

    @abstractmethod
    def loaded_weights(self, shard: Any) -> ExpertWeights:
        """What the parameters hold, now that vLLM has filled them."""

    def process_weights_after_loading(self, layer: Any) -> None:
        # vLLM may call this twice for one load, and deletes the mark, by this name, before a reload.
        if not getattr(layer, "_already_called_process_weights_after_loading", False):
            with about(layer.layer_name):
                layout = self._adopt(layer) if is_weights_pre_processed() else self._pack(layer)
                if self.moe_kernel is None:  # a reload keeps it, and with it the buffers of the all-to-all kernels
                    self.moe_quant_config = kernel.describe(layer, layout, self.scale_name)
                    self.moe_kernel = kernel.build(self.moe_quant_config)
                    if self.may_route:
                        self.routing = fused_routing(self.moe_quant_config, self.moe_kernel.fused_experts.fused)
            chosen = select_path(self.scheme, device=layer.w13_weight.device, path=self.path, experts=layout.up.block)
            self.report.add_experts(layer, self.scheme, self.moe_quant_config.packed(), chosen.reason)
            layer._already_called_process_weights_after_loading = True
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
        if self.routing.takes(x, router_logits):
            return self.routing(x, router_logits)
        weights, ids = self.routing.router.select_experts(
            x, router_logits, self.topk_indices_dtype, input_ids=input_ids
        )
        return self.apply(layer, x, weights, ids, None, None)  # only an all-to-all kernel overlaps the shared experts

    def _check_complete(self, shard: Shard, *leaves: str) -> None:
        """vLLM does not notice when a checkpoint lacks an expert."""
        if missing := shard.take_missing(*leaves) if self.expects_tensors else []:
            raise Error(
                f"the {listed(missing)} never reached the layer's loader; "
                "if the checkpoint lacks it, download or convert the model again"
            )
        self.expects_tensors = True  # an update after a dummy start must be whole

    def _pack(self, layer: Any) -> ExpertsLayout:
        weights = self.loaded_weights(layer.fp8linear_shard)
        weights.up.check_finite()
        weights.down.check_finite()
        biases = [getattr(layer, f"{stack}_bias").data if self.moe.has_bias else None for stack in STACKS]
        is_invariant = bool(envs.VLLM_BATCH_INVARIANT)
        with self.report.reencoded.collecting():
            packed = pack_experts(weights, *biases, path=self.path, batch_invariant=is_invariant, rotate=True)
        for stack, projection in zip(STACKS, (packed.up, packed.down), strict=True):
            for leaf, tensor in zip(("weight", self.scale_name, "bias"), projection, strict=True):
                if tensor is not None:
                    self._replace(layer, f"{stack}_{leaf}", tensor)
        if not hasattr(layer, _LAYOUT):
            layer.register_buffer(_LAYOUT, packed.up.codes.new_tensor(list(packed.layout.key.encode())))
        return packed.layout

    def _replace(self, layer: Any, name: str, tensor: Tensor) -> None:
        replace_parameter(layer, name, tensor)

    def _adopt(self, layer: Any) -> ExpertsLayout:
        """Serve tensors that another process has packed, as with `--load-format ipc_cache`."""
        if not hasattr(layer, _LAYOUT):
            raise Error("the cached weights are not ours; start the cache with the same flags")
        return parse_experts_layout(bytes(getattr(layer, _LAYOUT).tolist()).decode())


class CheckpointExperts(ExpertsMethod):
    """For experts that are stored in 8 bits."""

    def __init__(self, moe: Any, storage: Storage, options: Options, report: Report) -> None:
        super().__init__(moe, storage.encoding.scheme, options, report)
        self.storage, self.scale_name = storage, storage.scale_name
        self.weight_dtype = "fp8" if self.scheme == FP8_BLOCK else self.scheme.name  # by which gpt-oss loads Quark's

    def create_shard(self, *placement: Any) -> None:
        StoredShard(*placement).create_parameters(self.storage)

    def loaded_weights(self, shard: StoredShard) -> ExpertWeights:
        self._check_complete(shard, "weight", self.scale_name)
        return shard.stored()


class OnLoadExperts(ExpertsMethod, OnlineMoEMethodBase):
    """For 16-bit experts. vLLM gives a layer memory when its last expert arrives, and we quantize it at once."""

    def __init__(
        self, moe: Any, scheme: Scheme, block: Block, options: Options, report: Report, needs_memory: bool
    ) -> None:
        """A layer `needs_memory` from the start if it is to be offloaded, or if the model fills it itself."""
        super().__init__(moe, scheme, options, report)
        self.block, self.uses_meta_device = block, not needs_memory

    def create_shard(self, *placement: Any) -> None:
        shard = Shard(*placement)
        shard.create_weights(shard.layer.params_dtype, "meta" if self.uses_meta_device else None)
        shard.layer.w13_input_scale = shard.layer.w2_input_scale = None
        if self.uses_meta_device:
            initialize_online_processing(shard.layer)

    def loaded_weights(self, shard: Shard) -> ExpertWeights:
        self._check_complete(shard, "weight")
        return shard.quantized(self.scheme, self.block)

    def _replace(self, layer: Any, name: str, tensor: Tensor) -> None:
        """In a new parameter, which vLLM offloads afresh. The old one's memory would stay as large as it was."""
        param: Any = torch.nn.Parameter(tensor, requires_grad=False)
        if (old := getattr(layer, name, None)) is not None:
            param.weight_loader = old.weight_loader
        setattr(layer, name, param)
