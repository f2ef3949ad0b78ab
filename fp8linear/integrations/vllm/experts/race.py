"""Whether our kernels should serve a layer on this GPU: they must be right, and faster than what would serve instead.

The rival runs in a layer of its own, on one GPU and with random weights, because the choice must be made before the
real layer has any parameters.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from vllm.config import LoadConfig, get_current_vllm_config
from vllm.distributed import get_ep_group, get_tp_group
from vllm.model_executor.layers.fused_moe import FusedMoEFactory
from vllm.model_executor.model_loader import DummyModelLoader
from vllm.v1.worker import workspace

from ....cuda.device import capability_of
from ....ops.expert_race import ExpertsShape, Rival, race_experts
from ....paths import select_path
from ....quant.experts import ExpertWeights
from ....quant.schemes import Block, Scheme, ceil_div
from ..identity import vllm_version
from ..stock import NoReader

MethodFor = Callable[[Any], Any]
"""Makes a method for a layer. None stands for vLLM's 16-bit one."""

_PREFIX = "fp8linear.rival.experts"


def objection(moe: Any, scheme: Scheme, block: Block, path: str, rival: tuple[str, MethodFor] | None) -> str:
    """Why our kernels should not serve the layer, or nothing. Every rank that shares it gets the same answer."""
    device = torch.get_default_device()
    if device.type == "meta":  # where vLLM builds a model whose weights another process holds
        device = torch.device(moe.device)
    if capability_of(device) is None:
        return ""
    chosen = select_path(scheme, device=device, path=path, experts=block)
    if chosen.name == "reference":  # which reads the routing on the host, so that no CUDA graph can hold it
        return _agreed(moe, f"this GPU has no kernels of ours for {scheme.name} experts ({chosen.reason})")
    # A rank that joins a running engine could not learn the others' verdict.
    if rival is None or get_current_vllm_config().parallel_config.enable_elastic_ep:
        return _agreed(moe, "")
    name, method_for = rival
    own_slots = ceil_div(moe.experts_per_token * moe.num_local_experts, moe.num_experts)
    sizes = moe.hidden_dim, moe.intermediate_size_per_partition
    shape = ExpertsShape(moe.num_local_experts, own_slots, *sizes, moe.is_act_and_mul)
    contestant = Rival(f"vLLM {vllm_version()}'s {name}", partial(_build, method_for, shape))
    with _own_workspace(device):
        verdict = race_experts(scheme, shape, device, contestant, path=path)
    if verdict is None or verdict.outcome != "slower":
        return _agreed(moe, "")
    return _agreed(moe, f"our kernels are slower on this GPU: {verdict.detail}")


def _agreed(moe: Any, own: str) -> str:
    """The first objection of any rank. Ranks exchange tokens and experts, so they must hold both alike."""
    ranks = moe.tp_size * moe.ep_size
    if ranks == 1 or get_current_vllm_config().parallel_config.enable_elastic_ep:
        return own
    group = get_tp_group() if get_tp_group().world_size == ranks else get_ep_group()
    answers = [""] * group.world_size
    with torch.device("cpu"):
        torch.distributed.all_gather_object(answers, own, group.cpu_group)
    return next(filter(None, answers), "")


@contextmanager
def _own_workspace(device: torch.device) -> Iterator[None]:
    """The engine's workspace never shrinks, so it would keep the rival's scratch for good."""
    engines, workspace._manager = workspace._manager, workspace.WorkspaceManager(device)
    try:
        yield
    finally:
        workspace._manager = engines


class _Fixed(NoReader):
    """A config that gives a layer the method that it is told to."""

    def __init__(self, method_for: MethodFor) -> None:
        super().__init__(is_quantized=True)
        self._method_for = method_for

    def get_quant_method(self, layer: Any, prefix: str) -> Any:
        return self._method_for(layer)


def _build(method_for: MethodFor, shape: ExpertsShape, weights: ExpertWeights) -> Callable[..., object]:
    count, device = len(weights.up), weights.up.codes.device
    engine = get_current_vllm_config()
    with device:
        runner = FusedMoEFactory(
            count,
            min(shape.top_k, count),
            weights.down.grid.n,
            weights.down.grid.k,
            params_dtype=engine.model_config.dtype,
            quant_config=_Fixed(method_for),
            prefix=_PREFIX,
            tp_size=1,
            dp_size=1,
            pcp_size=1,
            activation="silu" if shape.gated else "relu2_no_mul",
            ckpt_names=("w1", "w2", "w3" if shape.gated else None),
        )
        del engine.compilation_config.static_forward_context[_PREFIX]
        engine.compilation_config.static_all_moe_layers.remove(_PREFIX)
        layer = runner.routed_experts
        DummyModelLoader(LoadConfig(load_format="dummy")).load_weights(layer, engine.model_config)
        layer.quant_method.process_weights_after_loading(layer)
        layer._ensure_moe_quant_config_init()
    logits: dict[tuple[int, int], Tensor] = {}  # by the address of the ids that they lead to

    def call(x: Tensor, ids: Tensor, shares: Tensor) -> object:
        x = x.to(layer.params_dtype)
        if not layer.quant_method.is_monolithic:
            return layer.forward_modular(x, shares, ids)
        if (key := (ids.data_ptr(), len(ids))) not in logits:  # such a kernel does its own top-k
            logits[key] = x.new_zeros((len(x), count)).scatter_(1, ids.long(), 1)
        return layer.forward_monolithic(x, logits[key])

    return call
