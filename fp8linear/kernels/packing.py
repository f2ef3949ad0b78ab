"""The arrangement of weights that the kernels read; csrc/common/problem.cuh is its other side.

Codes are [whole K block][row][128 bytes], each row's 16-byte chunks swizzled as the tensor cores expect them in
shared memory. A last, short K block follows row-major, its rows zero-filled to 16 bytes.
Scales are [K block][row block].
"""

import torch

from ..quant.quantized import Quantized
from ..quant.schemes import BLOCK_K, round_up
from .problem import Layout

_CHUNK = 16


def split_width(k: int, offset: int) -> tuple[int, int]:
    """How many whole K blocks a row has, and how many bytes its last, short one takes."""
    whole, rest = divmod(offset + k, BLOCK_K)
    return whole, round_up(rest, _CHUNK)


def pack(weight: Quantized) -> tuple[torch.Tensor, torch.Tensor]:
    n, k = weight.shape
    whole, tail = split_width(k, weight.offset)
    padded = weight.codes.view(torch.uint8)
    if padding := whole * BLOCK_K + tail - k:
        padded = torch.nn.functional.pad(padded, (weight.offset, padding - weight.offset))
    codes = padded.new_empty(padded.numel())
    k_blocks = padded[:, : whole * BLOCK_K].unflatten(1, (whole, BLOCK_K)).transpose(0, 1)
    _swizzle(k_blocks, codes[: whole * n * BLOCK_K].view(whole, n, BLOCK_K))
    codes[whole * n * BLOCK_K :].view(n, tail).copy_(padded[:, whole * BLOCK_K :])
    return codes, weight.scales.T.clone(memory_format=torch.contiguous_format)


def unpack(layout: Layout, codes: torch.Tensor, scales: torch.Tensor) -> Quantized:
    n = layout.n
    whole, tail = split_width(layout.k, layout.offset)
    padded = codes.new_empty((n, whole * BLOCK_K + tail))
    k_blocks = padded[:, : whole * BLOCK_K].unflatten(1, (whole, BLOCK_K)).transpose(0, 1)
    _swizzle(codes[: whole * n * BLOCK_K].view(whole, n, BLOCK_K), k_blocks)
    padded[:, whole * BLOCK_K :] = codes[whole * n * BLOCK_K :].view(n, tail)
    stored = padded[:, layout.offset : layout.offset + layout.k].view(layout.scheme.code_dtype)
    return Quantized(stored, scales.T, layout.block, layout.offset)


def _swizzle(source: torch.Tensor, target: torch.Tensor) -> None:
    """Move chunk c of row r to place c XOR (r mod 8), which is its own inverse. Both are [K block][row][128]."""
    chunks = torch.arange(BLOCK_K // _CHUNK, device=source.device)
    source, target = source.unflatten(2, (-1, _CHUNK)), target.unflatten(2, (-1, _CHUNK))
    for phase in range(8):
        target[:, phase::8] = source[:, phase::8].index_select(2, chunks ^ phase)
