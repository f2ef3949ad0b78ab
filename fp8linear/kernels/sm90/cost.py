"""Estimates how many microseconds a config takes, from its memory traffic and its arithmetic.

The estimates only rank configs, so they need not match a card's real times. docs/contributing/kernels.md says where
the constants come from, and how to refit them.
"""

from math import ceil, gcd
from typing import NamedTuple

from ...cuda.rates import Rates, coarse_ratio
from ...quant.schemes import BLOCK_K, ceil_div
from ..family import MOST_TOKENS_TO_PREFETCH
from ..shortlist import smooth_max
from .configs import Config, Decode, Operands, Prefill, Swapped


class Constants(NamedTuple):
    """Microseconds, unless a name ends in `_factor` (a multiplier) or `_extra` (a fraction that is added).

    A unit of area is 64 tokens by 128 weight rows. `python -m benchmarks.cost_model fit --write` rewrites the values.
    """

    dram_megabyte: float = 0.3777  # reading 10⁶ bytes of weights

    # The decode kernel's main loop, for each K block: one block's latency, and its use of an SM that blocks share.
    decode_mma_latency: float = 0.05262
    decode_token_latency: float = 0.0434  # for each token that one warp loads and quantizes
    decode_mma_issue: float = 0.146  # for each 64 weight rows
    decode_token_issue: float = 0.006402  # for each token
    decode_rotation_factor: float = 2.015  # on the work for tokens, if the kernel also rotates them
    # Its start and its epilogue.
    decode_launch: float = 1.547
    decode_wave: float = 0.4968  # for each wave after the first
    decode_block_start: float = 0.5303  # for each block on an SM
    decode_split_k: float = 0.4323  # adding the partial sums
    decode_store: float = 0.02648  # for each token and 64 weight rows
    decode_quantizer: float = 2.303  # the launch that this kernel saves when it can quantize the tokens itself
    decode_widest_factor: float = 1.048  # on the whole, if tiles of 24 tokens share an SM
    # Its DRAM time, beyond one read of the weights.
    decode_reread_extra: float = 0.9003  # for each further tile of tokens, whose weights partly hit L2
    decode_deep_split_extra: float = 0.09339  # with more than two splits
    decode_waves_extra: float = 0.1012  # of the last wave, if there are several

    # The prefill kernel's main loop, for each K block. Four limits compete. First, one consumer's latency.
    prefill_pass_latency: float = 0.0883  # for each pass over the tile's columns
    prefill_mma_latency: float = 0.1452  # for each 128 weight rows
    prefill_promotion_extra: float = 0.3824  # on that, once for INT8 and once for row scales
    # Second, the tensor cores, which wait while partial sums are promoted to FP32.
    prefill_mma: float = 0.1713  # for each unit of area
    prefill_int8_extra: float = 0.2036
    prefill_row_scales_extra: float = 0.3363
    prefill_scale_run_extra: float = 0.06748  # for each run of rows with its own scale, beyond three
    prefill_overlap_extra: float = 0.07116  # for a narrow tile, whose K blocks overlap
    prefill_power: float = 0.01  # for each 128 rows loaded: narrow tiles lose in long runs with slower promotion
    # Third, TMA's loads into one SM.
    prefill_token_load: float = 0.2943  # for each 128 tokens
    prefill_weight_load: float = 0.01594  # for each 128 weight rows
    prefill_idle_load_factor: float = 0.8049  # on both, when the other SMs are idle
    # Fourth, the bandwidth of L2.
    prefill_l2_read: float = 0.474  # for each 128 weight rows, when every SM reads its own
    # Its start and its epilogue.
    prefill_quantizer: float = 2.934  # the quantizer's launch
    prefill_quantizer_million: float = 0.5678  # for each 10⁶ values quantized
    prefill_quantizer_spill: float = 0.5707  # more for each 10⁶ that overflow L2, whose codes pass through DRAM
    prefill_late_start: float = 0.2211  # if it needs over half the SMs, and so cannot overlap the kernel before
    prefill_further_consumer: float = 0.2467  # that has tokens
    prefill_lone_consumer: float = 0.292  # if the block has no other, even an idle one
    prefill_store: float = 0.9427  # for each unit of area
    prefill_narrow_store_extra: float = 0.3306  # on that, if each TMA store takes only 32 bytes of a row
    prefill_split_k: float = 0.09799  # adding the partial sums
    prefill_split_k_area: float = 0.2269  # the same, for each unit of area
    prefill_deep_split: float = 0.1524  # with more than two splits
    prefill_split_wave: float = 1.373  # with split-K, for each wave after the first, whose blocks start afresh
    prefill_next_tile: float = 0.5854  # between two tiles of one block, besides the epilogue
    # The same, with no scaling inside the main loop.
    unscaled_mma_latency: float = 0.104  # for each 128 weight rows
    unscaled_mma: float = 0.1478  # for each unit of area
    unscaled_mma_start: float = 0.01275  # for each consumer, however wide its tile
    unscaled_token_load: float = 0.1369
    unscaled_weight_load: float = 0.1625
    unscaled_l2_read: float = 0.504
    unscaled_store: float = 0.7412
    unscaled_next_tile: float = 0.5135
    # The same, if the consumers quantize the tokens. Their instructions and wgmmas hardly overlap, so these add up.
    quantizing_latency: float = 0.2109
    quantizing_consumer: float = 0.1616  # for each that has tokens
    quantizing_mma_latency: float = 0.09208  # for each 128 weight rows
    quantizing_mma: float = 0.08424  # for each unit of area
    quantizing_promotion_extra: float = 0.1784  # on all four, once for INT8 and once for row scales
    quantizing_start: float = 2.218  # in place of the quantizer
    quantizing_token_million: float = 0.6909  # DRAM time, for each 10⁶ values that overflow L2
    # Its DRAM time.
    prefill_reread_factor: float = 1.286  # if several clusters read the same weights
    prefill_idle_extra: float = 0.2681  # times the share of idle SMs, since the others may crowd a few paths to L2

    # The swapped kernel's main loop, for each K block. The same four limits compete.
    swapped_pass_latency: float = 0.1461
    swapped_mma_latency: float = 0.1243  # for each 128 tokens
    swapped_mma: float = 0.1646  # for each unit of area
    swapped_promotion_extra: float = 0.524  # on both, if each K block is scaled
    swapped_int8_extra: float = 0.2417
    swapped_load: float = 0.1668  # for each 16 KB into one SM
    swapped_l2_read: float = 0.5099
    # The same, for tokens of 16 bits.
    widened_latency: float = 0.336
    widened_mma_latency: float = 0.1793
    widened_mma: float = 0.2308
    widened_issue: float = 0.2159  # for each consumer, however many tokens it has
    widened_promotion_extra: float = 0.1908
    # Its start and its epilogue.
    swapped_start: float = 1.23
    swapped_late_start: float = 0.2785  # if it takes over half of the SMs
    swapped_store: float = 0.6176  # for each unit of area
    swapped_next_tile: float = 1.399
    swapped_split_k: float = 0.3524
    swapped_split_k_area: float = 0.4466
    swapped_deep_split: float = 0.9747
    swapped_reread_factor: float = 1.107


