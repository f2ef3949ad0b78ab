"""Chooses the few configs that a layer compiles when it loads, and one of them for each number of tokens."""

from functools import cache
from typing import NamedTuple

from ..shortlist import shortlist
from . import cost
from .configs import CONFIGS, Config, Decode, Operands

_MOST_DECODE_TOKENS = 1024
# One more row of tiles can start a wave that is nearly empty; a config that suits its neighbours then loses a fifth.
_WHOLE_TILES = (24, 48, *range(64, 1024, 64), *range(65, 512, 64), *range(1024, 8192, 128))


class Layer(NamedTuple):
    n: int
    k_blocks: int
    sms: int
    batch_invariant: bool = False
    operands: Operands = Operands()


def _time(config: Config, m: int, layer: Layer) -> float:
    suits = m <= _MOST_DECODE_TOKENS if isinstance(config, Decode) else config.multicast == 1 or m > config.tile[0]
    if not suits:
        return float("inf")
    return cost.microseconds(config, m, layer.n, layer.k_blocks, layer.sms, layer.operands)


@cache
def configs_for(layer: Layer) -> tuple[Config, ...]:
    """Configs that do not split K all add the K blocks in the same order, and so give the same bits."""
    allowed = [config for config in CONFIGS if config.splits <= (1 if layer.batch_invariant else layer.k_blocks)]
    return shortlist(allowed, lambda config, m: _time(config, m, layer), _WHOLE_TILES)


def config_for(m: int, layer: Layer) -> Config:
    return min(configs_for(layer), key=lambda config: _time(config, m, layer))
