"""How many clocks a form takes, from the instructions that its warps issue and the bytes that they move.

The constants were fitted to timings on an H100, and `Chip` gives the rates that differ. They only rank forms.
"""

from ...quant.schemes import BLOCK_K, ceil_div
from .configs import RESERVED_BYTES, Chip, Form, Operands

_LAUNCH, _QUANTIZER_LAUNCH = 2520, 2270
_L2_OVER_DRAM = 4.3  # in bandwidth


def clocks(chip: Chip, operands: Operands, n: int, groups: int, form: Form, m: int) -> float:
    blocks = ceil_div(m, form.tokens) * ceil_div(n, form.rows)
    resident, tokens = _resident(form, chip, operands), min(m, form.tokens)
    full_waves, rest = divmod(ceil_div(blocks, chip.sms), resident)
    turn = _turn(form, chip, operands, tokens)
    loaded = BLOCK_K * (form.rows + tokens * (2 if form.fused else operands.token_bytes))  # by one crew in one turn

    def wave(count: int) -> float:
        """`count` blocks on one SM."""
        crews = count * form.splits
        barriers = crews if form.warps == form.splits else count
        issue = count * form.warps / 4 * turn * (1 + 0.175 / barriers)  # the SM idles if all its warps wait at one
        latency = 1.15 * turn + 220 / (form.stages - (not form.eager))
        return ceil_div(groups, form.splits) * _slowest(
            issue, latency, crews * loaded / (_L2_OVER_DRAM * chip.dram_bytes)
        )

    loop = full_waves * wave(resident) + (wave(rest) if rest else 0)
    dram = n * groups * BLOCK_K / (min(blocks, chip.sms) * chip.dram_bytes)  # an idle SM's share goes unused
    ends = (full_waves + bool(rest)) * (447 + 58 * form.row_tiles * form.token_tiles)
    quantizer = _QUANTIZER_LAUNCH + 0.099 * m * groups * BLOCK_K / chip.sms if operands.raw and not form.fused else 0
    return _LAUNCH + quantizer + ends + _slowest(loop, dram)


def _slowest(*limits: float) -> float:
    """A maximum with a rounded corner."""
    return sum(limit**4 for limit in limits) ** 0.25


def _turn(form: Form, chip: Chip, operands: Operands, tokens: int) -> float:
    """One warp's clocks for one group. On an H100 the tensor cores' time and the other instructions' add up."""
    tiles, crew = form.row_tiles * form.token_tiles, form.row_warps * form.token_warps
    products = tiles * {1: 4, 2: 8, 4: 24}[operands.token_bytes]
    copies = (form.rows + (0 if form.fused else form.tokens * operands.token_bytes)) / 4 / crew
    widening = 31 * form.row_tiles if operands.token_bytes > 1 else 0
    quantizing = 179 * (1 + operands.rotated) * ceil_div(tokens, 4) / crew if form.fused else 0
    return products * chip.mma_clocks + 5.1 * tiles + 7 * copies + widening + quantizing + 154


def _resident(form: Form, chip: Chip, operands: Operands) -> int:
    """Blocks that an SM holds at once."""
    registers = min(255, 80 + 16 * form.row_tiles + 4 * form.row_tiles * form.token_tiles)
    by_registers = max(form.blocks_an_sm, 2048 // (registers * form.warps))
    return min(by_registers, chip.sm_shared // (form.shared(operands) + RESERVED_BYTES))
