"""How many clocks a config takes, from the instructions that its warps issue and the bytes that they move.

The constants were fitted to timings on an H100, and `Chip` gives the rates that differ. They only rank configs.
"""

from ...quant.schemes import BLOCK_K, ceil_div
from .configs import RESERVED_BYTES, Chip, Config, Operands

_LAUNCH, _QUANTIZER_LAUNCH = 2520, 2270
_L2_OVER_DRAM = 4.3  # in bandwidth


def clocks(chip: Chip, operands: Operands, n: int, k_blocks: int, config: Config, m: int) -> float:
    blocks = ceil_div(m, config.block_m) * ceil_div(n, config.block_n)
    resident, tokens = _resident(config, chip, operands), min(m, config.block_m)
    full_waves, rest = divmod(ceil_div(blocks, chip.sms), resident)
    turn = _turn(config, chip, operands, tokens)
    loaded = BLOCK_K * (
        config.block_n + tokens * (2 if config.fused else operands.token_bytes)
    )  # by one slice in one iteration

    def wave(count: int) -> float:
        """`count` blocks on one SM."""
        slices = count * config.slices
        barriers = slices if config.warps == config.slices else count
        issue = count * config.warps / 4 * turn * (1 + 0.175 / barriers)  # the SM idles if all its warps wait at one
        latency = 1.15 * turn + 220 / (config.stages - (not config.eager))
        return ceil_div(k_blocks, config.slices) * _slowest(
            issue, latency, slices * loaded / (_L2_OVER_DRAM * chip.dram_bytes)
        )

    loop = full_waves * wave(resident) + (wave(rest) if rest else 0)
    dram = n * k_blocks * BLOCK_K / (min(blocks, chip.sms) * chip.dram_bytes)  # an idle SM's share goes unused
    ends = (full_waves + bool(rest)) * (447 + 58 * config.mmas_n * config.mmas_m)
    quantizer = (
        _QUANTIZER_LAUNCH + 0.099 * m * k_blocks * BLOCK_K / chip.sms if operands.raw and not config.fused else 0
    )
    return _LAUNCH + quantizer + ends + _slowest(loop, dram)


def _slowest(*limits: float) -> float:
    """A maximum with a rounded corner."""
    return sum(limit**4 for limit in limits) ** 0.25


def _turn(config: Config, chip: Chip, operands: Operands, tokens: int) -> float:
    """One warp's clocks for one K block. On an H100 the tensor cores' time and the other instructions' add up."""
    tiles, slice_warps = config.mmas_n * config.mmas_m, config.warps_n * config.warps_m
    gemms = tiles * {1: 4, 2: 8, 4: 24}[operands.token_bytes]
    copies = (config.block_n + (0 if config.fused else config.block_m * operands.token_bytes)) / 4 / slice_warps
    widening = 31 * config.mmas_n if operands.token_bytes > 1 else 0
    quantizing = 179 * (1 + operands.rotated) * ceil_div(tokens, 4) / slice_warps if config.fused else 0
    return gemms * chip.mma_clocks + 5.1 * tiles + 7 * copies + widening + quantizing + 154


def _resident(config: Config, chip: Chip, operands: Operands) -> int:
    """Blocks that an SM holds at once."""
    registers = min(255, 80 + 16 * config.mmas_n + 4 * config.mmas_n * config.mmas_m)
    by_registers = max(config.blocks_per_sm, 2048 // (registers * config.warps))
    return min(by_registers, chip.sm_shared // (config.shared(operands) + RESERVED_BYTES))
