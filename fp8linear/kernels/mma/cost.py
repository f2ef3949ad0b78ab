"""Estimates how many clocks a config takes, from the instructions that its warps issue and the bytes that they move.

The estimates only rank configs, and `Chip` gives the rates that differ between chips. docs/contributing/kernels.md says
where the constants come from, and how to refit them.
"""

from typing import NamedTuple

from ...quant.schemes import BLOCK_K, ceil_div
from ..shortlist import smooth_max
from .configs import RESERVED_BYTES, Chip, Config, Operands


class Constants(NamedTuple):
    """Clocks, unless a name ends in `_factor` (a multiplier) or `_extra` (a fraction that is added).

    A fragment is the 16×8 result of one `mma.sync`. `python -m benchmarks.cost_model fit --write` rewrites the values.
    """

    # One warp's instructions for one K block, besides `mma.sync` itself.
    loop_overhead: float = 128.9
    integer_overhead: float = 9.152  # in its place, in the loop that scales nothing
    promotion: float = 12.09  # scaling a fragment into its FP32 total
    copy: float = 3.63  # one `cp.async` of each lane
    widening: float = 116.7  # converting 16 weight rows to 16 bits
    quantizing: float = 343.8  # four tokens, in a kernel that quantizes them itself
    rotating: float = 90.43  # those four
    # The limits on one iteration of the main loop.
    barrier_extra: float = 0.3298  # on issue time, when all of an SM's warps wait at the same barrier
    latency_factor: float = 0.9618  # a lone warp's time over its issue time
    quantizing_latency_factor: float = 2.297  # a lone warp's further wait, since no stage holds the tokens in advance
    load_latency: float = 1048  # shared among the stages in flight
    dram_latency: float = 98.9  # likewise, and among the tiles that read the same weights
    l2_bandwidth_factor: float = 3.257  # over that of DRAM
    reread_extra: float = 0.114  # on DRAM's time, if a config for few tokens has several tiles of them
    # Outside the main loop.
    launch: float = 3311
    wave: float = 1213  # filling the pipeline, and the fixed part of the epilogue
    block_start: float = 541.3  # for each block on an SM
    store: float = 39.46  # for each fragment of a warp
    split_k: float = 1908  # passing sums between blocks
    message: float = 209.1  # each that a thread waits for
    quantizer: float = 6026  # the quantizer's launch
    dependent_quantizer: float = 4603  # the same, on a chip where kernels overlap
    quantizer_value: float = 0.04726  # for each value that an SM quantizes


SHIPPED = Constants()

_SHARPNESS = 4  # of each `smooth_max`
_TENSOR_CORES, _WARP_REGISTERS = 4, 65536 // 32  # of one SM
_ROWS_PER_COPY = 32 * 16 // BLOCK_K  # a warp's lanes copy 16 bytes each
_MMAS_PER_FRAGMENT = {1: 4, 2: 8, 4: 24}  # in a K block, by the bytes of a token's value; FP32 is three BF16 terms
# An estimate of a thread's registers: a fixed part, those for 16 weight rows, and a fragment's totals.
_BASE_REGISTERS, _WEIGHT_REGISTERS, _FRAGMENT_REGISTERS, _MOST_REGISTERS = 80, 16, 4, 255


def clocks(
    chip: Chip, operands: Operands, n: int, k_blocks: int, config: Config, m: int, constants: Constants = SHIPPED
) -> float:
    c, token_tiles = constants, ceil_div(m, config.block_m)
    resident, tokens = _resident(config, chip, operands), min(m, config.block_m)
    blocks_per_sm = ceil_div(config.blocks(m, n), chip.sms)
    full_waves, rest = divmod(blocks_per_sm, resident)
    passes = ceil_div(tokens, 4 * config.warps_n * config.warps_m) if config.fused else 0
    quantizing = passes * (c.quantizing + c.rotating * operands.rotated)
    warp = _warp_clocks(config, chip, operands, c) + quantizing
    slice_bytes = BLOCK_K * (config.block_n + tokens * (2 if config.fused else operands.token_bytes))
    load_latency = (c.load_latency + c.dram_latency / token_tiles) / (config.stages - (not config.eager))
    latency = c.latency_factor * warp + c.quantizing_latency_factor * quantizing + load_latency

    def wave(count: int) -> float:
        """The main loops of `count` blocks on one SM."""
        slices = count * config.slices
        barriers = slices if config.warps == config.slices else count
        issue = count * config.warps / _TENSOR_CORES * warp * (1 + c.barrier_extra / barriers)
        l2 = slices * slice_bytes / (c.l2_bandwidth_factor * chip.dram_bytes)
        return ceil_div(k_blocks, config.slices * config.splits) * smooth_max(_SHARPNESS, issue, latency, l2)

    loop = full_waves * wave(resident) + (wave(rest) if rest else 0)
    reads = 1 + c.reread_extra * (config.eager and token_tiles > 1)
    dram = reads * n * k_blocks * BLOCK_K / (chip.sms * chip.dram_bytes)
    ends = (full_waves + bool(rest)) * (c.wave + c.store * config.mmas_n * config.mmas_m)
    ends = ends + c.block_start * blocks_per_sm
    if config.splits > 1:
        messages = (config.splits - 1) * config.mmas_n * ceil_div(2 * config.mmas_m, config.slices)
        ends = ends + c.split_k + c.message * messages
    quantizer_launch = c.dependent_quantizer if chip.dependent else c.quantizer
    quantizer = quantizer_launch + c.quantizer_value * m * k_blocks * BLOCK_K / chip.sms
    return c.launch + quantizer * (operands.raw and not config.fused) + ends + smooth_max(_SHARPNESS, loop, dram)


def _warp_clocks(config: Config, chip: Chip, operands: Operands, c: Constants) -> float:
    """For one K block, without quantizing. On an H100 the tensor cores' time and the other instructions' add up."""
    fragments, slice_warps = config.mmas_n * config.mmas_m, config.warps_n * config.warps_m
    mmas = fragments * _MMAS_PER_FRAGMENT[operands.operand_bytes] * _mma_clocks(chip, operands)
    rows = config.block_n + (0 if config.fused else config.block_m * operands.token_bytes)
    copies = c.copy * rows / _ROWS_PER_COPY / slice_warps
    widening = c.widening * (config.mmas_n * (operands.operand_bytes > 1) + config.mmas_m / 2 * operands.widens_tokens)
    scaling = c.integer_overhead if operands.integer else c.loop_overhead + c.promotion * fragments
    return mmas + scaling + copies + widening


def _mma_clocks(chip: Chip, operands: Operands) -> int:
    """The block-scaled instruction runs FP8 at INT8's rate, even on cards that hold the plain one to half of that."""
    if operands.operand_bytes > 1:
        return chip.bf16_clocks
    return chip.fp8_clocks if operands.fp8 and not chip.block_scaled else chip.int8_clocks


def _resident(config: Config, chip: Chip, operands: Operands) -> int:
    """Blocks that an SM holds at once."""
    registers = _BASE_REGISTERS + config.mmas_n * (_WEIGHT_REGISTERS + _FRAGMENT_REGISTERS * config.mmas_m)
    by_registers = _WARP_REGISTERS // (min(_MOST_REGISTERS, registers) * config.warps)
    return min(max(config.blocks_per_sm, by_registers), chip.sm_shared // (config.shared(operands) + RESERVED_BYTES))
