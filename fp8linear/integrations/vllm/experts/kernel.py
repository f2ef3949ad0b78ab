"""Our half of vLLM's modular kernel.

vLLM chooses the other half, which sends tokens to the ranks that hold their experts and brings the results back. We ask
it for 16-bit tokens, since our kernels quantize their own, and hand it each token's weighted sum.
"""

import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ....ops.moe import run_experts
from ....ops.packed_experts import PackedExperts, prepare_experts
from ....quant.activation import FUNCTIONS, Activation
from ....serving.experts import ServedExperts
from ..engine import (
    ApplyMoEActivationConfig,
    FusedMoEActivationFormat,
    FusedMoEConfig,
    FusedMoEExpertsModular,
    FusedMoEQuantConfig,
    FusedMoEQuantDesc,
    MoEActivation,
    TopKWeightAndReduceNoOP,
    make_moe_kernel,
)


@dataclass
class Packing(FusedMoEQuantConfig):
    """Leads the kernel to its weights."""

    served: Any = field(default=None, repr=False)
    layout: Any = None

    @property
    def layer(self) -> Any:
        return self.served.layer

    def packed(self) -> PackedExperts:
        return self.served.packed()


def describe(served: ServedExperts) -> Packing:
    layer, layout = served.layer, served.packed().layout
    tokens, weights = FusedMoEQuantDesc(), FusedMoEQuantDesc(layout.scheme.code_dtype)
    numbers = {"gemm1_clamp_limit": layer.swiglu_limit, "gemm1_alpha": layer.swiglu_alpha}
    numbers["gemm1_beta"] = layer.swiglu_beta
    return Packing(tokens, tokens, weights, weights, **numbers, served=served, layout=layout)


def build(packing: Packing) -> Any:
    """The whole modular kernel, with all that it will launch already compiled."""
    layer = packing.layer
    moe = layer.moe_config
    kernel = make_moe_kernel(
        packing, moe, GroupedExperts, layer._expert_routing_tables(), {"input_dtype": moe.in_dtype}
    )
    known_ids = None if layer._expert_map is None else len(layer._expert_map)
    prepare_experts(packing.packed(), moe.in_dtype, moe.experts_per_token, kernel.fused_experts.fused, known_ids)
    return kernel


def fused_activation(kind: MoEActivation, numbers: ApplyMoEActivationConfig) -> Activation | None:
    """The same function as vLLM's `apply_moe_activation`, if our kernels can apply it."""
    limit = numbers.clamp_limit or math.inf
    if kind == MoEActivation.SILU:
        return Activation("silu", limit)
    if kind == MoEActivation.SWIGLUOAI:  # for which vLLM ignores the model's numbers
        return Activation("silu", limit=7.0, alpha=1.702, beta=1.0)
    if kind == MoEActivation.SWIGLUOAI_UNINTERLEAVE:
        return Activation("silu", limit, numbers.alpha, numbers.beta)
    function = kind.value.removesuffix("_no_mul")
    return Activation(function) if function in FUNCTIONS else None


def _always(*_: Any) -> bool:
    return True


class GroupedExperts(FusedMoEExpertsModular):
    """Elastic expert parallelism builds a new one from these two arguments, so it may take no others."""

    expects_unquantized_inputs = True

    # vLLM asks these only of the classes that it chooses among. choice.py has our limits.
    _supports_current_device = _supports_no_act_and_mul = _supports_quant_scheme = staticmethod(_always)
    _supports_activation = _supports_parallel_config = _supports_batch_invariance = staticmethod(_always)
    _supports_expert_bias = staticmethod(_always)

    def __init__(self, moe_config: FusedMoEConfig, quant_config: Packing) -> None:
        super().__init__(moe_config, quant_config)
        self.fused = fused_activation(moe_config.activation, self.activation_config)
        self._fused_key = self.fused and self.fused.key

    @staticmethod
    def activation_format() -> Any:
        """A padding row has ids of -1, and so is never read."""
        return FusedMoEActivationFormat.PaddedStandard

    def finalize_weight_and_reduce_impl(self) -> Any:
        return TopKWeightAndReduceNoOP()

    def moe_problem_size(self, a1: Tensor, w1: Tensor, w2: Tensor, topk_ids: Tensor) -> tuple[int, int, int, int, int]:
        layout = self.quant_config.layout
        return layout.experts, len(a1), layout.up.n, layout.hidden, topk_ids.shape[1]

    def workspace_shapes(self, m: int, n: int, k: int, *_: Any) -> tuple[tuple[int, ...], ...]:
        """Only the output. The kernels take their scratch from PyTorch's allocator, which vLLM's profiling sees."""
        return (0,), (0,), (m, k)

    def apply(
        self,
        output: Tensor,
        hidden_states: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        activation: MoEActivation,
        expert_map: Tensor | None,
        apply_router_weight_on_input: bool,
        **_: Any,
    ) -> None:
        up, down, layout = self.quant_config.packed()
        if apply_router_weight_on_input:  # which vLLM has done already
            topk_weights = torch.ones_like(topk_weights)
        if self._fused_key:
            run_experts(
                hidden_states, topk_ids, topk_weights, expert_map, up, down, layout.key, self._fused_key, output
            )
            return
        project = torch.ops.fp8linear.expert_linear
        values = project(hidden_states, topk_ids, None, expert_map, *up, layout.key, "up")
        inner = values.new_empty((*topk_ids.shape, layout.inner))
        self.activation(activation, inner.flatten(0, 1), values.flatten(0, 1).contiguous())
        del values
        output.copy_(project(inner, topk_ids, topk_weights, expert_map, *down, layout.key, "down"))
