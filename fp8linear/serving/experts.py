"""One rank's share of a layer of experts: declaring its parameters, checking each tensor, and packing them.

The engine's own loader does the copying. It knows which experts are here, and cuts them along the inner size, but only
into pieces that do not overlap. Two ranks whose shards meet inside a block both need that block's scales, and for a
rotated down projection its codes too. So we cut those, and pass on one copy of our piece for each rank.
"""

from abc import abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ..checkpoint.dialects import unguarded
from ..errors import Error, about
from ..kernels.moe.problem import Projection, parse_experts_layout
from ..ops.functional import quantize_stack
from ..ops.packed_experts import PackedExperts, pack_experts
from ..paths import select_path
from ..quant import reencoding
from ..quant.experts import ExpertWeights
from ..quant.grid import Grid
from ..quant.quantized import Quantized, scale_values
from ..quant.schemes import INT8_BLOCK, ceil_div
from .decision import OnLoad, Stored
from .life import MISMATCH, ServedWeight, Terms
from .shard import ExpertsShard

STACKS = ("w13", "w2")
"""What engines call the first projection and the second."""

_PROJECTIONS = {"w1": "gate", "w3": "up", "w2": "down"}
_UNUSED = ("input_scale", "input_zero_point", "weight_zero_point")


class ServedExperts(ServedWeight):
    """Once they are packed, the layer's parameters hold the tensors that our operators take.

    Each has one row for each expert, and nothing else describes a single expert, so an engine can move one by copying
    its rows.
    """

    code_names = tuple(f"{stack}_weight" for stack in STACKS)

    def __init__(
        self, layer: Any, name: str, source: Stored | OnLoad, terms: Terms, shard: ExpertsShard, dtype: torch.dtype
    ) -> None:
        super().__init__(layer, name, source, terms)
        self.shard, self.dtype = shard, dtype
        self.margins, self._offsets = (0, 0), [0, 0]  # where the share starts in its first block, along N and along K
        if isinstance(source, Stored):
            encoding = source.encoding
            self.margins = shard.inner.margins(encoding)
            if encoding.granularity == "block" and not encoding.scheme.rotated:
                self._offsets = [shard.inner.start % size for size in encoding.block]

    @abstractmethod
    def _register(self, name: str, data: Tensor) -> Any:
        """For an adapter: give the layer this parameter, whose loader calls `load`."""

    def declare(self, device: str | None = None) -> None:
        """Give the layer its parameters. 16-bit weights may wait on the device "meta" until they arrive."""
        source, shard = self.source, self.shard

        def add(leaf: str, shapes: Iterable[tuple[int, ...]], dtype: torch.dtype) -> Iterator[Any]:
            for stack, shape in zip(STACKS, shapes, strict=True):
                yield self._register(
                    f"{stack}_{leaf}", torch.zeros((shard.experts, *shape), dtype=dtype, device=device)
                )

        rows, columns = shard.parts * shard.inner.size, shard.inner.size + sum(self.margins)
        held = source.encoding.scheme.code_dtype if isinstance(source, Stored) else self.dtype
        list(add("weight", [(rows, shard.hidden), (shard.hidden, columns)], held))
        if shard.has_bias:
            list(add("bias", [(rows,), (shard.hidden,)], self.dtype))
        encoding = source.encoding if isinstance(source, Stored) else None
        self.layer.weight_block_size = encoding and encoding.stored_block and list(encoding.stored_block)
        if isinstance(source, Stored):
            for scales in add(self.scale_name, self._scale_shapes(source, rows, columns), self.scheme.scale_dtype):
                scales.quant_method = source.encoding.granularity
        if encoding is None or encoding.granularity == "block":
            self.layer.w13_input_scale = self.layer.w2_input_scale = None
            return
        for leaf in _UNUSED if encoding.scheme == INT8_BLOCK else _UNUSED[:1]:
            for unused in add(leaf, [(), ()], torch.float32):
                unused.quant_method, unused.weight_loader_numel = "tensor", 0

    def load(
        self, name: str, param: Tensor, tensor: Tensor, part: str, local: int, copy: Callable[[Tensor], bool]
    ) -> bool:
        """`local` is the expert's place on this rank, or -1, and `copy` the engine's loader. True if it is here."""
        if local < 0 and part in _PROJECTIONS:  # a model may have parts of its own, and a loader for them
            return False
        with self._refusing(tensor):
            if name.endswith(_UNUSED):
                self._take_unused(name, param.data[local], tensor)
                return True
            if not self._admits():
                return True
            tensor = unguarded(tensor)
            if not copy(self._adapt(name, param, tensor, part) if part in _PROJECTIONS else tensor):
                return False
        experts = range(self.shard.experts) if tensor.dim() == 3 else [local]
        parts = [part] if part in _PROJECTIONS else self._parts_of(name)
        self._note(name, ((expert, part) for expert in experts for part in parts), param, tensor)
        return True

    def packed(self) -> PackedExperts:
        """Read at each call, since updates and offloading put other tensors in the parameters' place."""
        held = self.layer._parameters
        up, down = (
            Projection(held[f"{stack}_weight"], held[f"{stack}_{self.scale_name}"], held.get(f"{stack}_bias"))
            for stack in STACKS
        )
        if self.refusal or up.codes.dtype != torch.uint8:
            self.check()
        return PackedExperts(up, down, parse_experts_layout(self.key))

    def _scale_shapes(self, source: Stored, rows: int, columns: int) -> list[tuple[int, ...]]:
        shard, granularity, block = self.shard, source.encoding.granularity, source.encoding.block
        if granularity == "tensor":
            return [(shard.parts,), ()]
        if granularity == "channel":
            return [(each,) if source.flat_channels else (each, 1) for each in (rows, shard.hidden)]
        up = Grid(rows, shard.hidden, block, shard.parts, self._offsets[0])
        return [up.shape, Grid(shard.hidden, columns, block, offset=self._offsets[1]).shape]

    def _adapt(self, name: str, param: Tensor, tensor: Tensor, part: str) -> Tensor:
        """Check a stored tensor, and make it one that the engine's loader will cut rightly."""
        inner, hidden = self.shard.inner, self.shard.stored_hidden
        shape = (hidden, inner.whole) if part == "w2" else (inner.whole, hidden)
        if name.endswith("_bias"):
            return tensor
        if (
            name not in self.code_names
        ):  # the copy keeps scales out of an update's plan, so that they all pass through here
            return self._adapt_scales(param, tensor.clone(), shape, int(part == "w2"))
        self._check_type(param, tensor)
        if tensor.shape[-2:] != shape:  # the engine would pad a small one in silence
            raise Error(f"it has shape {tuple(tensor.shape)}, and the model needs {shape}; {MISMATCH}")
        if part == "w2" and any(self.margins):
            return self._for_every_rank(tensor.narrow(-1, inner.start - self.margins[0], param.shape[-1]), -1)
        return tensor

    def _adapt_scales(self, param: Tensor, tensor: Tensor, shape: tuple[int, int], axis: int) -> Tensor:
        if tensor.dim() == 3:  # of all the experts here
            return torch.stack([self._adapt_scales(param, each, shape, axis) for each in tensor])
        assert isinstance(self.source, Stored)
        encoding, inner = self.source.encoding, self.shard.inner
        if encoding.granularity != "block":
            encoding.check(encoding.scheme.code_dtype, shape, tensor.dtype, tuple(tensor.shape))
            return scale_values(tensor).reshape(() if encoding.granularity == "tensor" else (-1, *param.shape[2:]))
        # Decoding looks at the codes' type and shape only, and they may not have arrived.
        scales = encoding.decode(tensor.new_empty((), dtype=encoding.scheme.code_dtype).expand(shape), tensor).scales
        size = encoding.block[axis]
        if inner.size % size == 0:
            return scales
        first = inner.start // size
        return self._for_every_rank(scales.narrow(axis, first, ceil_div(inner.stop, size) - first), axis)

    def _for_every_rank(self, piece: Tensor, axis: int) -> Tensor:
        return torch.cat([piece] * self.shard.ranks, axis)

    def _weights(self) -> Iterable[Quantized]:
        source, shard, (row_offset, offset) = self.source, self.shard, self._offsets
        up, down = (getattr(self.layer, name).data for name in self.code_names)
        if isinstance(source, OnLoad):  # the gate and the up projection are quantized apart, as a converter would
            yield quantize_stack(up, 1 if shard.interleaved else shard.parts, source.scheme, source.block)
            yield quantize_stack(down, 1, source.scheme, source.block)
            return
        first, second = (getattr(self.layer, f"{stack}_{self.scale_name}").data for stack in STACKS)
        yield Quantized.from_checkpoint(self.scheme, up, first, stacked=True, parts=shard.parts, row_offset=row_offset)
        yield Quantized.from_checkpoint(self.scheme, down, second, stacked=True, offset=offset, margins=self.margins)

    def _pack(self) -> tuple[str, dict[str, Tensor]]:
        source, (up, down) = self.source, self._weights()
        up.check_finite()
        down.check_finite()
        if isinstance(source, Stored) and source.reencoded:
            up, down = (each.with_flat(reencoding.as_rotated(each.flat(), source.reencoded)) for each in (up, down))
        biases = [getattr(self.layer, f"{stack}_bias").data if self.shard.has_bias else None for stack in STACKS]
        if biases[1] is not None and self.shard.inner.start:  # the ranks' results add up, so only the first has it
            biases[1] = torch.zeros_like(biases[1])
        weights = ExpertWeights(up, down, self.shard.interleaved)
        packed = pack_experts(
            weights, *biases, path=source.path, batch_invariant=self.terms.batch_invariant, rotate=True
        )
        return packed.layout.key, {
            f"{stack}_{leaf}": tensor
            for stack, projection in zip(STACKS, (packed.up, packed.down), strict=True)
            for leaf, tensor in zip(("weight", self.scale_name, "bias"), projection, strict=True)
            if tensor is not None
        }

    def _prepare(self) -> None:
        packed = self.packed()
        asked = packed.layout.scheme if isinstance(self.source, Stored) and self.source.reencoded else self.scheme
        with about(self.name):
            chosen = select_path(
                asked, device=packed.up.codes.device, path=self.source.path, experts=packed.layout.up.block
            )
        self.terms.report.add_experts(self.layer, self.scheme, packed, chosen.reason, self.dtype)

    def _pieces(self) -> dict[str, Sequence[Hashable]]:
        """A model may fill biases itself, with zeros on most ranks. So they count only if some pass our loader."""
        leaves = ("weight", self.scale_name) if isinstance(self.source, Stored) else ("weight",)
        names = [f"{stack}_{leaf}" for leaf in leaves for stack in STACKS]
        names += [name for stack in STACKS if self._arrived[name := f"{stack}_bias"] and not self._is_planned]
        experts = range(self.shard.experts)
        return {name: [(expert, part) for expert in experts for part in self._parts_of(name)] for name in names}

    def _parts_of(self, name: str) -> tuple[str, ...]:
        return ("w2",) if name.startswith("w2") else ("w1", "w3")[: self.shard.parts]

    def _split(self, name: str, codes: Tensor) -> Iterable[Tensor]:
        return [codes.reshape(self.shard.experts * len(self._parts_of(name)), -1).view(torch.uint8)]

    def _label(self, name: str, piece: Any) -> str:
        expert, part = piece
        projection = "up" if part == "w1" and self.shard.parts == 1 else _PROJECTIONS[part]
        return f"the {name.partition('_')[2]} of the {projection} projection of local expert {expert} in {self.name}"