SHIPPED = Constants()

_H100_GBPS, _H100_CLOCKS = 3352, 4  # the latter for the work of one mma.sync, at the rate of wgmma


class Card(NamedTuple):
    """A card's times over those of the H100 80GB HBM3, which the constants describe."""

    tensor: float = 1  # for each SM
    dram: float = 1

    @classmethod
    def of(cls, rates: Rates) -> "Card":
        """`mma.sync` cannot keep an H100's tensor cores busy, but on a card that is held back it shows their rate."""
        throttled = rates.int8_clocks > Rates.usual((9, 0)).int8_clocks
        dram = coarse_ratio(_H100_GBPS, rates.dram_gbps or _H100_GBPS)
        return cls(rates.int8_clocks / _H100_CLOCKS if throttled else 1, dram)


H100 = Card()

_UNIT_AREA = 64 * 128
_FREE_SCALE_RUNS = 3
_L2_MILLIONS = 8  # of a layer's input values, which L2 holds beside their codes
# Of the steps between two layers, which the sweep does not time. They are read off Qwen3-8B's layers in a row.
_STEP_LAUNCH, _COLD_START = 2.4, 2.4  # the second if no quantizer has prefetched a GEMM's first weights
_NORM_OVERLAP, _NORM_L2_MILLIONS, _NORM_DRAM_MILLION, _FEED, _FEED_AREA = 1.0, 4.2, 0.9, 0.3, 1.0
# The sharpness of each `smooth_max`. These are part of the model's shape, and are not fitted.
_DRAM_OR_SMS, _MMA_OR_TOKENS, _LATENCY_OR_ISSUE, _PREFILL_LIMITS = 4, 4, 3, 8


