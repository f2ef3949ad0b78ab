"""The macros, the grid and the tensor maps of csrc/sm100/gemm.cu."""

from math import gcd

import torch

from ...cuda.targets import Target
from ...quant.schemes import BLOCK_K, CHANNEL, MXFP8, Scheme, ceil_div
from ..arguments import Problem, Sm100Arguments
from ..family import MOST_TOKENS_TO_PREFETCH, NO_MAP, Defines, GemmKernel, Geometry, Grouping
from ..layout import Layout
from ..mma.configs import Chip
from ..packing import CHUNK, split_width
from ..problem import Signature
from ..quantizer import C_TYPES
from .configs import Config

_BAND_TOKENS = 4096
_BOX_TOKENS = 32
_SHORTEST_RUN = 16  # shorter runs would save too little to be worth kernels of their own
_IDLE_CLOCKS = 2600  # for which DRAM would rest between one kernel's last load and the next one's first


def has_instruction(scheme: Scheme, target: str) -> bool:
    """The B300's `tcgen05` lacks INT8, and so do the targets for whole families."""
    return scheme.code_dtype != torch.int8 or not (target == "sm_103a" or target.endswith("f"))


def can_gate(n: int, output: torch.dtype) -> bool:
    """Each half must be of whole K blocks of the next layer's input."""
    return n % (2 * BLOCK_K) == 0 and output.itemsize == 2


class Sm100Kernel(GemmKernel[Config]):
    name = "sm100_gemm"

    def __init__(
        self,
        config: Config,
        layout: Layout,
        signature: Signature,
        chip: Chip,
        index: int,
        grouping: Grouping | None = None,
    ) -> None:
        super().__init__(config, layout, signature, Target(chip.target, index), grouping)
        self.threads, self.shared, self.cluster = config.threads, config.shared, config.splits
        self.block_m, self._chip = config.block_m, chip
        self.writes_codes = signature.activation is not None and signature.codes_out
        self._band_bits = (_BAND_TOKENS // config.block_m).bit_length() - 1

    def defines(self) -> Defines:
        layout, run = self.layout, gcd(self.layout.run, BLOCK_K)
        return {
            "OUT_VECTOR": self.out_vector(1 if self.config.swapped else 8),
            "INPUT": C_TYPES[layout.scheme.code_dtype],
            "SCALE_ROWS": layout.block[0],
            "SHARING_ROWS": 0 if layout.block == CHANNEL else max(layout.block[0], run if run >= _SHORTEST_RUN else 1),
            "MX": layout.scheme == MXFP8,
            "PER_TOKEN": self.signature.per_token,
            "QUANTIZES": self.writes_codes,
            **self.config.defines(),
        }

    def dense(self, m: int) -> Geometry:
        config, chip, layout = self.config, self._chip, self.layout
        geometry = Geometry((config.blocks(config.tiles(m, layout.n), chip.sms), 1), self._band_bits)
        head = ceil_div(round(_IDLE_CLOCKS * chip.sms * chip.dram_bytes), layout.n * BLOCK_K)
        head = min(head, split_width(layout.k, layout.offset)[0])
        if m > MOST_TOKENS_TO_PREFETCH or not head:
            return geometry
        if config.blocks_per_sm > 1 or self.signature.input.itemsize == 1:
            # A quantizer that prefetches anything lets the GEMM start at once.
            return geometry._replace(prefetch_k_blocks=ceil_div(head, config.splits), prefetched_before=(CHUNK, 0))
        return geometry._replace(prefetched_before=(head * layout.n * BLOCK_K, 0))  # a block that fills an SM is late

    def grouped(self, token_tiles: int) -> Geometry:
        tiles = token_tiles * ceil_div(self.layout.n, self.config.block_n)
        return Geometry((self.config.blocks(tiles, self._chip.sms), 1), self._band_bits)

    def arguments(self, problem: Problem, out_rows: int) -> Sm100Arguments:
        config, item = self.config, 1 if self.writes_codes else 2
        staged = not config.swapped and self.signature.output.itemsize == 2 and self.layout.n % 8 == 0
        return Sm100Arguments(
            tokens=self.token_map(problem, min(problem.tokens.rows, config.block_m)),
            tail=self.tail_map(problem, config.block_n // 2 if self.signature.activation else config.block_n),
            out=self.out_map(problem, out_rows, (_BOX_TOKENS, config.box_bytes // item), item) if staged else NO_MAP,
            problem=problem,
        )
