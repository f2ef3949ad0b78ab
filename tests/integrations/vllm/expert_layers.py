"""One of vLLM's layers of routed experts, as one rank of several, loaded and run without an engine."""

import dataclasses
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import NamedTuple
from unittest import mock

import torch
from vllm.config import set_current_vllm_config
from vllm.model_executor.layers import activation as vllm_activations
from vllm.model_executor.layers.fused_moe import FusedMoEFactory
from vllm.model_executor.layers.fused_moe.config import FusedMoEParallelConfig
from vllm.model_executor.model_loader.reload import record_metadata_for_reloading
from vllm.platforms import current_platform
from vllm.v1.worker import workspace

from fp8linear.integrations.vllm.experts import choice
from fp8linear.ops.packed_experts import unpack_experts
from fp8linear.quant import reference
from fp8linear.quant.activation import Activation
from fp8linear.quant.schemes import CHANNEL, get_scheme

from ...support.experts import assert_layer, random_routing
from ...support.oracle import uneven
from ..engines.checkpoints import FP8
from .harness import OneLayer, dialect_config, fp8_config

PREFIX = "model.layers.0.mlp.experts"
EXPERTS, TOP_K = 4, 2
SILU = Activation()


class Sizes(NamedTuple):
    hidden: int = 256
    inner: int = 128  # of all ranks together
    gated: bool = True

    @property
    def shapes(self):
        gate = {"gate_proj": (self.inner, self.hidden)} if self.gated else {}
        return gate | {"up_proj": (self.inner, self.hidden), "down_proj": (self.hidden, self.inner)}


SMALL = Sizes()


@cache
def plain_experts(sizes=SMALL, seed=0):
    """16-bit matrices by their names in a checkpoint."""
    torch.manual_seed(seed)
    return {
        f"{expert}.{part}": (uneven(n, k, "cpu", torch.float32) * 3 / k**0.5).bfloat16()
        for expert in range(EXPERTS)
        for part, (n, k) in sizes.shapes.items()
    }


def stored_experts(sizes=SMALL, scheme="fp8-block", scale_name="weight_scale_inv", block=None, seed=0):
    """A checkpoint's tensors, and the matrices that they stand for. `block` may be "channel" or "tensor"."""
    tensors, values, scheme = {}, {}, get_scheme(scheme)
    for name, matrix in plain_experts(sizes, seed).items():
        cover = {"channel": CHANNEL, "tensor": tuple(matrix.shape)}.get(block, block)
        weight = reference.quantize(matrix, scheme, cover or scheme.block)
        scales = weight.scales.reshape(()) if block == "tensor" else weight.scales
        tensors |= {f"{name}.weight": weight.codes, f"{name}.{scale_name}": scales}
        values[name] = weight.dequantize(torch.float64)
    return tensors, values


F = torch.nn.functional


def natively(kind, *numbers, interleaved=False):
    """vLLM's own definition of a gated activation, as a function of the gate and the up projection."""

    def function(gate, up):
        with set_current_vllm_config(fp8_config()):
            native = getattr(vllm_activations, kind)(*numbers).forward_native
        return native(torch.stack([gate, up], -1).flatten(-2) if interleaved else torch.cat([gate, up], -1))

    return function


ACTIVATIONS = {  # the layer's settings, and what it must compute
    "silu": ({}, lambda gate, up: F.silu(gate) * up),
    "silu, clamped": ({"swiglu_limit": 0.5}, natively("SiluAndMulWithClamp", 0.5)),
    "gelu": ({}, lambda gate, up: F.gelu(gate) * up),
    "gelu_tanh": ({}, lambda gate, up: F.gelu(gate, approximate="tanh") * up),
    "relu2": ({}, lambda gate, up: gate.relu().square() * up),
    "swigluoai": ({}, natively("SwigluOAIAndMul", interleaved=True)),
    "swigluoai_uninterleave": (
        {"swiglu_limit": 0.5, "swiglu_alpha": 1.7, "swiglu_beta": 1.0},
        natively("SiluAndMulWithClamp", 0.5, 1.7, 1.0),
    ),
    "situ": ({"activation_situ_beta": 0.5, "activation_situ_linear_beta": 2.0}, natively("SituAndMul", 0.5, 2.0)),
    "swiglustep": ({"swiglu_limit": 0.5}, natively("SwigluStepAndMul", 0.5)),
    "silu_no_mul": ({}, lambda gate, _: F.silu(gate)),
    "gelu_no_mul": ({}, lambda gate, _: F.gelu(gate)),
    "gelu_tanh_no_mul": ({}, lambda gate, _: F.gelu(gate, approximate="tanh")),
    "relu2_no_mul": ({}, lambda gate, _: gate.relu().square()),
}


