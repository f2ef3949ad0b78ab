"""The linear methods: what happens to a layer when it is built, when its weights have loaded, and when it runs."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ... import ops
from ...errors import Error, about
from ...kernels.layout import Layout, parse_layout
from ...ops.functional import quantize_weight
from ...paths import PATHS, select_path
from ...quant.quantized import Quantized, concatenate
from ...quant.schemes import BLOCK_K, FP8_BLOCK, INT8_BLOCK, Block, Scheme
from ...version import __version__
from .engine import (
    GroupShape,
    LinearMethodBase,
    OnlineLinearBase,
    QuantFP8,
    QuantizedActivation,
    RowParallelLinear,
    UnquantizedLinearMethod,
    direct_reload_enabled,
    envs,
    expose_input_quant_key,
    get_current_vllm_config,
    initialize_online_processing,
    is_weights_pre_processed,
    kFp8Dynamic128Sym,
    kFp8DynamicTokenSym,
    kInt8DynamicTokenSym,
    register_weight_loader_v2_supported_method,
    replace_parameter,
)
from .finished import Finished
from .report import Report
from .shard import Shard, Storage, StoredShard

_LAYOUT = "fp8linear_layout"
"""A buffer with the layout's key. It travels with the packed tensors, which nothing can read without it."""


class Serving(NamedTuple):
    """What the options say of one layer, and the checkpoint's names for its fused parts."""

    path: str
    fuse_input: bool
    report: Report
    part_names: Sequence[str]


class PackedMethod(LinearMethodBase):
    """Serves one layer. Once loaded, its `weight` and its scales hold the packed tensors that our operators take."""

    supports_pre_processed_weights = True
    scale_name = "weight_scale"

    def __init__(self, serving: Serving) -> None:
        super().__init__()
        config = get_current_vllm_config()
        self.path, fuse_input, self.report, self.part_names = serving
        self.expects_tensors = config.load_config.load_format != "dummy"
        self.reloads_in_place = direct_reload_enabled()
        self.hf_config = config.model_config.hf_config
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
        loader = extra_weight_attrs["weight_loader"]
        self.create_shard(layer, input_size_per_partition, output_partition_sizes, loader, self.part_names)
        self.report.expect(layer)

    @abstractmethod
    def create_shard(self, *placement: Any) -> None:
        """Give the layer its `Shard`, made of these arguments, and its parameters."""

    @abstractmethod
    def finish_loading(self, layer: Any) -> None:
        """Turn the parameters that vLLM has filled into those that `apply` takes."""

    def process_weights_after_loading(self, layer: Any) -> None:
        # vLLM may call this twice for one load, and deletes the mark, by this name, before a reload.
        if not getattr(layer, "_already_called_process_weights_after_loading", False):
            if is_weights_pre_processed():
                self._adopt(layer)
            else:
                self.finish_loading(layer)
            layer._already_called_process_weights_after_loading = True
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
            ops.prepare(layout, self.device, self.dtype, bias_dtype(layer), quantized_input=True, per_token=True)

    def operands(self, layer: Any, bias: Tensor | None) -> tuple[Tensor, Tensor, Tensor | None, str]:
        """The weight, as our operators take it."""
        return layer.weight, getattr(layer, self.scale_name), bias, self.key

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

    def _check_complete(self, layer: Any, *names: str) -> None:
        """vLLM does not notice when a quantized model's checkpoint lacks a tensor."""
        missing = layer.fp8linear_shard.take_missing(*names) if self.expects_tensors else []
        if missing:
            raise Error(
                f"{', '.join(missing)} never reached the layer's loader; "
                "if the checkpoint lacks it, download or convert the model again"
            )
        self.expects_tensors = True  # an update after a dummy start must be whole

    def _pack(self, layer: Any, weight: Quantized) -> None:
        weight.check_finite()
        with self.report.reencoded.collecting():
            packed = ops.pack(weight, path=self.path, batch_invariant=bool(envs.VLLM_BATCH_INVARIANT), rotate=True)
        replace_parameter(layer, "weight", packed.codes)
        if hasattr(layer, self.scale_name) and not self.reloads_in_place:
            getattr(layer, self.scale_name).data = packed.scales  # frees the scales that were repeated for each row
        else:
            replace_parameter(layer, self.scale_name, packed.scales)
        if not hasattr(layer, _LAYOUT):
            layer.register_buffer(_LAYOUT, packed.codes.new_tensor(list(packed.layout.key.encode())))
        self._prepare(layer, weight.scheme, packed)

    def _adopt(self, layer: Any) -> None:
        """Serve tensors that another process has packed, as with `--load-format ipc_cache`."""
        if hasattr(layer, _LAYOUT):
            layout = parse_layout(bytes(getattr(layer, _LAYOUT).tolist()).decode())
            self._prepare(layer, layout.scheme, ops.Packed(layer.weight, getattr(layer, self.scale_name), layout))
        elif layer.weight.element_size() > 1:
            self._keep_unquantized(layer)
        else:
            raise Error(f"{layer.prefix}: the cached weights are not ours; start the cache with the same flags")

    def _keep_unquantized(self, layer: Any) -> None:
        for name in (self.scale_name, "input_scale"):
            if hasattr(layer, name):
                delattr(layer, name)
        layer.quant_method = UnquantizedLinearMethod()
        layer.quant_method.process_weights_after_loading(layer)
        self.report.keep_unquantized(layer)

    def _prepare(self, layer: Any, source: Scheme, packed: ops.Packed) -> None:
        layout = packed.layout
        self.key = layout.key
        self._enter_compile_key(layout)
        if hasattr(layer, "_use_min_latency_gemm"):  # DeepSeek saw a BF16 weight here, and would multiply by it
            layer._use_min_latency_gemm = False
        if PATHS[layout.path].token_scheme(layout.scheme) != FP8_BLOCK or layout.offset or layout.k % BLOCK_K:
            self.quantizer = None  # vLLM's kernels make whole FP8 groups only
        expose_input_quant_key(layer, self)
        device, fused = packed.codes.device, self.quantizer is not None
        self.device = device  # where it runs, although vLLM may offload the weight
        ops.prepare(layout, device, self.dtype, bias_dtype(layer), quantized_input=fused)
        self.report.add(layer, source, packed, select_path(source, device=device, path=self.path).reason, fused)

    def _enter_compile_key(self, layout: Layout) -> None:
        """A compiled graph holds the layout, which depends on the GPU and FP8LINEAR_PATH. vLLM hashes `hf_config`."""
        entries = getattr(self.hf_config, "fp8linear_layouts", ())
        self.hf_config.fp8linear_layouts = sorted({*entries, f"{__version__}:{layout.key}"})


