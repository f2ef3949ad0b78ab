"""The shapes that csrc/mma/gemm.cu is compiled in, and what a chip has room for. The kernel explains each field."""

from dataclasses import dataclass, replace
from functools import cache
from itertools import product
from typing import NamedTuple

import torch

from ...cuda import compiler, rates
from ...cuda.targets import Version, portable_target
from ...quant.schemes import BLOCK_K, ceil_div, round_up

RESERVED_BYTES = 1024  # the driver keeps this much shared memory for each block
BAND_TOKENS = 1024  # see csrc/common/scheduler.cuh


class Chip(NamedTuple):
    target: str
    sms: int
    block_shared: int  # the most that a block may ask for
    sm_shared: int
    int8_clocks: int  # these four are the card's `Rates`
    bf16_clocks: int
    fp8_clocks: int
    dram_bytes: float
    dependent: bool  # a kernel can start, and prefetch, before the previous one ends
    block_scaled: bool = False  # multiply FP8 with the instruction that applies E8M0 scales

    @property
    def has_slow_int8(self) -> bool:
        """Whether INT8 codes are multiplied faster in 16 bits, which takes two instructions for one, as on the B300."""
        return self.int8_clocks >= 4 * self.bf16_clocks

    @classmethod
    def described(cls, capability: Version, sms: int, target: str, card: rates.Rates | None = None) -> "Chip":
        """Blocks on later chips are held to the limit of sm_86 and sm_89, so that they run those chips' kernels."""
        card = card or rates.Rates.usual(capability)
        block, sm = (163, 164) if capability in ((8, 0), (8, 7)) else (99, 228 if capability[0] in (9, 10, 11) else 100)
        clocks = card.int8_clocks, card.bf16_clocks, card.fp8_clocks
        return cls(target, sms, block * 1024, sm * 1024, *clocks, card.dram_bytes, capability[0] >= 9)

    @staticmethod
    @cache
    def of(index: int) -> "Chip":
        capability, nvrtc = torch.cuda.get_device_capability(index), compiler.version()
        assert nvrtc, "selection has refused every path that compiles"
        sms = torch.cuda.get_device_properties(index).multi_processor_count
        return Chip.described(capability, sms, portable_target(capability, nvrtc), rates.of(index))


class Operands(NamedTuple):
    """What the size and the cost of a config depend on, besides the config."""

    token_bytes: int  # of one value in shared memory: 1 for codes, more if the weights are widened to meet it
    scale_rows: int
    raw: bool = False  # the tokens have yet to be quantized, and the GEMM kernel could do that
    rotated: bool = False
    fp8: bool = False  # the tensor cores multiply FP8
    integer: bool = False  # they keep INT8 sums over all of K, since every scale waits for the epilogue
    gated: bool = False  # half of a tile's rows are a gate's, and half an up projection's
    widens_tokens: bool = False  # they are INT8 codes, and become 16-bit values in registers as the weights do

    @property
    def operand_bytes(self) -> int:
        """Of a token's value as the tensor cores take it."""
        return 2 if self.widens_tokens else self.token_bytes


@dataclass(frozen=True)
class Config:
    mmas_n: int
    mmas_m: int
    warps_n: int
    warps_m: int
    slices: int
    stages: int
    blocks_per_sm: int = 2
    eager: bool = False
    fused: bool = False  # the kernel quantizes the tokens itself
    splits: int = 1  # blocks that share a tile by split-K; an argument of the kernel, and not a macro

    @property
    def kernel(self) -> "Config":
        """The same for configs that compile to one kernel."""
        return replace(self, splits=1)

    def blocks(self, m: int, n: int) -> int:
        return ceil_div(m, self.block_m) * ceil_div(n, self.block_n) * self.splits

    def workspace(self, tiles: int) -> int:
        """The bytes that split-K needs: for each tile a cache line, and a message of 16 for every two sums."""
        return tiles * (128 + self.splits * self.block_n * self.block_m * 8) if self.splits > 1 else 0

    @property
    def block_n(self) -> int:
        return 16 * self.mmas_n * self.warps_n

    @property
    def block_m(self) -> int:
        return 8 * self.mmas_m * self.warps_m

    @property
    def warps(self) -> int:
        return self.warps_n * self.warps_m * self.slices

    def shared(self, operands: Operands) -> int:
        """The size of the kernel's `Shared`, which the kernel asserts."""
        scale_run = min(16 * self.mmas_n >> operands.gated, operands.scale_rows)
        weights = self.block_n * BLOCK_K + 4 * self.block_n // scale_run
        tokens = self.block_m * (BLOCK_K * operands.token_bytes + 4)
        ring = self.stages * weights + (1 if self.fused else self.stages) * tokens
        parts = 4 * self.block_n * self.block_m if self.slices > 1 else 0
        return self.slices * max(round_up(ring, 128), parts)

    def defines(self, operands: Operands) -> dict[str, int]:
        fields = {name.upper(): value for name, value in vars(self).items() if name not in ("fused", "splits")}
        return fields | {"SHARED_BYTES": self.shared(operands)}


