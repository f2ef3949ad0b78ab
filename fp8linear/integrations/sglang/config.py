"""The quantization config that a model sees under the flag, which chooses each layer's method.

Model code tests its config's class and reads its settings. So ours is the config that stock SGLang has made, with
`PluginConfig` mixed in ahead of its class.
"""

import copy
from functools import cache
from typing import Any

import torch

from ...checkpoint.architecture.roles import EXPERT_PARTS
from ...checkpoint.dialects import Encoding
from ...cuda.device import capability_of
from ...errors import about
from ...quant.schemes import FLOAT_DTYPES
from ...serving.decision import OnLoad, Rules, Stock, Stored
from ...serving.life import Terms
from ...serving.naming import parts_of, parts_of_experts
from ...serving.options import NAME
from ...serving.stream import Stream
from . import engine
from .engine import FusedMoE, LinearBase, QuantizationConfig, UnquantizedLinearMethod
from .experts import ExpertsMethod, what_we_lack
from .linear import PLAIN_LAYERS, PackedMethod
from .sources import Findings

REFUSALS = (ValueError, RuntimeError, AssertionError)
"""How SGLang's configs say that they lack a scheme, a shape or a GPU. Any other error may be a changed API."""

FUSED = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
    "in_proj_qkvz": ("in_proj_qkv", "in_proj_z"),
    "in_proj_ba": ("in_proj_b", "in_proj_a"),
    "fused_qkv_a_proj_with_mqa": ("q_a_proj", "kv_a_proj_with_mqa"),
}
"""The checkpoint's layers in each of SGLang's. Many models do not say."""


class NoReader(QuantizationConfig):
    """Stands in for SGLang's config where it has none: for 16 bits, or a format that it cannot serve on this GPU."""

    def __init__(self, is_quantized: bool) -> None:
        super().__init__()
        self.is_quantized = is_quantized

    @classmethod
    def from_config(cls, config: dict[str, Any] | None) -> "NoReader":
        return cls(config is not None)

    def get_name(self) -> str:
        return NAME

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return list(FLOAT_DTYPES)

    @classmethod
    def get_min_capability(cls) -> int:
        return 0

    def get_scaled_act_names(self) -> list[str]:
        return []

    get_config_filenames = get_scaled_act_names

    def get_quant_method(self, layer: Any, prefix: str) -> Any:
        return engine.Fp8KVCacheMethod(self) if self.is_quantized and isinstance(layer, engine.RadixAttention) else None


