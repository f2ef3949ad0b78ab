"""Which method serves a layer of routed experts: ours, one of vLLM's, or 16-bit arithmetic, which is None here."""

import re
from contextlib import suppress
from typing import Any

import torch

from ....checkpoint.dialects import Encoding
from ....cuda.device import capability_of
from ....paths.selection import is_timed, select_path
from ....quant.schemes import BLOCK_K, CHANNEL, FP8_BLOCK, MXFP8, WHOLE, Block, Scheme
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
from ..inputs import path_for
from ..shard import Storage
from .methods import CheckpointExperts, OnLoadExperts

_PLAIN_LAYERS = ("RoutedExperts", "GptOssRoutedExperts", "TransformersRoutedExperts")
"""The classes that leave running the experts to their method."""

_ROWS_OF_TOKENS = (
    "allgather_reducescatter",
    "deepep_high_throughput",
    "deepep_v2",
    "flashinfer_all2allv",
    "flashinfer_nvlink_one_sided",
    "flashinfer_nvlink_two_sided",
)
"""The all-to-all back ends that can deliver a matrix of 16-bit tokens with global expert ids."""

_FILLED_BY_MODEL = ("gpt_oss", "inkling")
"""Models that copy experts straight into the parameters, which must therefore have memory."""

_NATIVE = Encoding(FP8_BLOCK, "block", (128, 128), "weight_scale_inv")
"""What vLLM's `Fp8MoEMethod` reads, whichever dialect describes it."""

_FOUR_BITS = re.compile("fp4|int4|w4", re.IGNORECASE)


def choose_method(config: Any, layer: Any, prefix: str, parts: list[str], offloads: bool) -> Any:
    """`parts` are the names that the layer's projections may have, and `offloads` says whether the engine does."""
    dialect, names = config.dialect, config.renames.aliases(*parts)
    if config.policy.ignore.picks(*names, prefix) or (dialect is not None and dialect.ignores(*names)):
        return None
    if dialect is None:
        is_left = config.policy.why_left(*(name for name in names if ".0." in name))
        return None if is_left else _on_load_method(config, layer, offloads)

    encoding = dialect.encoding_of(*names)
    if encoding is None:
        return config.stock_method(layer, prefix, parts)
    if config.stores_16_bit_experts:
        return config.report.leave_experts("they are stored so, although the config says 8 bits")
    if config.model_type == "gpt_oss" and encoding.granularity == "block":
        return config.report.leave_experts("vLLM's gpt-oss cannot load them with block scales")
    if _is_mixed(config, layer, prefix):
        return config.report.leave_experts("the config gives one layer's experts several schemes")
    moe = layer.moe_config
    if encoding.granularity == "block" and moe.is_act_and_mul and moe.intermediate_size % encoding.block[0]:
        config.gate_ends_inside_block = True
    return _stored_method(config, layer, prefix, parts, encoding)


def _on_load_method(config: Any, layer: Any, offloads: bool) -> Any:
    scheme, block, path = config.scheme, config.block, config.options.path
    needs_memory = offloads or config.model_type.startswith(_FILLED_BY_MODEL)
    their_fp8 = Fp8PtpcOnlineMoEMethod if block == CHANNEL else Fp8PerBlockOnlineMoEMethod
    theirs = {FP8_BLOCK: their_fp8, MXFP8: Mxfp8OnlineMoEMethod}.get(scheme)
    if needs_memory or type(layer).__name__ not in _PLAIN_LAYERS:
        theirs = None

    method = None
    with suppress(ValueError, NotImplementedError):  # vLLM may have no kernel for this block on this GPU
        method = theirs and theirs(moe=layer.moe_config)
    reason = _why_not_ours(config, layer, scheme) or _why_not_here(config, layer, scheme, block, path, method)
    if not reason:
        return OnLoadExperts(layer.moe_config, scheme, block, config.options, config.report, needs_memory)
    if method is not None:
        return config.report.hand_over_experts(method, reason)
    return config.report.leave_experts(f"{reason}, and vLLM cannot quantize these to {scheme.name}")


