"""Which method a layer gets: the core's decision, within vLLM's limits. `config` is always a `PluginConfig`."""

import sys
from typing import Any

from ...serving.decision import OnLoad, Stock, Stored
from ...serving.naming import parts_of, parts_of_experts
from . import experts, fusion
from .engine import (
    LinearBase,
    ParallelLMHead,
    QKVParallelLinear,
    RoutedExperts,
    UnquantizedLinearMethod,
    get_current_vllm_config,
)
from .head import head_method
from .methods import OnLoadMethod, PackedMethod

_SAVED_AFTER_LOADING = ("sharded_state", "runai_streamer_sharded", "tensorizer")


def choose_method(config: Any, layer: Any, prefix: str) -> Any:
    report, is_linear, is_experts = config.rules.report, isinstance(layer, LinearBase), isinstance(layer, RoutedExperts)
    parts = parts_of_experts(prefix) if is_experts else parts_of(prefix, config.packed_modules_mapping)
    names = config.rules.note(prefix, *parts)

    is_head = isinstance(layer, ParallelLMHead)
    reason, is_asked_for = _why_displaced(config, layer, prefix) if is_linear or is_experts or is_head else ("", False)
    if is_head and not reason and (method := head_method(config, prefix, names)):
        return method
    if is_linear and not reason:
        return _linear_method(config, layer, prefix, parts)
    if is_experts and not reason:
        method = experts.choose_method(config, layer, prefix, parts, _offloads())
    else:  # never wrapped, since vLLM's loaders look at the method's class
        method = config.stock_method(layer, prefix, parts) or (UnquantizedLinearMethod() if is_linear else None)
        if is_experts:
            report.hand_over_experts(method, reason, is_asked_for)
    what = "experts" if is_experts else "KV-cache scales" if "KVCache" in type(method).__name__ else prefix
    if is_linear:
        report.hand_over_linear(method, reason, is_asked_for)
    elif not isinstance(method, experts.ExpertsMethod):
        report.hand_over(what, method)
    return method


def _linear_method(config: Any, layer: Any, prefix: str, parts: list[str]) -> Any:
    rules = config.rules
    source = rules.linear(prefix, parts, lambda: config.ask_stock(layer, prefix, parts), config.scale_name)
    if isinstance(source, Stock):
        return source.method
    vars(layer).pop("scheme", None)  # compressed-tensors' and Quark's, for a method that the layer will not have
    if isinstance(source, Stored) and _reorders_across_blocks(config, layer, source):
        rules.report.leave_linear("vLLM reorders the rows of this model's Q and K across the blocks of their scales")
        source = None
    if source is None:
        return UnquantizedLinearMethod()
    fusion.install(get_current_vllm_config())  # if our loader has not
    fuse_input = any(rules.fuse_inputs.picks(*rules.renames.aliases(prefix, part)) for part in parts)
    if isinstance(source, OnLoad):
        return (PackedMethod if _offloads() else OnLoadMethod)(source, rules.report, parts, fuse_input)
    source = source._replace(flat_channels=rules.dialect.method in ("modelopt", "quark"))
    return PackedMethod(source, rules.report, parts, fuse_input)


def _reorders_across_blocks(config: Any, layer: Any, source: Stored) -> bool:
    height = source.encoding.block[0]
    is_reordered = config.quirks.permutes_rows_by_name and isinstance(layer, QKVParallelLinear)
    return is_reordered and height > 1 and height % layer.head_size != 0


def _why_displaced(config: Any, layer: Any, prefix: str) -> tuple[str, bool]:
    """Why the engine's settings give this layer to vLLM, if they do, and whether they name it for that purpose."""
    engine = get_current_vllm_config()
    if (load_format := engine.load_config.load_format) in _SAVED_AFTER_LOADING:
        return f"--load-format {load_format} holds weights as vLLM's own methods arrange them", False
    overlay = config.online_quantization_config
    if overlay is not None and overlay.resolve_quant_method_cls(type(layer), prefix) is not None:
        return "--quantization-config names them", True
    if _has_specialized_decode(engine, config.quirks.own_decode):
        return "the model's specialized decode reads their weights itself", False
    return "", False


def _has_specialized_decode(engine: Any, own_decode: str) -> bool:
    if own_decode in sys.modules:
        return sys.modules[own_decode].specialized_decode_config(engine) is not None
    extra = engine.additional_config if isinstance(engine.additional_config, dict) else {}
    return extra.get("decode_backend") == "latency_specialized" or getattr(engine.kernel_config, "monokernel", False)


def _offloads() -> bool:
    offload = get_current_vllm_config().offload_config
    return offload.uva.cpu_offload_gb > 0 or offload.prefetch.offload_group_size > 0
