"""The configs that the Hopper kernels are compiled in. The kernels' headers explain each field."""

from dataclasses import dataclass
from typing import NamedTuple

from ...quant.schemes import BLOCK_K, ceil_div, round_up

_SM_SHARED_BYTES = 228 * 1024
_RESERVED_BYTES = 1024  # the driver keeps this much for each block
_STAGING_BYTES = 8192  # for each consumer of the swapped kernel


class Operands(NamedTuple):
    """What a config's cost depends on, besides sizes."""

    int8: bool = False
    row_scales: bool = False  # each weight row has its own
    rotated: bool = False
    quantized: bool = False  # even a few tokens come as codes
    unscaled: bool = False  # nothing is scaled between K blocks: tokens and weight rows have one scale each, or none
    norms: bool = False  # the decode kernel also does the norm before the layer
    widened: bool = False  # the tokens keep their 16 bits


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
    quantizes: bool = False  # it takes tokens of 16 bits, and no quantizer runs before it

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
        """All but the largest stages leave room for a few blocks of the next layer's quantizer."""
        return _SM_SHARED_BYTES - _RESERVED_BYTES * (1 if self.consumers * self.block_n > 320 or self.quantizes else 6)

    def batch(self, operands: Operands) -> int:
        """Overlapping K blocks pays for narrow tiles, and for fewer of them if a value needs more than its one FMA.

        Three consumers overlap each other enough.
        """
        if operands.unscaled or self.quantizes:
            return 1
        return 4 if self.consumers < 3 and self.block_n <= (64 if operands.int8 or operands.row_scales else 128) else 1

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


class Waves(NamedTuple):
    """How a persistent grid covers the tiles."""

    clusters: int
    whole_tiles: int
    split_tiles: int


@dataclass(frozen=True)
class Swapped:
    """csrc/sm90/swapped_gemm.cu."""

    block_m: int
    consumers: int = 2
    splits: int = 2
    multicast: int = 1
    blocks_per_sm: int = 1

    kernel = "sm90_swapped_gemm"

    @property
    def tile(self) -> tuple[int, int]:
        return self.block_m, 64 * self.consumers

    @property
    def cluster(self) -> int:
        return self.splits

    @property
    def threads(self) -> int:
        return 128 * (self.consumers + 1)

    @property
    def shared(self) -> int:
        """All but the largest tiles leave room for a few blocks of the next layer's quantizer."""
        return _SM_SHARED_BYTES // self.blocks_per_sm - _RESERVED_BYTES * (
            1 if self.block_m > 192 else 6 // self.blocks_per_sm
        )

    def passes(self, operands: Operands) -> int | None:
        """The fewest whose scratch sums fit the registers beside the totals; None if no number does.

        Passes must be equal, or the compiler makes each wgmma wait for the one before.
        """
        spare = (232 if self.consumers <= 2 else 152) - self.block_m // 2 - (64 if operands.widened else 48)
        stage = (self.block_m * (1 + operands.widened) + self.tile[1]) * BLOCK_K + 4 * self.block_m
        if 3 * stage + _STAGING_BYTES * self.consumers > self.shared:
            return None
        if operands.unscaled:  # INT8 sums become FP32 totals at the end, and for a moment need the registers of both
            most = 192 if self.consumers <= 2 else 128
            return None if operands.int8 and not operands.widened and self.block_m > most else 1
        scratch = self.block_m // 2
        return next((count for count in (1, 2) if self.block_m % (16 * count) == 0 and scratch <= count * spare), None)

    def waves(self, m: int, n: int, resident_clusters: int) -> Waves:
        """The last wave is split along K if it has at most a tile for each cluster."""
        tiles = ceil_div(m, self.block_m) * ceil_div(n, 64 * self.consumers)
        clusters = tiles if tiles <= resident_clusters else min(resident_clusters, ceil_div(tiles, self.splits))
        rest = tiles % (clusters * self.splits)
        split = rest if rest <= clusters else 0
        return Waves(clusters, round_up(tiles - split, self.multicast), split)

    def defines(self) -> dict[str, int]:
        return {name.upper(): value for name, value in vars(self).items()} | {"SHARED_BYTES": self.shared}


Config = Decode | Prefill | Swapped

SWAPPED_CONFIGS: tuple[Swapped, ...] = (
    *(Swapped(tokens, 1, splits, blocks_per_sm=2) for tokens in range(32, 97, 16) for splits in (2, 4)),
    *(Swapped(tokens, 1) for tokens in (112, 144, 160, 192)),
    *(Swapped(tokens) for tokens in (96, 112, 128, 144, 160, 192)),
    *(Swapped(tokens, multicast=2) for tokens in (96, 128, 160, 176, 192, 208, 224)),
    *(Swapped(tokens, 3, multicast=2) for tokens in (128, 144)),
)

QUANTIZING_CONFIGS: tuple[Prefill, ...] = (
    Prefill(1, 64, quantizes=True),
    *(Prefill(2, columns, multicast, quantizes=True) for multicast in (1, 2) for columns in (128, 160, 192, 256)),
)

CONFIGS: tuple[Config, ...] = (
    *(
        Decode(tokens, wgmmas, splits, warps)
        for tokens, warps in ((8, 4), (16, 8), (24, 6))
        for wgmmas in (1, 2)
        for splits in (1, 2, 4)
        if tokens * wgmmas * splits <= 128  # or the sum of the splits spills
    ),
    *(Decode(16, 2, splits, 4) for splits in (1, 2)),
    *(Prefill(1, columns) for columns in (32, 64, 96, 128)),
    *(Prefill(1, columns, 2) for columns in (64, 96, 128, 192)),
    *(Prefill(2, columns) for columns in (64, 96, 112, 128, 160, 192, 256)),
    *(Prefill(2, columns, 2) for columns in (64, 80, 96, 112, 128, 160, 192, 224, 256)),
    *(Prefill(consumers, columns, 1, 2) for consumers in (1, 2, 3) for columns in (64, 96, 128)),
    *(Prefill(consumers, columns, 1, 4) for consumers in (1, 2) for columns in (64, 96)),
    *(Prefill(2, columns, 2, 2) for columns in (96, 128)),
    *(Prefill(3, columns, multicast) for columns, multicast in ((64, 2), (96, 2), (128, 1), (128, 2))),
    *QUANTIZING_CONFIGS,
    *SWAPPED_CONFIGS,
)

_WHOLE_K_BLOCKS = [
    config
    for config in CONFIGS
    if config.tile[1] % BLOCK_K == 0 and config not in (*QUANTIZING_CONFIGS, *SWAPPED_CONFIGS)
]

FEEDING_CONFIGS = tuple(config for config in _WHOLE_K_BLOCKS if isinstance(config, Prefill) and config.consumers < 3)
"""Those whose tiles hold whole K blocks of the next layer's input. Three consumers have too few registers."""

SWIGLU_CONFIGS: tuple[Config, ...] = (*_WHOLE_K_BLOCKS, Prefill(1, 256))
"""Those whose tiles take 64 or 128 rows of a gate, and as many of its up projection."""
