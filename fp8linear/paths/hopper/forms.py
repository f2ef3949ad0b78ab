"""The shapes that the two Hopper kernels can be compiled in. The kernels' headers explain each field."""

from dataclasses import dataclass

from ...schemes import ceil_div

SM_SHARED_BYTES = 228 * 1024
_RESERVED_BYTES = 1024  # the driver keeps this much for each block


@dataclass(frozen=True)
class Decode:
    """csrc/hopper_decode.cu. With `fused` it quantizes the tokens itself."""

    tokens: int
    slabs: int
    splits: int
    fused: bool = True
    token_warps: int = 8
    blocks_an_sm: int = 2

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
    def threads(self) -> int:
        return 32 * (5 + self.token_warps)

    @property
    def shared(self) -> int:
        return SM_SHARED_BYTES // self.blocks_an_sm - _RESERVED_BYTES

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
    slabs: int
    passes: int
    width: int
    cluster_m: int = 1
    cluster_n: int = 1
    splits: int = 1
    tokens_in_registers: bool = False
    unroll: int = 1
    out_rounds: int = 1  # a tile leaves through shared memory in this many rounds; 0 stores it from registers
    early: int = 2
    shared: int = SM_SHARED_BYTES - _RESERVED_BYTES

    kernel = "hopper_prefill"
    fused = False

    @property
    def tile(self) -> tuple[int, int]:
        return 64 * self.consumers * self.slabs, self.passes * self.width

    @property
    def cluster(self) -> int:
        return self.cluster_m * self.cluster_n * self.splits

    @property
    def weight_slice(self) -> int:
        return self.tile[1] // self.cluster_m

    @property
    def threads(self) -> int:
        return 128 * (self.consumers + 1)

    @property
    def box_columns(self) -> int:
        return next(columns for columns in (64, 32, 16) if self.tile[1] % columns == 0)

    def defines(self) -> dict[str, int]:
        boxes = self.slabs * self.tile[1] // self.box_columns
        return {
            "CONSUMERS": self.consumers,
            "SLABS": self.slabs,
            "PASSES": self.passes,
            "WIDTH": self.width,
            "CLUSTER_M": self.cluster_m,
            "CLUSTER_N": self.cluster_n,
            "SPLITS": self.splits,
            "TOKENS_IN_REGISTERS": self.tokens_in_registers,
            "UNROLL": self.unroll,
            "OUT_BOXES": self.out_rounds and ceil_div(boxes, self.out_rounds),
            "BOX_COLUMNS": self.box_columns,
            "EARLY": self.early,
            "SHARED_BYTES": self.shared,
        }


Form = Decode | Prefill
