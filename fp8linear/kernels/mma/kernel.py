"""The macros and the grid of csrc/mma/gemm.cu."""

import secrets

import torch

from ...cuda.targets import Target
from ...quant.schemes import BLOCK_K, CHANNEL, MXFP8, ceil_div
from ..arguments import MmaArguments, Problem, SplitK
from ..family import MOST_TOKENS_TO_PREFETCH, Defines, GemmKernel, Geometry, Grouping
from ..layout import Layout
from ..packing import CHUNK, split_width
from ..problem import Signature
from ..quantizer import C_TYPES, is_aligned
from .configs import BAND_TOKENS, Chip, Config, Operands

_TAG = secrets.randbits(64) | 1  # marks split-K's messages; no result depends on it

PREFETCH_CLOCKS = 1300
"""For which DRAM would be idle between one kernel's last load and the next one's first."""


def token_dtype(layout: Layout, signature: Signature, widened: bool) -> torch.dtype:
    """Of the tokens in shared memory. `widened` kernels multiply in 16 bits."""
    if not widened:
        return layout.scheme.code_dtype
    if signature.input.itemsize == 1:
        return torch.bfloat16  # holds every code exactly
    return torch.float32 if layout.scheme.rotated else signature.input


def operands_of(layout: Layout, signature: Signature, widened: bool, chip: Chip) -> Operands:
    token = token_dtype(layout, signature, widened)
    widens_tokens = token == torch.int8 and chip.has_slow_int8
    arrives_raw = not widened and signature.input.itemsize > 1
    return Operands(
        token.itemsize,
        BLOCK_K if layout.block == CHANNEL else layout.block[0],
        raw=arrives_raw and not (signature.per_token or signature.fused or widens_tokens),
        rotated=layout.scheme.rotated,
        fp8=token == torch.float8_e4m3fn,
        # No token that has one scale is wide enough to overflow an int32.
        integer=signature.per_token and token == torch.int8 and not widens_tokens,
        gated=signature.activation is not None,
        widens_tokens=widens_tokens,
    )


class MmaKernel(GemmKernel[Config]):
    name = "mma_gemm"

    def __init__(
        self,
        config: Config,
        layout: Layout,
        signature: Signature,
        widened: bool,
        chip: Chip,
        index: int,
        grouping: Grouping | None = None,
    ) -> None:
        super().__init__(config, layout, signature, Target(chip.target, index, chip.dependent), grouping)
        self._widened, self._chip, self._operands = widened, chip, operands_of(layout, signature, widened, chip)
        self.threads, self.shared = 32 * config.warps, config.shared(self._operands)
        self.block_m, self.quantizes = config.block_m, config.fused

    def defines(self) -> Defines:
        layout, signature, operands, fused = self.layout, self.signature, self._operands, self.config.fused
        return {
            "OUT_VECTOR": self.out_vector(8),
            "INPUT": C_TYPES[signature.input if fused else token_dtype(layout, signature, self._widened)],
            "CODE": C_TYPES[layout.scheme.code_dtype],
            "WIDENED": operands.operand_bytes > 1,
            "SCALED_INPUT": signature.input.itemsize == 1 or not (self._widened or fused),
            "ROTATED": fused and layout.scheme.rotated,
            "ALIGNED": not fused or is_aligned(layout.k, layout.offset),
            "SCALE_ROWS": operands.scale_rows,
            "TOKEN_SCALE_ROWS": signature.scale_rows,
            "PER_TOKEN": signature.per_token,
            "INTEGER_LOOP": operands.integer,
            "MX": layout.scheme == MXFP8,
            "BLOCK_SCALED": self._chip.block_scaled and operands.fp8,
            **self.config.defines(operands),
        }

    def dense(self, m: int) -> Geometry:
        config, chip, layout = self.config, self._chip, self.layout
        tiles = ceil_div(m, config.block_m)
        band_bits = (min(tiles, BAND_TOKENS // config.block_m) - 1).bit_length()
        across, bands = ceil_div(layout.n, config.block_n) << band_bits, ceil_div(tiles, 1 << band_bits)
        assert bands == 1 or config.splits == 1

        follows_quantizer = not (self._widened or config.fused) and self.signature.input.itemsize > 1
        idle = PREFETCH_CLOCKS * (2 if follows_quantizer and config.eager else 1)  # DRAM idles through a short one too
        head = max(1, round(idle * chip.sms * chip.dram_bytes / (layout.n * BLOCK_K)))
        head = min(head, split_width(layout.k, layout.offset)[0]) * (chip.dependent and m <= MOST_TOKENS_TO_PREFETCH)
        # A quantizer that prefetches anything lets the GEMM start at once, and that prefetches the rest from every SM.
        before = CHUNK if head else 0, 0
        return Geometry((across, bands * config.splits), band_bits, head, before, config.workspace(across))

    def grouped(self, token_tiles: int) -> Geometry:
        grid = token_tiles * ceil_div(self.layout.n, self.config.block_n), 1
        return Geometry(grid, (BAND_TOKENS // self.block_m - 1).bit_length())

    def arguments(self, problem: Problem, out_rows: int) -> MmaArguments:
        return MmaArguments(problem, SplitK(_TAG, self.config.splits))