def _stored_method(config: Any, layer: Any, prefix: str, parts: list[str], encoding: Encoding) -> Any:
    def their_method(layer: Any) -> Any:
        method = None
        with suppress(Exception):  # vLLM refuses a scheme, a shape or a GPU with an error of any class
            method = config.stock_method(layer, prefix, parts)
            if method is None and encoding == _NATIVE:
                method = Fp8MoEMethod(Fp8Config(True, weight_block_size=[128, 128]), layer)
        return method

    scheme, theirs = encoding.scheme, their_method(layer)
    name = type(theirs).__name__
    # A model may edit its config after we have read it, to leave experts out or to say that they have 4 bits.
    if "Unquantized" in name or _FOUR_BITS.search(name):
        return theirs
    block = (WHOLE, WHOLE) if encoding.granularity == "tensor" else encoding.block
    path = path_for(config, encoding, block)
    reason = _why_not_ours(config, layer, scheme) or _why_not_here(config, layer, scheme, block, path, theirs)
    if not reason:
        storage = Storage(encoding, config.scale_name(encoding), flat_channels=config.dialect.method == "quark")
        options = config.options.model_copy(update={"path": path})
        return CheckpointExperts(layer.moe_config, storage, options, config.report)
    if theirs is None:
        return config.report.leave_experts(f"{reason}, and vLLM has no method for {encoding.describe()}")
    return config.report.hand_over_experts(theirs, reason)


def _why_not_ours(config: Any, layer: Any, scheme: Scheme) -> str:
    """Empty if our kernels have all that the layer needs."""
    moe = layer.moe_config
    parallel = moe.moe_parallel_config
    if config.options.experts == "vllm":
        return 'the option "experts" asks for vLLM\'s kernels'
    if moe.moe_backend != "auto":
        return f"--moe-backend asks for {moe.moe_backend}"
    if moe.is_lora_enabled:
        return "our kernels take no LoRA on experts"
    if parallel.use_passthrough_all2all or (
        parallel.use_all2all_kernels and parallel.all2all_backend not in _ROWS_OF_TOKENS
    ):
        return f"our kernels cannot take tokens from --all2all-backend {parallel.all2all_backend}"
    if config.model_type == "ergo":
        return "the model accepts only vLLM's own kernels for its experts"
    if type(layer).__name__ not in _PLAIN_LAYERS:
        return f"the model runs its experts in a class of its own, {type(layer).__name__}"
    if layer.expert_map_manager.num_fused_shared_experts:
        return "the model puts its shared experts among the routed ones"
    if moe.intermediate_size_per_partition_unpadded != moe.intermediate_size_per_partition:
        return "the model pads its experts"
    hidden = moe.hidden_dim
    if scheme.rotated and hidden % BLOCK_K and maybe_roundup_layer_hidden_size(hidden, moe.in_dtype, parallel) > hidden:
        return f"--all2all-backend {parallel.all2all_backend} pads a rotated block"
    return ""


def _why_not_here(config: Any, layer: Any, scheme: Scheme, block: Block, path: str, theirs: Any) -> str:
    """Empty if our kernels should serve on this GPU. Every rank that shares the layer gets the same answer."""
    device, options, reason = torch.get_default_device(), config.options, ""
    if device.type == "meta":  # where vLLM builds a model whose weights another process holds
        device = torch.device(layer.moe_config.device)
    if capability_of(device) is None:
        return ""
    is_asked_for = options.experts == "fp8linear" or select_path(scheme, device=device, path=options.path).forced
    if theirs is not None and not is_timed(device) and not is_asked_for:
        reason = 'ours have not been timed on this GPU; "experts": "fp8linear" chooses them anyway'
    elif (chosen := select_path(scheme, device=device, path=path, experts=block)).name == "reference":
        # That path reads the routing on the host, so no CUDA graph can hold it.
        reason = f"this GPU has no kernels of ours for {scheme.name} experts ({chosen.reason})"
    return agreed(layer.moe_config, reason)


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


def _is_mixed(config: Any, layer: Any, prefix: str) -> bool:
    """Whether the config stores some of the layer's matrices in another way than the rest."""
    dialect, moe = config.dialect, layer.moe_config
    if len(dialect.encodings) < 2:
        return False
    for family in (("gate_proj", "up_proj", "down_proj"), ("w3", "w1", "w2")):
        names = (
            f"{prefix}.{expert}.{part}"
            for expert in range(moe.num_logical_experts)
            for part in family[not moe.is_act_and_mul :]
        )
        if len({dialect.encoding_of(*config.renames.aliases(name)) for name in names}) > 1:
            return True
    return False
