"""Loading one rank's share of a layer of experts, wherever its edges fall among the scale blocks.

The parameters have the names and shapes of stock vLLM's, so model code can fill them itself. Our loader checks each
tensor and passes it to the layer's own, which knows which experts are here and cuts them along the inner size.

That loader can only cut pieces that do not overlap. But two ranks whose shards meet inside a block both need that
block's scales, and for a rotated down projection its codes too. So we cut those, and pass on one copy of our piece for
each rank. No stored code or scale changes.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from ....errors import Error, about
from ....ops.functional import quantize_weight
from ....quant.experts import ExpertWeights, Grid, Stack
from ....quant.quantized import scale_values
from ....quant.schemes import BLOCK_K, FLOAT_DTYPES, Block, Scheme, ceil_div, round_up
from ..engine import MoEActivation
from ..shard import Storage
from .kernel import STACKS

_PROJECTIONS = {"w1": "gate", "w3": "up", "w2": "down"}
_MISMATCH = "the config and the weights disagree, so restore the config that the model was published with"
_VALUES_AT_ONCE = 2**25  # bounds the quantizer's temporaries


class Shard:
    """Where a rank's share lies in the stored experts, and which of their tensors have arrived."""

    def __init__(self, layer: Any, experts: int, hidden: int, inner: int, loader: Callable[..., Any]) -> None:
        self.layer, self.moe, self.loader = layer, layer.moe_config, loader
        self.experts, self.hidden, self.inner = experts, hidden, inner
        self.start = self.moe.tp_rank * inner
        self.parts = self.moe.w13_num_shards
        self.rows = self.parts * inner
        self.interleaved = self.moe.activation == MoEActivation.SWIGLUOAI
        self.margins = (0, 0)
        self._arrived: dict[str, set[tuple[int, str]]] = defaultdict(set)
        layer.fp8linear_shard = self

    def create_weights(self, dtype: torch.dtype, device: str | None = None) -> None:
        self._register("w13_weight", (self.rows, self.hidden), dtype, device)
        self._register("w2_weight", (self.hidden, self.inner + sum(self.margins)), dtype, device)
        if self.moe.has_bias:
            self._register("w13_bias", (self.rows,), self.layer.params_dtype, device)
            self._register("w2_bias", (self.hidden,), self.layer.params_dtype, device)

    def load(self, param: Any, tensor: Tensor, name: str, part: str, expert: int) -> bool:
        """Returns whether the expert is on this rank."""
        own = param.fp8linear_name
        local = self.layer._map_global_expert_id_to_local_expert_id(expert)
        if local >= 0 and part in _PROJECTIONS:  # a model may have parts of its own, and a loader for them
            tensor = self._adapt(own, param, tensor, part)
        is_here = bool(self.loader(param, tensor, name, shard_id=part, expert_id=expert, return_success=True))
        if is_here:
            experts = range(self.experts) if tensor.dim() == 3 else [local]
            parts = [part] if part in _PROJECTIONS else self._parts_of(own)
            self._arrived[own].update((each, part) for each in experts for part in parts)
        return is_here

    def take_missing(self, *leaves: str) -> list[str]:
        """What has not arrived, since the last call, of both projections' tensors with these endings.

        Parameters start as zeros, so one that has changed without our loader was filled by the model's own code.
        """
        arrived, self._arrived = self._arrived, defaultdict(set)
        names = [f"{stack}_{leaf}" for leaf in leaves for stack in STACKS]
        return [
            f"{name.partition('_')[2]} of the {self._projection(part)} projection of local expert {expert}"
            for name in names
            if arrived[name] or not getattr(self.layer, name).data.view(torch.uint8).max()
            for expert in range(self.experts)
            for part in self._parts_of(name)
            if (expert, part) not in arrived[name]
        ]

    def quantized(self, scheme: Scheme, block: Block) -> ExpertWeights:
        """From 16-bit weights. The gate and the up projection are quantized apart, as a converter would."""
        up, down = self.layer.w13_weight.data, self.layer.w2_weight.data
        parts = 1 if self.interleaved else self.parts
        return ExpertWeights(_quantize(up, scheme, block, parts), _quantize(down, scheme, block, 1), self.interleaved)

    def _adapt(self, name: str, param: Tensor, tensor: Tensor, part: str) -> Tensor:
        """Check a stored tensor, and make it one that vLLM's loader will cut rightly."""
        if not name.endswith("_weight"):
            return tensor
        if tensor.dtype != param.dtype and not (tensor.dtype in FLOAT_DTYPES and param.dtype in FLOAT_DTYPES):
            cure = 'name the experts in the "ignore" option' if param.itemsize < tensor.itemsize else _MISMATCH
            raise Error(f"it is stored as {tensor.dtype}, and its layer holds {param.dtype}; {cure}")
        if tensor.shape[-2:] != (shape := self._stored_shape(part)):  # vLLM would pad a small one in silence
            raise Error(f"it has shape {tuple(tensor.shape)}, and the model needs {shape}; {_MISMATCH}")
        if part == "w2" and any(self.margins):
            return self._for_every_rank(tensor.narrow(-1, self.start - self.margins[0], param.shape[-1]), -1)
        return tensor

    def _for_every_rank(self, piece: Tensor, axis: int) -> Tensor:
        return torch.cat([piece] * self.moe.tp_size, axis)

    def _stored_shape(self, part: str) -> tuple[int, int]:
        inner, hidden = self.moe.intermediate_size, self.moe.hidden_dim_unpadded
        return (hidden, inner) if part == "w2" else (inner, hidden)

    def _parts_of(self, name: str) -> tuple[str, ...]:
        return ("w2",) if name.startswith("w2") else ("w1", "w3")[: self.parts]

    def _projection(self, part: str) -> str:
        return "up" if part == "w1" and not self.moe.is_act_and_mul else _PROJECTIONS[part]

    def _register(self, name: str, shape: tuple[int, ...], dtype: torch.dtype, device: str | None = None) -> Any:
        param: Any = nn.Parameter(torch.zeros((self.experts, *shape), dtype=dtype, device=device), requires_grad=False)
        param.weight_loader, param.fp8linear_name = MethodType(load_expert, self.layer), name
        self.layer.register_parameter(name, param)
        return param