# Each with the most stages and blocks that are of use. The last two of each list serve few tokens without splitting K.
_FOR_CODES = (
    Config(1, 1, 1, 1, 8, 2, eager=True, fused=True),
    Config(2, 1, 1, 1, 8, 1, eager=True, fused=True),
    Config(4, 1, 1, 1, 4, 2, eager=True, fused=True),
    Config(1, 2, 1, 1, 8, 2, eager=True),
    Config(2, 2, 1, 1, 4, 2, eager=True),
    Config(2, 2, 1, 1, 4, 3, eager=True),
    Config(2, 4, 1, 1, 4, 3, eager=True),
    Config(4, 4, 1, 1, 4, 2, eager=True),
    Config(4, 4, 1, 2, 2, 3),
    Config(4, 4, 2, 2, 1, 4),
    Config(4, 8, 2, 2, 1, 3),
    Config(4, 8, 2, 4, 1, 3, 1),
    Config(2, 4, 2, 2, 1, 4),
    Config(1, 2, 1, 1, 1, 8, eager=True),
)
_ONLY_INTEGER = (Config(4, 8, 2, 1, 1, 4),)  # two warps keep the tensor cores busy only if they have nothing to scale
_WIDENED = (
    Config(1, 1, 1, 1, 8, 2, eager=True),
    Config(2, 1, 1, 1, 4, 3, eager=True),
    Config(1, 2, 1, 1, 8, 2, eager=True),
    Config(2, 2, 1, 1, 4, 2, eager=True),
    Config(2, 4, 1, 1, 4, 2, eager=True),
    Config(2, 8, 2, 1, 2, 2, eager=True),
    Config(2, 8, 4, 1, 1, 3),
    Config(2, 8, 8, 1, 1, 3, 1),
    Config(2, 4, 2, 1, 1, 4, eager=True),
    Config(1, 2, 1, 1, 1, 8, eager=True),
)
_SPLITS = (2, 3, 4, 6, 8)


@cache
def configs_of(chip: Chip, operands: Operands) -> tuple[Config, ...]:
    """The configs for these operands, cut to the chip's shared memory: to two stages, one block, then one stage."""

    def fits(config: Config) -> bool:
        return config.shared(operands) <= min(
            chip.block_shared, chip.sm_shared // config.blocks_per_sm - RESERVED_BYTES
        )

    configs = []
    for wanted in _FOR_CODES + _ONLY_INTEGER * operands.integer if operands.operand_bytes == 1 else _WIDENED:
        blocks = range(wanted.blocks_per_sm, 0, -1)
        sizes = [*product(blocks, range(wanted.stages, 1, -1)), *product(blocks, [1] if wanted.eager else [])]
        smaller = (replace(wanted, blocks_per_sm=count, stages=stages) for count, stages in sizes)
        if (config := next(filter(fits, smaller), None)) and (operands.raw or not config.fused):
            configs.append(config)
    return tuple(dict.fromkeys(configs))


@cache
def with_splits(config: Config) -> tuple[Config, ...]:
    """`config`, and its forms with split-K. Only a kernel with slices has those."""
    return config, *(replace(config, splits=splits) for splits in _SPLITS if config.slices > 1)


def splits_of(config: Config, chip: Chip, n: int, k_blocks: int, m: int) -> list[Config]:
    """The forms of `config` that suit a problem: with split-K every slice has a K block, and all blocks run at once."""
    tiles = config.blocks(m, n)
    most = min(k_blocks // config.slices, config.blocks_per_sm * chip.sms // tiles) if m <= BAND_TOKENS else 1
    return [form for form in with_splits(config) if form.splits <= max(1, most)]
