"""The shapes that csrc/mma/gemm.cu is compiled in, and what a chip has room for. The kernel explains each field."""

from dataclasses import dataclass, replace
from functools import cache
from itertools import product
from typing import NamedTuple

import torch

from ...cuda import compiler
from ...cuda.targets import Version, portable_target
from ...quant.schemes import BLOCK_K, round_up

RESERVED_BYTES = 1024  # the driver keeps this much shared memory for each block


class Chip(NamedTuple):
    target: str
    sms: int
    block_shared: int  # the most that a block may ask for
    sm_shared: int
    mma_clocks: int  # for which one instruction occupies one of an SM's four tensor cores
    dram_bytes: int  # a clock for each SM, roughly, on this architecture's cards
    block_scaled: bool = False  # multiply FP8 with the instruction that applies E8M0 scales

    @classmethod
    def described(cls, capability: Version, sms: int, target: str) -> "Chip":
        """Blocks on later chips are held to the limit of sm_86 and sm_89, so that they run those chips' kernels."""
        if capability in ((8, 0), (8, 7)):
            return cls(target, sms, 163 * 1024, 164 * 1024, 8, 11)
        if capability[0] in (9, 10, 11):
            return cls(target, sms, 99 * 1024, 228 * 1024, 6, 13)
        return cls(target, sms, 99 * 1024, 100 * 1024, 16, 6 if capability == (8, 6) else 3)

    @staticmethod
    @cache
    def of(index: int) -> "Chip":
        capability, nvrtc = torch.cuda.get_device_capability(index), compiler.version()
        assert nvrtc, "selection has refused every path that compiles"
        target = portable_target(capability, nvrtc)
        return Chip.described(capability, torch.cuda.get_device_properties(index).multi_processor_count, target)


class Operands(NamedTuple):
    """What the size and the cost of a config depend on, besides the config."""

    token_bytes: int  # of one value in shared memory: 1 for codes, more if the weights are widened to meet it
    scale_rows: int
    raw: bool = False  # the tokens have yet to be quantized
    rotated: bool = False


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
        weights = self.block_n * BLOCK_K + 4 * self.block_n // min(16 * self.mmas_n, operands.scale_rows)
        tokens = self.block_m * (BLOCK_K * operands.token_bytes + 4)
        ring = self.stages * weights + (1 if self.fused else self.stages) * tokens
        parts = 4 * self.block_n * self.block_m if self.slices > 1 else 0
        return self.slices * max(round_up(ring, 128), parts)

    def defines(self, operands: Operands) -> dict[str, int]:
        fields = {name.upper(): value for name, value in vars(self).items() if name != "fused"}
        return fields | {"SHARED_BYTES": self.shared(operands)}


# Each with the most stages and blocks that are of use. The last two of each list serve few tokens without splitting K.
_FOR_CODES = (
    Config(1, 1, 1, 1, 8, 2, eager=True, fused=True),
    Config(2, 1, 1, 1, 8, 1, eager=True, fused=True),
    Config(1, 2, 1, 1, 8, 2, eager=True),
    Config(2, 2, 1, 1, 4, 2, eager=True),
    Config(2, 4, 1, 1, 4, 3, eager=True),
    Config(4, 4, 1, 1, 4, 2, eager=True),
    Config(4, 4, 1, 2, 2, 3),
    Config(4, 4, 2, 2, 1, 4),
    Config(4, 8, 2, 2, 1, 3),
    Config(4, 8, 2, 4, 1, 3, 1),
    Config(2, 4, 2, 2, 1, 4),
    Config(1, 2, 1, 1, 1, 8, eager=True),
)
_WIDENED = (
    Config(1, 1, 1, 1, 8, 2, eager=True),
    Config(1, 2, 1, 1, 8, 2, eager=True),
    Config(2, 2, 1, 1, 4, 2, eager=True),
    Config(2, 4, 1, 1, 4, 2, eager=True),
    Config(2, 8, 2, 1, 2, 2, eager=True),
    Config(2, 8, 4, 1, 1, 3),
    Config(2, 8, 8, 1, 1, 3, 1),
    Config(2, 4, 2, 1, 1, 4, eager=True),
    Config(1, 2, 1, 1, 1, 8, eager=True),
)


@cache
def configs_of(chip: Chip, operands: Operands) -> tuple[Config, ...]:
    """The configs for these operands, cut to the chip's shared memory: to two stages, one block, then one stage."""

    def fits(config: Config) -> bool:
        return config.shared(operands) <= min(
            chip.block_shared, chip.sm_shared // config.blocks_per_sm - RESERVED_BYTES
        )

    configs = []
    for wanted in _FOR_CODES if operands.token_bytes == 1 else _WIDENED:
        blocks = range(wanted.blocks_per_sm, 0, -1)
        sizes = [*product(blocks, range(wanted.stages, 1, -1)), *product(blocks, [1] if wanted.eager else [])]
        smaller = (replace(wanted, blocks_per_sm=count, stages=stages) for count, stages in sizes)
        if (config := next(filter(fits, smaller), None)) and (operands.raw or not config.fused):
            configs.append(config)
    return tuple(configs)
