"""A quantized weight as a checkpoint holds it, and the exact ways to cut and join one."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import gcd

import torch

from .. import migrations
from ..errors import Error
from .grid import Grid, check_block, from_blocks, to_blocks
from .rotation import rotate
from .schemes import (
    BLOCK_K,
    CHANNEL,
    FP8_BLOCK,
    INT8_BLOCK,
    INT8_ROTATED,
    MXFP8,
    TENSOR,
    WHOLE,
    Block,
    Scheme,
    block_name,
    ceil_div,
)

_E8M0 = (torch.uint8, torch.float8_e8m0fnu)


@dataclass(frozen=True, eq=False)
class Quantized:
    """A matrix of 8-bit codes, and one scale that multiplies each block of them.

    Blocks at the far edges may be short. So may the first block of each row: `offset` counts the columns that it
    lacks, which is how a shard that starts inside a block keeps its codes and scales.

    If `rotated`, the codes stand for the matrix after `rotation.rotate` along its blocks. Every value then depends on
    its whole K block, so a shard keeps whole K blocks, and `margins` counts the columns before and after it that belong
    to other shards.

    A cut through blocks of 128×128 leaves scales for every row. `run` then says how many rows at a time still have
    the same ones. It is a hint for the kernels, and `ops.pack` checks it.

    In a *stack*, codes and scales have a first axis of experts. Its rows may be `parts` equal runs that were quantized
    apart, as a gate and an up projection usually are, and the first block of each may lack `row_offset` rows.
    """

    codes: torch.Tensor
    scales: torch.Tensor
    block: Block
    offset: int = 0
    rotated: bool = False
    margins: tuple[int, int] = (0, 0)
    run: int = 1
    parts: int = 1
    row_offset: int = 0

    def __post_init__(self) -> None:
        if self.codes.dtype not in (torch.float8_e4m3fn, torch.int8):
            raise Error(f"the codes have dtype {self.codes.dtype}; pass torch.float8_e4m3fn or torch.int8 codes")
        if self.scales.dtype not in (torch.float32, torch.uint8):
            raise Error(f"the scales have dtype {self.scales.dtype}; pass torch.float32, or E8M0 as torch.uint8")
        if not self.is_stack and (self.codes.dim(), self.parts, self.row_offset) != (2, 1, 0):
            raise Error(f"the codes have shape {tuple(self.codes.shape)}; pass a matrix, or one for each expert")
        if self.scales.device != self.codes.device:
            raise Error(f"the codes are on {self.codes.device} and the scales on {self.scales.device}; move one")
        check_block(self.block, self.offset)
        if self.rotated and (
            self.codes.dtype != torch.int8 or tuple(sorted(self.block)) not in INT8_ROTATED.stored_blocks or self.offset
        ):
            raise Error(
                f"rotated codes are INT8 in whole blocks of 1×{BLOCK_K} or whole rows, not {self.codes.dtype} in blocks"
                f" of {self.block} at offset {self.offset}; quantize the whole matrix, then cut it with .columns()"
            )
        if any(self.margins) and not (
            self.rotated and self.block[1] > 1 and min(self.margins) >= 0 and self.shape[-1] >= 0
        ):
            raise Error(f"the margins are {self.margins}; only .columns() of a rotated matrix should set them")
        grid = (*self.codes.shape[:-2], *self.grid.shape)
        if self.scales.shape != grid:
            raise Error(
                f"{tuple(self.codes.shape)} codes in blocks of {self.block} need scales of shape {grid}, "
                f"not {tuple(self.scales.shape)}; pass the scales that belong to these codes"
            )

    @classmethod
    def on_grid(cls, grid: Grid, scheme: Scheme, codes: torch.Tensor, scales: torch.Tensor) -> "Quantized":
        """The codes and scales may be any type of their size, as packed ones are."""
        codes, scales = codes.view(scheme.code_dtype), scales.view(scheme.scale_dtype)
        return cls(codes, scales, grid.block, grid.offset, scheme.rotated, grid.margins, 1, grid.parts, grid.row_offset)

    @classmethod
    def from_checkpoint(
        cls,
        scheme: Scheme,
        codes: torch.Tensor,
        scales: torch.Tensor,
        offset: int = 0,
        *,
        stacked: bool = False,
        parts: int = 1,
        row_offset: int = 0,
        margins: tuple[int, int] = (0, 0),
        block: Block | None = None,
    ) -> "Quantized":
        """Wrap a stored weight exactly: N×K codes or, if `stacked`, E×N×K, with or without their guard axis.

        The scales may have any stored type. Their shape tells whether they are by block, by row or by tensor; `block`
        goes first where several mean the same, as they do if K ≤ 128. The rows are read as `parts` parts if the scales
        allow that, and otherwise as one. The offsets are the places of a shard's first column and row in the whole
        matrix, or in its part.
        """
        scales = _stored_scales(scheme, codes, scales).detach()
        codes = (codes.squeeze(-1) if codes.dim() == 3 + stacked else codes).detach()  # without a guard axis
        if codes.dim() != 2 + stacked or (stacked and 0 in codes.shape):
            cure = "E×N×K codes, each size at least 1" if stacked else "an N×K matrix"
            raise Error(f"the weight has shape {tuple(codes.shape)}; pass {cure}")
        *experts, n, k = codes.shape
        grids = [
            Grid(n, k, each, 1 if each[0] == 1 else some, *_within(each, row_offset, offset), margins)
            for each in sorted(scheme.stored_blocks, key=lambda each: each != block)
            for some in (parts, 1)
            if n % some == 0
        ]
        filled = (*scales.shape, *[1] * (codes.dim() - scales.dim()))  # scales for whole rows may lack their last axes
        for grid in grids:
            if (filled if grid.block[1] == WHOLE else scales.shape) == (*experts, *grid.shape):
                weight = cls.on_grid(grid, scheme, codes, scales.reshape(filled))
                return weight if stacked else weight.simplified()
        wanted = {(*experts, *grid.shape): block_name(grid.block) for grid in reversed(grids)}
        choices = " or ".join(f"{shape} for {name} scales" for shape, name in reversed(wanted.items()))
        raise Error(f"the scales have shape {tuple(scales.shape)}; a {tuple(codes.shape)} weight needs {choices}")

    @classmethod
    def from_state(cls, state: migrations.State) -> "Quantized":
        """The inverse of `__getstate__`."""
        return cls(**unpickled_fields(state))

    def __getstate__(self) -> migrations.State:
        return pickled_fields(self)

    def __setstate__(self, state: migrations.State) -> None:
        vars(self).update(vars(self.from_state(state)))

    def __len__(self) -> int:
        return len(self.codes)

    @property
    def is_stack(self) -> bool:
        return self.codes.dim() == 3

    @property
    def shape(self) -> torch.Size:
        return torch.Size((*self.codes.shape[:-1], self.codes.shape[-1] - sum(self.margins)))

    @property
    def grid(self) -> Grid:
        n, k = self.codes.shape[-2:]
        return Grid(n, k, self.block, self.parts, self.row_offset, self.offset, self.margins)

    @property
    def device(self) -> torch.device:
        return self.codes.device

    @property
    def scheme(self) -> Scheme:
        if self.codes.dtype == torch.int8:
            return INT8_ROTATED if self.rotated else INT8_BLOCK
        return MXFP8 if self.scales.dtype == torch.uint8 else FP8_BLOCK

    @property
    def T(self) -> "Quantized":
        """The transpose, as a view."""
        self._check_matrix()
        if self.offset or any(self.margins):
            raise Error("a matrix that starts inside a block has no transpose; transpose it before cutting it")
        return replace(self, codes=self.codes.T, scales=self.scales.T, block=(self.block[1], self.block[0]), run=1)

    def to(self, device: torch.device | str) -> "Quantized":
        return replace(self, codes=self.codes.to(device), scales=self.scales.to(device))

    def dequantize(self, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        """The values, worked out in FP32 (in FP64 if that is `dtype`)."""
        if self.is_stack:
            return self.flat().dequantize(dtype).view(self.shape)
        values = self.scaled_codes(torch.promote_types(dtype, torch.float32))
        if self.rotated:
            values = rotate(values) if self.block[1] > 1 else rotate(values.T).T
            values = values.narrow(1, self.margins[0], self.shape[1])
        return values.to(dtype).contiguous()

    def scaled_codes(self, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        """Codes times scales, with any rotation and margins still in them."""
        values = to_blocks(code_values(self.codes).to(dtype), self.block, self.offset)
        values *= scale_values(self.scales).to(dtype)[:, None, :, None]
        return from_blocks(values, self.codes.shape, self.offset)

    def check_finite(self) -> None:
        """Raise unless every code and scale is a number."""
        codes = self.codes
        if codes.is_meta or not codes.numel():
            return
        if not scale_values(self.scales).isfinite().all():
            raise Error("a weight scale is NaN or infinite; quantize again from finite weights")
        # E4M3's two NaNs are the largest int8 and the largest uint8, so finding them needs no copy.
        if codes.is_floating_point() and (codes.view(torch.int8).max() == 127 or codes.view(torch.uint8).max() == 255):
            raise Error("a weight code is NaN; quantize again from finite weights")

    def per_row(self) -> "Quantized":
        """The same values with scales of its own for every row."""
        if self.block[0] == 1:
            return self
        scales = self.scales.index_select(-2, self.grid.scale_rows(self.device))
        return replace(self, scales=scales, block=(1, self.block[1]), parts=1, row_offset=0)

    def per_k_block(self, offset: int = 0) -> "Quantized":
        """The same values, with a row's one scale repeated for each K block, of which the first lacks `offset`."""
        if self.block != CHANNEL:
            return self
        scales = self.scales.tile(ceil_div(offset + self.codes.shape[-1], BLOCK_K))
        return replace(self, scales=scales, block=(1, BLOCK_K), offset=offset)

    def simplified(self) -> "Quantized":
        """The same values in blocks that a linear layer takes. Where those of a stack are not, each row gets scales."""
        is_taken = self.grid.is_even and self.block != TENSOR
        return replace(self, parts=1) if is_taken else self.per_row()

    def matrices(self) -> list["Quantized"]:
        """Each expert's matrix, or the only one. They share this weight's codes."""
        if not self.is_stack:
            return [self]
        even = self.simplified()
        return [
            replace(even, codes=codes, scales=scales) for codes, scales in zip(even.codes, even.scales, strict=True)
        ]

    def expert(self, index: int) -> "Quantized":
        """One of `matrices()`."""
        return replace(self, codes=self.codes[index, None], scales=self.scales[index, None]).matrices()[0]

    def flat(self) -> "Quantized":
        """A stack's matrices as one, each under the one before, with scales for every row and K block."""
        fine = self.per_row().per_k_block()
        return replace(fine, codes=fine.codes.flatten(0, 1), scales=fine.scales.flatten(0, 1))

    def with_flat(self, flat: "Quantized") -> "Quantized":
        """The same experts, from a re-encoding of `flat()`."""
        codes, scales = (tensor.unflatten(0, (len(self), -1)) for tensor in (flat.codes, flat.scales))
        return replace(flat, codes=codes, scales=scales)

    def regridded(self, grid: Grid) -> "Quantized":
        """The same values with their scales laid out as in `grid`, if that is exact; if not, this weight itself."""
        by_row = grid.block[1] == WHOLE
        if grid == self.grid or not (by_row or self.block[1] == WHOLE or self.offset == grid.offset):
            return self
        fine = self.per_row() if by_row else self.per_row().per_k_block(grid.offset)
        rows = grid.scale_rows(self.device)
        firsts = torch.searchsorted(rows, torch.arange(grid.shape[0], device=self.device))
        scales = fine.scales[..., firsts, : grid.shape[1]].contiguous()
        if scales.is_meta:  # which has no values to compare
            is_exact = scales.shape == self.scales.shape
        else:
            is_exact = torch.equal(scales.index_select(-2, rows).expand_as(fine.scales), fine.scales)
        return self.on_grid(grid, self.scheme, self.codes, scales) if is_exact else self

    def rows(self, start: int, stop: int) -> "Quantized":
        """Rows `start` to `stop`. A cut inside a block gives each row its own scales."""
        self._check_matrix()
        if self.rotated and self.block[0] > 1:
            return self.T.columns(start, stop).T
        whole = self.per_row() if start % self.block[0] else self
        height = whole.block[0]
        scales = whole.scales[start // height : ceil_div(stop, height)]
        run = gcd(start, _run(self)) if height == 1 else 1
        return replace(whole, codes=whole.codes[start:stop], scales=scales, run=run)

    def columns(self, start: int, stop: int) -> "Quantized":
        """Columns `start` to `stop`. A cut inside a block becomes the offset, or for a rotated matrix a margin."""
        self._check_matrix()
        if self.rotated and self.block[0] == 1:
            start, stop = start + self.margins[0], min(stop, self.shape[1]) + self.margins[0]
            first, last = start // BLOCK_K, ceil_div(stop, BLOCK_K)
            codes = self.codes[:, first * BLOCK_K : last * BLOCK_K]
            margins = (start - first * BLOCK_K, first * BLOCK_K + codes.shape[1] - stop)
            scales = self.scales if self.block == CHANNEL else self.scales[:, first:last]
            return replace(self, codes=codes, scales=scales, margins=margins)
        if self.block[1] == WHOLE:
            return replace(self, codes=self.codes[:, start:stop])
        first, offset = divmod(self.offset + start, self.block[1])
        scales = self.scales[:, first : ceil_div(self.offset + stop, self.block[1])]
        return replace(self, codes=self.codes[:, start:stop], scales=scales, offset=offset)

    def _check_matrix(self) -> None:
        if self.is_stack:
            raise Error(f"the codes have shape {tuple(self.codes.shape)}; take one expert's matrix with .expert(index)")


def stack(matrices: Sequence[Quantized], parts: int = 1) -> Quantized:
    """The inverse of `matrices()`. Parts that end inside a block get their blocks back, if the scales allow that."""
    if len({matrix.block for matrix in matrices}) > 1:
        matrices = [matrix.per_row().per_k_block() for matrix in matrices]
    if len(kinds := {(matrix.scheme, matrix.grid) for matrix in matrices}) != 1:
        raise Error("the experts differ in scheme or shape, or there are none; quantize them alike")
    ((scheme, grid),) = kinds
    codes = torch.stack([matrix.codes.view(torch.uint8) for matrix in matrices])
    result = Quantized.on_grid(grid, scheme, codes, torch.stack([matrix.scales for matrix in matrices]))
    in_parts = grid._replace(block=scheme.block, parts=parts)
    return result if grid.block == CHANNEL or grid.n % parts or in_parts.is_even else result.regridded(in_parts)


def concatenate(parts: Sequence[Quantized]) -> Quantized:
    """Join the rows of a fused layer's parts. Each keeps its own scales, even if it ends inside a block."""
    if any(part.block != CHANNEL for part in parts):
        offset = max(part.offset for part in parts)
        parts = [part.per_k_block(offset) for part in parts]
    first, run = parts[0], gcd(*map(_run, parts), *(part.shape[0] for part in parts[:-1]))
    if len({(part.scheme, part.shape[1], part.block[1], part.offset, part.margins) for part in parts}) > 1:
        raise Error("the parts of a fused layer differ in scheme, width or offset; quantize them alike")
    if any(part.block != first.block for part in parts) or any(part.shape[0] % first.block[0] for part in parts[:-1]):
        parts = [part.per_row() for part in parts]
    codes = torch.cat([part.codes.view(torch.uint8) for part in parts]).view(first.codes.dtype)
    scales = torch.cat([part.scales for part in parts])
    return replace(parts[0], codes=codes, scales=scales, run=run if parts[0].block[0] == 1 else 1)


def _run(matrix: Quantized) -> int:
    return BLOCK_K if matrix.block == (BLOCK_K, BLOCK_K) else matrix.run


def true_run(matrix: Quantized) -> int:
    """`matrix.run` if the scales bear it out, and otherwise 1."""
    run, scales = matrix.run, matrix.scales
    if run == 1 or matrix.block != (1, BLOCK_K):
        return 1
    return run if scales.is_meta or torch.equal(scales[::run].repeat_interleave(run, 0)[: len(scales)], scales) else 1


def coarsen(weight: Quantized) -> Quantized:
    """The inverse of `per_row`, or the same matrix if its rows do not share their scales."""
    block = weight.scheme.block
    if weight.block == block or weight.block != (1, block[1]):
        return weight
    return weight.regridded(weight.grid._replace(block=block))


def guarded(codes: torch.Tensor) -> torch.Tensor:
    """Codes with a last axis of length 1, the guard axis. A loader that would take them for weights then raises."""
    return codes.unsqueeze(-1)


def pickled_fields(weight: object) -> migrations.State:
    """`pickle` cannot read FP8 tensors back, so E4M3 codes are stored as bytes."""
    codes = vars(weight)["codes"]
    return migrations.versioned(
        vars(weight) | {"codes": codes.view(torch.uint8) if codes.is_floating_point() else codes}
    )


def unpickled_fields(state: migrations.State) -> migrations.State:
    codes = state["codes"]
    return migrations.tensor_state(state) | {
        "codes": codes.view(torch.float8_e4m3fn) if codes.dtype == torch.uint8 else codes
    }


def _within(block: Block, row: int, column: int) -> tuple[int, int]:
    return (0 if block[0] == WHOLE else row % block[0]), (0 if block[1] == WHOLE else column % block[1])


def _stored_scales(scheme: Scheme, codes: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """A checkpoint's scales in the scheme's own type, exactly. Raises unless both tensors' types suit the scheme."""
    if not isinstance(codes, torch.Tensor) or not isinstance(scales, torch.Tensor):
        raise Error(f"got {type(codes).__name__} codes and {type(scales).__name__} scales; pass two tensors")
    if codes.dtype != scheme.code_dtype:
        raise Error(f"the weight has dtype {codes.dtype}; {scheme.name} needs {scheme.code_dtype} codes")
    if scheme.scale_dtype != torch.uint8:
        return scale_values(scales)
    if scales.dtype not in _E8M0:
        raise Error(f"the scales have dtype {scales.dtype}; {scheme.name} needs E8M0 bytes (torch.uint8)")
    return scales.view(torch.uint8)


def code_values(codes: torch.Tensor) -> torch.Tensor:
    """Codes as FP32."""
    if codes.device.type != "cpu" or codes.dtype == torch.int8:
        return codes.float()
    # PyTorch widens E4M3 one element at a time on a CPU. Shifted into an FP16, the same bits are the value over 256.
    bits = codes.view(torch.int8).to(torch.int16).bitwise_left_shift_(7).bitwise_and_(~0x4000)
    bits |= (bits + 0x80).bitwise_and_(0x4000)  # only a NaN's magnitude carries, and the carry makes an FP16 NaN
    return bits.view(torch.float16).float().mul_(256)


def scale_values(scales: torch.Tensor) -> torch.Tensor:
    """Scales of any stored type as FP32, exactly."""
    if scales.dtype in _E8M0:
        return scales.view(torch.float8_e8m0fnu).float()
    if scales.dtype not in (torch.float32, torch.bfloat16, torch.float16):
        raise Error(f"the scales have dtype {scales.dtype}; pass FP32, BF16, FP16 or E8M0 scales")
    return scales.float()
