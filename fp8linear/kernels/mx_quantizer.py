"""Launches csrc/quantize/mx.cu, and gives the order of its swizzled scales."""

import torch

from ..cuda import driver
from ..cuda.compiler import Source
from ..quant.schemes import ceil_div
from .arguments import MxArguments, MxResult
from .quantizer import C_TYPES, readable

_TILE, _RUN, _THREADS = 128, 32, 256

Lines = tuple[torch.Tensor, torch.Tensor]
"""Codes, contiguous along their runs of 32, and their scales."""


def swizzle(scales: torch.Tensor) -> torch.Tensor:
    """A grid of scales as one run of zero-filled tiles, each 128 lines by 4."""
    lines, runs = scales.shape
    padded = torch.nn.functional.pad(scales, (0, -runs % 4, 0, -lines % _TILE))
    return padded.reshape(ceil_div(lines, _TILE), 4, 32, ceil_div(runs, 4), 4).transpose(1, 3).flatten()


def unswizzle(scales: torch.Tensor, lines: int, runs: int) -> torch.Tensor:
    tiles = scales.view(ceil_div(lines, _TILE), ceil_div(runs, 4), 32, 4, 4)
    return tiles.transpose(1, 3).flatten(3).flatten(0, 2)[:lines, :runs]


def source_for(
    target: str,
    dtype: torch.dtype,
    rows: bool,
    columns: bool,
    round_up: bool,
    swizzled: bool,
    aligned: bool,
    streaming: bool,
) -> Source:
    flags = {"BY_ROWS": rows, "BY_COLUMNS": columns, "ROUND_UP": round_up, "SWIZZLED": swizzled, "ALIGNED": aligned}
    return Source.of("quantize_mx", target, {"INPUT": C_TYPES[dtype], "STREAMING": streaming, **flags})


def quantize(
    x: torch.Tensor, target: str, rows: bool, columns: bool, round_up: bool, swizzled: bool
) -> tuple[Lines | None, Lines | None]:
    """The rows of `x`, and the rows of its transpose."""
    height, width = x.shape
    aligned = width % 8 == 0 and (height % 8 == 0 or not columns)
    tiles = ceil_div(height, _TILE) * ceil_div(width, _TILE)
    x, stride = readable(x, width, aligned)
    results: list[Lines | None] = []
    described: list[MxResult] = []
    for wanted, lines, length in ((rows, height, width), (columns, width, height)):
        described.append(MxResult(lines=lines, length=length))
        if wanted:
            codes = x.new_empty((lines, length), dtype=torch.float8_e4m3fn)
            scales = x.new_empty((512 * tiles,) if swizzled else (lines, ceil_div(length, _RUN)), dtype=torch.uint8)
            described[-1].codes, described[-1].scales = codes.data_ptr(), scales.data_ptr()
        results.append((codes, scales) if wanted else None)
    # Streaming leaves a small result in L2, and with two large ones it leaves the scales there until they are whole.
    streaming = (rows and columns) or 2 * x.numel() <= torch.cuda.get_device_properties(x.device.index).L2_cache_size
    source = source_for(target, x.dtype, rows, columns, round_up, swizzled, aligned, streaming)
    (kernel,) = driver.load([source], x.device.index, wants_l1=True)
    driver.Launch(kernel, (tiles, 1), _THREADS, dependent=target != "sm_89")(
        MxArguments(values=x.data_ptr(), stride=stride, rows=described[0], columns=described[1])
    )
    return results[0], results[1]
