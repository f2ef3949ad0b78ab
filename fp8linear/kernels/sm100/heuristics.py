"""Chooses the `tcgen05` kernel's config. The model's constants are estimates, and were never fitted to timings."""

from functools import cache, lru_cache, partial
from typing import NamedTuple

from ...quant.schemes import BLOCK_K, ceil_div
from ..shortlist import shortlist, smooth_max
from .configs import CONFIGS, GATED, LANES, Config

_OPERAND_BYTES = 85  # that reach the tensor cores of one SM in a clock, from L2 through shared memory
_LOAD_CLOCKS = 1400  # from issuing a load until its stage is free again
_REDUCTION_CLOCKS = 600
_CLUSTERED_SMS = 0.88  # the share of the SMs that clusters of more than two can fill, since none spans two GPCs
_MANY_TOKENS = 2048
_BUSY_SMS, _IDLE_PENALTY = 0.8, 2


class Layer(NamedTuple):
    n: int
    k_blocks: int
    sms: int
    dram_bytes: float  # a clock, for each SM
    batch_invariant: bool = False


def clocks(layer: Layer, config: Config, m: int) -> float:
    splits, stage_bytes = config.splits, (config.block_m + config.block_n) * BLOCK_K
    sms = layer.sms if splits <= 2 else max(1, int(_CLUSTERED_SMS * layer.sms))
    turns = ceil_div(config.tiles(m, layer.n) * splits, sms)  # tiles on the busiest SM
    waves, k_blocks = ceil_div(turns, config.blocks_per_sm), ceil_div(layer.k_blocks, splits)

    throughput = turns * k_blocks * max(2 * config.columns, stage_bytes / _OPERAND_BYTES)
    latency = waves * k_blocks * _LOAD_CLOCKS * stage_bytes / config.shared
    dram = layer.n * layer.k_blocks * BLOCK_K / (layer.dram_bytes * layer.sms)
    # A persistent block loads its next tile during the epilogue. Blocks that split K start afresh.
    ends = waves * (_LOAD_CLOCKS + _REDUCTION_CLOCKS) if splits > 1 else _LOAD_CLOCKS
    return smooth_max(4, max(throughput, latency), dram) + ends + waves * 4 * config.columns


def candidates(k_blocks: int, batch_invariant: bool) -> list[Config]:
    """For batch invariance, neither the order of the sums nor the roles of the operands may change."""
    return [c for c in CONFIGS if c.splits <= k_blocks and not (batch_invariant and (c.swapped or c.splits > 1))]


def suited_to(m: int, k_blocks: int, batch_invariant: bool) -> list[Config]:
    """The configs that are meant for about `m` tokens. Among them, 13 tokens and 150 have every config."""
    configs = candidates(k_blocks, batch_invariant)
    if m >= _MANY_TOKENS:
        return [config for config in configs if not config.swapped and config.splits == 1]
    return [config for config in configs if batch_invariant or (m <= 64 if config.block_m <= 32 else m > 16)]


def _cost(layer: Layer, config: Config, m: int) -> float:
    """A config that leaves many SMs idle comes last: unlike the model, that rule needs no constant to be right."""
    busy = config.blocks(config.tiles(m, layer.n), layer.sms) / layer.sms
    return clocks(layer, config, m) * (1 if busy >= _BUSY_SMS else _IDLE_PENALTY)


@cache
def configs_for(layer: Layer) -> tuple[Config, ...]:
    configs = candidates(layer.k_blocks, layer.batch_invariant)
    return shortlist(configs, partial(_cost, layer), also=(96, *range(640, 2048, LANES)), within=1.08)


def config_for(m: int, layer: Layer) -> Config:
    return min(configs_for(layer), key=lambda config: _cost(layer, config, m))


@lru_cache(maxsize=4096)
def gate_pays(m: int, layer: Layer) -> bool:
    """Whether SwiGLU in the epilogue beats the best config followed by a pass over its 16-bit product."""
    separate = clocks(layer, config_for(m, layer), m) + 2 * m * layer.n / (layer.dram_bytes * layer.sms)
    return m >= LANES and clocks(layer, GATED, m) <= separate
