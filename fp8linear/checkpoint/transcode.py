"""Carrying out one step of a conversion, a strip of rows at a time."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch

from ..errors import about
from ..ops.functional import check_finite_weight
from ..quant import reference
from ..quant.quantized import Quantized, concatenate
from ..quant.schemes import BLOCK_K, FLOAT_DTYPES, FP8_BLOCK, Scheme, round_up
from .plan import Step
from .search import quantize_searched
from .shards import ShardWriter

_COPY_BYTES = 2**24
_STRIP_ELEMENTS = {"cpu": 2**19, "cuda": 2**24}  # a CPU wants its cache to hold the temporaries; a GPU wants work


@dataclass(frozen=True)
class Transcoder:
    scheme: Scheme | None
    search: bool
    device: torch.device
    advance: Callable[[int], None]  # told of each further number of source bytes done

    def run(self, step: Step, writer: ShardWriter) -> float | None:
        """Write the step's outputs. Returns a quantized weight's relative error, or NaN for a copy that holds one."""
        if step.quantizes:
            return self._quantize(step, writer)
        if step.stored is None:
            return self._copy(step, writer)
        for matrix in self._matrices(step, step.source_transposed != step.output_transposed):
            for strip in self._strips(matrix):
                assert isinstance(strip, Quantized)
                writer.append(step.source.name, strip.dequantize(torch.bfloat16))
        return None

    def _copy(self, step: Step, writer: ShardWriter) -> float | None:
        tensor, spoilt = step.source, False
        count, at_once = math.prod(tensor.shape), _COPY_BYTES // tensor.dtype.itemsize
        for first in range(0, count, at_once):
            values = tensor.read_flat(first, min(at_once, count - first))
            spoilt = spoilt or (tensor.dtype in FLOAT_DTYPES and bool(values.max().isnan()))
            writer.append(tensor.name, values)
            self.advance(values.nbytes)
        return math.nan if spoilt else None

    def _quantize(self, step: Step, writer: ShardWriter) -> float:
        codes_name, scales_name = step.outputs
        error = norm = 0.0
        for matrix in self._matrices(step, step.source_transposed):
            held = []
            for strip in self._strips(matrix):
                values = strip.dequantize() if isinstance(strip, Quantized) else strip.float().contiguous()
                with about(codes_name):
                    weight = self._encode(strip, values)
                error = math.hypot(error, _norm(weight.dequantize().sub_(values)))
                norm = math.hypot(norm, _norm(values))
                held.append(weight.to("cpu"))
                if not step.output_transposed:
                    writer.append(codes_name, held[0].codes)
                    writer.append(scales_name, held.pop().scales)
            if held:
                whole = concatenate(held).T
                held.clear()
                writer.append(codes_name, whole.codes)
                writer.append(scales_name, whole.scales)
        return error / norm if norm else 0.0

    def _encode(self, strip: torch.Tensor | Quantized, values: torch.Tensor) -> Quantized:
        scheme = self.scheme
        assert scheme is not None
        if isinstance(strip, Quantized) and strip.scheme == scheme and strip.block == scheme.block:
            return strip  # only the dialect changes
        check_finite_weight(values)
        if scheme == FP8_BLOCK and self.search:
            return quantize_searched(values)
        return reference.quantize(values, scheme, scheme.block)

    def _matrices(self, step: Step, transpose: bool) -> Iterator[torch.Tensor | Quantized]:
        shape = step.source.shape
        experts = range(shape[0]) if len(shape) == 3 else [None]
        for expert in experts:
            matrix = (step.stored or step.source).read(expert)
            yield matrix.T if transpose else matrix
            self.advance(step.source.size // len(experts))

    def _strips(self, matrix: torch.Tensor | Quantized) -> Iterator[torch.Tensor | Quantized]:
        n, k = matrix.shape
        height = round_up(max(1, _STRIP_ELEMENTS.get(self.device.type, 2**22) // k), BLOCK_K)
        for start in range(0, n, height):
            stop = min(start + height, n)
            yield (matrix.rows(start, stop) if isinstance(matrix, Quantized) else matrix[start:stop]).to(self.device)


def _norm(values: torch.Tensor) -> float:
    norm = float(torch.linalg.vector_norm(values))
    return norm if math.isfinite(norm) else float(torch.linalg.vector_norm(values.double()))
