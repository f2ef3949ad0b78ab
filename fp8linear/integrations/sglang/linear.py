"""The linear method, and the core's served weight on SGLang's parameters and loaders."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import ops
from ...errors import Error
from ...kernels.layout import parse_layout
from ...quant.schemes import FLOAT_DTYPES
from ...serving.decision import OnLoad, Stored
from ...serving.linear import Cut
from ...serving.shard import LinearShard, PartId, Span
from ...serving.staging import StagedLinear
from . import engine
from .engine import (
    ChannelQuantScaleParameter,
    LinearMethodBase,
    MergedColumnParallelLinear,
    QKVParallelLinear,
    RowParallelLinear,
    get_group_rank_size,
)

PLAIN_LAYERS = (
    engine.LinearBase,  # of which SGLang makes one only to ask about a name
    engine.ReplicatedLinear,
    engine.ColumnParallelLinear,
    MergedColumnParallelLinear,
    QKVParallelLinear,
    RowParallelLinear,
)
_PARAMETERS = {
    "matrix": partial(engine.ModelWeightParameter, output_dim=0, input_dim=1),
    "rows": partial(ChannelQuantScaleParameter, output_dim=0),
    "blocks": partial(engine.BlockQuantScaleParameter, output_dim=0),
    "groups": partial(engine.GroupQuantScaleParameter, output_dim=0),
    "parts": engine.PerTensorScaleParameter,
}


class MlpInput(NamedTuple):
    """Given to an MLP's down projection, this makes it compute the whole MLP."""

    x: Tensor
    gate_up: tuple[Any, ...]  # that layer's operands


@dataclass(frozen=True, slots=True)
class Finished:
    """What a fused norm gives to model code in place of its output, whose reader has already run.

    It is no tensor, so code that opened it would fail, and not compute something else.
    """

    shape: torch.Size
    reader: Any
    output: Tensor


class PackedMethod(LinearMethodBase):
    """Serves one layer. Models pass quantized inputs to subclasses of `Fp8LinearMethod`, so it must not be one."""

    weight: tuple[Tensor, ...] = ()  # the packed codes and scales, once the layer has loaded. They never move.

    def __init__(self, config: Any, source: Stored | OnLoad, name: str, part_names: Sequence[str]) -> None:
        self.source, self.name, self.part_names = source, name, part_names
        self.terms, self.report = config.terms, config.rules.report
        self.waits_for_memory = config.rules.dialect is None and not config.is_dummy
        # SGLang's loaders cut this layer's scales by the block that they find here.
        block = source.encoding.stored_block if isinstance(source, Stored) else None
        self.quant_config = SimpleNamespace(weight_block_size=block and list(block), get_name=config.get_name)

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
        layer.input_size_per_partition, layer.logical_widths = input_size_per_partition, output_partition_sizes
        layer.output_size_per_partition, layer.orig_dtype = sum(output_partition_sizes), params_dtype
        shard = _shard(layer, input_size_per_partition, output_partition_sizes)
        names = (
            dict(zip(shard.widths, self.part_names, strict=True)) if len(self.part_names) == len(shard.widths) else {}
        )
        self.served = LinearWeight(layer, self.name, self.source, self.terms, shard, params_dtype, names)
        self.served.loader = extra_weight_attrs["weight_loader"]
        self.served.declare("meta" if self.waits_for_memory else None)

    def process_weights_after_loading(self, layer: Any) -> None:
        served = self.served
        served.finish()
        if served.key and not self.weight:
            self.weight = served.held["weight"], served.held[served.scale_name]
            bias = layer.bias if adds_bias(layer) else None
            ops.prepare(parse_layout(served.key), served.device, served.dtype, None if bias is None else bias.dtype)
        self.report.log_if_complete()

    def operands(self, bias: Tensor | None) -> tuple[Any, ...]:
        """The weight, as our operators take it."""
        if self.served.refusal or not self.weight:
            self.served.check()
        return *self.weight, bias, self.served.key

    def apply(self, layer: Any, x: Any, bias: Tensor | None = None) -> Tensor:
        if isinstance(x, Tensor):
            return torch.ops.fp8linear.linear(x, *self.operands(bias))
        if isinstance(x, MlpInput):
            return torch.ops.fp8linear.mlp(x.x, *x.gate_up, *self.operands(bias))
        if isinstance(x, Finished) and x.reader is layer:
            return x.output
        raise Error(f'{self.name}: the model has quantized its input for SGLang\'s kernels; name it in "ignore"')

    def apply_into(self, layer: Any, x: Any, out: Tensor, bias: Tensor | None = None) -> Tensor:
        return out.copy_(self.apply(layer, x, bias))


engine.WEIGHT_LOADER_V2_SUPPORTED.append(PackedMethod.__name__)


class LinearWeight(StagedLinear):
    loader: Callable[..., None]

    def _register(self, name: str, cut: Cut, data: Tensor) -> Any:
        def load(param: Tensor, loaded_weight: Tensor, loaded_shard_id: PartId = None) -> None:
            self.load(name, param, loaded_weight, loaded_shard_id)

        axes = {"input_dim": data.dim() // 2} if cut in ("blocks", "groups") else {}
        param = _PARAMETERS[cut](
            data=self.placeholder(name, data) if data.is_meta else data, weight_loader=load, **axes
        )
        self.layer.register_parameter(name, param)
        return param

    def _copy(self, param: Tensor, tensor: Tensor, part: PartId, by_rows: bool = False) -> None:
        if by_rows:
            param = ChannelQuantScaleParameter(data=param.data, output_dim=0, weight_loader=None)
        if tensor.dtype in FLOAT_DTYPES and tensor.itemsize > param.itemsize:  # which some of SGLang's loaders refuse
            tensor = tensor.to(param.dtype)
        self.loader(param, tensor, *(() if part is None else (part,)))

    def _models_loader(self) -> None:
        """A layer whose weight the model touches is not ours."""

    def _hand_over(self) -> None:
        self.layer.quant_method = engine.UnquantizedLinearMethod()
        self.layer.quant_method.process_weights_after_loading(self.layer)


def operands_of(layer: Any) -> tuple[Any, ...]:
    """Those that the layer's own `forward` would lead to."""
    return layer.quant_method.operands(layer.bias if adds_bias(layer) else None)


def adds_bias(layer: Any) -> bool:
    """Whether the layer passes its bias to `apply`."""
    is_left_to_rank_zero = isinstance(layer, RowParallelLinear) and get_group_rank_size(layer.tp_group)[0] > 0
    return not layer.skip_bias_add and not is_left_to_rank_zero


def _shard(layer: Any, k: int, widths: Sequence[int]) -> LinearShard:
    columns = Span(0 if k == layer.input_size else get_group_rank_size(layer.tp_group)[0] * k, k, layer.input_size)
    stored: dict[Any, int] = {None: layer.output_size}
    if isinstance(layer, QKVParallelLinear):
        heads, pairs = layer.total_num_heads, layer.total_num_kv_heads
        stored = {"q": heads * layer.head_size, "k": pairs * layer.head_size, "v": pairs * layer.v_head_size}
    elif isinstance(layer, MergedColumnParallelLinear):
        stored = dict(enumerate(layer.output_sizes))
    own = dict(zip(stored, widths, strict=True))
    return LinearShard(columns, own, stored, tuple(widths), has_all_rows=sum(widths) == layer.output_size)