def random_biases(sizes, device="cpu"):
    """As a checkpoint's tensors, and stacked for each projection."""
    tensors = {f"{name}.bias": torch.randn(len(matrix)).bfloat16() for name, matrix in plain_experts(sizes).items()}
    *first, second = (torch.stack([tensors[f"{e}.{part}.bias"] for e in range(EXPERTS)]) for part in sizes.shapes)
    return tensors, (torch.cat(first, 1).to(device), second.to(device))


def as_checkpoint(matrices):
    return {f"{name}.weight": matrix for name, matrix in matrices.items()}


def tensor_parallel(rank, size):
    return {"tp_rank": rank, "tp_size": size}


def expert_parallel(rank, size):
    return {"ep_rank": rank, "ep_size": size, "use_ep": True}


@contextmanager
def experts_workspace(device="cpu"):
    """What an engine's worker sets up for modular kernels."""
    workspace.init_workspace_manager(torch.device(device))
    try:
        yield
    finally:
        workspace.reset_workspace_manager()


class OneExperts(torch.nn.Module):
    """`parallel` overrides fields of vLLM's `FusedMoEParallelConfig`. The layer must not communicate."""

    def __init__(self, sizes=SMALL, config=None, device="cpu", parallel=None, **settings):
        super().__init__()
        self.sizes, self.config, self.device = sizes, config or dialect_config(FP8), torch.device(device)
        self.quant_config = self.config.quant_config
        self.config.compilation_config.static_forward_context.clear()
        place = dataclasses.replace(FusedMoEParallelConfig.make_no_parallel(), **parallel or {})
        if not sizes.gated:
            settings["ckpt_names"] = ("up_proj", "down_proj", None)
        settings = {"top_k": TOP_K, "params_dtype": self.config.model_config.dtype, "prefix": PREFIX} | settings
        with ExitStack() as stack:
            stack.enter_context(mock.patch.object(FusedMoEParallelConfig, "make", return_value=place))
            stack.enter_context(mock.patch.object(choice, "get_ep_group", choice.get_tp_group))  # this rank alone
            if not sizes.gated:  # vLLM refuses these layers without a GPU
                stack.enter_context(mock.patch.object(type(current_platform), "is_xpu", return_value=True))
            stack.enter_context(set_current_vllm_config(self.config))
            stack.enter_context(self.device)
            self.runner = FusedMoEFactory(
                EXPERTS,
                hidden_size=sizes.hidden,
                intermediate_size=sizes.inner,
                quant_config=self.quant_config,
                **settings,
            )
            record_metadata_for_reloading(self)

    @property
    def layer(self):
        return self.runner.routed_experts

    @property
    def packed(self):
        return self.layer.quant_method.moe_quant_config.packed()

    def load_weights(self, weights):
        return {f"runner.{name}" for name in self.runner.load_weights(weights)}

    load = OneLayer.load

    def forward(self, x, ids, weights):
        return self.layer.quant_method.apply(self.layer, x, weights, ids, None, None)

    def inputs(self, m=9):
        x = torch.randn(m, self.sizes.hidden, device=self.device).to(self.layer.params_dtype)
        return x, *random_routing(m, EXPERTS, self.layer.top_k, self.device)

    def assert_holds(self, values):
        """The rank has exactly its share of these matrices."""
        moe, held = self.layer.moe_config, unpack_experts(self.packed).to("cpu")
        size = moe.intermediate_size_per_partition
        mine = slice(moe.tp_rank * size, (moe.tp_rank + 1) * size)
        local = {expert: self.layer._map_global_expert_id_to_local_expert_id(expert) for expert in range(EXPERTS)}
        assert sorted(place for place in local.values() if place >= 0) == list(range(len(held.up)))
        for expert, place in local.items():
            if place >= 0:
                *first, second = (values[f"{expert}.{part}"] for part in self.sizes.shapes)
                assert torch.equal(held.up.expert(place).dequantize(torch.float64), torch.cat([w[mine] for w in first]))
                assert torch.equal(held.down.expert(place).dequantize(torch.float64), second[:, mine])

    def assert_runs(self, activation=SILU, biases=(None, None), m=9):
        """The modular kernel gives what the weights that the rank holds should give."""
        x, ids, weights = self.inputs(m)
        local = ids if self.layer.expert_map is None else self.layer.expert_map[ids]
        assert_layer(self(x, ids, weights), x, local, weights, self.packed, activation, biases)
