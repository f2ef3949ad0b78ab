"""One rank's piece of a linear layer: declaring its parameters, checking each tensor that arrives, and packing them.

The engine's own loader does the copying, and cuts each tensor to the rank's size. Its grid of scales cannot describe a
piece that cuts a block. So when such a layer's scales reach our loader, we cut their columns, and the parameter takes
the grid that the piece needs. If rows are cut too, that has a row for each weight row, and is cut just as codes are.
"""

import math
from abc import abstractmethod
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from .. import ops
from ..checkpoint.dialects import unguarded
from ..errors import Error, about
from ..kernels.layout import parse_layout
from ..ops.functional import quantize_weight
from ..paths import select_path
from ..quant import reencoding
from ..quant.grid import scale_grid
from ..quant.quantized import Quantized, coarsen, concatenate, scale_values
from ..quant.schemes import BLOCK_K, CHANNEL, FLOAT_DTYPES, INT8_BLOCK, MXFP8, Block
from .decision import OnLoad, Stored
from .life import MISMATCH, ServedWeight, State, Terms
from .shard import LinearShard, PartId

Cut = Literal["matrix", "rows", "blocks", "groups", "parts"]
"""How the engine's loader is to cut a parameter. "rows" takes every column, and "parts" is one value for each part."""


class ServedLinear(ServedWeight):
    """Once it is packed, the layer's `weight` and its scales hold the tensors that our operators take."""

    code_names = ("weight",)

    def __init__(
        self,
        layer: Any,
        name: str,
        source: Stored | OnLoad,
        terms: Terms,
        shard: LinearShard,
        dtype: torch.dtype,
        part_names: Mapping[Any, str],
    ) -> None:
        super().__init__(layer, name, source, terms)
        self.shard, self.dtype, self._part_names = shard, dtype, part_names
        self.margins = shard.columns.margins(source.encoding) if isinstance(source, Stored) else (0, 0)
        self._own_block: Block | None = None  # of the scales, once they have a grid of our own
        self._has_random_scales = terms.is_dummy
        self._declared: list[str] = []

    @abstractmethod
    def _register(self, name: str, cut: Cut, data: Tensor) -> Any:
        """For an adapter: give the layer this parameter, whose loader calls `load`."""

    @abstractmethod
    def _copy(self, param: Tensor, tensor: Tensor, part: PartId, by_rows: bool = False) -> None:
        """For an adapter: the engine's loader. With `by_rows`, it cuts the tensor as it cuts the weight's rows."""

    @abstractmethod
    def _models_loader(self) -> Callable[..., None] | None:
        """For an adapter: a loader with which the model shards the weight's rows in its own way."""

    @abstractmethod
    def _release(self) -> None:
        """For an adapter: free the 16-bit weight, which has been quantized."""

    @abstractmethod
    def _hand_over(self) -> None:
        """For an adapter: let the engine's 16-bit method run the layer, and update it."""

    def declare(self, device: str | None = None) -> None:
        """Give the layer its parameters. A 16-bit weight may wait on the device "meta" until it arrives."""
        source, shard = self.source, self.shard
        n, k = shard.rows, shard.columns.size
        if isinstance(source, OnLoad):
            self._declare("weight", "matrix", torch.zeros((n, k), dtype=self.dtype, device=device))
            return
        encoding = source.encoding
        codes = torch.zeros((n, k + sum(self.margins)), dtype=encoding.scheme.code_dtype)
        self._declare(
            "weight", "rows" if any(self.margins) else "matrix", codes
        )  # an engine cuts no overlapping pieces

        cut: Cut
        shape = encoding.scale_shapes(n, k)[0]
        if encoding.granularity == "tensor":
            cut, shape = "parts", (len(shard.row_widths),)
        elif encoding.granularity == "channel":
            cut, shape = "rows", shape[: 1 if source.flat_channels else 2]
        else:
            cut = "groups" if encoding.block[0] == 1 else "blocks"
        scales = self._declare(self.scale_name, cut, torch.zeros(shape, dtype=encoding.scheme.scale_dtype))
        self.layer.weight_block_size = encoding.stored_block and list(encoding.stored_block)
        if self._cuts_blocks(source) and self.terms.is_dummy:
            self._regrid(source, scales)
        self.count_scales()

        if encoding.granularity != "block":
            zero_points = ("input_zero_point", "weight_zero_point") if encoding.scheme == INT8_BLOCK else ()
            for name in ("input_scale", *zero_points):
                self._declare(
                    name, "parts", torch.ones(len(shard.row_widths), dtype=torch.float32)
                ).weight_loader_numel = 0

    def count_scales(self) -> None:
        """Say how many scales will be copied, by which an engine that updates layer by layer knows when it has all."""
        source = self.source
        if (
            isinstance(source, Stored)
            and source.encoding.stored_block
            and (self._cuts_blocks(source) or self._models_loader())
        ):
            getattr(self.layer, self.scale_name).weight_loader_numel = math.prod(self._own_grid(source)[1])

    def load(self, name: str, param: Tensor, tensor: Tensor, part: PartId) -> None:
        with self._refusing(tensor), about(self._label(name, part)):
            if name not in ("weight", self.scale_name):
                self._take_unused(name, param.data, tensor)
            elif any(self.shard.widths[each] for each in self.shard.parts(part)) and self._admits():
                if name == "weight":
                    self._load_weight(param, unguarded(tensor), part)
                else:
                    self._load_scales(param, tensor, part)
                self._note(name, self.shard.parts(part), param, tensor)

    def finish(self) -> None:
        if isinstance(self.source, Stored) and self.state == State.FILLING and self.layer.weight.dtype in FLOAT_DTYPES:
            if self._arrived[self.scale_name]:
                raise Error(f"{self.name}: it has scales, but is not stored in 8 bits; convert the model again")
            self._leave_roster()
            self._check_complete()
            self.terms.report.keep_unquantized(self.layer, self.name)
            self._hand_over()
        super().finish()

    def adopt(self) -> None:
        if self.layer.weight.dtype not in FLOAT_DTYPES:
            return super().adopt()
        self._leave_roster()
        self.terms.report.keep_unquantized(self.layer, self.name)
        self._hand_over()

    def packed(self) -> ops.Packed:
        return ops.Packed(self.layer.weight, getattr(self.layer, self.scale_name), parse_layout(self.key))

    def _leave_roster(self) -> None:
        """The layer stays in 16 bits, so it keeps only its weight."""
        self.state = State.UNQUANTIZED
        self.roster.weights.remove(self)
        for name in self._declared[1:]:
            delattr(self.layer, name)

    def withdraw(self) -> None:
        """Before it loads: the layer is to have another method after all."""
        self._leave_roster()
        self.terms.report.forget(self.layer)
        del self.layer.fp8linear_weight

    def _declare(self, name: str, cut: Cut, data: Tensor) -> Any:
        self._declared.append(name)
        return self._register(name, cut, data)

    def _load_weight(self, param: Tensor, tensor: Tensor, part: PartId) -> None:
        shard = self.shard
        is_undecided = not self.key and not self._arrived["weight"]
        if is_undecided and tensor.dtype in FLOAT_DTYPES and param.dtype not in FLOAT_DTYPES:
            param.data = param.new_zeros((len(param), shard.columns.size), dtype=self.dtype)
        self._check_type(param, tensor)
        if param.dim() == 2 and not getattr(param, "is_sharded_weight", False):
            shape = tuple(tensor.shape)  # the engine would cut a tensor that is too large down to size in silence
            wanted = (shard.stored_rows(part) if shard.is_plain or not shape else shape[0], shard.columns.whole)
            if shape != wanted:
                raise Error(f"it has shape {shape}, and the model needs {wanted}; {MISMATCH}")
        if any(self.margins):
            before = self.margins[0] if tensor.itemsize == 1 else 0
            tensor = tensor.narrow(1, shard.columns.start - before, param.shape[1])
        self._copy(param, tensor, part)

    def _load_scales(self, param: Tensor, tensor: Tensor, part: PartId) -> None:
        assert isinstance(self.source, Stored)
        encoding, shard, rows = self.source.encoding, self.shard, self.shard.stored_rows(part)
        follows_model = encoding.granularity != "tensor" and self._models_loader() is not None
        self._has_random_scales = False
        if (follows_model or not shard.is_plain) and encoding.granularity != "tensor" and tensor.dim():
            rows = min(rows, tensor.shape[0] * encoding.block[0])
        # Decoding looks at the codes' type and shape only, and they may not have arrived. The copy keeps scales out of
        # an update's plan, so that each of them passes through here every time.
        codes = tensor.new_empty((), dtype=encoding.scheme.code_dtype).expand(rows, shard.columns.whole)
        tensor = tensor.clone()
        if self._cuts_blocks(self.source) or follows_model:
            piece = encoding.decode(codes, tensor).columns(shard.columns.start, shard.columns.stop)
            block = self._regrid(self.source, param)
            self._copy(param, (piece.per_row() if block[0] == 1 else piece).scales, part, by_rows=True)
            return
        encoding.check(codes.dtype, tuple(codes.shape), tensor.dtype, tuple(tensor.shape))
        values = tensor.view(torch.uint8) if encoding.scheme == MXFP8 else scale_values(tensor)
        height = len(values) if values.dim() else 1
        self._copy(param, values.reshape({1: (height,), 2: (height, -1), 4: (height, 1, -1, 1)}[param.dim()]), part)

    def _cuts_blocks(self, source: Stored) -> bool:
        encoding = source.encoding
        if encoding.stored_block is None:
            return False
        height, width = encoding.stored_block
        return self.shard.run(height) < height or self.shard.columns.cuts(BLOCK_K if encoding.scheme.rotated else width)

    def _offset(self, source: Stored) -> int:
        return self.shard.columns.start % source.encoding.block[1] if source.encoding.granularity == "block" else 0

    def _own_grid(self, source: Stored) -> tuple[Block, tuple[int, int]]:
        shard, (height, width) = self.shard, source.encoding.block
        block = (height if shard.has_all_rows and len(shard.row_widths) == 1 else 1, width)
        return block, scale_grid((shard.rows, shard.columns.size), block, self._offset(source))

    def _regrid(self, source: Stored, scales: Tensor) -> Block:
        self._own_block, grid = self._own_grid(source)
        if source.encoding.granularity == "block":  # for the models that dequantize a layer themselves
            self.layer.weight_block_size = list(self._own_block)
        if scales.shape != grid:
            scales.data = scales.new_zeros(grid)
        return self._own_block

    def _stored(self, source: Stored) -> Quantized:
        """The loaded piece. It has the checkpoint's blocks unless an edge cuts through their rows."""
        codes, scales, encoding = self.layer.weight.data, getattr(self.layer, self.scale_name).data, source.encoding
        rotated, offset = encoding.scheme.rotated, self._offset(source)

        def wrap(scales: Tensor, block: Block, run: int = 1) -> Quantized:
            return Quantized(codes, scales.clone(), block, 0 if rotated else offset, rotated, self.margins, run)

        if encoding.granularity == "tensor":
            scales = scales.repeat_interleave(scales.new_tensor(self.shard.row_widths, dtype=torch.long))
        if encoding.granularity != "block":
            weight = wrap(scales.reshape(-1, 1), CHANNEL)
            return weight.per_k_block() if source.fine_inputs else weight
        height, width = encoding.block
        if self._own_block is None:  # one grid for the whole piece, as the engine's own method reads it
            if offset or any(self.margins):
                raise Error(f"the model fills scales that cannot describe {codes.shape[1]} columns; use fewer ranks")
            scales = encoding.decode(codes, scales).per_row().scales
        elif self._own_block[0] > 1:
            return wrap(scales, self._own_block)
        run = 1 if self._models_loader() else self.shard.run(height)
        if self._has_random_scales:  # which differ in every row, and must pack as real ones will
            scales = scales[::run].repeat_interleave(run, 0)[: len(scales)]
        weight = wrap(scales, (1, width), run)  # `ops.pack` checks the run, since a class may shard oddly
        return coarsen(weight) if run == height > 1 else weight

    def _quantized(self, source: OnLoad) -> Quantized:
        """Fused parts are quantized one by one, as a converter would.

        A rank's columns get scales of their own. They apply before the ranks' sums are added, so no rank asks another.
        """
        parts = self.layer.weight.data.split([rows for rows in self.shard.row_widths if rows])
        quantized = [quantize_weight(part, source.scheme, source.block) for part in parts]
        del parts
        self._release()  # before joining and packing make their copies
        return concatenate(quantized)

    def _pack(self) -> tuple[str, dict[str, Tensor]]:
        source = self.source
        weight = self._stored(source) if isinstance(source, Stored) else self._quantized(source)
        weight.check_finite()
        if isinstance(source, Stored) and source.reencoded:
            weight = reencoding.as_rotated(weight, source.reencoded)
        packed = ops.pack(weight, path=source.path, batch_invariant=self.terms.batch_invariant, rotate=True)
        return packed.layout.key, {"weight": packed.codes, self.scale_name: packed.scales}

    def _prepare(self) -> None:
        packed = self.packed()
        self.device = packed.codes.device  # where it runs, although the engine may offload the weight
        asked = packed.layout.scheme if isinstance(self.source, Stored) and self.source.reencoded else self.scheme
        reason = select_path(asked, device=self.device, path=self.source.path).reason
        self.terms.report.add(self.layer, self.scheme, packed, reason, self.dtype)

    def _pieces(self) -> dict[str, Sequence[Hashable]]:
        has_scales = isinstance(self.source, Stored) and self.state != State.UNQUANTIZED
        parts = [part for part, rows in self.shard.widths.items() if rows]
        return dict.fromkeys(("weight", self.scale_name)[: 1 + has_scales], parts)

    def _split(self, name: str, codes: Tensor) -> Iterable[Tensor]:
        widths = [rows for rows in self.shard.widths.values() if rows]
        return (part.reshape(1, -1).view(torch.uint8) for part in codes[: sum(widths)].split(widths))

    def _label(self, name: str, piece: Any) -> str:
        if piece in self._part_names:
            return f"{self._part_names[piece]}.{name}"
        return f"{self.name}.{name}" + ("" if piece is None else f" (part {piece})")
