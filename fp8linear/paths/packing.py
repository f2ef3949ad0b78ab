"""The arrangement of weights that the kernels read; problem.cuh in csrc/hopper and csrc/mma is its other side.

Codes are [whole group of K][row][128 bytes], each row's 16-byte chunks swizzled as the tensor cores expect them in
shared memory. A last, short group follows row-major, its rows zero-filled to 16 bytes. Scales are [group][row block].
"""

import torch

from ..quantized import Quantized
from ..schemes import GROUP, round_up
from .base import Layout

_CHUNK = 16


def split_width(k: int, offset: int) -> tuple[int, int]:
    """How many whole groups a row has, and how many bytes its last, short one takes."""
    whole, rest = divmod(offset + k, GROUP)
    return whole, round_up(rest, _CHUNK)


def pack(weight: Quantized) -> tuple[torch.Tensor, torch.Tensor]:
    n, k = weight.shape
    whole, tail = split_width(k, weight.offset)
    padded = weight.codes.view(torch.uint8)
    if padding := whole * GROUP + tail - k:
        padded = torch.nn.functional.pad(padded, (weight.offset, padding - weight.offset))
    codes = padded.new_empty(padded.numel())
    groups = padded[:, : whole * GROUP].unflatten(1, (whole, GROUP)).transpose(0, 1)
    _swizzle(groups, codes[: whole * n * GROUP].view(whole, n, GROUP))
    codes[whole * n * GROUP :].view(n, tail).copy_(padded[:, whole * GROUP :])
    return codes, weight.scales.T.clone(memory_format=torch.contiguous_format)


def unpack(layout: Layout, codes: torch.Tensor, scales: torch.Tensor) -> Quantized:
    n = layout.n
    whole, tail = split_width(layout.k, layout.offset)
    padded = codes.new_empty((n, whole * GROUP + tail))
    groups = padded[:, : whole * GROUP].unflatten(1, (whole, GROUP)).transpose(0, 1)
    _swizzle(codes[: whole * n * GROUP].view(whole, n, GROUP), groups)
    padded[:, whole * GROUP :] = codes[whole * n * GROUP :].view(n, tail)
    stored = padded[:, layout.offset : layout.offset + layout.k].view(layout.scheme.code_dtype)
    return Quantized(stored, scales.T, layout.block, layout.offset)


def _swizzle(source: torch.Tensor, target: torch.Tensor) -> None:
    """Move chunk c of row r to place c XOR (r mod 8), which is its own inverse. Both are [group][row][128]."""
    chunks = torch.arange(GROUP // _CHUNK, device=source.device)
    source, target = source.unflatten(2, (-1, _CHUNK)), target.unflatten(2, (-1, _CHUNK))
    for phase in range(8):
        target[:, phase::8] = source[:, phase::8].index_select(2, chunks ^ phase)
