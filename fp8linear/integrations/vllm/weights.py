"""The core's served weights, on vLLM's parameters and loaders."""

import inspect
from collections.abc import Callable, Sequence
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from ...errors import about
from ...serving.decision import OnLoad, Stored
from ...serving.experts import ServedExperts
from ...serving.life import Terms
from ...serving.linear import Cut, ServedLinear
from ...serving.report import Report
from ...serving.shard import ExpertsShard, LinearShard, PartId, Span
from .engine import (
    BlockQuantScaleParameter,
    ChannelQuantScaleParameter,
    ColumnParallelLinear,
    GroupQuantScaleParameter,
    MergedColumnParallelLinear,
    ModelWeightParameter,
    MoEActivation,
    ParallelLMHead,
    PerTensorScaleParameter,
    QKVParallelLinear,
    ReplicatedLinear,
    RowParallelLinear,
    UnquantizedLinearMethod,
    direct_reload_enabled,
    envs,
    finalize_layerwise_processing,
    get_current_vllm_config,
    get_layerwise_info,
    record_metadata_for_reloading,
    replace_parameter,
)

_PLAIN = (ReplicatedLinear, ColumnParallelLinear, MergedColumnParallelLinear, QKVParallelLinear, RowParallelLinear)
_PARAMETERS = {
    "matrix": ModelWeightParameter,
    "rows": ChannelQuantScaleParameter,
    "blocks": BlockQuantScaleParameter,
    "groups": GroupQuantScaleParameter,
    "parts": PerTensorScaleParameter,
}


def current_terms(report: Report) -> Terms:
    return Terms(report, bool(envs.VLLM_BATCH_INVARIANT), get_current_vllm_config().load_config.load_format == "dummy")


def shards_plainly(layer: nn.Module) -> bool:
    return any(getattr(type(layer), "weight_loader", None) is kind.weight_loader for kind in _PLAIN)


def abandon_update(model: nn.Module, model_config: Any) -> None:
    """A reload that goes layer by layer buffers each layer's tensors, and would replay them into the next update."""
    for info in map(get_layerwise_info, model.modules()):
        info.load_numel, info.loaded_weights = 0, []
    finalize_layerwise_processing(model, model_config)


