"""Routed experts on our grouped GEMMs. SGLang's router marks other ranks' experts with -1."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ...errors import about
from ...kernels.moe.problem import Logits
from ...kernels.moe.router import Router
from ...ops.moe import run_experts
from ...ops.packed_experts import PackedExperts, prepare_experts
from ...ops.router import bind, can_route, run_from_logits
from ...quant.activation import Activation
from ...serving.decision import OnLoad, Stored
from ...serving.shard import ExpertsShard, Span
from ...serving.staging import StagedExperts
from . import engine
from .engine import FusedMoE, FusedMoEMethodBase, StandardCombineInput, TopKOutputFormat

_SWIGLU = Activation("silu")
_SETTINGS_OF_STOCK = ("enable_eplb", "enable_paged_experts", "kt_weight_path", "enable_fused_moe_sum_all_reduce")


def what_we_lack(layer: Any, stock_method: Any) -> str:
    """Empty if our kernels have all that the layer needs."""
    moe, backend, lora = layer.moe_runner_config, engine.get_moe_a2a_backend(), engine.get_lora()
    if not backend.is_none():
        return f"our kernels cannot take tokens from --moe-a2a-backend {backend.value}"
    if lora.enable_lora or lora.lora_paths:
        return "our kernels take no LoRA on experts"
    for setting in _SETTINGS_OF_STOCK:
        if getattr(engine.get_exec().moe, setting):
            return f"--{setting.replace('_', '-')} needs SGLang's layout"
    if getattr(stock_method, "is_fp4_expert", False):
        return "the model holds them in 4 bits"
    if type(layer) is not FusedMoE or layer.with_bias or layer.use_presharded_weights or moe.no_combine:
        return "the model loads or combines its experts in a way of its own"
    clamps = moe.gemm1_alpha, moe.gemm1_clamp_limit, moe.swiglu_limit
    if moe.activation != "silu" or not moe.is_gated or any(clamps) or moe.apply_router_weight_on_input:
        return "they are not plain SwiGLU"
    return ""


class ExpertsMethod(FusedMoEMethodBase):
    packed: PackedExperts | None = None  # once the layer has loaded. Its tensors never move.
    router: Router | None = None  # if our kernels choose the experts themselves

    def __init__(self, config: Any, source: Stored | OnLoad) -> None:
        self.source, self.terms, self.report = source, config.terms, config.rules.report
        self.waits_for_memory = config.rules.dialect is None and not config.is_dummy

    def create_weights(
        self,
        layer: Any,
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        params_dtype: torch.dtype,
        **extra_weight_attrs: Any,
    ) -> None:
        size, ranks = intermediate_size_per_partition, layer.moe_tp_size
        inner = Span(layer.moe_tp_rank * size, size, ranks * size)
        shard = ExpertsShard(num_experts, hidden_size, hidden_size, inner, 2, False, False, ranks)
        self.served = ExpertsWeight(layer, layer.layer_name, self.source, self.terms, shard, params_dtype)
        self.served.declare("meta" if self.waits_for_memory else None)

    def create_moe_runner(self, layer: Any, moe_runner_config: Any) -> None:
        """Without a runner, we get ordinary top-k with this rank's ids. Off CUDA, models scale the sum themselves."""
        self.top_k = moe_runner_config.top_k
        self.factor = (moe_runner_config.routed_scaling_factor or 1) if engine.is_cuda() else 1

    def process_weights_after_loading(self, layer: Any) -> None:
        self.served.finish()
        if self.packed is None:
            up, down, layout = self.served.packed()
            up, down = (each._replace(codes=each.codes.data, scales=each.scales.data) for each in (up, down))
            self.packed = PackedExperts(up, down, layout)
            if self.top_k:
                with about(layer.layer_name):
                    prepare_experts(self.packed, self.served.dtype, self.top_k, _SWIGLU)
        self.report.log_if_complete()

    def apply(self, layer: Any, dispatch_output: Any) -> Any:
        """It leaves its input as it is, which shared experts may be reading on a second stream."""
        if self.served.refusal or self.packed is None:
            self.served.check()
        assert self.packed is not None
        x, routing, (up, down, _) = dispatch_output.hidden_states, dispatch_output.topk_output, self.packed
        if self.router is not None and routing.format == TopKOutputFormat.BYPASSED:
            if self._routes(routing):
                logits = Logits(routing.raw_router_logits, None, None, None)
                return StandardCombineInput(run_from_logits(x, logits, self.top_k, self.router, self.packed, "silu"))
            routing = routing.to_standard()
        weights = routing.topk_weights if self.factor == 1 else routing.topk_weights * self.factor
        if torch.compiler.is_compiling():
            out = torch.ops.fp8linear.experts(x, routing.topk_ids, weights, None, *up, *down, self.served.key, "silu")
        else:
            out = run_experts(x, routing.topk_ids, weights, None, up, down, self.served.key, "silu")
        return StandardCombineInput(out)

    def accept_logits(self, router: Router) -> bool:
        """Compile for choosing the experts by this rule. False if the path cannot."""
        assert self.packed is not None
        layer = bind(self.packed, self.served.dtype, self.top_k, self.packed.layout.experts, "silu", router)
        self.router = router if can_route(layer, self.packed, corrects=False) else None
        return self.router is not None

    def _routes(self, routing: Any) -> bool:
        """Only SGLang's own top-k masks padding, and follows experts that have moved."""
        return (
            not torch.compiler.is_compiling()
            and routing.num_token_non_padded is None
            and routing.expert_location_dispatch_info is None
            and routing.raw_router_logits.dtype == self.served.dtype
        )


class ExpertsWeight(StagedExperts):
    def _register(self, name: str, data: Tensor) -> Any:
        param: Any = nn.Parameter(self.placeholder(name, data) if data.is_meta else data, requires_grad=False)
        param.weight_loader = partial(self._load_copies, name)
        self.layer.register_parameter(name, param)
        return param

    def _load_copies(
        self, name: str, param: Tensor, loaded_weight: Tensor, weight_name: str, shard_id: str, expert_id: int
    ) -> None:
        """A rank may hold an expert several times, or not at all."""

        def copy(local: int, tensor: Tensor) -> bool:
            self.layer._weight_loader_impl(param, tensor, name, shard_id, local)
            return True

        with about(f"{weight_name} (expert {expert_id}, {shard_id})"):
            for local in self.layer._weight_loader_expert_ids(param, expert_id):
                self.load(name, param, loaded_weight, shard_id, local, partial(copy, local))
