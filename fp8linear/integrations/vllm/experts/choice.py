"""Which method serves a layer of routed experts: ours, one of vLLM's, or 16-bit arithmetic, which is None here."""

import re
from contextlib import suppress
from typing import Any

import torch

from ....checkpoint.dialects import Encoding
from ....cuda.device import capability_of
from ....quant.schemes import BLOCK_K, CHANNEL, FP8_BLOCK, MXFP8
from ....serving.decision import OnLoad, Stock, Stored
from ..engine import (
    Fp8Config,
    Fp8MoEMethod,
    Fp8PerBlockOnlineMoEMethod,
    Fp8PtpcOnlineMoEMethod,
    Mxfp8OnlineMoEMethod,
    get_current_vllm_config,
    get_ep_group,
    get_tp_group,
    maybe_roundup_layer_hidden_size,
)
from ..quirks import PLAIN_EXPERTS
from ..stock import REFUSALS
from .methods import ExpertsMethod, OnLoadExperts

_ROWS_OF_TOKENS = (
    "allgather_reducescatter",
    "deepep_high_throughput",
    "deepep_v2",
    "flashinfer_all2allv",
    "flashinfer_nvlink_one_sided",
    "flashinfer_nvlink_two_sided",
)
"""The all-to-all back ends that can deliver a matrix of 16-bit tokens with global expert ids."""

_NATIVE = Encoding(FP8_BLOCK, "block", (128, 128), "weight_scale_inv")
"""What vLLM's `Fp8MoEMethod` reads, whichever dialect describes it."""

_FOUR_BITS = re.compile("fp4|int4|w4", re.IGNORECASE)


def choose_method(config: Any, layer: Any, prefix: str, parts: list[str], offloads: bool) -> Any:
    """`parts` are the names that the layer's projections may have, and `offloads` says whether the engine does."""
    rules, moe = config.rules, layer.moe_config
    found = rules.experts(prefix, rules.renames.aliases(*parts), moe.num_logical_experts, moe.is_act_and_mul)
    if found is None:
        return None
    if isinstance(found, Stock):
        method = config.stock_method(layer, prefix, parts)
        if method is not None and "Unquantized" not in type(method).__name__:
            rules.report.hand_over_experts(method, "the config gives them no scheme that we read")
        return method
    if isinstance(found, OnLoad):
        return _on_load_method(config, layer, found, offloads)
    if config.stores_16_bit_experts:
        return rules.report.leave_experts("they are stored so, although the config says 8 bits")
    if found.granularity == "block":
        if config.quirks.drops_experts_block_scales:
            return rules.report.leave_experts("vLLM's code for this model cannot load them with block scales")
        config.gate_ends_inside_block |= bool(moe.is_act_and_mul and moe.intermediate_size % found.block[0])
    return _stored_method(config, layer, prefix, parts, found)


def _on_load_method(config: Any, layer: Any, source: OnLoad, offloads: bool) -> Any:
    needs_memory = offloads or config.quirks.fills_experts_itself
    their_fp8 = Fp8PtpcOnlineMoEMethod if source.block == CHANNEL else Fp8PerBlockOnlineMoEMethod
    kind, theirs = {FP8_BLOCK: their_fp8, MXFP8: Mxfp8OnlineMoEMethod}.get(source.scheme), None
    if kind is not None and not needs_memory and type(layer).__name__ in PLAIN_EXPERTS:
        with suppress(*REFUSALS):
            theirs = kind(moe=layer.moe_config)
    if _is_ours(config, layer, source, theirs, f"cannot quantize these to {source.scheme.name}"):
        return OnLoadExperts(layer.moe_config, source, config.rules, needs_memory)
    return theirs


