"""Loading one rank's piece of a linear layer, wherever its edges fall among the scale blocks.

vLLM's loaders cut tensors by rows, and know which rows each rank needs. So scales reach them repeated for every row,
and are cut exactly as the codes are. Along K a piece that starts inside a block keeps that block's scales and
records how far in it starts. A rotated piece keeps all of such a block's codes. No stored code or scale changes.

The `load_*` functions become a parameter's `weight_loader`, bound to the layer: vLLM unbinds such methods from what
it keeps for reloads, so the layer can still be freed.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers import linear

from ...checkpoint.dialects import Encoding
from ...errors import Error, about
from ...quant.quantized import Quantized, scale_grid
from ...quant.schemes import BLOCK_K, FLOAT_DTYPES, round_up

PartId = int | str | tuple[int, ...] | None
"""Which fused parts a stored tensor holds, in vLLM's terms. None is all of them."""

_PLAIN_LOADERS = tuple(
    getattr(linear, f"{kind}Linear").weight_loader
    for kind in ("Replicated", "ColumnParallel", "MergedColumnParallel", "QKVParallel", "RowParallel")
)
_MISMATCH = "the config and the weights disagree, so download or convert the model again"


class Shard:
    """Where a rank's piece lies in the stored layer, and which of its tensors have arrived."""

    def __init__(
        self,
        layer: Any,
        k: int,
        widths: Sequence[int],
        loader: Callable[..., None],
        part_names: Sequence[str],
        encoding: Encoding | None = None,
        scale_name: str = "",
    ) -> None:
        """`k` and `widths` are this rank's columns and its rows of each part. No `encoding` means 16-bit weights."""
        self.layer, self.k, self.widths, self.loader = layer, k, list(widths), loader
        self.encoding, self.scale_name = encoding, scale_name
        self.first_column = 0 if k == layer.input_size else layer.tp_rank * k
        self.margins = (0, 0)
        if encoding is not None and encoding.scheme.rotated:
            end = self.first_column + k
            self.margins = (self.first_column % BLOCK_K, min(round_up(end, BLOCK_K), layer.input_size) - end)
        self.parts: tuple[Any, ...] = getattr(layer, "shard_ids", (None,))
        self._names = dict(zip(self.parts, part_names, strict=True)) if len(part_names) == len(self.parts) else {}
        self._arrived: dict[str, set[Any]] = defaultdict(set)

    def create_parameters(self, dtype: torch.dtype) -> None:
        """Give the layer parameters for vLLM to load into. A 16-bit weight takes no memory until it arrives."""
        layer, encoding, shape = self.layer, self.encoding, (sum(self.widths), self.k)
        layer.fp8linear_shard = self
        if encoding is None:
            self._register("weight", torch.empty(shape, dtype=dtype, device="meta"), load_weight, input_dim=1)
            return
        scheme, block = encoding.scheme, (1, encoding.block[1])
        grid = scale_grid(shape, block, self.first_column % block[1])
        codes = torch.empty((shape[0], self.k + sum(self.margins)), dtype=scheme.code_dtype)
        self._register("weight", codes, load_weight, **({} if any(self.margins) else {"input_dim": 1}))
        self._register(self.scale_name, torch.zeros(grid, dtype=scheme.scale_dtype), load_scales)
        layer.weight_block_size = list(block)  # for the models that dequantize a layer themselves
        if encoding.granularity != "block":
            self._register("input_scale", torch.empty(0), load_nothing)

    def stored(self) -> Quantized:
        """The loaded piece. It has the checkpoint's blocks unless an edge cuts through one."""
        assert self.encoding is not None
        height, width = self.encoding.block
        # Decided by shapes alone, so that a reload packs to the same layout.
        split_by_rows = sum(self.widths) != self.layer.output_size
        if any(rows % height for rows in (self.widths if split_by_rows else self.widths[:-1])):
            height = 1
        scales = getattr(self.layer, self.scale_name).data[::height].clone()
        if self.encoding.scheme.rotated:
            return Quantized(self.layer.weight.data, scales, (height, width), rotated=True, margins=self.margins)
        return Quantized(self.layer.weight.data, scales, (height, width), self.first_column % width)

    def take_missing(self) -> list[str]:
        """The tensors that have not arrived since the last call."""
        arrived, self._arrived = self._arrived, defaultdict(set)
        return [
            self.tensor_name(name, part)
            for name in ("weight", self.scale_name)
            for part, rows in zip(self.parts, self.widths, strict=False)
            if name and rows and part not in arrived[name]
        ]

    def tensor_name(self, name: str, part: PartId) -> str:
        if part in self._names:
            return f"{self._names[part]}.{name}"
        return f"{self.layer.prefix}.{name}" + ("" if part is None else f" (part {part})")

    def stored_rows(self, part: PartId) -> int:
        """The rows of a stored tensor. For a layer with its own way of sharding, an upper bound."""
        layer = self.layer
        if self.parts == (None,):
            return layer.output_size
        rows = dict(zip(self.parts, layer.output_sizes, strict=False))
        if isinstance(layer, linear.QKVParallelLinear):  # whose sizes count a KV head once for each rank holding it
            rows |= {kind: rows[kind] // layer.num_kv_head_replicas for kind in "kv"}
        return sum(rows[each] for each in self._expand(part))

    @property
    def is_plain(self) -> bool:
        return type(self.layer).weight_loader in _PLAIN_LOADERS

    def deliver(self, name: str, param: Tensor, tensor: Tensor, part: PartId) -> None:
        self.loader(param, tensor, *(() if part is None else (part,)))
        self._arrived[name].update(self._expand(part))

    def _expand(self, part: PartId) -> tuple[Any, ...]:
        if part is None or self.parts == (None,):
            return self.parts
        return part if isinstance(part, tuple) else (part,)

    def _register(self, name: str, data: Tensor, loader: Callable[..., None], **attributes: int) -> None:
        parameter = nn.Parameter(data, requires_grad=False)
        vars(parameter).update(attributes, output_dim=0, weight_loader=MethodType(loader, self.layer))
        self.layer.register_parameter(name, parameter)


def load_weight(layer: Any, param: Tensor, loaded_weight: Tensor, loaded_shard_id: PartId = None) -> None:
    shard: Shard = layer.fp8linear_shard
    shape, dtype = tuple(loaded_weight.shape), loaded_weight.dtype
    with about(shard.tensor_name("weight", loaded_shard_id)):
        _check_unpacked(layer)
        if shard.encoding is None:
            check_unquantized(loaded_weight)
        elif dtype != shard.encoding.scheme.code_dtype:
            cure = 'name the layer in the "ignore" option' if dtype in FLOAT_DTYPES else _MISMATCH
            raise Error(f"it is stored as {dtype}, and the config says {shard.encoding.scheme.name}; {cure}")
        wanted = (shard.stored_rows(loaded_shard_id) if shard.is_plain or not shape else shape[0], layer.input_size)
        if shape != wanted:
            raise Error(f"it has shape {shape}, and the model needs {wanted}; {_MISMATCH}")
    if any(shard.margins):  # vLLM can only cut pieces that do not overlap
        loaded_weight = loaded_weight.narrow(1, shard.first_column - shard.margins[0], shard.k + sum(shard.margins))
    shard.deliver("weight", param, loaded_weight, loaded_shard_id)


def load_scales(layer: Any, param: Tensor, loaded_weight: Tensor, loaded_shard_id: PartId = None) -> None:
    shard: Shard = layer.fp8linear_shard
    encoding = shard.encoding
    assert encoding is not None
    rows = shard.stored_rows(loaded_shard_id)
    if not shard.is_plain and encoding.granularity != "tensor" and loaded_weight.dim():
        rows = min(rows, loaded_weight.shape[0] * encoding.block[0])
    # Decoding looks at the codes' type and shape only, and they may not have arrived.
    codes = loaded_weight.new_empty((), dtype=encoding.scheme.code_dtype).expand(rows, layer.input_size)
    with about(shard.tensor_name(shard.scale_name, loaded_shard_id)):
        _check_unpacked(layer)
        piece = encoding.decode(codes, loaded_weight).columns(shard.first_column, shard.first_column + shard.k)
    shard.deliver(shard.scale_name, param, piece.per_row().scales, loaded_shard_id)


def load_nothing(layer: Any, param: Tensor, loaded_weight: Tensor, loaded_shard_id: PartId = None) -> None:
    """For a static input scale, which vLLM insists on putting somewhere. We scale inputs dynamically."""


def check_unquantized(weight: Tensor) -> None:
    if weight.element_size() == 1:
        raise Error(
            f"it is stored as {weight.dtype}, and the config leaves it unquantized; "
            'correct the quantization_config, or take the layer out of the "ignore" option'
        )


def _check_unpacked(layer: Any) -> None:
    if layer.weight.dtype == torch.uint8:
        raise Error("the layer is already packed; update weights through vLLM's reload_weights, not load_weights")
