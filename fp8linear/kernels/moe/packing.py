"""The arrangement of experts' weights that the grouped GEMMs read.

Each expert's matrix is packed as a dense one is (kernels/packing.py), and the expert is the outermost axis of every
tensor, so an engine can move one expert by copying one row of each. Before that, rows and columns are reordered:

- The order of the inner channels is free, as long as both projections agree on it. A shard that starts inside a block
  has its short K block moved to the end, where the kernels can handle one.
- A shard that also ends inside a block has two. Its down projection stays row-major, as a dense layer's tail is.
- For Hopper, the gate's rows and the up projection's alternate in eights, so that one thread holds both of a pair.
- The hidden and inner sizes are zero-filled to multiples of eight.

Every arrangement is a table of indices into the stored tensors, which makes its inverse exact.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...quant.grid import Grid
from ...quant.quantized import Quantized
from ...quant.schemes import BLOCK_K, MXFP8, WHOLE, Scheme, ceil_div, round_up
from .. import packing
from ..arguments import ScalePlaces
from ..mma import exponents
from ..sm90 import weight_scales
from .problem import ExpertsLayout, Projection

ALIGNMENT = 8
"""Values in one vector load. Gate and up rows alternate in runs of this length too."""

_BYTES_AT_ONCE = 2**26  # bounds the temporaries


class Reorder:
    """Picks entries along one axis. In `source`, 1 stands for the first entry, and 0 for a filler."""

    def __init__(self, source: Tensor, count: int) -> None:
        self.size = len(source)
        self._is_identity = torch.equal(source, torch.arange(1, count + 1, device="cpu"))
        places = source.new_zeros(count + 1).scatter_(0, source, torch.arange(self.size, device="cpu"))
        self._tables = {"apply": source, "undo": places[1:]}
        runs = places[1::ALIGNMENT] // ALIGNMENT
        spread = (runs[:, None] * ALIGNMENT + torch.arange(ALIGNMENT, device="cpu")).flatten()
        if self.size % ALIGNMENT == 0 and torch.equal(places[1:], spread):
            self._tables["undo runs"] = runs
        self._kept: dict[tuple[str, torch.device], Tensor] = {}

    def apply(self, tensor: Tensor, axis: int = -1, filler: float = 0, keep: bool = False) -> Tensor:
        if self._is_identity:
            return tensor
        padded = pad(tensor, (0, 0) * (-1 - axis) + (1, 0), value=filler)
        return padded.index_select(axis, self._table("apply", tensor.device, keep))

    def undo(self, tensor: Tensor, axis: int = -1, keep: bool = False) -> Tensor:
        return tensor if self._is_identity else tensor.index_select(axis, self._table("undo", tensor.device, keep))

    def undo_columns(self, result: Tensor) -> Tensor:
        """`undo` for a kernel's contiguous result. PyTorch picks values one at a time, so it is given wide ones."""
        if self._is_identity or result.itemsize != 2 or "undo runs" not in self._tables:
            return self.undo(result, keep=True)
        wide = result.view(torch.complex128)
        return wide.index_select(-1, self._table("undo runs", result.device, True)).view(result.dtype)

    def places(self, device: torch.device) -> Tensor | None:
        """Where `apply` puts each entry, unless all stay where they are."""
        return None if self._is_identity else self._table("undo", device, True)

    def _table(self, name: str, device: torch.device, keep: bool) -> Tensor:
        """A forward pass must `keep` the table on the GPU, since a CUDA graph cannot capture the copy.

        Packing must not: vLLM loads weights inside a pool of memory whose contents it may discard while it sleeps.
        """
        if not keep:
            return self._tables[name].to(device)
        if (name, device) not in self._kept:
            with torch.inference_mode(False):  # autograd may have to save it
                self._kept[name, device] = self._tables[name].to(device)
        return self._kept[name, device]


@dataclass(frozen=True, eq=False)
class Arrangement:
    """One projection as the kernels see it. csrc/common/problem.cuh and epilogue.cuh explain the fields."""

    scheme: Scheme
    grid: Grid
    rows: Reorder
    columns: Reorder
    scales: Reorder
    scale_rows: int
    scale_stride: int
    factors: bool
    interleaved: bool
    offset: int  # if not 0, the first K block lacks this many columns, and the codes are row-major
    scale_places: ScalePlaces

    @property
    def n(self) -> int:
        return self.rows.size

    @property
    def k(self) -> int:
        return self.columns.size

    @property
    def k_blocks(self) -> int:
        return ceil_div(self.offset + self.k, BLOCK_K)

    @property
    def widths(self) -> tuple[int, int]:
        """How many K blocks are packed whole, and how many bytes of a row the others take."""
        return (0, round_up(self.k, packing.CHUNK)) if self.offset else packing.split_width(self.k, 0)

    @property
    def code_bytes(self) -> int:
        """Of one expert."""
        whole, tail = self.widths
        return self.n * (whole * BLOCK_K + tail)

    def pack(self, stack: Quantized) -> Projection:
        stored = stack.codes.view(torch.uint8)
        codes = stored.new_empty((len(stack), self.code_bytes))
        for some in self._batches(len(stack)):
            ordered = self.columns.apply(self.rows.apply(stored[some], -2))
            codes[some] = _filled(ordered, packing.CHUNK).flatten(1) if self.offset else packing.pack_codes(ordered)
        scales = self.scales.apply(stack.scales.flatten(1), filler=exponents.ONE if self.scheme == MXFP8 else 1)
        return Projection(codes, scales.clone(memory_format=torch.contiguous_format))

    def unpack(self, packed: Projection) -> Quantized:
        grid, count = self.grid, len(packed.codes)
        codes = packed.codes.new_empty((count, grid.n, grid.k))
        for some in self._batches(count):
            if self.offset:
                ordered = packed.codes[some].unflatten(1, (self.n, -1))[..., : self.k]
            else:
                ordered = packing.unpack_codes(packed.codes[some], self.n, self.k)
            codes[some] = self.rows.undo(self.columns.undo(ordered), -2)
        scales = self.scales.undo(packed.scales).unflatten(1, grid.shape)
        return Quantized.on_grid(grid, self.scheme, codes, scales)

    def _batches(self, count: int) -> Iterator[slice]:
        step = ceil_div(_BYTES_AT_ONCE, self.code_bytes)
        return (slice(start, start + step) for start in range(0, count, step))