def microseconds(
    config: Config,
    m: int,
    n: int,
    k_blocks: int,
    sms: int,
    operands: Operands,
    constants: Constants = SHIPPED,
    card: Card = H100,
) -> float:
    if config.cluster > 2:
        sms = sms * 10 // 11  # a cluster lies within one GPC, and large ones leave about one SM in 11 unused
    one_read = card.dram * constants.dram_megabyte * n * k_blocks * BLOCK_K / 1e6
    if isinstance(config, Decode):
        return _decode(config, m, n, k_blocks, sms, operands, one_read, constants, card)
    if isinstance(config, Swapped):
        return _swapped(config, m, n, k_blocks, sms, operands, one_read, constants, card)
    return _prefill(config, m, n, k_blocks, sms, operands, one_read, constants, card)


def separate_swiglu(values: int, c: Constants) -> float:
    """A quantizer that also does SwiGLU. Each of the `values` then moves four bytes more than a plain one's three."""
    return _STEP_LAUNCH + 7 / 3 * c.prefill_quantizer_million * values / 1e6


def separate_norm(values: int, c: Constants) -> float:
    """A quantizer that also does a norm. The next layer's weights load beside it, but many tokens overflow L2."""
    return separate_swiglu(values, c) - _NORM_OVERLAP + _NORM_DRAM_MILLION * max(0, values / 1e6 - _NORM_L2_MILLIONS)


