"""Launches csrc/dequantize/weights.cu, which turns a packed weight or a stack of experts into plain matrices."""

from functools import lru_cache
from typing import Self

import torch
from torch import Tensor

from ..cuda import driver
from ..cuda.compiler import Source
from ..cuda.targets import Target
from ..errors import Error
from ..quant.schemes import BLOCK_K, MXFP8, Scheme, ceil_div
from .arguments import DequantizeArguments, ScalePlaces
from .gemm import MOST_CALLS
from .layout import Layout
from .packing import described
from .quantizer import C_TYPES, is_aligned

_THREADS, _ROWS, _K_BLOCKS = 256, 32, 4  # of a thread block


def source_for(target: str, scheme: Scheme, dtype: torch.dtype, aligned: bool) -> Source:
    types = {"CODE": C_TYPES[scheme.code_dtype], "OUTPUT": C_TYPES[dtype]}
    options = {"ROTATED": scheme.rotated, "MX": scheme == MXFP8, "ALIGNED": aligned}
    return Source.of("dequantize_weights", target, {**types, **options})


class Dequantizer:
    """Dequantizes weights of one shape and packing to one type, on one device. Making it compiles the kernel."""

    def __init__(
        self, target: Target, scheme: Scheme, dtype: torch.dtype, shape: tuple[int, ...], template: DequantizeArguments
    ) -> None:
        """`scheme` is the one that the kernels see, and `shape` the result's. `template` lacks only the addresses."""
        self._index, self._dtype, self._shape, self._template = target.index, dtype, shape, template
        matrix, experts = template.matrix, shape[0] if len(shape) == 3 else 1
        self._code_bytes, end = experts * matrix.code_bytes, matrix.end
        aligned = is_aligned(template.columns, template.first_column) and (end % 8 == 0 or not scheme.rotated)
        (kernel,) = driver.load([source_for(target.name, scheme, dtype, aligned)], target.index, wants_l1=True)
        blocks = ceil_div(template.rows, _ROWS) * ceil_div(end, _K_BLOCKS * BLOCK_K)
        self._launch = driver.Launch(kernel, (blocks, experts), _THREADS, dependent=False)

    @classmethod
    def dense(cls, target: Target, layout: Layout, scales: ScalePlaces, dtype: torch.dtype) -> Self:
        """For a layer's weight, as `packing.pack_codes` arranges it."""
        first = layout.offset + layout.margins[0]
        template = DequantizeArguments(
            described(layout, scales), rows=layout.n, columns=layout.inputs, first_column=first
        )
        return cls(target, layout.scheme, dtype, (layout.n, layout.inputs), template)

    def __call__(self, codes: Tensor, scales: Tensor, row_places: int = 0) -> Tensor:
        """`row_places` is the address of the table of that name, if the rows are to be reordered."""
        if codes.nbytes != self._code_bytes or scales.device != codes.device:
            raise Error("the codes or scales do not belong to this layout; pass a layer's own packed tensors")
        out = codes.new_empty(self._shape, dtype=self._dtype)
        driver.queue(_calls(self, codes.data_ptr(), scales.data_ptr(), row_places, out.data_ptr()), self._index)
        return out


@lru_cache(MOST_CALLS)
def _calls(dequantizer: Dequantizer, *addresses: int) -> tuple[driver.Call]:
    arguments = DequantizeArguments.from_buffer_copy(dequantizer._template)
    arguments.codes, arguments.scales, arguments.row_places, arguments.out = addresses
    return (dequantizer._launch.with_arguments(arguments),)
