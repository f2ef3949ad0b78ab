"""Chooses the few configs that a layer compiles when it loads, and one of them for each number of tokens."""

from functools import cache
from math import inf
from typing import NamedTuple

from ..shortlist import shortlist
from . import cost
from .configs import CONFIGS, Config, Decode, Operands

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


def estimate(config: Config, m: int, layer: Layer) -> float:
    """The cost model's microseconds, or infinity for a config that is not to be used.

    Configs that do not split K all add the K blocks in the same order, and so give the same bits in any batch.
    """
    suits = m <= _MOST_DECODE_TOKENS if isinstance(config, Decode) else config.multicast == 1 or m > config.tile[0]
    if not suits or config.splits > (1 if layer.batch_invariant else layer.k_blocks):
        return inf
    return cost.microseconds(config, m, layer.n, layer.k_blocks, layer.sms, layer.operands, layer.constants, layer.card)


@cache
def configs_for(layer: Layer) -> tuple[Config, ...]:
    return shortlist(CONFIGS, lambda config, m: estimate(config, m, layer), _TILE_EDGES)


def config_for(m: int, layer: Layer) -> Config:
    return min(configs_for(layer), key=lambda config: estimate(config, m, layer))