def feeding(config: Prefill, m: int, n: int, sms: int) -> float:
    """What an epilogue that begins the next layer's norm takes beyond a plain one."""
    waves = ceil_div(config.clusters(m, n), max(1, sms // config.cluster))
    return waves * (_FEED + _FEED_AREA * config.tile[0] * config.tile[1] / _UNIT_AREA)


def after_swiglu(config: Config, m: int, n: int, writes_codes: bool, sms: int, c: Constants) -> float:
    """The quantizer that remains after SwiGLU in the epilogue, less the half of the stores that such an epilogue saves.

    One that writes codes spends that saving on them, and the next GEMM then goes without a quantizer's prefetch. So few
    tokens as the decode kernel's need no quantizer.
    """
    if isinstance(config, Decode):
        return 0
    if writes_codes:
        return _COLD_START * (m <= MOST_TOKENS_TO_PREFETCH)
    return _STEP_LAUNCH + m * n / 2 * (c.prefill_quantizer_million / 1e6 - c.prefill_store / _UNIT_AREA / sms)


def _quantizer(values: int, c: Constants) -> float:
    in_l2 = c.prefill_quantizer + c.prefill_quantizer_million * values / 1e6
    return in_l2 + c.prefill_quantizer_spill * _millions_beyond_l2(values)


def _millions_beyond_l2(values: int) -> float:
    return max(0, values / 1e6 - _L2_MILLIONS)


def _decode(
    config: Decode,
    m: int,
    n: int,
    k_blocks: int,
    sms: int,
    operands: Operands,
    one_read: float,
    c: Constants,
    card: Card,
) -> float:
    blocks = config.clusters(m, n) * config.cluster
    waves, blocks_per_sm = ceil_div(blocks, sms * config.blocks_per_sm), ceil_div(blocks, sms)
    tokens = config.block_m * (c.decode_rotation_factor if operands.rotated and not operands.quantized else 1)

    token_latency = c.decode_token_latency * tokens / config.token_warps
    slower_mma = (card.tensor - 1) * c.prefill_mma * config.block_m * config.tile[1] / _UNIT_AREA
    latency = smooth_max(_MMA_OR_TOKENS, c.decode_mma_latency + slower_mma, token_latency) * waves
    issue = c.decode_mma_issue * config.wgmmas + c.decode_token_issue * tokens
    issue = (issue + (slower_mma - issue) * (slower_mma > issue)) * blocks_per_sm  # `max`, for the fit's arrays too
    loop = ceil_div(k_blocks, config.splits) * smooth_max(_LATENCY_OR_ISSUE, latency, issue)

    start = c.decode_launch + c.decode_wave * (waves - 1) + c.decode_block_start * blocks / sms
    epilogue = c.decode_split_k * (config.splits > 1) + c.decode_store * config.block_m * config.wgmmas
    reads = 1 + c.decode_reread_extra * (ceil_div(m, config.block_m) - 1)
    reads += c.decode_deep_split_extra * (config.splits > 2) + c.decode_waves_extra * (waves > 1) / waves
    quantizer = c.decode_quantizer * operands.quantized
    widest = c.decode_widest_factor if config.block_m > 16 and blocks > sms else 1
    return quantizer + widest * smooth_max(_DRAM_OR_SMS, reads * one_read, start + loop + epilogue)


def _prefill(
    config: Prefill,
    m: int,
    n: int,
    k_blocks: int,
    sms: int,
    operands: Operands,
    one_read: float,
    c: Constants,
    card: Card,
) -> float:
    block_m, block_n = config.tile
    working = min(config.consumers, ceil_div(m, 64))  # a consumer without tokens skips its tile
    area, wgmma_n = 64 * working * block_n / _UNIT_AREA, block_n // config.passes
    clusters, tiles_m = config.clusters(m, n), ceil_div(m, block_m)
    waves = ceil_div(clusters, max(1, sms // config.cluster))
    busy = clusters * config.cluster / waves / sms  # the fraction of SMs at work
    weight_reads = ceil_div(tiles_m, config.multicast)

    if operands.unscaled:
        latency = c.unscaled_mma_latency * block_n / 128
        tensor_cores = c.unscaled_mma * area * card.tensor + c.unscaled_mma_start * working
        token_load, weight_load, l2_read = c.unscaled_token_load, c.unscaled_weight_load, c.unscaled_l2_read
        store, next_tile = c.unscaled_store, c.unscaled_next_tile
    else:
        promotion = 1 + c.prefill_promotion_extra * (operands.int8 + operands.row_scales)
        latency = c.prefill_pass_latency * config.passes + c.prefill_mma_latency * block_n / 128 * promotion
        scale_runs = max(0, wgmma_n // gcd(wgmma_n, BLOCK_K) - _FREE_SCALE_RUNS)  # two more multiplications each
        scaling = c.prefill_row_scales_extra if operands.row_scales else c.prefill_scale_run_extra * scale_runs
        scaling = scaling + c.prefill_overlap_extra * (config.batch(operands) > 1)
        tensor_cores = c.prefill_mma * area * (card.tensor + c.prefill_int8_extra * operands.int8 + scaling)
        runs_hot = waves > 1 and (operands.int8 or operands.row_scales)
        tensor_cores = tensor_cores + c.prefill_power * (block_m + block_n) / 128 * runs_hot
        token_load, weight_load, l2_read = c.prefill_token_load, c.prefill_weight_load, c.prefill_l2_read
        store, next_tile = c.prefill_store, c.prefill_next_tile
    if config.quantizes:
        latency = c.quantizing_latency + c.quantizing_consumer * working + c.quantizing_mma_latency * block_n / 128
        latency = latency + c.quantizing_mma * area * card.tensor
        latency = latency * (1 + c.quantizing_promotion_extra * (operands.int8 + operands.row_scales))
    latency = latency + (card.tensor - 1) * c.prefill_mma * block_n / 128
    contention = c.prefill_idle_load_factor + (1 - c.prefill_idle_load_factor) * busy
    loads = (token_load * min(block_m, m) + weight_load * block_n) / 128 * contention
    l2 = l2_read * block_n / 128 * weight_reads / tiles_m * busy  # reads of the same tokens merge
    loop = ceil_div(k_blocks, config.splits) * smooth_max(_PREFILL_LIMITS, latency, tensor_cores, loads, l2)

    split_k = (c.prefill_split_k + c.prefill_split_k_area * area) * (config.splits > 1)
    store = store * (1 + c.prefill_narrow_store_extra * (config.box_columns == 16))
    epilogue = store * area + split_k + c.prefill_deep_split * (config.splits > 2)
    late = 2 * clusters * config.cluster > sms
    start = c.prefill_late_start * late + c.prefill_further_consumer * (working - 1)
    start = start + c.prefill_lone_consumer * (config.consumers == 1)
    start = start + c.prefill_split_wave * (waves - 1) * (config.splits > 1)
    dram = one_read * (c.prefill_reread_factor if weight_reads > 1 else 1) * (1 + c.prefill_idle_extra * (1 - busy))
    tiles = waves * loop + (waves - 1) * (epilogue + next_tile)
    values = m * k_blocks * BLOCK_K
    before = c.quantizing_start if config.quantizes else _quantizer(values, c)
    dram = dram + c.quantizing_token_million * _millions_beyond_l2(values) * config.quantizes
    return before + start + epilogue + smooth_max(_DRAM_OR_SMS, dram, tiles)


def _swapped(
    config: Swapped,
    m: int,
    n: int,
    k_blocks: int,
    sms: int,
    operands: Operands,
    one_read: float,
    c: Constants,
    card: Card,
) -> float:
    (block_m, block_n), waves = config.tile, config.waves(m, n, max(1, sms * config.blocks_per_sm // config.cluster))
    area, tiles_m = block_m * block_n / _UNIT_AREA, ceil_div(m, block_m)
    if operands.widened:
        scaling = card.tensor + c.widened_promotion_extra * (not operands.unscaled)
        latency = c.widened_latency + c.widened_mma_latency * block_m / 128 * scaling
        tensor_cores = c.widened_mma * area * scaling + c.widened_issue * config.consumers
    else:
        extra = c.swapped_promotion_extra + c.swapped_int8_extra * operands.int8
        scaling = card.tensor + extra * (not operands.unscaled)
        latency = c.swapped_pass_latency * (config.passes(operands) or 0) * (not operands.unscaled)
        latency = latency + c.swapped_mma_latency * block_m / 128 * scaling
        tensor_cores = c.swapped_mma * area * scaling
    loads = c.swapped_load * (m / tiles_m * (1 + operands.widened) + block_n) / 128

    def k_block(blocks: float, reads: float) -> float:
        """While so many blocks are at work, and each loads this share of its weights."""
        crowd, l2 = ceil(blocks / sms), c.swapped_l2_read * block_n / 128 * reads * blocks / sms
        return smooth_max(_PREFILL_LIMITS, latency, crowd * tensor_cores, crowd * loads, l2)

    rounds, weight_reads = (
        ceil_div(waves.whole_tiles, waves.clusters * config.cluster),
        ceil_div(tiles_m, config.multicast),
    )
    tiles = (c.swapped_store * area + c.swapped_next_tile) * (rounds - 1 + bool(waves.split_tiles))
    end = c.swapped_store * area
    if rounds:
        tiles = tiles + rounds * k_blocks * k_block(waves.whole_tiles / rounds, weight_reads / tiles_m)
    if waves.split_tiles:
        tiles = tiles + ceil_div(k_blocks, config.splits) * k_block(waves.split_tiles * config.splits, 1)
        end = end / config.splits + c.swapped_split_k + c.swapped_split_k_area * area
        end = end + c.swapped_deep_split * (config.splits > 2)
    late = 2 * waves.clusters * config.cluster > sms * config.blocks_per_sm
    start = c.swapped_start + c.swapped_late_start * late + c.prefill_further_consumer * (config.consumers - 1)
    quantizer = 0 if operands.widened else _quantizer(m * k_blocks * BLOCK_K, c)
    dram = one_read * (c.swapped_reread_factor if weight_reads > 1 else 1)
    return quantizer + start + end + smooth_max(_DRAM_OR_SMS, dram, tiles)
