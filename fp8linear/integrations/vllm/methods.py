"""The linear methods: what vLLM calls when a layer is built, when its weights have loaded, and when it runs."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ... import ops
from ...kernels.layout import parse_layout
from ...paths import PATHS
from ...quant.schemes import BLOCK_K, FP8_BLOCK, INT8_BLOCK
from ...serving.decision import OnLoad, Stored
from ...serving.report import Report
from ...version import __version__
from .engine import (
    GroupShape,
    LinearMethodBase,
    OnlineLinearBase,
    QuantFP8,
    QuantizedActivation,
    RowParallelLinear,
    expose_input_quant_key,
    get_current_vllm_config,
    initialize_online_processing,
    is_weights_pre_processed,
    kFp8Dynamic128Sym,
    kFp8DynamicTokenSym,
    kInt8DynamicTokenSym,
    register_weight_loader_v2_supported_method,
)
from .finished import Finished
from .quirks import READS_16_BITS
from .weights import LinearWeight, current_terms


@register_weight_loader_v2_supported_method
class PackedMethod(LinearMethodBase):
    """Serves one layer that has memory before it loads: a stored one, or a 16-bit one that vLLM is to offload."""

    supports_pre_processed_weights = True
    key = ""  # of the layout, once the layer has loaded
    takes_adapters = False  # lora.py may run them

    def __init__(
        self, source: Stored | OnLoad, report: Report, part_names: Sequence[str], fuse_input: bool = False
    ) -> None:
        super().__init__()
        self.source, self.report, self.part_names = source, report, part_names
        self.terms, self.hf_config = current_terms(report), get_current_vllm_config().model_config.hf_config
        self.quantizer = self.token_codes = None
        if fuse_input:
            self.quantizer = QuantFP8(False, GroupShape(1, BLOCK_K), column_major_scales=True, use_ue8m0=False)

    def create_weights(
        self,
        layer: Any,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        **extra_weight_attrs: Any,
    ) -> None:
        # Stock vLLM's methods set these, and model code reads them.
        layer.input_size_per_partition = input_size_per_partition
        layer.output_size_per_partition = sum(output_partition_sizes)
        layer.logical_widths = output_partition_sizes
        layer.orig_dtype = self.dtype = params_dtype
        placement = input_size_per_partition, output_partition_sizes, params_dtype, extra_weight_attrs["weight_loader"]
        self.served = LinearWeight(layer, self.source, self.terms, *placement, self.part_names)
        self.scale_name = self.served.scale_name
        self.served.declare("meta" if self.uses_meta_device else None)
        if self.uses_meta_device:
            initialize_online_processing(layer)

    def process_weights_after_loading(self, layer: Any) -> None:
        if is_weights_pre_processed():  # as with `--load-format ipc_cache`
            self.served.adopt()
        else:
            self.served.finish()
        if self.served.key and not self.key:
            self._prepare(layer)
        self.report.log_if_complete()

    def input_quant_key(self) -> Any:
        """The format in which a model may hand over an input that it has already quantized."""
        return self.token_codes if self.quantizer is None else kFp8Dynamic128Sym

    def accept_token_scales(self, layer: Any) -> None:
        """Let a model hand over codes with a scale for each token, if the layer would make such codes itself."""
        layout = parse_layout(self.key)
        tokens = PATHS[layout.path].token_scheme(layout.scheme)
        if layout.takes_token_scales and tokens in (FP8_BLOCK, INT8_BLOCK):
            self.token_codes = kFp8DynamicTokenSym if tokens == FP8_BLOCK else kInt8DynamicTokenSym
            expose_input_quant_key(layer, self)
            ops.prepare(layout, self.served.device, self.dtype, bias_dtype(layer), quantized_input=True, per_token=True)

    def operands(self, layer: Any, bias: Tensor | None) -> tuple[Tensor, Tensor, Tensor | None, str]:
        """The weight, as our operators take it."""
        codes = layer.weight
        if codes.dtype != torch.uint8 or self.served.refusal:
            self.served.check()
        return codes, getattr(layer, self.scale_name), bias, self.key

    def apply(self, layer: Any, x: Any, bias: Tensor | None = None) -> Tensor:
        if isinstance(x, Finished):
            return x.output_of(layer)
        weight = self.operands(layer, bias)
        if isinstance(x, QuantizedActivation):
            shape, dtype, codes, scales = x.orig_shape, x.orig_dtype, x.data, x.scale
            codes, scales = codes.reshape(-1, codes.shape[-1]), scales.reshape(-1, scales.shape[-1])
        else:
            if x.dtype == torch.float8_e4m3fn:  # MLA's FP8 prefill passes its cache to kv_b_proj as it is
                x = x.to(self.dtype)
            if self.quantizer is None:
                return torch.ops.fp8linear.linear(x, *weight)
            shape, dtype = x.shape, x.dtype
            codes, scales = self.quantizer(x.reshape(-1, shape[-1]).contiguous())
        out = torch.ops.fp8linear.linear_quantized(codes, scales, *weight, dtype)
        return out.view(*shape[:-1], out.shape[-1])

    def tell_compiler(self, fact: str) -> bool:
        """Keep a fact that compiled graphs depend on in `hf_config`, which vLLM hashes. True if it is a new one."""
        known, entry = getattr(self.hf_config, "fp8linear_layouts", ()), f"{__version__}:{fact}"
        self.hf_config.fp8linear_layouts = sorted({*known, entry})
        return entry not in known

    def _prepare(self, layer: Any) -> None:
        self.key, layout = self.served.key, parse_layout(self.served.key)
        self.tell_compiler(self.key)  # which depends on the GPU and FP8LINEAR_PATH
        for flag in READS_16_BITS:
            if hasattr(layer, flag):
                setattr(layer, flag, False)
        if PATHS[layout.path].token_scheme(layout.scheme) != FP8_BLOCK or layout.offset or layout.k % BLOCK_K:
            self.quantizer = None  # vLLM's kernels make whole FP8 groups only
        expose_input_quant_key(layer, self)
        self.report.fused_inputs += self.quantizer is not None
        ops.prepare(
            layout, self.served.device, self.dtype, bias_dtype(layer), quantized_input=self.quantizer is not None
        )


@register_weight_loader_v2_supported_method
class OnLoadMethod(PackedMethod, OnlineLinearBase):
    """For any other 16-bit layer. vLLM gives it memory when its last tensor arrives, and we quantize it at once."""


def bias_dtype(layer: Any) -> torch.dtype | None:
    """The type of the bias that the layer passes to `apply`, if it passes one."""
    left_to_rank_zero = isinstance(layer, RowParallelLinear) and layer.tp_rank > 0
    bias = getattr(layer, "bias", None)
    return None if bias is None or getattr(layer, "skip_bias_add", False) or left_to_rank_zero else bias.dtype
