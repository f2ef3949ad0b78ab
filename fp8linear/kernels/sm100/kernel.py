"""What dense layers and experts share of csrc/sm100/gemm.cu: its macros, its grid and its tensor maps."""

from math import gcd
from typing import NamedTuple

import torch

from ...cuda import driver
from ...cuda.compiler import Source
from ...quant.activation import Activation
from ...quant.schemes import BLOCK_K, CHANNEL, MXFP8, Scheme
from ..arguments import Problem, Sm100Arguments
from ..launch import NO_MAP, epilogue_defines
from ..problem import Layout, Signature
from ..quantizer import C_TYPES, activation_defines
from .configs import Config

_BAND_TOKENS = 4096
_BOX_TOKENS = 32
_SHORTEST_RUN = 16  # shorter runs would save too little to be worth kernels of their own


def has_instruction(scheme: Scheme, target: str) -> bool:
    """The B300's `tcgen05` lacks INT8, and so do the targets for whole families."""
    return scheme.code_dtype != torch.int8 or not (target == "sm_103a" or target.endswith("f"))


class Gate(NamedTuple):
    """An epilogue that joins the halves of the product, and may quantize the result in the input's scheme."""

    activation: Activation
    quantizes: bool


def can_gate(layout: Layout, signature: Signature) -> bool:
    """Each half must be of whole K blocks of the next layer's input."""
    return layout.n % (2 * BLOCK_K) == 0 and signature.output.itemsize == 2


class Variant(NamedTuple):
    """One compiled kernel. N and K are arguments, so layers of all shapes share it."""

    config: Config
    layout: Layout
    signature: Signature
    per_token: bool = False
    gate: Gate | None = None

    def source(self, target: str) -> Source:
        layout, by_row = self.layout, self.layout.block == CHANNEL
        run = gcd(layout.run, BLOCK_K)
        defines: dict[str, int | str] = {
            **epilogue_defines(layout, self.signature, 1 if self.config.swapped else 8),
            "INPUT": C_TYPES[layout.scheme.code_dtype],
            "SCALE_ROWS": layout.block[0],
            "SHARING_ROWS": 0 if by_row else max(layout.block[0], run if run >= _SHORTEST_RUN else 1),
            "FACTORS": by_row,
            "MX": layout.scheme == MXFP8,
            "PER_TOKEN": self.per_token,
            "QUANTIZES": bool(self.gate and self.gate.quantizes),
            **(activation_defines(self.gate.activation, True) if self.gate else {}),
            **self.config.defines(),
        }
        return Source.of("sm100_gemm", target, defines)


class Launch:
    """A kernel with its grid. Calling it describes the problem's tensors to TMA, and queues the kernel."""

    def __init__(self, variant: Variant, source: Source, index: int, blocks: int, experts: int = 0) -> None:
        config, gate = variant.config, variant.gate
        (kernel,) = driver.load([source], index)
        self._launch = driver.Launch(kernel, (blocks, 1), config.threads, config.shared, config.splits)
        self._config, self._index, self._experts, self._slabs = config, index, experts, 2 if gate else 1
        self._band_bits = (_BAND_TOKENS // config.block_m).bit_length() - 1
        self._staged = not config.swapped and variant.signature.output.itemsize == 2 and variant.layout.n % 8 == 0
        self._item = 1 if gate and gate.quantizes else 2

    def __call__(self, problem: Problem) -> None:
        config, index, item, x, n = self._config, self._index, self._item, problem.tokens, problem.n
        problem.band_bits = self._band_bits
        tokens = driver.tensor_map(
            index, x.values, 1, x.rows, x.columns, x.stride, min(x.rows, config.block_m), BLOCK_K
        )
        tail = out = NO_MAP
        if width := problem.tail_bytes:
            start, slab = problem.weights + problem.whole_k_blocks * n * BLOCK_K, config.block_n // self._slabs
            stack = self._experts, problem.experts.weight_stride
            tail = driver.tensor_map(index, start, 1, n, width, width, slab, BLOCK_K, stack)
        if self._staged:
            width, box = n // self._slabs, (_BOX_TOKENS, config.box_bytes // item)
            out = driver.tensor_map(index, problem.out, item, x.rows, width, width * item, *box)
        self._launch(Sm100Arguments(tokens=tokens, tail=tail, out=out, problem=problem))
