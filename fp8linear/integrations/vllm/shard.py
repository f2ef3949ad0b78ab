"""Loading one rank's piece of a linear layer, wherever its edges fall among the scale blocks.

A layer's parameters have the names, classes and shapes of stock vLLM's, so model code can fill them itself or replace
their loaders. Our loaders check each tensor and pass it to the layer's own.

Stock's grid of scales cannot describe a piece that cuts a block. When such a layer's scales reach our loader, the
parameter grows to one row for each weight row, and vLLM's loader then cuts the scales exactly as it cuts the codes.
The shapes tell how many rows are still sure to share their scales, which lets the kernels keep one for each such run.
Along K, a piece that starts inside a block keeps that block's scales and records how far in it starts. A rotated piece
keeps all of such a block's codes. Scales by row or by tensor become one for each row, whatever the cut. No stored code
or scale changes.

The `load_*` functions become a parameter's `weight_loader`, bound to the layer: vLLM unbinds such methods from what
it keeps for reloads, so the layer can still be freed.
"""

import inspect
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...checkpoint.dialects import Encoding
from ...errors import Error, about
from ...quant.quantized import Quantized, coarsen, scale_grid, scale_values
from ...quant.schemes import BLOCK_K, CHANNEL, FLOAT_DTYPES, MXFP8, round_up
from .engine import (
    BlockQuantScaleParameter,
    ChannelQuantScaleParameter,
    ColumnParallelLinear,
    GroupQuantScaleParameter,
    MergedColumnParallelLinear,
    ModelWeightParameter,
    PerTensorScaleParameter,
    QKVParallelLinear,
    ReplicatedLinear,
    RowParallelLinear,
)

PartId = int | str | tuple[int, ...] | None
"""Which fused parts a stored tensor holds, in vLLM's terms. None is all of them."""

_PLAIN_LOADERS = tuple(
    kind.weight_loader
    for kind in (
        ReplicatedLinear,
        ColumnParallelLinear,
        MergedColumnParallelLinear,
        QKVParallelLinear,
        RowParallelLinear,
    )
)
_MISMATCH = "the config and the weights disagree, so restore the config that the model was published with"


class Storage(NamedTuple):
    """How a layer is stored, and what stock vLLM's parameter for its scales looks like."""

    encoding: Encoding
    scale_name: str
    flat_channels: bool = False  # a scale for each row has the shape (N,) and not (N, 1)
    fine_inputs: bool = False  # one scale a token would be coarser than what the checkpoint asks for


