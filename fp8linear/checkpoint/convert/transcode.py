"""Carrying out one step of a conversion, as tasks that threads can run in any order."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import torch

from ...errors import about
from ...ops.functional import check_finite_weight
from ...quant import reference
from ...quant.blocks import as_channel
from ...quant.grid import scale_grid
from ...quant.quantized import Quantized, concatenate
from ...quant.schemes import BLOCK_K, CHANNEL, FLOAT_DTYPES, FP8_BLOCK, Scheme, round_up
from ..folder.shards import ShardWriter
from .plan import Step
from .search import quantize_searched

_COPY_BYTES = 2**23

_Matrix = torch.Tensor | Quantized


class Outcome(NamedTuple):
    """The Frobenius norms of a task's rounding error and of its source. The error of a copy that holds NaN is NaN."""

    source_bytes: int
    error: float = 0.0
    norm: float = 0.0


Task = Callable[[], Outcome]


def strip_elements(device: torch.device, workers: int) -> int:
    """How many weights to convert at once. A small strip needs less memory, and a large one keeps a GPU busy.

    A strip of any size makes the same calls to PyTorch, and busy threads take about 3 ms to hand the interpreter's
    lock around for them. One core converts 2^20 weights in about 16 ms, so more than four need larger strips.
    """
    if device.type == "cuda":
        return 2**24
    return 2**20 if workers <= 4 else 2**21


@dataclass(frozen=True)
class Transcoder:
    search: bool
    device: torch.device
    workers: int

    def tasks(self, step: Step, writer: ShardWriter) -> Iterator[Task]:
        """Each task reads at most one matrix of the source, converts it and writes it to its place."""
        tensor = step.source
        if step.stored is None and step.scheme is None:
            count, at_once = math.prod(tensor.shape), _COPY_BYTES // tensor.dtype.itemsize
            for first in range(0, count, at_once):
                yield partial(_copy, step, writer, first, min(at_once, count - first))
            return
        n, k = tensor.shape[-2:]
        by_rows = step.stored is None and not step.source_transposed
        height = self._strip_height(k) if by_rows else n
        for expert in range(math.prod(tensor.shape[:-2])):
            for start in range(0, n, height):
                yield partial(self._convert, step, writer, expert, start, min(height, n - start))

    def _convert(self, step: Step, writer: ShardWriter, expert: int, start: int, count: int) -> Outcome:
        """Convert `count` rows of a stored matrix. A matrix that must be transposed or decoded comes whole."""
        tensor, (n, k) = step.source, step.source.shape[-2:]
        matrix: _Matrix  # N×K
        if step.stored is not None:
            matrix = step.stored.read(expert if len(tensor.shape) == 3 else None, step.source_transposed)
            matrix = as_channel(matrix) if step.scheme and step.block == CHANNEL else matrix
        else:
            matrix = tensor.read_flat((expert * n + start) * k, count * k).view(count, k)
            matrix = matrix.T if step.source_transposed else matrix
        size = count * k * tensor.dtype.itemsize

        def write(name: str, row: int, values: torch.Tensor) -> None:
            rows, columns = step.outputs[name].shape[-2:]
            writer.write(name, (expert * rows + row) * columns, values)

        if step.scheme is None:
            assert isinstance(matrix, Quantized)
            for row, strip in self._strips(matrix.per_k_block().T if step.output_transposed else matrix):
                assert isinstance(strip, Quantized)
                write(tensor.name, row, strip.dequantize(torch.bfloat16))
            return Outcome(size)

        codes_name, scales_name = step.outputs
        error = norm = 0.0
        held = []
        for row, strip in self._strips(matrix):
            values = strip.dequantize() if isinstance(strip, Quantized) else strip.float().contiguous()
            norm = math.hypot(norm, _norm(values))
            if not math.isfinite(norm):
                with about(codes_name):
                    check_finite_weight(values)
            weight = self._encode(step, step.scheme, strip, values)
            error = math.hypot(error, _norm(weight.dequantize().sub_(values)))
            if step.output_transposed:
                held.append(weight.to("cpu"))
            else:
                write(codes_name, start + row, weight.codes)
                write(scales_name, (start + row) // step.block[0], weight.scales)
        if held:
            whole = concatenate(held).T
            held.clear()
            write(codes_name, 0, whole.codes)
            write(scales_name, 0, whole.scales)
        return Outcome(size, error, norm)

    def _encode(self, step: Step, scheme: Scheme, strip: _Matrix, values: torch.Tensor) -> Quantized:
        """Codes stay as they are wherever each new block lies within one that shares a stored scale."""
        block = step.block
        if isinstance(strip, Quantized) and strip.scheme == scheme and step.stored is not None:
            if strip.block == block:
                return strip
            if step.stored.encoding.granularity == "tensor":
                scales = strip.scales[:: block[0]].expand(scale_grid(strip.shape, block))
                return replace(strip, scales=scales.contiguous(), block=block)
            if block == (1, BLOCK_K):
                return strip.per_k_block()
        if scheme == FP8_BLOCK and self.search:
            return quantize_searched(values, block)
        return reference.quantize(values, scheme, block)

    def _strip_height(self, width: int) -> int:
        return round_up(max(1, strip_elements(self.device, self.workers) // width), BLOCK_K)

    def _strips(self, matrix: _Matrix) -> Iterator[tuple[int, _Matrix]]:
        """Runs of rows on the device, each with the number of its first row."""
        n, k = matrix.shape
        for start in range(0, n, height := self._strip_height(k)):
            stop = min(start + height, n)
            strip = matrix.rows(start, stop) if isinstance(matrix, Quantized) else matrix[start:stop]
            yield start, strip.to(self.device)


def _copy(step: Step, writer: ShardWriter, first: int, count: int) -> Outcome:
    values = step.source.read_flat(first, count).to(step.source.dtype)  # a merged tensor reads as FP32
    writer.write(step.source.name, first, values)
    spoilt = values.dtype in FLOAT_DTYPES and bool(values.max().isnan())
    return Outcome(values.nbytes, math.nan if spoilt else 0.0)


def _norm(values: torch.Tensor) -> float:
    norm = float(torch.linalg.vector_norm(values))
    return norm if math.isfinite(norm) else float(torch.linalg.vector_norm(values.double()))
