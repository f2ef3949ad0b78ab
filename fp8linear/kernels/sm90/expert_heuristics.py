"""Chooses how a layer of experts runs on Hopper, from the number of slots that each expert can expect."""

from functools import cache
from typing import NamedTuple

from ...quant.schemes import BLOCK_K, ceil_div
from ..moe.chains import Chain, Gathered, Prequantized, Unsorted
from ..moe.load import Load
from .configs import Decode, Prefill
from .cost import H100, Card


class Resident(Decode):
    """For a persistent grid. A third block on each SM gains nothing there, and would leave too few registers."""

    @property
    def blocks_per_sm(self) -> int:
        return 2


class Layer(NamedTuple):
    experts: int
    known_ids: int
    top_k: int
    up_rows: int
    hidden: int
    inner: int
    sms: int
    batch_invariant: bool
    card: Card = H100


PLAIN = Prequantized(Prefill(2, 256), Prefill(2, 256))
"""For one projection alone. A warpgroup without tokens skips its tile, so few tokens lose nothing by its height."""

# Each serves until a busy expert has more slots than the number. Pairs of blocks share the weights of an expert with
# two tiles of tokens by multicast. The narrower second GEMM has more stages, which suits it while DRAM is the limit.
_SORTED: tuple[tuple[float, Chain], ...] = (
    (8, Gathered(Resident(8, 2, 1), Resident(8, 2, 1))),
    (12, Gathered(Resident(24, 2, 1, 6), Resident(24, 2, 1, 6))),
    (512, Prequantized(Prefill(2, 256, 2), Prefill(2, 128, 2))),
    (float("inf"), Prequantized(Prefill(2, 256, 2), Prefill(2, 256, 2))),
)
_SORTING_BYTES = 6e6  # what an H100's DRAM delivers in the time that the two launches for sorting add
_MOST_UNSORTED_TOKENS = 4
_MOST_ROWS_TO_GATHER = 3072


def gathers(layer: Layer, scale_rows: int) -> bool:
    """Whether the prefill kernel gathers its tokens, or reads sorted copies by TMA.

    Gathering slows the main loop by about a tenth, while the copies cost the same for any number of rows. Scales
    of single rows leave no registers for it.
    """
    return layer.up_rows <= _MOST_ROWS_TO_GATHER and scale_rows > 1


@cache
def chains_for(layer: Layer) -> tuple[Chain, ...]:
    """All that `chain_for` can return."""
    few = (chain_for(m, layer) for m in range(1, _MOST_UNSORTED_TOKENS + 1))
    return tuple(dict.fromkeys([*few, *(chain for _, chain in _sorted(layer))]))


def chain_for(m: int, layer: Layer) -> Chain:
    load = Load(m, layer.top_k, layer.known_ids, layer.experts)
    read_twice = (load.mean * layer.experts - load.touched) * (layer.up_rows + layer.inner) * layer.hidden
    if m <= _MOST_UNSORTED_TOKENS and read_twice * layer.card.dram < _SORTING_BYTES and not layer.batch_invariant:
        return _unsorted(m, layer)
    return next(chain for most, chain in _sorted(layer) if load.busy <= most)


def _sorted(layer: Layer) -> list[tuple[float, Chain]]:
    """The chains round at different places, so batch invariance keeps to one kind.

    The prefill kernel pads an expert to 64 tokens. An H100 hides that behind DRAM, and slower tensor cores do not, so
    there the decode kernel serves until its tile is full.
    """
    chains = [(most, chain) for most, chain in _SORTED if isinstance(chain, Prequantized) or not layer.batch_invariant]
    if layer.card.tensor == 1:
        return chains
    return [(max(most, chain.up.tile[0]), chain) for most, chain in chains]


def _unsorted(m: int, layer: Layer) -> Unsorted:
    """The first GEMM splits K if that loads the SMs more evenly. The second has at most two blocks for each SM."""
    tiles = ceil_div(m * layer.top_k * layer.experts, layer.known_ids) * ceil_div(layer.up_rows, 64)
    allowed = [splits for splits in (1, 2, 4) if splits <= ceil_div(layer.hidden, BLOCK_K)]
    allowed = allowed if 4 * tiles <= layer.sms else allowed[:2]  # clusters of four leave some SMs unused
    splits = min(allowed, key=lambda splits: ceil_div(tiles * splits, layer.sms) / splits)
    most = min(layer.top_k, 2 * layer.sms // (m * ceil_div(layer.hidden, 64)))
    shares = max(shares for shares in (1, 2, 4, 8) if shares <= max(1, most))
    return Unsorted(Decode(8, 1, splits), Decode(8, 1, shares))