class Arrangements(NamedTuple):
    up: Arrangement
    down: Arrangement


@cache
def arrange(layout: ExpertsLayout, for_wgmma: bool) -> Arrangements:
    scheme, up, down = layout.scheme, layout.up, layout.down
    with torch.device("cpu"), torch.inference_mode(False):
        columns, offset = _column_order(down, scheme)
        channels = _filled(columns - down.margins[0])
        channels = channels * ((channels > 0) & (channels <= layout.inner))
        rows = channels
        if layout.gated:
            halves = (2 * channels - 1, 2 * channels) if layout.interleaved else (channels, channels + layout.inner)
            rows = torch.stack(halves) * (channels > 0)
            rows = (rows.unflatten(1, (-1, ALIGNMENT)).transpose(0, 1) if for_wgmma else rows).flatten()
        hidden = torch.arange(1, layout.hidden + 1)
        return Arrangements(
            _arrange(scheme, up, rows, hidden, for_wgmma, for_wgmma and layout.gated, 0),
            _arrange(scheme, down, _filled(hidden), columns, for_wgmma, False, offset),
        )


def _filled(source: Tensor, multiple: int = ALIGNMENT) -> Tensor:
    return pad(source, (0, -source.shape[-1] % multiple))


def _column_order(grid: Grid, scheme: Scheme) -> tuple[Tensor, int]:
    """The down projection's columns, so ordered that only the last K block is short if that can be; and the offset."""
    columns, head = torch.arange(1, grid.k + 1), -grid.offset % BLOCK_K
    if scheme == MXFP8:  # whose runs of 32 keep their places in a K block
        return pad(columns, (grid.offset, 0)), 0
    if not head or head >= grid.k or (grid.k - head) % BLOCK_K == 0:
        return columns.roll(-head if head < grid.k else 0), 0
    zeros = grid.offset % packing.CHUNK  # loads start on whole chunks
    return (pad(columns, (zeros, 0)), grid.offset - zeros)


def _arrange(
    scheme: Scheme, grid: Grid, rows: Tensor, columns: Tensor, for_wgmma: bool, interleaved: bool, offset: int
) -> Arrangement:
    down, across = grid.shape
    n, width = len(rows), grid.block[1]
    own = pad(grid.scale_rows() + 1, (1, 0))[rows]  # each packed row's row of scales
    shared = None if grid.block[0] == 1 else _shared_by_tile(own, interleaved)
    factors = shared is None and width == WHOLE
    lasts = pad(columns, (offset, -(offset + len(columns)) % BLOCK_K)).view(-1, BLOCK_K).amax(1)  # of each K block
    scale_columns = torch.arange(across) if scheme == MXFP8 else (lasts - 1 + grid.offset) // width

    def table(scale_rows: Tensor) -> Tensor:
        """[K block][place]: indices into one expert's stored scales."""
        return ((scale_rows - 1) * across + scale_columns[:, None] + 1) * (scale_rows > 0)

    run, shuffled = 1, False
    if scheme == MXFP8:
        source = exponents.interleave(table(own), 0)
    elif shared is None and not factors:
        source, shuffled = weight_scales.spread(table(own), n, 1) if for_wgmma else table(own), for_wgmma
    else:
        run = (ALIGNMENT if interleaved else weight_scales.RUN) if for_wgmma else BLOCK_K
        source = _filled(table(torch.zeros_like(own[::run]) if shared is None else shared[::run]), 4)
    stride, source = source.shape[1], source.flatten()
    places = ScalePlaces.of(stride, run, shuffled)
    if factors:
        places.factors, source = len(source), weight_scales.join_factors(source, own)
    scale_rows = 1 if shared is None and not factors else BLOCK_K
    reorders = Reorder(rows, grid.n), Reorder(columns, grid.k), Reorder(source, down * across)
    return Arrangement(scheme, grid, *reorders, scale_rows, stride, factors, interleaved, offset, places)


def _shared_by_tile(own: Tensor, interleaved: bool) -> Tensor | None:
    """If each 128 packed rows have one scale, or one for the gate and one for the up projection: each row's."""
    runs = _filled(own, BLOCK_K).view(-1, BLOCK_K // (ALIGNMENT << interleaved), 1 << interleaved, ALIGNMENT)
    shared = runs.amax((1, 3), keepdim=True).expand_as(runs)
    return shared.flatten()[: len(own)] if ((runs == shared) | (runs == 0)).all() else None