class StoredShard(Shard):
    """The share of a layer that the config says is stored in 8 bits."""

    def create_parameters(self, storage: Storage) -> None:
        layer, encoding = self.layer, storage.encoding
        self.encoding, self.scale_name = encoding, storage.scale_name
        self.row_offset = self.offset = 0
        if encoding.scheme.rotated:
            end = self.start + self.inner
            self.margins = (self.start % BLOCK_K, min(round_up(end, BLOCK_K), self.moe.intermediate_size) - end)
        elif encoding.granularity == "block":
            self.row_offset, self.offset = (self.start % size for size in encoding.block)
        self.create_weights(encoding.scheme.code_dtype)
        layer.weight_block_size = encoding.stored_block and list(encoding.stored_block)
        for stack, shape in zip(STACKS, self._scale_shapes(storage), strict=True):
            scales = self._register(f"{stack}_{self.scale_name}", shape, encoding.scheme.scale_dtype)
            scales.quant_method = encoding.granularity
            if encoding.granularity == "block":
                setattr(layer, f"{stack}_input_scale", None)
            else:  # vLLM insists on putting a static input scale somewhere, and we scale inputs dynamically
                unused = self._register(f"{stack}_input_scale", (), torch.float32)
                unused.quant_method, unused.weight_loader_numel = "tensor", 0

    def _scale_shapes(self, storage: Storage) -> Iterator[tuple[int, ...]]:
        granularity, block = storage.encoding.granularity, storage.encoding.block
        if granularity == "tensor":
            yield from ((self.parts,), ())
        elif granularity == "channel":
            yield from ((rows,) if storage.flat_channels else (rows, 1) for rows in (self.rows, self.hidden))
        else:
            yield Grid(self.rows, self.hidden, block, self.parts, self.row_offset).shape
            yield Grid(self.hidden, self.inner + sum(self.margins), block, offset=self.offset).shape

    def load(self, param: Any, tensor: Tensor, name: str, part: str, expert: int) -> bool:
        return param.fp8linear_name.endswith("_input_scale") or super().load(param, tensor, name, part, expert)

    def stored(self) -> ExpertWeights:
        scheme = self.encoding.scheme
        up, down = (
            [getattr(self.layer, f"{stack}_{leaf}").data for leaf in ("weight", self.scale_name)] for stack in STACKS
        )
        return ExpertWeights(
            Stack.from_checkpoint(scheme, *up, parts=self.parts, row_offset=self.row_offset),
            Stack.from_checkpoint(scheme, *down, offset=self.offset, margins=self.margins),
            self.interleaved,
        )

    def _adapt(self, name: str, param: Tensor, tensor: Tensor, part: str) -> Tensor:
        if not name.endswith(self.scale_name):
            return super()._adapt(name, param, tensor, part)
        if tensor.dim() == 3:  # of all the experts here
            return torch.stack([self._adapt(name, param, each, part) for each in tensor])
        encoding, shape = self.encoding, self._stored_shape(part)
        if encoding.granularity != "block":
            encoding.check(encoding.scheme.code_dtype, shape, tensor.dtype, tuple(tensor.shape))
            return scale_values(tensor).reshape(() if encoding.granularity == "tensor" else (-1, *param.shape[2:]))
        # Decoding looks at the codes' type and shape only, and they may not have arrived.
        scales = encoding.decode(tensor.new_empty((), dtype=encoding.scheme.code_dtype).expand(shape), tensor).scales
        axis = int(part == "w2")
        size = encoding.block[axis]
        if self.inner % size == 0:
            return scales
        first = self.start // size
        return self._for_every_rank(scales.narrow(axis, first, ceil_div(self.start + self.inner, size) - first), axis)


