"""Quantizing and multiplying in plain PyTorch: the CPU path, and the oracle that the kernels are tested against."""

from typing import Literal

import torch

from .grid import from_blocks, scale_grid, to_blocks
from .quantized import Quantized, scale_values
from .rotation import rotate
from .schemes import BLOCK_K, CHANNEL, SCHEMES, Block, Scheme, round_up

Rounding = Literal["up", "down"]

SMALLEST_MAXIMUM = 2.0**-100
"""A block's largest magnitude counts as at least this, so that a block of zeros has a scale with a reciprocal."""

_ELEMENTS_AT_ONCE = 2**22  # bounds the FP32 temporaries, whatever the size of the matrix


def quantize(x: torch.Tensor, scheme: Scheme, block: Block, offset: int = 0, rounding: Rounding = "up") -> Quantized:
    """Scale each block so that its largest magnitude fits the largest code, then round to nearest-even."""
    x = x.detach()
    codes = torch.empty(x.shape, dtype=scheme.code_dtype, device=x.device)
    scales = torch.ones(scale_grid(x.shape, block, offset), dtype=scheme.scale_dtype, device=x.device)
    step = round_up(max(1, _ELEMENTS_AT_ONCE // max(1, x.shape[1])), block[0])
    for start in range(0, x.shape[0] if x.numel() else 0, step):
        rows = x[start : start + step]
        blocks = to_blocks(rotate(rows.float()) if scheme.rotated else rows.float(), block, offset)
        chosen = choose_scales(blocks.abs().amax((1, 3)), scheme, rounding)
        scales[start // block[0] : (start + step) // block[0]] = chosen
        codes[start : start + step] = from_blocks(encode(blocks, chosen, scheme), rows.shape, offset)
    return Quantized(codes, scales, block, offset, scheme.rotated)


def choose_scales(maxima: torch.Tensor, scheme: Scheme, rounding: Rounding = "up") -> torch.Tensor:
    """The scale of each block, from its largest magnitude. A NaN gives a NaN scale."""
    if scheme.scale_dtype == torch.float32:
        # On a GPU, dividing by a Python number multiplies by its rounded reciprocal instead.
        return maxima.clamp(min=SMALLEST_MAXIMUM) / torch.full_like(maxima, scheme.largest_code)
    fraction, exponent = torch.frexp(maxima)  # 448 is 0.875 × 2^9
    exponent = exponent - 9 + ((fraction > 0.875).int() if rounding == "up" else 0)
    biased = (exponent + 127).clamp(0, 254).masked_fill(maxima == 0, 0)
    return biased.masked_fill(maxima.isinf(), 254).masked_fill(maxima.isnan(), 255).to(torch.uint8)


def encode(blocks: torch.Tensor, scales: torch.Tensor, scheme: Scheme) -> torch.Tensor:
    """The codes of FP32 `to_blocks` values under given scales, saturating."""
    scaled = blocks * scale_values(scales).reciprocal()[:, None, :, None]
    scaled.clamp_(-scheme.largest_code, scheme.largest_code)
    if scheme.code_dtype == torch.int8:
        scaled.round_().nan_to_num_(0.0)
    elif scheme.scale_dtype == torch.uint8:
        scaled.nan_to_num_(float("nan"))  # the one NaN code that GPUs write, whatever the input's sign
    return scaled.to(scheme.code_dtype)


def quantize_activations(x: torch.Tensor, scheme: Scheme, offset: int = 0, block: Block = (1, BLOCK_K)) -> Quantized:
    """A matrix of tokens as a layer of `scheme` multiplies it."""
    return quantize(x, SCHEMES[scheme.activations], block, offset)


def as_multiplied(
    x: torch.Tensor, weight: Quantized, tokens: Scheme | None, dtype: torch.dtype, per_token: bool = False
) -> torch.Tensor:
    """The values that meet `weight.scaled_codes()` on a path that quantizes a matrix of tokens to `tokens`, or not."""
    x = torch.nn.functional.pad(x, weight.margins)
    if tokens is None:
        return rotate(x.to(dtype)) if weight.rotated else x.to(dtype)
    return quantize(x, tokens, CHANNEL if per_token else (1, tokens.block[1]), weight.offset).scaled_codes(dtype)


def matmul(
    a: Quantized | torch.Tensor, b: Quantized, bias: torch.Tensor | None = None, dtype: torch.dtype = torch.float32
) -> torch.Tensor:
    """`a @ b.T + bias`, computed and returned in `dtype`: FP32, or FP64 for an oracle. A plain `a` is not rounded."""
    with torch.autocast(a.device.type if a.device.type != "meta" else "cpu", enabled=False):
        left = a.scaled_codes(dtype) if isinstance(a, Quantized) else a.to(dtype)
        left = rotate(left) if b.rotated and not isinstance(a, Quantized) else left
        product = left @ b.scaled_codes(dtype).T  # a rotation of both cancels
    return product if bias is None else product + bias.to(dtype)
