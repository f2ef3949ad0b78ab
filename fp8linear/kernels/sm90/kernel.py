"""The macros, grids and tensor maps of Hopper's GEMM kernels."""

from typing import TypeVar

import torch

from ...cuda.targets import Target
from ...quant.schemes import BLOCK_K, CHANNEL, MXFP8, ceil_div
from ..arguments import DecodeArguments, PrefillArguments, Problem, SwappedArguments
from ..family import MOST_TOKENS_TO_PREFETCH, NO_MAP, Defines, GemmKernel, Geometry, Grouping
from ..layout import Layout
from ..packing import split_width
from ..problem import Signature
from ..quantizer import C_TYPES, is_aligned
from . import weight_scales
from .configs import Config, Decode, Operands, Prefill, Swapped, Waves

TARGET = "sm_90a"

PREFETCH_BYTES = 4.5e6
"""What DRAM delivers between one kernel's last load and the next one's first."""

_BAND_TOKENS = 4096
_SHORT_BOXES = 4  # in a tile of tokens; see prefill_tile.cuh

_Config = TypeVar("_Config", bound=Config)


def operands_of(layout: Layout, signature: Signature, norms: bool = False) -> Operands:
    scheme, unscaled = layout.scheme, signature.per_token
    quantized = signature.input.itemsize == 1 or (signature.fused is not None and not norms) or unscaled
    row_scales = weight_scales.rows_of(layout) == 1
    return Operands(scheme.code_dtype == torch.int8, row_scales, scheme.rotated, quantized, unscaled, norms)


def is_fed(signature: Signature) -> bool:
    return signature.fused == "norm" and signature.input.itemsize == 1


def can_load_by_tma(layout: Layout, signature: Signature) -> bool:
    return signature.input.itemsize == 2 and layout.k % 8 == 0 and not layout.offset


def can_store_by_tma(layout: Layout, signature: Signature) -> bool:
    return signature.output.itemsize == 2 and layout.n % 8 == 0


def widened_operands(layout: Layout) -> Operands:
    unscaled = layout.block == CHANNEL or layout.scheme == MXFP8  # whose scales are applied as the codes are widened
    return Operands(layout.scheme.code_dtype == torch.int8, quantized=True, unscaled=unscaled, widened=True)