def _stored_method(config: Any, layer: Any, prefix: str, parts: list[str], encoding: Encoding) -> Any:
    theirs = config.ask_stock(layer, prefix, parts).method
    if theirs is None and encoding == _NATIVE:
        with suppress(*REFUSALS):
            theirs = Fp8MoEMethod(Fp8Config(True, weight_block_size=[128, 128]), layer)
    # A model may edit its config after we have read it, to leave experts out or to say that they have 4 bits.
    if "Unquantized" in (name := type(theirs).__name__):
        return theirs
    if _FOUR_BITS.search(name):
        config.rules.report.hand_over_experts(theirs, "the model holds them in 4 bits")
        return theirs
    source = config.rules.stored(encoding, config.scale_name(encoding))
    source = source._replace(flat_channels=config.dialect.method == "quark")
    if _is_ours(config, layer, source, theirs, f"has no method for {encoding.describe()}"):
        return ExpertsMethod(layer.moe_config, source, config.rules)
    return theirs


def _is_ours(config: Any, layer: Any, source: Stored | OnLoad, theirs: Any, lack: str) -> bool:
    """If not, the report has said why. `lack` is what to say of vLLM if it has no method either."""
    rules, moe, device = config.rules, layer.moe_config, torch.get_default_device()
    if device.type == "meta":  # where vLLM builds a model whose weights another process holds
        device = torch.device(moe.device)
    request = _request_for_vllm(config, moe)
    reason = request or _lack(config, layer, source)
    if not reason and capability_of(device) is not None:
        reason = agreed(moe, rules.objection_to_experts(source, device, theirs is not None))
    if reason and theirs is None:
        rules.report.leave_experts(f"{reason}, and vLLM {lack}")
    elif reason:
        rules.report.hand_over_experts(theirs, reason, is_asked_for=bool(request))
    return not reason


def _request_for_vllm(config: Any, moe: Any) -> str:
    if config.rules.options.experts == "vllm":
        return 'the option "experts" asks for vLLM\'s kernels'
    return "" if moe.moe_backend == "auto" else f"--moe-backend asks for {moe.moe_backend}"


def _lack(config: Any, layer: Any, source: Stored | OnLoad) -> str:
    """Empty if our kernels have all that the layer needs."""
    moe = layer.moe_config
    parallel = moe.moe_parallel_config
    if moe.is_lora_enabled:
        return "our kernels take no LoRA on experts"
    if parallel.use_passthrough_all2all or (
        parallel.use_all2all_kernels and parallel.all2all_backend not in _ROWS_OF_TOKENS
    ):
        return f"our kernels cannot take tokens from --all2all-backend {parallel.all2all_backend}"
    if config.quirks.hooks_into_experts_kernels:
        return "the model accepts only vLLM's own kernels for its experts"
    if type(layer).__name__ not in PLAIN_EXPERTS:
        return f"the model runs its experts in a class of its own, {type(layer).__name__}"
    if getattr(moe, "require_partial_expert_execution", False):  # new in vLLM 0.36
        return "the model replaces some of its experts by constants"
    if layer.expert_map_manager.num_fused_shared_experts:
        return "the model puts its shared experts among the routed ones"
    if moe.intermediate_size_per_partition_unpadded != moe.intermediate_size_per_partition:
        return "the model pads its experts"
    hidden, scheme = moe.hidden_dim, source.scheme if isinstance(source, OnLoad) else source.encoding.scheme
    if scheme.rotated and hidden % BLOCK_K and maybe_roundup_layer_hidden_size(hidden, moe.in_dtype, parallel) > hidden:
        return f"--all2all-backend {parallel.all2all_backend} pads a rotated block"
    return ""


def agreed(moe: Any, own: str) -> str:
    """The first objection of any rank. Ranks exchange tokens and experts, so they must hold both alike."""
    ranks = moe.tp_size * moe.ep_size
    if ranks == 1 or get_current_vllm_config().parallel_config.enable_elastic_ep:  # a later rank could not ask
        return own
    group = get_tp_group() if get_tp_group().world_size == ranks else get_ep_group()
    answers = [""] * group.world_size
    with torch.device("cpu"):
        torch.distributed.all_gather_object(answers, own, group.cpu_group)
    return next(filter(None, answers), "")