class LinearWeight(ServedLinear):
    def __init__(
        self,
        layer: Any,
        source: Stored | OnLoad,
        terms: Terms,
        k: int,
        widths: Sequence[int],
        dtype: torch.dtype,
        loader: Callable[..., None],
        part_names: Sequence[str],
    ) -> None:
        """`k` and `widths` are this rank's columns, and its rows of each part."""
        shard = _linear_shard(layer, k, widths)
        names = dict(zip(shard.widths, part_names, strict=True)) if len(part_names) == len(shard.widths) else {}
        super().__init__(layer, layer.prefix, source, terms, shard, dtype, names)
        self.loader, self._may_reload_in_place = loader, direct_reload_enabled()
        self._model_config = get_current_vllm_config().model_config

    def reclaim_scales(self) -> None:
        """A model that shards the weight's rows in its own way may have given block scales its loader for rows."""
        if isinstance(self.source, Stored) and (loader := self._models_loader()) and self.source.encoding.block[0] > 1:
            scales = getattr(self.layer, self.scale_name)
            if scales.weight_loader is loader:
                scales.weight_loader = MethodType(_load_linear, self.layer)
            self.count_scales()
            record_metadata_for_reloading(self.layer)

    def build_in_16_bits(self) -> None:
        """Before it loads: give the layer to vLLM's 16-bit method."""
        layer, shard, loader = self.layer, self.shard, self._models_loader() or self.loader
        self.withdraw()
        del layer.weight
        get_layerwise_info(layer).reset()
        layer.quant_method = UnquantizedLinearMethod()
        sizes = shard.columns.size, list(shard.row_widths), layer.input_size, layer.output_size
        layer.quant_method.create_weights(layer, *sizes, self.dtype, weight_loader=loader)
        layer.update_param_tp_status()
        record_metadata_for_reloading(layer)

    def _register(self, name: str, cut: Cut, data: Tensor) -> Any:
        """The loader is bound to the layer: vLLM unbinds such methods from what it keeps, so the layer can be freed."""
        axes = (
            {}
            if cut == "parts"
            else {"output_dim": 0}
            if cut == "rows"
            else {"output_dim": 0, "input_dim": data.dim() // 2}
        )
        param = _PARAMETERS[cut](data=data, weight_loader=MethodType(_load_linear, self.layer), **axes)
        param.fp8linear_name = name
        self.layer.register_parameter(name, param)
        return param

    def _copy(self, param: Tensor, tensor: Tensor, part: PartId, by_rows: bool = False) -> None:
        loader = self.loader
        if by_rows:
            rows = ChannelQuantScaleParameter(data=param.data, output_dim=0, weight_loader=None)
            rows.tp_rank, rows.tp_size = self.layer.tp_rank, self.layer.tp_size
            param, loader = rows, self._models_loader() or loader
        loader(param, tensor, *(() if part is None else (part,)))

    def _models_loader(self) -> Callable[..., None] | None:
        loader = inspect.unwrap(getattr(self.layer.weight, "weight_loader", self.loader))
        return None if self.shard.has_all_rows or isinstance(loader, MethodType) else loader

    def _install(self, name: str, tensor: Tensor) -> None:
        if name != "weight" and hasattr(self.layer, name) and not self._may_reload_in_place:
            getattr(self.layer, name).data = tensor  # frees the scales that were repeated for each row
        else:
            replace_parameter(self.layer, name, tensor)

    def _release(self) -> None:
        self.layer.weight.data = self.layer.weight.new_empty(0)
        _replace_afresh(self.layer, "weight", self.layer.weight.data)

    def _hand_over(self) -> None:
        self.layer.quant_method = UnquantizedLinearMethod()
        with self.layer.weight.device:
            record_metadata_for_reloading(self.layer)
        self.layer.quant_method.process_weights_after_loading(self.layer)

    def _abandon_update(self) -> None:
        abandon_update(self.layer, self._model_config)


class ExpertsWeight(ServedExperts):
    def __init__(
        self,
        layer: Any,
        source: Stored | OnLoad,
        terms: Terms,
        experts: int,
        hidden: int,
        inner: int,
        dtype: torch.dtype,
        loader: Callable[..., Any],
    ) -> None:
        moe = layer.moe_config
        span, interleaved = (
            Span(moe.tp_rank * inner, inner, moe.intermediate_size),
            moe.activation == MoEActivation.SWIGLUOAI,
        )
        shard = ExpertsShard(
            experts, hidden, moe.hidden_dim_unpadded, span, moe.w13_num_shards, interleaved, moe.has_bias, moe.tp_size
        )
        super().__init__(layer, layer.layer_name, source, terms, shard, dtype)
        self.loader, self._model_config = loader, get_current_vllm_config().model_config

    def _register(self, name: str, data: Tensor) -> Any:
        param: Any = nn.Parameter(data, requires_grad=False)
        param.weight_loader, param.fp8linear_name = MethodType(_load_expert, self.layer), name
        self.layer.register_parameter(name, param)
        return param

    def _install(self, name: str, tensor: Tensor) -> None:
        (replace_parameter if isinstance(self.source, Stored) else _replace_afresh)(self.layer, name, tensor)

    def _abandon_update(self) -> None:
        abandon_update(self.layer, self._model_config)


def _linear_shard(layer: Any, k: int, widths: Sequence[int]) -> LinearShard:
    columns = Span(0 if k == layer.input_size else layer.tp_rank * k, k, layer.input_size)
    parts = getattr(layer, "shard_ids", (None,))
    own: dict[Any, int]
    stored: dict[Any, int]
    if parts == (None,):
        own = {None: sum(widths)}
        stored = {None: layer.org_vocab_size if isinstance(layer, ParallelLMHead) else layer.output_size}
    else:
        own, stored = (dict(zip(parts, sizes, strict=False)) for sizes in (widths, layer.output_sizes))
    if isinstance(layer, QKVParallelLinear):  # whose sizes count a KV head once for each rank that holds it
        stored |= {kind: stored[kind] // layer.num_kv_head_replicas for kind in "kv"}
    has_all_rows, is_padded = sum(widths) == layer.output_size, bool(getattr(layer, "padding_size", 0))
    return LinearShard(columns, own, stored, tuple(widths), has_all_rows, is_padded, shards_plainly(layer))


def _replace_afresh(layer: Any, name: str, tensor: Tensor) -> None:
    """In a new parameter, which vLLM offloads afresh. The old one's memory would stay as large as it was."""
    param: Any = nn.Parameter(tensor, requires_grad=False)
    if (old := getattr(layer, name, None)) is not None:
        param.weight_loader, param.fp8linear_name = old.weight_loader, name
    setattr(layer, name, param)


def _load_linear(layer: Any, param: Any, loaded_weight: Tensor, loaded_shard_id: PartId = None) -> None:
    layer.fp8linear_weight.load(param.fp8linear_name, param, loaded_weight, loaded_shard_id)


def _load_expert(
    layer: Any,
    param: Any,
    loaded_weight: Tensor,
    weight_name: str,
    shard_id: str,
    expert_id: int,
    return_success: bool = False,
) -> bool | None:
    weight = layer.fp8linear_weight

    def copy(tensor: Tensor) -> bool:
        return bool(
            weight.loader(param, tensor, weight_name, shard_id=shard_id, expert_id=expert_id, return_success=True)
        )

    local = layer._map_global_expert_id_to_local_expert_id(expert_id)
    with about(f"{weight_name} (expert {expert_id}, {shard_id})"):
        is_here: bool = weight.load(param.fp8linear_name, param, loaded_weight, shard_id, local, copy)
    return is_here if return_success else None


_load_expert.supports_moe_loading = True  # type: ignore[attr-defined]
