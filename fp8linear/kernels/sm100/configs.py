"""The shapes that csrc/sm100/gemm.cu is compiled in. The kernel explains each field."""

from typing import NamedTuple

from ...quant.schemes import ceil_div

LANES = 128
"""Of tensor memory. One side of every tile has this length."""

_SHARED_BYTES = {1: 227 * 1024, 2: 113 * 1024}  # by the blocks on an SM


class Config(NamedTuple):
    block_m: int
    block_n: int
    splits: int = 1

    @property
    def swapped(self) -> bool:
        return self.block_m < LANES

    @property
    def columns(self) -> int:
        """Of tensor memory, for one accumulator."""
        return self.block_m if self.swapped else self.block_n

    @property
    def blocks_per_sm(self) -> int:
        """Two let the next kernel start beside this one. Wider tiles need more than half of the registers."""
        return 2 if self.columns <= 32 else 1

    @property
    def threads(self) -> int:
        return 32 * (3 + (8 if self.columns >= 64 and self.columns % 32 == 0 else 4))

    @property
    def shared(self) -> int:
        """The kernel fills this with as many stages as fit."""
        return _SHARED_BYTES[self.blocks_per_sm]

    @property
    def box_bytes(self) -> int:
        """The width of what a warp stores through TMA at a time."""
        return 32 if self.block_n % 64 else 64

    def tiles(self, m: int, n: int) -> int:
        return ceil_div(m, self.block_m) * ceil_div(n, self.block_n)

    def blocks(self, tiles: int, sms: int) -> int:
        """The size of the grid. It is persistent unless K is split."""
        return tiles * self.splits if self.splits > 1 else min(tiles, sms * self.blocks_per_sm)

    def defines(self) -> dict[str, int]:
        return {
            "BLOCK_M": self.block_m,
            "BLOCK_N": self.block_n,
            "SPLITS": self.splits,
            "SWAPPED": self.swapped,
            "BLOCKS_PER_SM": self.blocks_per_sm,
            "SHARED_BYTES": self.shared,
        }


CONFIGS = (
    *(Config(block_m, LANES, splits) for block_m in (16, 32) for splits in (1, 2, 4, 8)),
    *(Config(64, LANES, splits) for splits in (1, 2, 4)),  # clusters of eight whole SMs would leave many idle
    *(Config(LANES, block_n, splits) for block_n in (64, 96, 128) for splits in (1, 2, 4)),
    *(Config(LANES, block_n, splits) for block_n in (80, 112) for splits in (1, 2)),
    *(Config(LANES, block_n) for block_n in (160, 192, 224, 256)),
)

GATED = Config(LANES, 2 * LANES)
"""The one config that applies a gate: its tile is a K block of the next layer's input."""

FOR_EXPERTS = (*(Config(block_m, LANES) for block_m in (16, 32, 64, LANES)), GATED)
"""Both GEMMs of a layer of experts share one list of tiles, and so one config."""