class PluginConfig(QuantizationConfig):
    """Its instances also belong to SGLang's class for the checkpoint's format, or else to `NoReader`."""

    stock: Any  # the config as SGLang made it, or None
    rules: Rules
    findings: Findings
    hf_config: Any
    is_dummy: bool
    gate_ends_inside_block = False

    @staticmethod
    def around(stock: Any, rules: Rules, findings: Findings, hf_config: Any, is_dummy: bool) -> "PluginConfig":
        config: Any = copy.copy(stock) or NoReader(rules.dialect is not None)
        config.__class__ = _mixed_class(config.__class__)
        config.stock, config.rules, config.findings = stock, rules, findings
        config.hf_config, config.is_dummy = hf_config, is_dummy
        return config

    @property
    def terms(self) -> Terms:
        return Terms(self.rules.report, engine.get_exec().deterministic.enable_deterministic_inference, self.is_dummy)

    def scale_name(self, encoding: Encoding) -> str:
        """What a layer calls its scales: the same as stock SGLang's, since its methods may serve other layers."""
        is_native = self.rules.dialect is not None and self.rules.dialect.method in ("fp8", "mxfp8", "blockwise_int8")
        is_inverse = is_native and encoding.granularity == "block" and not self.findings.knows_one_scale_name
        return "weight_scale_inv" if is_inverse else "weight_scale"

    def new_stream(self, dtype: torch.dtype) -> Stream | None:
        if self.rules.dialect is None:
            return None
        stream = Stream(self.rules.dialect, self.scale_name, self.hf_config.model_type, dtype)
        stream.gate_ends_inside_block = self.gate_ends_inside_block
        if hasattr(self.hf_config, "kv_lora_rank"):  # known beforehand, which spares the checkpoint a second reading
            layers = range(self.hf_config.num_hidden_layers + getattr(self.hf_config, "num_nextn_predict_layers", 0))
            stream.widen({f"model.layers.{layer}.self_attn.kv_b_proj.weight" for layer in layers})
        return stream

    def can_fuse_shared_expert(self) -> bool:
        """As one more routed expert, it would have to be served just as they are."""
        rules, layers = self.rules, range(self.hf_config.get_text_config().num_hidden_layers + 1)
        places = [f"model.{inside}layers.{layer}.mlp" for inside in ("", "language_model.") for layer in layers]
        shared = [f"{mlp}.shared_expert{s}.{part}" for mlp in places for s in ("", "s") for part in EXPERT_PARTS[:3]]
        differs = rules.dialect is not None and (len(rules.dialect.groups) > 1 or rules.dialect.ignores(*shared))
        return not (differs or rules.options.ignore) and super().can_fuse_shared_expert()

    def get_quant_method(self, layer: Any, prefix: str) -> Any:
        with about(prefix):
            if isinstance(layer, LinearBase):
                return self._linear_method(layer, prefix) or UnquantizedLinearMethod()
            if isinstance(layer, FusedMoE):
                return self._experts_method(layer, prefix)
            names = self.rules.note(prefix)
            if isinstance(layer, engine.ParallelLMHead) and self.rules.policy.include.picks(*names):
                self.rules.report.leave_head('SGLang reads its weight; "head": "refined" keeps an 8-bit copy')
            return super().get_quant_method(layer, prefix)

    def _ask_stock(self, layer: Any, prefix: str) -> tuple[Stock, Any]:
        """With the scheme that it gives the layer, which only its own method may find there."""
        try:
            method = super().get_quant_method(layer, prefix)
        except (*REFUSALS, AttributeError) as refusal:
            if isinstance(refusal, AttributeError) and refusal.obj is not None:  # None is W8A16 experts' input scheme
                raise
            return Stock(refusal=refusal), vars(layer).pop("scheme", None)
        scheme = vars(layer).pop("scheme", None)
        has_zero_points = not getattr(scheme, "input_symmetric", True)
        return Stock(method, "Unquantized" in type(method).__name__, None, has_zero_points), scheme

    def _linear_method(self, layer: Any, prefix: str) -> Any:
        rules, parts = self.rules, parts_of(prefix, FUSED)
        rules.note(prefix, *parts)
        if prefix.endswith("kv_b_proj"):  # of which MLA makes two 16-bit weights
            return None
        stock, scheme = self._ask_stock(layer, prefix)
        source = rules.linear(prefix, parts, lambda: stock, self.scale_name)
        if source is None:
            return None
        reason = self._reads(prefix) or ("" if type(layer) in PLAIN_LAYERS else "their class is the model's")
        if isinstance(source, Stock) or reason:
            if not isinstance(source, Stock):
                rules.report.hand_over_linear(stock.method or UnquantizedLinearMethod(), reason)
            layer.scheme = scheme
            return stock.method
        if isinstance(source, Stored) and prefix.endswith("fused_qkv_a_proj_with_mqa"):
            encoding = source.encoding
            if encoding.granularity == "tensor" or self.hf_config.get_text_config().q_lora_rank % encoding.block[0]:
                return rules.report.leave_linear("SGLang would join the scales of q_a_proj and kv_a_proj wrongly")
        return PackedMethod(self, source, prefix, parts)

    def _experts_method(self, layer: Any, prefix: str) -> Any:
        rules, moe = self.rules, layer.moe_runner_config
        names = rules.note(*parts_of_experts(prefix))
        found = rules.experts(prefix, names, layer.num_global_routed_experts, moe.is_gated)
        if found is None:
            return None
        stock, scheme = self._ask_stock(layer, prefix)
        request = ""
        if isinstance(found, Stock):
            if stock.refusal is not None:
                raise stock.refusal
            reason = "the config gives them no scheme that we read"
        elif stock.is_unquantized:
            return stock.method
        else:
            source = found if isinstance(found, OnLoad) else rules.stored(found, self.scale_name(found))
            request, device = self._request_for_stock(), torch.get_default_device()
            reason = request or self._reads(prefix) or what_we_lack(layer, stock.method)
            if not reason and capability_of(device) is not None:
                reason = rules.objection_to_experts(source, device, stock.method is not None)
            if not reason:
                if isinstance(found, Encoding) and found.granularity == "block":
                    inner = layer.intermediate_size_per_partition * layer.moe_tp_size
                    self.gate_ends_inside_block |= bool(inner % found.block[0])
                return ExpertsMethod(self, source)
        if stock.method is None:
            return rules.report.leave_experts(f"{reason}, and SGLang has no 8-bit method for them")
        rules.report.hand_over_experts(stock.method, reason, is_asked_for=bool(request))
        layer.scheme = scheme
        return stock.method

    def _reads(self, prefix: str) -> str:
        return "the model's code reads their weights" if prefix.rpartition(".")[2] in self.findings.read else ""

    def _request_for_stock(self) -> str:
        if self.rules.options.experts == "sglang":
            return 'the option "experts" asks for SGLang\'s kernels'
        backend = engine.get_moe_runner_backend()
        return "" if backend.is_auto() else f"--moe-runner-backend asks for {backend.value}"


@cache
def _mixed_class(stock_class: type) -> type:
    return type(f"Plugin{stock_class.__name__}", (PluginConfig, stock_class), {"__module__": __name__})
