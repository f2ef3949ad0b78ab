"""How a layer rounds its input, restated from the docs. It uses none of the package's arithmetic, which it checks.

Results are in FP64. The steps before a rounding are in FP32, as in the kernels, since a last bit can decide a code.
"""

import torch
from torch.nn.functional import pad

from fp8linear.quant.schemes import CHANNEL


def takes_one_scale(m, weight, batch_invariant=False):
    """Whether each of `m` tokens has one scale for all its values."""
    return weight.block == CHANNEL and m > 32 and weight.codes.shape[1] <= 32768 and not batch_invariant


def as_multiplied(x, weight, tokens, per_token=False):
    """The values that meet `weight.scaled_codes()` on a path that rounds `x` to the scheme `tokens`, if any."""
    x = pad(x.detach(), weight.margins).to(torch.float32 if tokens else torch.float64)
    x = rotated(x) if weight.rotated else x
    if tokens is None:
        return x
    k = x.shape[1]
    width, lead = (k, 0) if per_token else (tokens.block[1], weight.offset)
    blocks = pad(x, (lead, -(lead + k) % width)).unflatten(1, (-1, width))
    scales = scales_for(blocks.abs().amax(2, keepdim=True), tokens)
    scaled = (blocks * (torch.ones_like(scales) / scales)).double()
    codes = scaled.round().clamp(-127, 127) if tokens.code_dtype == torch.int8 else _nearest_e4m3(scaled)
    return (codes * scales).flatten(1)[:, lead : lead + k]


def scales_for(largest, scheme):
    """The least scales that bring these FP32 magnitudes within the codes' range. MXFP8's are powers of two."""
    top = torch.full_like(largest, 127 if scheme.code_dtype == torch.int8 else 448)
    if scheme.name != "mxfp8":
        return largest.clamp(min=2.0**-100) / top
    ratio = (largest.double() / top).clamp(min=2.0**-127)
    fraction = ratio.frexp().mantissa
    return torch.where(fraction == 0.5, ratio, ratio / fraction).float()


def rotated(x):
    """Each 128 columns, and each power of two of those left over, times Sylvester's orthonormal Hadamard matrix."""
    k, columns = x.shape[1], torch.arange(x.shape[1], device=x.device)
    sizes = [128] * (k // 128) + [size for size in (64, 32, 16, 8, 4, 2, 1) if k & size]
    size = torch.tensor([size for size in sizes for _ in range(size)], dtype=torch.float64)
    x, size = x * (size**-0.5).to(x), size.to(x.device)
    for distance in (1, 2, 4, 8, 16, 32, 64):
        partner = x[:, (columns ^ distance).clamp(max=k - 1)]
        x = torch.where(size > distance, torch.where(columns & distance == 0, x + partner, partner - x), x)
    return x


def _nearest_e4m3(values):
    """Four significant bits, no step finer than 2⁻⁹, and ties to even."""
    size = values.abs().clamp(min=2.0**-6)
    step = size / size.frexp().mantissa / 16
    return ((values / step).round() * step).clamp(-448, 448)
