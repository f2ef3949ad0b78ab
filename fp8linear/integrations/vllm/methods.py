"""The linear methods: what happens to a layer when it is built, when its weights have loaded, and when it runs."""

from abc import abstractmethod
from collections.abc import Sequence
from types import MethodType
from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers import linear
from vllm.model_executor.layers.fusion.quant_activation import QuantizedActivation, expose_input_quant_key
from vllm.model_executor.layers.quantization.input_quant_fp8 import QuantFP8
from vllm.model_executor.layers.quantization.online.fp8 import OnlineLinearBase
from vllm.model_executor.layers.quantization.utils.quant_utils import GroupShape, kFp8Dynamic128Sym
from vllm.model_executor.model_loader.reload.direct import direct_reload_enabled
from vllm.model_executor.model_loader.reload.layerwise import initialize_online_processing
from vllm.model_executor.utils import replace_parameter

from ... import ops
from ...checkpoint.dialects import Encoding
from ...errors import Error, about
from ...kernels.problem import Layout
from ...ops.functional import quantize_weight
from ...paths import PATHS, select_path
from ...quant.quantized import Quantized, concatenate
from ...quant.schemes import BLOCK_K, FP8_BLOCK, Scheme
from ...version import __version__
from .report import Report
from .shard import Shard, check_unquantized

_SAVED_AFTER_PACKING = ("sharded_state", "runai_streamer_sharded")


class PackedMethod(linear.LinearMethodBase):
    """Serves one layer. Once loaded, its `weight` and its scales hold the packed tensors that our operators take."""

    encoding: Encoding | None = None
    scale_name = "weight_scale"

    def __init__(self, path: str, fuse_input: bool, report: Report, part_names: Sequence[str]) -> None:
        super().__init__()
        config = get_current_vllm_config()
        load_format = config.load_config.load_format
        if load_format in _SAVED_AFTER_PACKING:
            raise Error(f"--load-format {load_format} bypasses the layer's loaders; serve the original checkpoint")
        self.path, self.report, self.part_names = path, report, part_names
        self.expects_tensors = load_format != "dummy"
        self.reloads_in_place = direct_reload_enabled()
        self.hf_config = config.model_config.hf_config
        self.quantizer = None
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
        layer.input_size_per_partition = input_size_per_partition  # MLA reads it of kv_b_proj
        self.dtype = params_dtype
        self.shard = Shard(
            layer,
            input_size_per_partition,
            output_partition_sizes,
            extra_weight_attrs["weight_loader"],
            self.part_names,
            self.encoding,
            self.scale_name if self.encoding else "",
        )
        self.shard.create_parameters(params_dtype)
        self.report.expect(layer)

    @abstractmethod
    def loaded_weight(self, layer: Any) -> Quantized:
        """This rank's piece of the layer, from the parameters that vLLM has filled."""

    def process_weights_after_loading(self, layer: Any) -> None:
        # vLLM may call this twice for one load, and deletes the mark, by this name, before a reload.
        if not getattr(layer, "_already_called_process_weights_after_loading", False):
            self._check_complete()
            with about(layer.prefix):
                self._pack(layer, self.loaded_weight(layer))
            layer._already_called_process_weights_after_loading = True
        self.report.log_if_complete()

    def input_quant_key(self) -> Any:
        """The format in which a model may hand over an input that it has already quantized."""
        return None if self.quantizer is None else kFp8Dynamic128Sym

    def apply(self, layer: Any, x: Any, bias: Tensor | None = None) -> Tensor:
        weight = (layer.weight, getattr(layer, self.scale_name), bias, self.key)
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

    def _check_complete(self) -> None:
        """vLLM does not notice when a quantized model's checkpoint lacks a tensor."""
        missing = self.shard.take_missing()
        if missing and self.expects_tensors:
            raise Error(
                f"{', '.join(missing)} never reached the layer's loader; "
                "if the checkpoint lacks it, download or convert the model again"
            )
        self.expects_tensors = True  # an update after a dummy start must be whole

    def _pack(self, layer: Any, weight: Quantized) -> None:
        weight.check_finite()
        with self.report.reencoded.collecting():
            packed = ops.pack(weight, path=self.path, batch_invariant=bool(envs.VLLM_BATCH_INVARIANT))
        layout = packed.layout
        replace_parameter(layer, "weight", packed.codes)
        if hasattr(layer, self.scale_name) and not self.reloads_in_place:
            getattr(layer, self.scale_name).data = packed.scales  # frees the scales that were repeated for each row
        else:
            replace_parameter(layer, self.scale_name, packed.scales)
        self.key = layout.key
        self._enter_compile_key(layout)

        if PATHS[layout.path].token_scheme(layout.scheme) != FP8_BLOCK or layout.offset or layout.k % BLOCK_K:
            self.quantizer = None  # vLLM's kernels make whole FP8 groups only
        expose_input_quant_key(layer, self)
        device, fused = packed.codes.device, self.quantizer is not None
        ops.prepare(layout, device, self.dtype, _bias_dtype(layer), quantized_input=fused)
        reason = select_path(weight.scheme, device=device, path=self.path).reason
        self.report.add(layer, weight.scheme, packed, reason, fused)

    def _enter_compile_key(self, layout: Layout) -> None:
        """A compiled graph holds the layout, which depends on the GPU and FP8LINEAR_PATH. vLLM hashes `hf_config`."""
        entries = getattr(self.hf_config, "fp8linear_layouts", ())
        self.hf_config.fp8linear_layouts = sorted({*entries, f"{__version__}:{layout.key}"})


