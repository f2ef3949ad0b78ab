"""Chooses the few configs that a layer compiles when it loads, and one of them for each number of tokens."""

from functools import cache
from math import inf
from typing import Literal, NamedTuple

from ...quant.schemes import WHOLE
from ..shortlist import shortlist
from . import cost
from .configs import CONFIGS, SWIGLU_CONFIGS, Config, Decode, Operands, Prefill

_MOST_DECODE_TOKENS = 1024
# The shortlist also tries these numbers of tokens, which lie at the edges of tiles. One more row of tiles can start a
# wave that is nearly empty, and a config that suits the numbers on either side is then up to a fifth slower.
_TILE_EDGES = (24, 48, *range(64, 1024, 64), *range(65, 512, 64), *range(1024, 8192, 128))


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


def writes_codes(config: Config, layer: Layer) -> bool:
    """Whether the epilogue quantizes SwiGLU's result."""
    return layer.swiglu == "codes" and isinstance(config, Prefill) and config.holds_a_k_block


def estimate(config: Config, m: int, layer: Layer) -> float:
    """The cost model's microseconds, or infinity for a config that is not to be used.

    Configs that do not split K all add the K blocks in the same order, and so give the same bits in any batch.
    """
    suits = m <= _MOST_DECODE_TOKENS if isinstance(config, Decode) else config.multicast == 1 or m > config.tile[0]
    suits &= not layer.operands.norms or (isinstance(config, Decode) and config.block_m == 8)
    # After the decode kernel's SwiGLU, every block of the next GEMM would rotate the same values for itself.
    suits &= not (layer.swiglu and layer.operands.rotated and isinstance(config, Decode))
    if not suits or config.splits > (1 if layer.batch_invariant else layer.k_blocks):
        return inf
    own = cost.microseconds(config, m, layer.n, layer.k_blocks, layer.sms, layer.operands, layer.constants, layer.card)
    if layer.swiglu:
        return own + cost.after_swiglu(
            config, m * layer.n // 2, writes_codes(config, layer), layer.sms, layer.constants
        )
    return own


@cache
def configs_for(layer: Layer) -> tuple[Config, ...]:
    fewest, most = layer.tokens
    configs = SWIGLU_CONFIGS if layer.swiglu else CONFIGS
    return shortlist(configs, lambda config, m: estimate(config, min(max(m, fewest), most), layer), _TILE_EDGES)


def config_for(m: int, layer: Layer) -> Config:
    return min(configs_for(layer), key=lambda config: estimate(config, m, layer))


def mlp_time(m: int, layer: Layer) -> float:
    """The estimate for a gate-and-up layer, with all that comes between it and the down projection's GEMM."""
    apart = 0 if layer.swiglu else cost.separate_swiglu(m * layer.n // 2, layer.constants)
    return estimate(config_for(m, layer), m, layer) + apart
