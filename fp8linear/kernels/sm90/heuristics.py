"""Chooses the few configs that a layer compiles when it loads, and one of them for each number of tokens."""

from functools import cache
from math import inf
from typing import Literal, NamedTuple

from ...quant.schemes import BLOCK_K, MOST_TOKENS_BY_BLOCK, WHOLE
from ..shortlist import shortlist
from . import cost
from .configs import CONFIGS, FEEDING_CONFIGS, SWIGLU_CONFIGS, Config, Decode, Operands, Prefill, Swapped

_MOST_DECODE_TOKENS = 1024
_FEW_VALUES, _FEW_CODES = 16, 8  # so few tokens are left to the decode kernel, if it quantizes them and if it does not
# The shortlist also tries these numbers of tokens, which lie at the edges of tiles. One more row of tiles can start a
# wave that is nearly empty, and a config that suits the numbers on either side is then up to a fifth slower.
_TILE_EDGES = (24, *range(48, 320, 16), *range(320, 1024, 32), *range(65, 512, 64), *range(1024, 8192, 128))
_LARGE_BATCHES = (32768,)  # at which even a narrow layer's tokens overflow L2


class Layer(NamedTuple):
    n: int
    k_blocks: int
    sms: int
    batch_invariant: bool = False
    operands: Operands = Operands()
    constants: cost.Constants = cost.SHIPPED
    card: cost.Card = cost.H100
    tokens: tuple[int, int] = (1, WHOLE)  # the fewest and the most that meet these operands
    swiglu: Literal["values", "codes", None] = None  # if the epilogue does it, the most that it may write
    stores_by_tma: bool = True  # the output allows that
    loads_by_tma: bool = True  # so does the input, which has 16 bits
    feeds: bool = False  # the epilogue begins the next layer's norm
    is_fed: bool = False  # and this is such a next layer


def writes_codes(config: Config, layer: Layer) -> bool:
    """Whether the epilogue quantizes SwiGLU's result."""
    return layer.swiglu == "codes" and isinstance(config, Prefill) and config.holds_a_k_block


def can_run(config: Config, layer: Layer) -> bool:
    """Whether the config's kernel can do the layer's work at all."""
    operands = layer.operands
    if layer.swiglu and config not in SWIGLU_CONFIGS:
        return False
    if (layer.feeds and config not in FEEDING_CONFIGS) or (layer.is_fed and not isinstance(config, Prefill)):
        return False
    if layer.feeds and operands.row_scales and config.tile[1] > BLOCK_K:  # its scales leave too little shared memory
        return False
    if isinstance(config, Swapped):
        # Where rows share their scales, the prefill kernel scales a sum with one multiplication less, and is faster.
        has_loop = operands.widened or operands.unscaled or operands.row_scales
        fits = has_loop and config.passes(operands) is not None and config.splits <= layer.k_blocks
        return fits and layer.stores_by_tma and not operands.norms
    if operands.norms:
        return isinstance(config, Decode) and config.block_m == 8 and not (layer.swiglu and operands.rotated)
    if isinstance(config, Prefill) and config.quantizes:
        return layer.loads_by_tma and not (operands.quantized or operands.rotated)
    return not operands.widened


def _suits(config: Config, m: int, layer: Layer) -> bool:
    operands = layer.operands
    few = _FEW_CODES if operands.quantized else _FEW_VALUES
    # After the decode kernel's SwiGLU, every block of the next GEMM would rotate the same values for itself.
    decodes = not (layer.swiglu and operands.rotated)
    if isinstance(config, Decode):  # it copies codes by hand, which TMA does faster
        return decodes and m <= (few if operands.quantized else _MOST_DECODE_TOKENS)
    if config.multicast > 1 and m <= config.tile[0]:
        return False
    if isinstance(config, Swapped):
        return operands.widened or m > MOST_TOKENS_BY_BLOCK
    if config.consumers == 3:  # they do not overlap their K blocks, so one alone is slow
        return m > 64
    return m > few or not decodes


def estimate(config: Config, m: int, layer: Layer) -> float:
    """The cost model's microseconds, or infinity for a config that is not to be used.

    Configs that do not split K all add the K blocks in the same order, and so give the same bits in any batch.
    """
    if not (_suits(config, m, layer) and can_run(config, layer)):
        return inf
    if config.splits > (1 if layer.batch_invariant else layer.k_blocks):
        return inf
    own = cost.microseconds(config, m, layer.n, layer.k_blocks, layer.sms, layer.operands, layer.constants, layer.card)
    if layer.swiglu:
        return own + cost.after_swiglu(config, m, layer.n, writes_codes(config, layer), layer.sms, layer.constants)
    if layer.feeds and isinstance(config, Prefill):
        return own + cost.feeding(config, m, layer.n, layer.sms)
    return own


@cache
def configs_for(layer: Layer, among: tuple[Config, ...] = ()) -> tuple[Config, ...]:
    """The shortlist, by default from all configs."""
    fewest, most = layer.tokens
    configs = among or (SWIGLU_CONFIGS if layer.swiglu else FEEDING_CONFIGS if layer.feeds else CONFIGS)
    also = _TILE_EDGES + _LARGE_BATCHES
    return shortlist(configs, lambda config, m: estimate(config, min(max(m, fewest), most), layer), also)


def config_for(m: int, layer: Layer, among: tuple[Config, ...] = ()) -> Config:
    return min(configs_for(layer, among), key=lambda config: estimate(config, m, layer))


def time(m: int, layer: Layer) -> float:
    """The estimate for the config that would run."""
    return estimate(config_for(m, layer), m, layer)