class CheckpointMethod(PackedMethod):
    """For a layer that the checkpoint holds in 8 bits."""

    def __init__(
        self,
        path: str,
        fuse_input: bool,
        report: Report,
        part_names: Sequence[str],
        encoding: Encoding,
        scale_name: str,
    ) -> None:
        super().__init__(path, fuse_input, report, part_names)
        self.encoding, self.scale_name = encoding, scale_name

    def loaded_weight(self, layer: Any) -> Quantized:
        return self.shard.stored()


class OnLoadMethod(PackedMethod, OnlineLinearBase):
    """For a 16-bit layer. vLLM gives it memory when its last tensor arrives, and we quantize it at once."""

    def __init__(self, path: str, fuse_input: bool, report: Report, part_names: Sequence[str], scheme: Scheme) -> None:
        super().__init__(path, fuse_input, report, part_names)
        self.target_scheme = scheme

    def create_weights(self, layer: Any, *args: Any, **kwargs: Any) -> None:
        super().create_weights(layer, *args, **kwargs)
        initialize_online_processing(layer)

    def loaded_weight(self, layer: Any) -> Quantized:
        """Fused parts are quantized one by one, as a converter would."""
        parts = layer.weight.data.split([rows for rows in self.shard.widths if rows])
        quantized = [quantize_weight(part, self.target_scheme) for part in parts]
        del parts
        layer.weight.data = layer.weight.new_empty(0)  # before joining and packing make their copies
        if hasattr(layer, "_use_min_latency_gemm"):  # DeepSeek saw a BF16 weight here, and would multiply by it
            layer._use_min_latency_gemm = False
        return concatenate(quantized)


@linear.register_weight_loader_v2_supported_method
class CheckedUnquantizedMethod(linear.UnquantizedLinearMethod):
    """For a layer that a quantized checkpoint's config leaves out. vLLM would cast 8-bit codes into it unscaled."""

    def create_weights(self, layer: Any, *args: Any, weight_loader: Any, **kwargs: Any) -> None:
        self.loader = weight_loader
        super().create_weights(layer, *args, weight_loader=MethodType(_load_unquantized, layer), **kwargs)


def _load_unquantized(layer: Any, param: Tensor, loaded_weight: Tensor, loaded_shard_id: Any = None) -> None:
    with about(f"{layer.prefix}.weight"):
        check_unquantized(loaded_weight)
    layer.quant_method.loader(param, loaded_weight, *(() if loaded_shard_id is None else (loaded_shard_id,)))


def _bias_dtype(layer: Any) -> torch.dtype | None:
    """The type of the bias that the layer passes to `apply`, if it passes one."""
    left_to_rank_zero = isinstance(layer, linear.RowParallelLinear) and layer.tp_rank > 0
    bias = getattr(layer, "bias", None)
    return None if bias is None or layer.skip_bias_add or left_to_rank_zero else bias.dtype