class Shard:
    """Where a rank's piece lies in the stored layer, and which of its tensors have arrived."""

    def __init__(
        self, layer: Any, k: int, widths: Sequence[int], loader: Callable[..., None], part_names: Sequence[str]
    ) -> None:
        """`k` and `widths` are this rank's columns and its rows of each part."""
        self.layer, self.k, self.widths, self.loader = layer, k, list(widths), loader
        self.first_column = 0 if k == layer.input_size else layer.tp_rank * k
        self.parts: tuple[Any, ...] = getattr(layer, "shard_ids", (None,))
        self._names = dict(zip(self.parts, part_names, strict=True)) if len(part_names) == len(self.parts) else {}
        self._arrived: dict[str, set[Any]] = defaultdict(set)
        self._filled_by_model: set[str] | None = None  # known once the first load is over
        layer.fp8linear_shard = self

    def create_weight(self, dtype: torch.dtype, device: str | None = None) -> None:
        data = torch.zeros((sum(self.widths), self.k), dtype=dtype, device=device)
        self._register("weight", ModelWeightParameter, data, load_weight, input_dim=1, output_dim=0)

    def load_weight(self, param: Tensor, tensor: Tensor, part: PartId) -> None:
        if tensor.element_size() == 1:
            raise Error(
                f"it is stored as {tensor.dtype}, and the config leaves it unquantized; correct the quantization_config"
            )
        self._check_shape(param, tensor, part)
        self._deliver("weight", param, tensor, part)

    def take_missing(self, *names: str) -> list[str]:
        """Those of these tensors that have not arrived since the last call.

        Parameters start as zeros, so one that has changed without our loader was filled by the model's own code.
        """
        arrived, self._arrived = self._arrived, defaultdict(set)
        if self._filled_by_model is None:
            bypassed = {name: getattr(self.layer, name).data for name in names if not arrived[name]}
            self._filled_by_model = {name for name, data in bypassed.items() if data.view(torch.uint8).any()}
        return [
            self.tensor_name(name, part)
            for name in names
            for part, rows in zip(self.parts, self.widths, strict=False)
            if name not in self._filled_by_model and rows and part not in arrived[name]
        ]

    def tensor_name(self, name: str, part: PartId) -> str:
        if part in self._names:
            return f"{self._names[part]}.{name}"
        return f"{self.layer.prefix}.{name}" + ("" if part is None else f" (part {part})")

    def _stored_rows(self, part: PartId) -> int:
        """The rows of a stored tensor. For a layer with its own way of sharding, an upper bound."""
        layer = self.layer
        if self.parts == (None,):
            return layer.output_size
        rows = dict(zip(self.parts, layer.output_sizes, strict=False))
        if isinstance(layer, QKVParallelLinear):  # whose sizes count a KV head once for each rank holding it
            rows |= {kind: rows[kind] // layer.num_kv_head_replicas for kind in "kv"}
        return sum(rows[each] for each in self._expand(part))

    @property
    def _is_plain(self) -> bool:
        return type(self.layer).weight_loader in _PLAIN_LOADERS

    def _check_shape(self, param: Tensor, tensor: Tensor, part: PartId) -> None:
        """vLLM would cut a tensor that is too large down to size in silence."""
        shape = tuple(tensor.shape)
        if param.dim() == 2 and not getattr(param, "is_sharded_weight", False):
            wanted = (self._stored_rows(part) if self._is_plain or not shape else shape[0], self.layer.input_size)
            if shape != wanted:
                raise Error(f"it has shape {shape}, and the model needs {wanted}; {_MISMATCH}")

    def _deliver(self, name: str, param: Tensor, tensor: Tensor, part: PartId, loader: Any = None) -> None:
        (loader or self.loader)(param, tensor, *(() if part is None else (part,)))
        self._arrived[name].update(self._expand(part))

    def _expand(self, part: PartId) -> tuple[Any, ...]:
        if part is None or self.parts == (None,):
            return self.parts
        return part if isinstance(part, tuple) else (part,)

    def _register(self, name: str, kind: type, data: Tensor, loader: Callable[..., None], **dimensions: int) -> Any:
        self.layer.register_parameter(name, kind(data=data, weight_loader=MethodType(loader, self.layer), **dimensions))
        return getattr(self.layer, name)


class StoredShard(Shard):
    """The piece of a layer that the config says is stored in 8 bits."""

    def create_parameters(self, storage: Storage, is_dummy: bool) -> None:
        layer, encoding, n = self.layer, storage.encoding, sum(self.widths)
        self.encoding, self.scale_name, self.margins, self._by_rows = encoding, storage.scale_name, (0, 0), False
        self._has_blocks, self._fine_inputs = encoding.granularity == "block", storage.fine_inputs
        self._is_dummy = is_dummy
        height, width = encoding.block
        # Decided by shapes alone, so that a reload packs to the same layout. Each part of this piece starts, both here
        # and in its stored tensor, at a sum of multiples of these widths.
        last_is_whole = n == layer.output_size or getattr(layer, "padding_size", 0)
        self._run = math.gcd(height, *(self.widths[:-1] if last_is_whole else self.widths))
        unit = BLOCK_K if encoding.scheme.rotated else (encoding.stored_block or (1, 1))[1]
        cuts_columns = self.k != layer.input_size and self.k % unit != 0
        self._cuts_blocks = self._has_blocks and (self._run < height or cuts_columns)
        self._offset = self.first_column % width if self._has_blocks else 0
        self._row_grid = scale_grid((n, self.k), (1, width), self._offset)

        if encoding.scheme.rotated and cuts_columns:  # vLLM can only cut pieces that do not overlap, so we cut these
            end = self.first_column + self.k
            self.margins = (self.first_column % BLOCK_K, min(round_up(end, BLOCK_K), layer.input_size) - end)
            codes = torch.zeros((n, self.k + sum(self.margins)), dtype=encoding.scheme.code_dtype)
            self._register("weight", ChannelQuantScaleParameter, codes, load_weight, output_dim=0)
        else:
            self.create_weight(encoding.scheme.code_dtype)
        scales = self._create_scales(storage)
        layer.weight_block_size = encoding.stored_block and list(encoding.stored_block)
        if self._cuts_blocks:
            scales.weight_loader_numel = math.prod(self._row_grid)  # by which a reload knows that the layer is whole
            if is_dummy:
                self._grow(scales)
        if not self._has_blocks:
            unused = torch.ones(len(self.widths), dtype=torch.float32)
            self._register("input_scale", PerTensorScaleParameter, unused, load_nothing)
            layer.input_scale.weight_loader_numel = 0

    def _create_scales(self, storage: Storage) -> Any:
        encoding = storage.encoding
        shape = encoding.scale_shapes(sum(self.widths), self.k)[0]
        dimensions = {"output_dim": 0}
        if encoding.granularity == "tensor":
            kind, shape, dimensions = PerTensorScaleParameter, (len(self.widths),), {}
        elif encoding.granularity == "channel":
            kind, shape = ChannelQuantScaleParameter, shape[: 1 if storage.flat_channels else 2]
        else:
            kind = GroupQuantScaleParameter if encoding.block[0] == 1 else BlockQuantScaleParameter
            dimensions["input_dim"] = len(shape) // 2
        data = torch.zeros(shape, dtype=encoding.scheme.scale_dtype)
        return self._register(self.scale_name, kind, data, load_scales, **dimensions)

    @property
    def holds_16_bits(self) -> bool:
        return self.layer.weight.dtype in FLOAT_DTYPES

    def load_weight(self, param: Tensor, tensor: Tensor, part: PartId) -> None:
        if tensor.dtype in FLOAT_DTYPES and param.dtype not in FLOAT_DTYPES and not self._arrived["weight"]:
            param.data = param.new_zeros((len(param), self.k), dtype=self.layer.params_dtype)
        if tensor.dtype != param.dtype and not (tensor.dtype in FLOAT_DTYPES and param.dtype in FLOAT_DTYPES):
            cure = 'name the layer in the "ignore" option' if param.dtype.itemsize != tensor.itemsize else _MISMATCH
            raise Error(f"it is stored as {tensor.dtype}, and its layer holds {param.dtype}; {cure}")
        self._check_shape(param, tensor, part)
        if any(self.margins):
            before = self.margins[0] if tensor.itemsize == 1 else 0
            tensor = tensor.narrow(1, self.first_column - before, param.shape[1])
        self._deliver("weight", param, tensor, part)

    def load_scales(self, param: Any, tensor: Tensor, part: PartId) -> None:
        encoding, models_loader, rows = self.encoding, self._models_loader(), self._stored_rows(part)
        self._is_dummy = False
        if (models_loader or not self._is_plain) and encoding.granularity != "tensor" and tensor.dim():
            rows = min(rows, tensor.shape[0] * encoding.block[0])
        # Decoding looks at the codes' type and shape only, and they may not have arrived.
        codes = tensor.new_empty((), dtype=encoding.scheme.code_dtype).expand(rows, self.layer.input_size)
        if self._cuts_blocks or models_loader:
            piece = encoding.decode(codes, tensor).columns(self.first_column, self.first_column + self.k)
            self._grow(param)
            cut_by_rows = ChannelQuantScaleParameter(data=param.data, output_dim=0, weight_loader=None)
            cut_by_rows.tp_rank, cut_by_rows.tp_size = self.layer.tp_rank, self.layer.tp_size
            self._deliver(self.scale_name, cut_by_rows, piece.per_row().scales, part, models_loader)
            return
        encoding.check(codes.dtype, tuple(codes.shape), tensor.dtype, tuple(tensor.shape))
        values = tensor.view(torch.uint8) if encoding.scheme == MXFP8 else scale_values(tensor)
        height = len(values) if values.dim() else 1
        shape = {1: (height,), 2: (height, -1), 4: (height, 1, -1, 1)}[param.dim()]
        self._deliver(self.scale_name, param, values.reshape(shape), part)

    def stored(self) -> Quantized:
        """The loaded piece. It has the checkpoint's blocks unless an edge cuts through one."""
        codes, scales = self.layer.weight.data, getattr(self.layer, self.scale_name).data
        rotated = self.encoding.scheme.rotated
        wrap = partial(Quantized, codes, offset=0 if rotated else self._offset, rotated=rotated, margins=self.margins)
        if self.encoding.granularity == "tensor":
            scales = scales.repeat_interleave(scales.new_tensor(self.widths, dtype=torch.long))
        if not self._has_blocks:
            weight = wrap(scales.reshape(-1, 1).clone(), CHANNEL)
            return weight.per_k_block() if self._fine_inputs else weight
        if not self._by_rows:  # one grid for the whole piece, as stock vLLM reads it
            if self._offset or any(self.margins):
                raise Error(f"the model fills scales that cannot describe {self.k} columns; use fewer ranks")
            scales = self.encoding.decode(codes, scales).per_row().scales
        height, width = self.encoding.block
        run = 1 if self._models_loader() else self._run
        if self._is_dummy:  # whose scales differ in every row, and must pack as real ones will
            scales = scales[::run].repeat_interleave(run, 0)[: len(scales)]
        weight = wrap(scales.clone(), (1, width), run=run)  # `ops.pack` checks the run, since a class may shard oddly
        return coarsen(weight) if run == height > 1 else weight

    def reclaim_scales(self) -> bool:
        """Take back block scales that the model has given its loader for rows, and say whether it had."""
        scales, loader = getattr(self.layer, self.scale_name), self._models_loader()
        if loader is None or getattr(scales, "weight_loader", None) is not loader or self.encoding.block[0] == 1:
            return False
        scales.weight_loader = MethodType(load_scales, self.layer)
        return True

    def has_scales(self) -> bool:
        return bool(self._arrived[self.scale_name])

    def _grow(self, scales: Tensor) -> None:
        self._by_rows = True
        if self._has_blocks:  # for the models that dequantize a layer themselves
            self.layer.weight_block_size = [1, self.encoding.block[1]]
        if scales.shape != self._row_grid:
            scales.data = scales.new_zeros(self._row_grid)

    def _models_loader(self) -> Callable[..., None] | None:
        """A loader with which the model shards the weight's rows in its own way. The scales must follow them."""
        loader = inspect.unwrap(getattr(self.layer.weight, "weight_loader", self.loader))
        is_split_by_rows = sum(self.widths) != self.layer.output_size and self.encoding.granularity != "tensor"
        return loader if is_split_by_rows and not isinstance(loader, MethodType) else None


def load_weight(layer: Any, param: Tensor, loaded_weight: Tensor, loaded_shard_id: PartId = None) -> None:
    shard = layer.fp8linear_shard
    with about(shard.tensor_name("weight", loaded_shard_id)):
        _check_unpacked(layer)
        shard.load_weight(param, loaded_weight, loaded_shard_id)


def load_scales(layer: Any, param: Tensor, loaded_weight: Tensor, loaded_shard_id: PartId = None) -> None:
    shard = layer.fp8linear_shard
    with about(shard.tensor_name(shard.scale_name, loaded_shard_id)):
        _check_unpacked(layer)
        shard.load_scales(param, loaded_weight, loaded_shard_id)


def load_nothing(layer: Any, param: Tensor, loaded_weight: Tensor, loaded_shard_id: PartId = None) -> None:
    """For a static input scale, which vLLM insists on putting somewhere. We scale inputs dynamically."""


def _check_unpacked(layer: Any) -> None:
    if layer.weight.dtype == torch.uint8:
        raise Error("the layer is already packed; update weights through vLLM's reload_weights, not load_weights")
