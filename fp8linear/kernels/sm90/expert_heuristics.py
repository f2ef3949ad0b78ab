"""Chooses how a layer of experts runs on Hopper, from the number of slots that each expert can expect."""

from typing import NamedTuple

from ...quant.schemes import BLOCK_K, ceil_div
from ..moe.load import Load
from .configs import Decode, Prefill


class Unsorted(NamedTuple):
    """Two launches, in which each slot reads its expert's weights for itself."""

    up: Decode
    down: Decode  # whose splits share out a token's slots


class Gathered(NamedTuple):
    """Four launches: the slots are sorted, and the decode kernel gathers and quantizes their tokens."""

    up: Decode
    down: Decode


class Scattered(NamedTuple):
    """Five launches: the tokens are quantized into sorted order for the prefill kernel."""

    up: Prefill
    down: Prefill


Chain = Unsorted | Gathered | Scattered


class Layer(NamedTuple):
    experts: int
    known_ids: int
    top_k: int
    up_rows: int
    hidden: int
    inner: int
    sms: int
    batch_invariant: bool


NARROW, WIDE = Prefill(1, 256), Prefill(2, 256)
_SORTING_BYTES = 12e6


def _unsorted(layer: Layer) -> Unsorted:
    tiles = layer.top_k * ceil_div(layer.up_rows, 64)
    splits = max(s for s in (1, 2, 4) if s == 1 or (tiles * s <= 3 * layer.sms and s * BLOCK_K <= layer.hidden))
    shares = max(s for s in (1, 2, 4, 8) if s <= layer.top_k)
    return Unsorted(Decode(8, 1, splits), Decode(8, 1, shares))


def chains_for(layer: Layer) -> tuple[Chain, ...]:
    if layer.batch_invariant:
        return Scattered(NARROW, NARROW), Scattered(WIDE, WIDE)
    gathered = (Gathered(config, config) for config in (Decode(8, 2, 1), Decode(16, 2, 1, 8)))
    return _unsorted(layer), *gathered, Scattered(NARROW, NARROW), Scattered(WIDE, WIDE)


def chain_for(m: int, layer: Layer) -> Chain:
    load = Load(m, layer.top_k, layer.known_ids, layer.experts)
    repeated = (load.mean * layer.experts - load.touched) * (layer.up_rows + layer.inner) * layer.hidden
    for chain in chains_for(layer):
        if isinstance(chain, Unsorted):
            if repeated < _SORTING_BYTES and m * layer.top_k <= 64:
                return chain
        elif load.busy <= chain.up.tile[0]:
            return chain
    return chain


def plain_config(load: Load) -> Prefill:
    return NARROW if load.busy <= NARROW.tile[0] else WIDE
