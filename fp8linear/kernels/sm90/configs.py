"""The configs that the two Hopper kernels are compiled in. The kernels' headers explain each field."""

from dataclasses import dataclass
from typing import NamedTuple

from ...quant.schemes import BLOCK_K, ceil_div

_SM_SHARED_BYTES = 228 * 1024
_RESERVED_BYTES = 1024  # the driver keeps this much for each block


class Operands(NamedTuple):
    """What a config's cost depends on, besides sizes."""

    int8: bool = False
    row_scales: bool = False  # each weight row has its own
    rotated: bool = False
    quantized: bool = False  # even a few tokens come as codes
    unscaled: bool = False  # tokens and weight rows have one scale each
    norms: bool = False  # the decode kernel also does the norm before the layer


@dataclass(frozen=True)
class Decode:
    """csrc/sm90/decode_gemm.cu."""

    block_m: int
    wgmmas: int
    splits: int
    token_warps: int = 4

    kernel = "sm90_decode_gemm"

    @property
    def tile(self) -> tuple[int, int]:
        return self.block_m, 64 * self.wgmmas

    @property
    def cluster(self) -> int:
        return self.splits

    @property
    def weight_slice(self) -> int:
        return 64 * self.wgmmas

    @property
    def blocks_per_sm(self) -> int:
        return 3 if self.token_warps == 4 else 2

    @property
    def threads(self) -> int:
        return 32 * (5 + self.token_warps)

    @property
    def shared(self) -> int:
        return _SM_SHARED_BYTES // self.blocks_per_sm - _RESERVED_BYTES

    def clusters(self, m: int, n: int) -> int:
        return ceil_div(m, self.block_m) * ceil_div(n, 64 * self.wgmmas)

    def defines(self) -> dict[str, int]:
        return {
            "BLOCK_M": self.block_m,
            "WGMMAS": self.wgmmas,
            "SPLITS": self.splits,
            "TOKEN_WARPS": self.token_warps,
            "BLOCKS_PER_SM": self.blocks_per_sm,
            "SHARED_BYTES": self.shared,
        }


@dataclass(frozen=True)
class Prefill:
    """csrc/sm90/prefill_gemm.cu."""

    consumers: int
    block_n: int
    multicast: int = 1
    splits: int = 1

    kernel = "sm90_prefill_gemm"

    @property
    def passes(self) -> int:
        return ceil_div(self.block_n, 192)  # a wider step would not fit the registers beside the totals

    @property
    def tile(self) -> tuple[int, int]:
        return 64 * self.consumers, self.block_n

    @property
    def cluster(self) -> int:
        return self.multicast * self.splits

    @property
    def weight_slice(self) -> int:
        return self.block_n // self.multicast

    @property
    def threads(self) -> int:
        return 128 * (self.consumers + 1)

    @property
    def shared(self) -> int:
        """All but the widest tiles leave room for a few blocks of the next layer's quantizer."""
        return _SM_SHARED_BYTES - _RESERVED_BYTES * (1 if self.consumers * self.block_n > 320 else 6)

    def batch(self, operands: Operands) -> int:
        """Overlapping K blocks pays for narrow tiles, and for fewer of them if a value needs more than its one FMA."""
        if operands.unscaled:
            return 1
        return 4 if self.block_n <= (64 if operands.int8 or operands.row_scales else 128) else 1

    @property
    def holds_a_k_block(self) -> bool:
        """Of SwiGLU's result, which its epilogue can then quantize."""
        return self.block_n == 2 * BLOCK_K

    @property
    def box_columns(self) -> int:
        return next(columns for columns in (64, 32, 16) if self.block_n // self.passes % columns == 0)

    def clusters(self, m: int, n: int) -> int:
        return ceil_div(ceil_div(m, 64 * self.consumers) * ceil_div(n, self.block_n), self.multicast)

    def defines(self) -> dict[str, int]:
        return {
            "CONSUMERS": self.consumers,
            "PASSES": self.passes,
            "WGMMA_N": self.block_n // self.passes,
            "MULTICAST": self.multicast,
            "SPLITS": self.splits,
            "PRODUCERS": 2 if self.splits == 1 and self.block_n <= 144 else 1,
            "SHARED_BYTES": self.shared,
        }


Config = Decode | Prefill

CONFIGS: tuple[Config, ...] = (
    *(
        Decode(tokens, wgmmas, splits, warps)
        for tokens, warps in ((8, 4), (16, 8), (24, 6))
        for wgmmas in (1, 2)
        for splits in (1, 2, 4)
        if tokens * wgmmas * splits <= 128  # or the sum of the splits spills
    ),
    *(Decode(16, 2, splits, 4) for splits in (1, 2)),
    *(Prefill(1, columns) for columns in (32, 64, 96, 128, 192)),
    *(Prefill(1, columns, 2) for columns in (64, 96, 128)),
    *(Prefill(2, columns) for columns in (64, 96, 112, 128, 192, 256)),
    *(Prefill(2, columns, 2) for columns in (64, 80, 96, 112, 128, 144, 160, 176, 192, 224, 256)),
    *(Prefill(consumers, columns, 1, 2) for consumers in (1, 2) for columns in (64, 96, 128)),
    *(Prefill(consumers, columns, 1, 4) for consumers, columns in ((1, 64), (1, 96), (2, 64), (2, 96), (2, 128))),
    *(Prefill(2, columns, 2, 2) for columns in (128, 160)),
)

SWIGLU_CONFIGS: tuple[Config, ...] = (
    *(config for config in CONFIGS if config.tile[1] % BLOCK_K == 0),
    Prefill(1, 256),
)
"""Those whose tiles take 64 or 128 rows of a gate, and as many of its up projection."""
