"""Launches csrc/pack/weights.cu, for a matrix that is packed too often to pay for the many steps of a path's `pack`."""

from functools import lru_cache

import torch
from torch import Tensor

from ..cuda import driver
from ..cuda.compiler import Source
from ..cuda.targets import Target
from ..quant.grid import scale_grid
from ..quant.quantized import Quantized
from ..quant.schemes import BLOCK_K, MXFP8, ceil_div
from .arguments import PackArguments, ScalePlaces, Strided
from .gemm import MOST_CALLS
from .layout import Layout
from .packing import OVERHANG, described

_THREADS, _ROWS = 256, 32  # of a thread block


def source_for(target: str) -> Source:
    return Source.of("pack_weights", target, {})


class Packer:
    """Packs matrices of one layout on one device. Making it compiles the kernel."""

    def __init__(self, target: Target, layout: Layout, places: ScalePlaces) -> None:
        self.layout, self.matrix, self._index = layout, described(layout, places), target.index
        k_blocks = ceil_div(self.matrix.end, BLOCK_K)
        self.scale_words = k_blocks * places.stride or layout.n + OVERHANG
        self._sizes = self.matrix.code_bytes, 4 * self.scale_words
        (kernel,) = driver.load([source_for(target.name)], target.index, wants_l1=True)
        self.launch = driver.Launch(kernel, (ceil_div(layout.n, _ROWS) * k_blocks, 1), _THREADS, dependent=False)

    def __call__(self, weight: Quantized) -> tuple[Tensor, Tensor]:
        """The packed codes and scales, both as flat bytes."""
        codes, scales = weight.codes, weight.scales
        packed = [codes.new_empty(size, dtype=torch.uint8) for size in self._sizes]
        given = (codes.data_ptr(), *codes.stride()), (scales.data_ptr(), *scales.stride())
        driver.queue(_calls(self, *given, *map(Tensor.data_ptr, packed)), self._index)
        return packed[0], packed[1]


@lru_cache(MOST_CALLS)
def _calls(packer: Packer, codes: tuple[int, ...], scales: tuple[int, ...], *packed: int) -> tuple[driver.Call]:
    layout, (address, *strides) = packer.layout, scales
    shape, item = (layout.n, layout.k), layout.scheme.scale_dtype.itemsize
    of_scales = Strided(
        address, *(item * stride for stride in strides), *scale_grid(shape, layout.block, layout.offset)
    )
    sizes = packer.scale_words, layout.block[0], layout.scheme == MXFP8
    return (
        packer.launch.with_arguments(PackArguments(packer.matrix, Strided(*codes, *shape), of_scales, *packed, *sizes)),
    )
