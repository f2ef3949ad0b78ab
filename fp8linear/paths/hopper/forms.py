"""The shapes that the two Hopper kernels are compiled in. The kernels' headers explain each field."""

from dataclasses import dataclass

from ...schemes import ceil_div

_SM_SHARED_BYTES = 228 * 1024
_RESERVED_BYTES = 1024  # the driver keeps this much for each block


@dataclass(frozen=True)
class Decode:
    """csrc/hopper_decode.cu."""

    tokens: int
    slabs: int
    splits: int

    kernel = "hopper_decode"

    @property
    def tile(self) -> tuple[int, int]:
        return self.tokens, 64 * self.slabs

    @property
    def cluster(self) -> int:
        return self.splits

    @property
    def weight_slice(self) -> int:
        return 64 * self.slabs

    @property
    def token_warps(self) -> int:
        return max(4, self.tokens // 4)

    @property
    def blocks_an_sm(self) -> int:
        return 3 if self.token_warps == 4 else 2

    @property
    def threads(self) -> int:
        return 32 * (5 + self.token_warps)

    @property
    def shared(self) -> int:
        return _SM_SHARED_BYTES // self.blocks_an_sm - _RESERVED_BYTES

    def clusters(self, m: int, n: int) -> int:
        return ceil_div(m, self.tokens) * ceil_div(n, 64 * self.slabs)

    def defines(self) -> dict[str, int]:
        return {
            "TOKENS": self.tokens,
            "SLABS": self.slabs,
            "SPLITS": self.splits,
            "TOKEN_WARPS": self.token_warps,
            "BLOCKS_AN_SM": self.blocks_an_sm,
            "SHARED_BYTES": self.shared,
        }


@dataclass(frozen=True)
class Prefill:
    """csrc/hopper_prefill.cu."""

    consumers: int
    columns: int
    sharers: int = 1
    splits: int = 1

    kernel = "hopper_prefill"

    @property
    def passes(self) -> int:
        return ceil_div(self.columns, 192)  # a wider step would not fit the registers beside the totals

    @property
    def tile(self) -> tuple[int, int]:
        return 64 * self.consumers, self.columns

    @property
    def cluster(self) -> int:
        return self.sharers * self.splits

    @property
    def weight_slice(self) -> int:
        return self.columns // self.sharers

    @property
    def threads(self) -> int:
        return 128 * (self.consumers + 1)

    @property
    def shared(self) -> int:
        """All but the widest tiles leave room for a few blocks of the next layer's quantizer."""
        return _SM_SHARED_BYTES - _RESERVED_BYTES * (1 if self.consumers * self.columns > 320 else 6)

    @property
    def box_columns(self) -> int:
        return next(columns for columns in (64, 32, 16) if self.columns % columns == 0)

    def clusters(self, m: int, n: int) -> int:
        return ceil_div(m, 64 * self.consumers * self.sharers) * ceil_div(n, self.columns)

    def defines(self) -> dict[str, int]:
        return {
            "CONSUMERS": self.consumers,
            "PASSES": self.passes,
            "WIDTH": self.columns // self.passes,
            "SHARERS": self.sharers,
            "SPLITS": self.splits,
            "BOX_COLUMNS": self.box_columns,
            "SHARED_BYTES": self.shared,
        }


Form = Decode | Prefill

FORMS: tuple[Form, ...] = (
    *(
        Decode(tokens, slabs, splits)
        for tokens, slabs in ((8, 1), (8, 2), (16, 1), (16, 2), (32, 1))
        for splits in (1, 2, 4)
    ),
    *(Prefill(1, columns, sharers) for columns in (32, 64, 96, 128, 192) for sharers in (1, 2)),
    *(Prefill(2, columns, sharers) for columns in (64, 96, 128, 144, 160, 192, 256) for sharers in (1, 2)),
    *(Prefill(consumers, columns, 1, splits) for consumers in (1, 2) for columns in (64, 96, 128) for splits in (2, 4)),
    *(Prefill(2, columns, 2, 2) for columns in (128, 160)),
)
