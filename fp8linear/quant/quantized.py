"""A quantized matrix as a checkpoint holds it, and the exact ways to cut and join one."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import gcd

import torch

from ..errors import Error
from .rotation import rotate
from .schemes import BLOCK_K, CHANNEL, FP8_BLOCK, INT8_BLOCK, INT8_ROTATED, MXFP8, WHOLE, Block, Scheme, ceil_div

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
    """

    codes: torch.Tensor
    scales: torch.Tensor
    block: Block
    offset: int = 0
    rotated: bool = False
    margins: tuple[int, int] = (0, 0)
    run: int = 1

    def __post_init__(self) -> None:
        if self.codes.dtype not in (torch.float8_e4m3fn, torch.int8):
            raise Error(f"the codes have dtype {self.codes.dtype}; pass torch.float8_e4m3fn or torch.int8 codes")
        if self.scales.dtype not in (torch.float32, torch.uint8):
            raise Error(f"the scales have dtype {self.scales.dtype}; pass torch.float32, or E8M0 as torch.uint8")
        if self.codes.dim() != 2:
            raise Error(f"the codes have shape {tuple(self.codes.shape)}; pass a matrix")
        if self.scales.device != self.codes.device:
            raise Error(f"the codes are on {self.codes.device} and the scales on {self.scales.device}; move one")
        check_block(self.block, self.offset)
        by_row = tuple(sorted(self.block)) in INT8_ROTATED.blocks
        if self.rotated and (self.codes.dtype != torch.int8 or not by_row or self.offset):
            raise Error(
                f"rotated codes are INT8 in whole blocks of 1×{BLOCK_K} or whole rows, not {self.codes.dtype} in blocks"
                f" of {self.block} at offset {self.offset}; quantize the whole matrix, then cut it with .columns()"
            )
        if any(self.margins) and not (
            self.rotated and self.block[0] == 1 and min(self.margins) >= 0 and self.shape[1] >= 0
        ):
            raise Error(f"the margins are {self.margins}; only .columns() of a rotated matrix should set them")
        grid = scale_grid(self.codes.shape, self.block, self.offset)
        if tuple(self.scales.shape) != grid:
            raise Error(
                f"{tuple(self.codes.shape)} codes in blocks of {self.block} need scales of shape {grid}, "
                f"not {tuple(self.scales.shape)}; pass the scales that belong to these codes"
            )

    @classmethod
    def from_checkpoint(cls, scheme: Scheme, codes: torch.Tensor, scales: torch.Tensor, offset: int = 0) -> "Quantized":
        """Wrap a stored weight exactly: scales of any stored type, in whichever of the scheme's blocks fits them."""
        scales = stored_scales(scheme, codes, scales)
        if codes.dim() != 2:
            raise Error(f"the weight has shape {tuple(codes.shape)}; pass an N×K matrix")
        n = len(codes)
        grids = {block: scale_grid(codes.shape, block, offset) for block in scheme.blocks if block != CHANNEL}
        for block, grid in grids.items():
            if tuple(scales.shape) == grid:
                return cls(codes.detach(), scales.detach(), block, offset, scheme.rotated)
        wanted = " or ".join(f"{grid} for {block[0]}×{block[1]} blocks" for block, grid in grids.items())
        if CHANNEL in scheme.blocks:
            if scales.shape in ((n, 1), (n,)) or scales.numel() == 1:
                by_row = scales.detach().reshape(-1, 1).expand(n, 1).contiguous()
                return cls(codes.detach(), by_row, CHANNEL, 0, scheme.rotated)
            wanted += f", or {(n, 1)} for a scale a row"
        raise Error(f"the scales have shape {tuple(scales.shape)}; a {tuple(codes.shape)} weight needs {wanted}")

    @property
    def shape(self) -> torch.Size:
        return torch.Size((self.codes.shape[0], self.codes.shape[1] - sum(self.margins)))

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
        if self.offset or any(self.margins):
            raise Error("a matrix that starts inside a block has no transpose; transpose it before cutting it")
        return replace(self, codes=self.codes.T, scales=self.scales.T, block=(self.block[1], self.block[0]), run=1)

    def to(self, device: torch.device | str) -> "Quantized":
        return replace(self, codes=self.codes.to(device), scales=self.scales.to(device))

    def dequantize(self, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        """The matrix, worked out in FP32 (in FP64 if that is `dtype`)."""
        values = self.scaled_codes(torch.promote_types(dtype, torch.float32))
        if self.rotated:
            values = rotate(values) if self.block[0] == 1 else rotate(values.T).T
            values = values.narrow(1, self.margins[0], self.shape[1])
        return values.to(dtype).contiguous()

    def scaled_codes(self, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        """Codes times scales, with any rotation and margins still in them."""
        values = to_blocks(code_values(self.codes).to(dtype), self.block, self.offset)
        values *= scale_values(self.scales).to(dtype)[:, None, :, None]
        return from_blocks(values, self.codes.shape, self.offset)

    def check_finite(self) -> None:
        """Raise unless every code and scale is a number."""
        check_finite(self.codes, self.scales)

    def per_row(self) -> "Quantized":
        """The same values with scales of its own for every row."""
        if self.block[0] == 1:
            return self
        scales = self.scales.repeat_interleave(_extent(self.block, self.codes.shape)[0], dim=0)[: self.shape[0]]
        return replace(self, scales=scales, block=(1, self.block[1]))

    def per_k_block(self, offset: int = 0) -> "Quantized":
        """The same values, with a row's one scale repeated for each K block, of which the first lacks `offset`."""
        if self.block != CHANNEL:
            return self
        scales = self.scales.repeat(1, ceil_div(offset + self.codes.shape[1], BLOCK_K))
        return replace(self, scales=scales, block=(1, BLOCK_K), offset=offset)

    def rows(self, start: int, stop: int) -> "Quantized":
        """Rows `start` to `stop`. A cut inside a block gives each row its own scales."""
        if self.rotated and self.block[0] > 1:
            return self.T.columns(start, stop).T
        whole = self.per_row() if start % self.block[0] else self
        height = whole.block[0]
        scales = whole.scales[start // height : ceil_div(stop, height)]
        run = gcd(start, _run(self)) if height == 1 else 1
        return replace(whole, codes=whole.codes[start:stop], scales=scales, run=run)

    def columns(self, start: int, stop: int) -> "Quantized":
        """Columns `start` to `stop`. A cut inside a block becomes the offset, or for a rotated matrix a margin."""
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


def concatenate(parts: Sequence[Quantized]) -> Quantized:
    """Stack the parts of a fused layer. Each keeps its own scales, even if it ends inside a block."""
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
    coarse = replace(weight, scales=weight.scales[:: block[0]].contiguous(), block=block, run=1)
    return coarse if torch.equal(coarse.per_row().scales, weight.scales) else weight


def stored_scales(scheme: Scheme, codes: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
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


def check_finite(codes: torch.Tensor, scales: torch.Tensor) -> None:
    if codes.is_meta or not codes.numel():
        return
    if not scale_values(scales).isfinite().all():
        raise Error("a weight scale is NaN or infinite; quantize again from finite weights")
    # E4M3's two NaNs are the largest int8 and the largest uint8, so finding them needs no copy.
    if codes.is_floating_point() and (codes.view(torch.int8).max() == 0x7F or codes.view(torch.uint8).max() == 0xFF):
        raise Error("a weight code is NaN; quantize again from finite weights")


def check_block(block: Block, offset: int) -> None:
    if not (isinstance(block, tuple) and len(block) == 2 and all(isinstance(n, int) and n > 0 for n in block)):
        raise Error(f"the block is {block!r}; pass a tuple of two positive integers, such as (1, 128)")
    if offset and block[1] == WHOLE:
        raise Error(f"the offset is {offset}, but a scale serves a whole row; pass no offset")
    if not 0 <= offset < block[1]:
        raise Error(f"the offset is {offset}; pass the first column's place in its block, 0 to {block[1] - 1}")


def scale_grid(shape: Sequence[int], block: Block, offset: int = 0) -> tuple[int, int]:
    """The shape of the scales of a matrix."""
    down, across = ceil_div(shape[0], block[0]), ceil_div(offset + shape[1], block[1])
    return 1 if block[0] == WHOLE else down, 1 if block[1] == WHOLE else across


def _extent(block: Block, shape: Sequence[int]) -> Block:
    """The rows and columns of a block in a matrix of this shape."""
    return shape[0] if block[0] == WHOLE else block[0], shape[1] if block[1] == WHOLE else block[1]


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


def to_blocks(matrix: torch.Tensor, block: Block, offset: int = 0) -> torch.Tensor:
    """Zero-fill to whole blocks and index by [block row, row, block column, column]."""
    down, across = scale_grid(matrix.shape, block, offset)
    block = _extent(block, matrix.shape)
    padding = (offset, across * block[1] - offset - matrix.shape[1], 0, down * block[0] - matrix.shape[0])
    if any(padding):
        matrix = torch.nn.functional.pad(matrix, padding)
    return matrix.reshape(down, block[0], across, block[1])


def from_blocks(blocks: torch.Tensor, shape: Sequence[int], offset: int = 0) -> torch.Tensor:
    """The inverse of `to_blocks`."""
    return blocks.flatten(2).flatten(0, 1)[: shape[0], offset : offset + shape[1]]
