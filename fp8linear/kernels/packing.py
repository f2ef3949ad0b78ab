"""The arrangement of weights that the kernels read; csrc/common/problem.cuh is its other side.

Codes are [whole K block][row][128 bytes], each row's 16-byte chunks swizzled as the tensor cores expect them in
shared memory. A last, short K block follows row-major, its rows zero-filled to 16 bytes.
Scales are [K block][row block].
"""

import torch

from ..quant.quantized import Quantized
from ..quant.schemes import BLOCK_K, round_up
from .arguments import PackedMatrix, ScalePlaces
from .problem import Layout

CHUNK = 16
"""The bytes that one copy moves."""

OVERHANG = 256
"""Zeros after the rows' factors, which the widest tile reads without checking for the last row."""


def split_width(k: int, offset: int) -> tuple[int, int]:
    """How many whole K blocks a row has, and how many bytes its last, short one takes."""
    whole, rest = divmod(offset + k, BLOCK_K)
    return whole, round_up(rest, CHUNK)


def described(layout: Layout, scales: ScalePlaces) -> PackedMatrix:
    whole, tail = split_width(layout.k, layout.offset)
    return PackedMatrix(layout.n, layout.offset + layout.k, whole, tail, whole * BLOCK_K, scales)


def pack(weight: Quantized) -> tuple[torch.Tensor, torch.Tensor]:
    codes = pack_codes(weight.codes.view(torch.uint8), weight.offset)
    return codes, weight.scales.T.clone(memory_format=torch.contiguous_format)


def unpack(layout: Layout, codes: torch.Tensor, scales: torch.Tensor) -> Quantized:
    stored = unpack_codes(codes, layout.n, layout.k, layout.offset).view(layout.scheme.code_dtype)
    return Quantized(stored, scales.T, layout.block, layout.offset)


def pack_codes(stored: torch.Tensor, offset: int = 0) -> torch.Tensor:
    """From bytes of shape (..., N, K) to one run of bytes for each matrix."""
    n, k = stored.shape[-2:]
    whole, tail = split_width(k, offset)
    if padding := whole * BLOCK_K + tail - k:
        stored = torch.nn.functional.pad(stored, (offset, padding - offset))
    stored = _in_words(stored)
    codes = stored.new_empty((*stored.shape[:-2], n * stored.shape[-1]))
    (blocks, rest), (packed_blocks, packed_rest) = _views(stored, codes, whole)
    _swizzle(blocks, packed_blocks)
    packed_rest.copy_(rest)
    return codes


def unpack_codes(codes: torch.Tensor, n: int, k: int, offset: int = 0) -> torch.Tensor:
    stored = codes.new_empty((*codes.shape[:-1], n, codes.shape[-1] // n))
    (blocks, rest), (packed_blocks, packed_rest) = _views(stored, _in_words(codes), split_width(k, offset)[0])
    _swizzle(packed_blocks, blocks)
    rest.copy_(packed_rest)
    return stored[..., offset : offset + k]


def _in_words(codes: torch.Tensor) -> torch.Tensor:
    """The same bytes, where they can be viewed as words."""
    flat = codes.flatten()  # which also drops any odd stride of an axis of length 1
    return (flat.clone() if flat.storage_offset() % 8 else flat.contiguous()).view(codes.shape)


def _views(stored: torch.Tensor, codes: torch.Tensor, whole: int) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """Of each arrangement, the whole K blocks as [K block][row][128], and the tail as [row][column]."""
    n, tail = stored.shape[-2], stored.shape[-1] - whole * BLOCK_K
    blocks, rest = stored.split([whole * BLOCK_K, tail], -1)
    packed_blocks, packed_rest = codes.split([n * whole * BLOCK_K, n * tail], -1)
    return [
        (blocks.unflatten(-1, (whole, BLOCK_K)).transpose(-3, -2), rest),
        (packed_blocks.unflatten(-1, (whole, n, BLOCK_K)), packed_rest.unflatten(-1, (n, tail))),
    ]


def _swizzle(source: torch.Tensor, target: torch.Tensor) -> None:
    """Move chunk c of row r to place c XOR (r mod 8), which is its own inverse. Both end in [row][128]."""
    if source.numel():  # in one pass over words of eight bytes
        words = torch.arange(source.shape[-2] * BLOCK_K // 8, device=source.device).view(-1, BLOCK_K // 8)
        places = (words[:1] ^ (words >> 3 & 14)).expand(*source.shape[:-1], -1)
        torch.gather(source.view(torch.int64), -1, places, out=target.view(torch.int64))
