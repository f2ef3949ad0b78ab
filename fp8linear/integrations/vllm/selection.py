"""Which method serves a layer: one of ours, one of vLLM's, or plain 16-bit arithmetic.

`config` is always a `PluginConfig`. For a quantized checkpoint both vLLM's reader and ours are asked, and a layer is
built in 8 bits only if neither leaves it out. A wrong guess costs speed and no accuracy, because a layer that is built
in 16 bits is dequantized as it loads, and one of ours that receives 16-bit weights keeps them.
"""

import sys
from typing import Any

from ...errors import Error
from ...quant.schemes import CHANNEL
from . import experts, fusion, inputs
from .engine import LinearBase, ParallelLMHead, RoutedExperts, UnquantizedLinearMethod, get_current_vllm_config
from .head import head_method
from .identity import DROP_FLAG
from .methods import CheckpointMethod, OffloadedMethod, OnLoadMethod, Serving
from .naming import parts_of
from .shard import Storage

_SAVED_AFTER_LOADING = ("sharded_state", "runai_streamer_sharded", "tensorizer")
_GLM_DECODE = "vllm.models.glm5next.nvidia.specialized_decode.runtime"
_EXPERT_PARTS = ("gate_proj", "up_proj", "down_proj", "w1", "w2", "w3")


def choose_method(config: Any, layer: Any, prefix: str) -> Any:
    is_linear, is_experts = isinstance(layer, LinearBase), isinstance(layer, RoutedExperts)
    if is_experts:
        parts = [f"{prefix}{expert}.{part}" for expert in ("", ".0") for part in _EXPERT_PARTS]
    else:
        parts = parts_of(prefix, config.packed_modules_mapping)
    names = config.renames.aliases(prefix, *parts)
    config.report.tried(names, config.policy.ignore, config.policy.include, config.fuse_inputs)

    is_head = isinstance(layer, ParallelLMHead)
    reason = _why_displaced(config, layer, prefix) if is_linear or is_experts or is_head else ""
    if is_head and not reason and (method := head_method(config, prefix, names)):
        return method
    if is_linear and not reason:
        return _linear_method(config, layer, prefix, parts)
    if is_experts and not reason:
        method = experts.choose_method(config, layer, prefix, parts, _offloads())
    else:  # never wrapped, since vLLM's loaders look at the method's class
        method = config.stock_method(layer, prefix, parts) or (UnquantizedLinearMethod() if is_linear else None)
        if is_experts:
            config.report.hand_over_experts(method, reason)
    what = "experts" if is_experts else "KV-cache scales" if "KVCache" in type(method).__name__ else prefix
    if is_linear:
        config.report.hand_over_linear(method, reason)
    elif not isinstance(method, experts.ExpertsMethod):
        config.report.hand_over(what, method)
    return method


def _linear_method(config: Any, layer: Any, prefix: str, parts: list[str]) -> Any:
    names = [config.renames.aliases(prefix, part) for part in parts]  # of each fused part
    dialect, policy = config.dialect, config.policy
    if dialect is None:
        return _on_load_method(config, parts, names)
    if any(policy.ignore.picks(*each) for each in names):
        return UnquantizedLinearMethod()

    groups = [dialect.group_of(*each) for each in names]
    ignored = [group is None and dialect.ignores(*each) for group, each in zip(groups, names, strict=True)]
    encodings = {group and group.encoding for group in groups}
    is_ours = all(skipped or (group and group.encoding) for group, skipped in zip(groups, ignored, strict=True))
    try:
        method = config.stock_method(layer, prefix, parts)
    except Exception:  # vLLM may lack a kernel for the scheme or the GPU, or find that the parts differ
        if not is_ours:
            raise
        method = None
    is_plain = isinstance(method, UnquantizedLinearMethod)

    if not is_ours and not is_plain:
        unreadable = next((group.unreadable for group in groups if group and group.unreadable), None)
        if method is not None:
            config.report.hand_over_linear(method, unreadable or "the config gives them no scheme that we know")
            return method
        if unreadable:
            raise Error(f"neither fp8linear nor vLLM can read {unreadable} in this config; try it {DROP_FLAG}")
    has_zero_points = inputs.has_zero_points(layer)
    vars(layer).pop("scheme", None)  # compressed-tensors' and Quark's, for a method that the layer will not have
    if encodings == {None} and all(policy.include.picks(*each) for each in names):
        return _on_load_method(config, parts, names)
    if is_plain or None in encodings or len(encodings) > 1:
        return UnquantizedLinearMethod()
    (encoding,) = encodings
    storage = Storage(encoding, config.scale_name(encoding), dialect.method in ("modelopt", "quark"), has_zero_points)
    return CheckpointMethod(_serving(config, parts, names)._replace(path=inputs.path_for(config, encoding)), storage)


def _on_load_method(config: Any, parts: list[str], names: list[list[str]]) -> Any:
    left = {bool(config.policy.why_left(*each)) for each in names}
    if len(left) > 1:
        raise Error(
            f"vLLM fuses {', '.join(part.rpartition('.')[2] for part in parts)} into this layer, and they are "
            "not quantized alike; pick all of them or none"
        )
    if left == {True}:
        return UnquantizedLinearMethod()
    scheme = config.policy.scheme_for(config.scheme, *names[0])
    block = config.block if scheme == config.scheme else CHANNEL  # a head that is a plain linear layer
    return (OffloadedMethod if _offloads() else OnLoadMethod)(_serving(config, parts, names), scheme, block)


def _serving(config: Any, parts: list[str], names: list[list[str]]) -> Serving:
    fusion.install(get_current_vllm_config())  # if our loader has not
    return Serving(config.options.path, any(config.fuse_inputs.picks(*each) for each in names), config.report, parts)


def _why_displaced(config: Any, layer: Any, prefix: str) -> str:
    """Why the engine's settings give this layer to vLLM, whatever the checkpoint holds. Empty if they do not."""
    engine = get_current_vllm_config()
    if (load_format := engine.load_config.load_format) in _SAVED_AFTER_LOADING:
        return f"--load-format {load_format} holds weights as vLLM's own methods arrange them"
    overlay = config.online_quantization_config
    if overlay is not None and overlay.resolve_quant_method_cls(type(layer), prefix) is not None:
        return "--quantization-config names them"
    if _has_specialized_decode(engine, config.model_type):
        return "the model's specialized decode reads their weights itself"
    return ""


def _has_specialized_decode(engine: Any, model_type: str) -> bool:
    """GLM-5.3 chooses its own by itself. The other models wait to be asked."""
    if model_type.startswith("glm5") and _GLM_DECODE in sys.modules:
        return sys.modules[_GLM_DECODE].specialized_decode_config(engine) is not None
    extra = engine.additional_config if isinstance(engine.additional_config, dict) else {}
    return extra.get("decode_backend") == "latency_specialized" or getattr(engine.kernel_config, "monokernel", False)


def _offloads() -> bool:
    offload = get_current_vllm_config().offload_config
    return offload.uva.cpu_offload_gb > 0 or offload.prefetch.offload_group_size > 0