@register_weight_loader_v2_supported_method
class CheckpointMethod(PackedMethod):
    """For a layer that the config says is stored in 8 bits. If it turns out to be stored in 16, it stays so."""

    shard_class = StoredShard

    def __init__(self, serving: Serving, storage: Storage) -> None:
        super().__init__(serving)
        self.storage, self.scale_name = storage, storage.scale_name

    def create_shard(self, *placement: Any) -> None:
        self.shard_class(*placement).create_parameters(self.storage, is_dummy=not self.expects_tensors)

    def finish_loading(self, layer: Any) -> None:
        shard = layer.fp8linear_shard
        if shard.holds_16_bits:
            if shard.has_scales():
                raise Error(f"{layer.prefix}: it has scales, but is not stored in 8 bits; convert the model again")
            self._check_complete(layer, "weight")
            self._keep_unquantized(layer)
            return
        self._check_complete(layer, "weight", self.scale_name)
        with about(layer.prefix):
            self._pack(layer, shard.stored())


@register_weight_loader_v2_supported_method
class OffloadedMethod(PackedMethod):
    """For a 16-bit layer that needs memory before it loads: a head, or any layer of an engine that offloads weights."""

    def __init__(self, serving: Serving, scheme: Scheme, block: Block) -> None:
        super().__init__(serving)
        self.target = scheme, block

    def create_shard(self, *placement: Any) -> None:
        Shard(*placement).create_weight(self.dtype)

    def finish_loading(self, layer: Any) -> None:
        """Fused parts are quantized one by one, as a converter would.

        A rank's columns get scales of their own. They apply before the ranks' sums are added, so no rank asks another.
        """
        self._check_complete(layer, "weight")
        with about(layer.prefix):
            parts = layer.weight.data.split([rows for rows in layer.fp8linear_shard.widths if rows])
            quantized = [quantize_weight(part, *self.target) for part in parts]
            del parts
            # Before joining and packing make their copies. vLLM offloads a new parameter afresh.
            layer.weight.data = layer.weight.new_empty(0)
            loader, layer.weight = layer.weight.weight_loader, nn.Parameter(layer.weight.data, requires_grad=False)
            layer.weight.weight_loader = loader
            self._pack(layer, concatenate(quantized))


@register_weight_loader_v2_supported_method
class OnLoadMethod(OffloadedMethod, OnlineLinearBase):
    """For any other 16-bit layer. vLLM gives it memory when its last tensor arrives, and we quantize it at once."""

    def create_shard(self, *placement: Any) -> None:
        shard = Shard(*placement)
        shard.create_weight(self.dtype, "meta")
        initialize_online_processing(shard.layer)


def bias_dtype(layer: Any) -> torch.dtype | None:
    """The type of the bias that the layer passes to `apply`, if it passes one."""
    left_to_rank_zero = isinstance(layer, RowParallelLinear) and layer.tp_rank > 0
    bias = getattr(layer, "bias", None)
    return None if bias is None or getattr(layer, "skip_bias_add", False) or left_to_rank_zero else bias.dtype