def load_expert(
    layer: Any,
    param: Tensor,
    loaded_weight: Tensor,
    weight_name: str,
    shard_id: str,
    expert_id: int,
    return_success: bool = False,
) -> bool | None:
    """A parameter's `weight_loader`, bound to the layer: vLLM unbinds such methods from what it keeps for reloads."""
    with about(f"{weight_name} (expert {expert_id}, {shard_id})"):
        if layer.w13_weight.dtype == torch.uint8:
            raise Error("the layer is already packed; update weights through vLLM's reload_weights, not load_weights")
        is_here: bool = layer.fp8linear_shard.load(param, loaded_weight, weight_name, shard_id, expert_id)
    return is_here if return_success else None


load_expert.supports_moe_loading = True  # type: ignore[attr-defined]


def _quantize(values: Tensor, scheme: Scheme, block: Block, parts: int) -> Stack:
    """Many matrices go through the quantizer as one, each filled to whole blocks of rows."""
    matrices = values.unflatten(1, (parts, -1)).flatten(0, 1)
    _, rows, columns = matrices.shape
    filled, step = round_up(rows, block[0]), ceil_div(_VALUES_AT_ONCE, rows * columns)
    codes, scales = torch.empty_like(matrices, dtype=scheme.code_dtype), []
    for some, target in zip(matrices.split(step), codes.split(step), strict=True):
        weight = quantize_weight(pad(some, (0, 0, 0, filled - rows)).flatten(0, 1), scheme, block)
        target.copy_(weight.codes.unflatten(0, (-1, filled))[:, :rows])
        scales.append(weight.scales)
    stacked = torch.cat(scales).unflatten(0, (len(values), -1))
    return Stack.from_checkpoint(scheme, codes.view(values.shape), stacked, parts=parts)
