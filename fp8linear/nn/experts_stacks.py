"""Between one matrix for each expert, as checkpoints and state dicts have them, and the stacks that are packed."""

from collections.abc import Iterable
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..ops.functional import quantize_weight
from ..quant.experts import Grid, Stack
from ..quant.quantized import Quantized
from ..quant.schemes import CHANNEL, WHOLE, Block, Scheme, ceil_div

_ELEMENTS_AT_ONCE = 2**26  # bounds the copies that padding and transposing make


def quantize_stack(weights: Tensor, parts: int, scheme: Scheme, block: Block | None = None) -> Stack:
    """Quantize E×N×K values, many experts at a time. Each of a matrix's `parts` runs of rows has blocks of its own."""
    count, n, k = weights.shape
    height = n // parts
    filler = -height % (block or scheme.block)[0]  # rows of zeros change no scale
    codes, scales = weights.new_empty(weights.shape, dtype=scheme.code_dtype), []
    step = ceil_div(_ELEMENTS_AT_ONCE, n * k)
    for values, place in zip(weights.detach().split(step), codes.split(step), strict=True):
        values = values.reshape(-1, height, k)
        rows = quantize_weight((pad(values, (0, 0, 0, filler)) if filler else values).flatten(0, 1), scheme, block)
        place.view(-1, height, k).copy_(rows.codes.unflatten(0, (len(values), -1))[:, :height])
        scales.append(rows.scales)
    return Stack.from_checkpoint(scheme, codes, torch.cat(scales).unflatten(0, (count, -1)), parts=parts, block=block)


def stack_of(matrices: Stack | Iterable[Quantized], parts: int) -> Stack:
    """A `Quantized` whose parts end inside a block has scales for each row. The stack gets the blocks back."""
    if isinstance(matrices, Stack):
        return matrices
    stack = Stack.of(list(matrices))
    grid, block = stack.grid, stack.scheme.block
    if grid.block != CHANNEL and parts > 1 and grid.n % parts == 0 and grid.n // parts % block[0]:
        return regrid(stack, grid._replace(block=block, parts=parts))
    return stack


def matrices_of(stack: Stack) -> list[Quantized]:
    """Each expert's, as `Stack.expert` gives it. They share the stack's memory."""
    first = stack.expert(0)
    scales = stack.scales
    if first.scales.shape != stack.grid.shape:
        scales = stack.scales_by_row()
    return [replace(first, codes=codes, scales=own) for codes, own in zip(stack.codes, scales, strict=True)]


def regrid(stack: Stack, grid: Grid) -> Stack:
    """The same values with their scales laid out as `grid`, if that is exact; if not, `stack` itself."""
    if grid == stack.grid or stack.codes.is_meta:
        return stack
    by_row = stack.flat().scales.unflatten(0, (len(stack), -1))
    firsts = torch.searchsorted(grid.scale_rows(), torch.arange(grid.shape[0], device="cpu"))
    scales = by_row[:, firsts.to(by_row.device), : 1 if grid.block[1] == WHOLE else None]
    other = replace(stack, scales=scales, grid=grid)
    return other if torch.equal(other.flat().scales, by_row.flatten(0, 1)) else stack