class Sm90Kernel(GemmKernel[_Config]):
    def __init__(
        self,
        config: _Config,
        layout: Layout,
        signature: Signature,
        index: int,
        grouping: Grouping | None = None,
        norms: bool = False,
    ) -> None:
        """If it `norms`, it does the signature's norm itself."""
        super().__init__(config, layout, signature, Target(TARGET, index), grouping)
        self.name, self.threads, self.shared, self.cluster = (
            config.kernel,
            config.threads,
            config.shared,
            config.cluster,
        )
        self.block_m, self.block_n = config.tile
        self.operands = operands_of(layout, signature, norms)

    def defines(self) -> Defines:
        layout, code = self.layout, self.layout.scheme.code_dtype
        return {
            "INPUT": C_TYPES[self.signature.input if self.quantizes else code],
            "CODE": C_TYPES[code],
            "ROTATED": layout.scheme.rotated and (self.quantizes or self.signature.feeds),
            "SCALE_ROWS": weight_scales.rows_of(layout),
            "FACTORS": layout.scheme == MXFP8 or layout.block == CHANNEL,
            **({"HALVES": True} if self.signature.activation and not self.grouping else {}),
            **({"FEEDS": True} if self.signature.feeds else {}),
            **({"DIVIDES": True} if is_fed(self.signature) else {}),
            **self.config.defines(),
        }

    def grouped(self, token_tiles: int) -> Geometry:
        """A grid for sorted slots is persistent. Otherwise it has a row for each tile of tokens."""
        across, cluster = ceil_div(self.layout.n, self.block_n), self.cluster
        if self.grouping and self.grouping.schedule == "SORTED":
            grid = cluster * min(self.resident_clusters, ceil_div(across * token_tiles, cluster)), 1
        else:
            grid = across * cluster, token_tiles
        return Geometry(grid, self._band_bits, ceil_div(int(PREFETCH_BYTES), grid[0] * self.block_n * BLOCK_K))

    @property
    def _band_bits(self) -> int:
        return (_BAND_TOKENS // self.block_m).bit_length() - 1

    @property
    def _head(self) -> int:
        """The K blocks that the first kernel to start prefetches."""
        return round(PREFETCH_BYTES / (self.layout.n * BLOCK_K))

    def _persistent(self, m: int, clusters: int) -> Geometry:
        """For a kernel whose blocks fill an SM. They start too late to prefetch, so a quantizer before them does."""
        layout, grid = self.layout, (clusters * self.cluster, 1)
        if self.signature.input.itemsize == 1 or self.operands.widened or self.quantizes:
            return Geometry(grid, self._band_bits, ceil_div(self._head, self.config.splits))
        head = min(self._head, split_width(layout.k, layout.offset)[0]) if m <= MOST_TOKENS_TO_PREFETCH else 0
        scale_bytes = 4 * weight_scales.stride(layout.n, weight_scales.rows_of(layout))
        return Geometry(grid, self._band_bits, prefetched_before=(head * layout.n * BLOCK_K, head * scale_bytes))


class DecodeKernel(Sm90Kernel[Decode]):
    """csrc/sm90/decode_gemm.cu."""

    @property
    def quantizes(self) -> bool:  # type: ignore[override]
        return not self.operands.quantized

    def defines(self) -> Defines:
        aligned = not self.quantizes or self.grouping is not None or is_aligned(self.layout.k, self.layout.offset)
        return super().defines() | {"OUT_VECTOR": 1, "ALIGNED": aligned, "NORMS": self.operands.norms}

    def dense(self, m: int) -> Geometry:
        grid = ceil_div(self.layout.n, self.block_n) * self.cluster, ceil_div(m, self.block_m)
        return Geometry(grid, prefetch_k_blocks=ceil_div(self._head, self.cluster))

    def arguments(self, problem: Problem, out_rows: int) -> DecodeArguments:
        return DecodeArguments(tail=self.tail_map(problem, self.block_n), problem=problem)


class PrefillKernel(Sm90Kernel[Prefill]):
    """csrc/sm90/prefill_gemm.cu."""

    @property
    def quantizes(self) -> bool:  # type: ignore[override]
        return self.config.quantizes

    @property
    def copies_scales(self) -> bool:  # type: ignore[override]
        return not self.operands.unscaled

    @property
    def writes_codes(self) -> bool:  # type: ignore[override]
        return self.signature.activation is not None and self.signature.codes_out and self.config.holds_a_k_block

    @property
    def _stores_by_tma(self) -> bool:
        return can_store_by_tma(self.layout, self.signature) and not (self.writes_codes or self.signature.feeds)

    def defines(self) -> Defines:
        return super().defines() | {
            "OUT_VECTOR": self.out_vector(2),
            "BATCH": self.config.batch(self.operands),
            "UNSCALED": self.operands.unscaled,
            "BOX_COLUMNS": self.config.box_columns if self._stores_by_tma else 0,
        }

    def dense(self, m: int) -> Geometry:
        clusters = self.config.clusters(m, self.layout.n)
        return self._persistent(m, clusters if self.config.splits > 1 else min(clusters, self.resident_clusters))

    def arguments(self, problem: Problem, out_rows: int) -> PrefillArguments:
        m, block_m = problem.tokens.rows, self.block_m
        whole, last = (block_m, block_m // _SHORT_BOXES) if self.grouping else (min(m, block_m), m % block_m or block_m)
        item = 2 if self.quantizes else 1
        return PrefillArguments(
            tail=self.tail_map(problem, self.config.weight_slice),
            tokens=self.token_map(problem, whole, item),
            last_tokens=self.token_map(problem, last, item),
            out=self.out_map(problem, out_rows, (16, self.config.box_columns)) if self._stores_by_tma else NO_MAP,
            problem=problem,
        )


class SwappedKernel(Sm90Kernel[Swapped]):
    """csrc/sm90/swapped_gemm.cu."""

    copies_scales = True

    def defines(self) -> Defines:
        passes = self.config.passes(self.operands)
        assert passes, "the cost model rules such a config out"
        return super().defines() | {
            "OUT_VECTOR": 1,
            "PASSES": passes,
            "UNSCALED": self.signature.per_token,
            "MX": False,
        }

    def dense(self, m: int) -> Geometry:
        return self._persistent(m, self._waves(m).clusters)

    def arguments(self, problem: Problem, out_rows: int) -> SwappedArguments:
        box, item, waves = self.block_m, 2 if self.operands.widened else 1, self._waves(out_rows)
        return SwappedArguments(
            tail=self.tail_map(problem, self.block_n),
            tokens=self.token_map(problem, min(out_rows, box), item),
            last_tokens=self.token_map(problem, out_rows % box or box, item),
            out=self.out_map(problem, out_rows, (16, 64)),
            problem=problem,
            tiles=waves.whole_tiles + waves.split_tiles,
            whole_tiles=waves.whole_tiles,
        )

    def _waves(self, m: int) -> Waves:
        return self.config.waves(m, self.layout.n, self.resident_clusters)


class WidenedKernel(SwappedKernel):
    """The same for tokens that keep their 16 bits. Its weights are packed for the `mma.sync` kernel."""

    def __init__(self, config: Swapped, layout: Layout, signature: Signature, index: int) -> None:
        super().__init__(config, layout, signature, index)
        self.operands = widened_operands(layout)

    def defines(self) -> Defines:
        layout = self.layout
        return super().defines() | {
            "INPUT": C_TYPES[self.signature.input],
            "SCALE_ROWS": 0 if layout.block == CHANNEL else layout.block[0],
            "FACTORS": layout.block == CHANNEL,
            "MX": layout.scheme == MXFP8,
            "PLAIN_SCALES": True,
        }


def kernel_of(
    config: Config,
    layout: Layout,
    signature: Signature,
    index: int,
    grouping: Grouping | None = None,
    norms: bool = False,
) -> DecodeKernel | PrefillKernel | SwappedKernel:
    if isinstance(config, Decode):
        return DecodeKernel(config, layout, signature, index, grouping, norms)
    if isinstance(config, Swapped):
        return SwappedKernel(config, layout, signature, index)
    return PrefillKernel(config, layout, signature, index, grouping)
