"""How long a config takes, in microseconds, from its traffic and its arithmetic.

The rates were fitted to timings of the configs on an H100, to pick the fastest. They only rank configs, so another
card's need not match.
"""

from math import gcd

from ...quant.schemes import BLOCK_K, ceil_div
from .configs import Config, Decode, Operands, Prefill

_DRAM_BYTES = 3.15e6  # a microsecond


def microseconds(config: Config, m: int, n: int, k_blocks: int, sms: int, operands: Operands) -> float:
    if config.cluster > 2:
        sms = sms * 10 // 11  # a cluster lies within one GPC, and large ones leave some of each GPC's SMs over
    if isinstance(config, Decode):
        return _decode(config, m, n, k_blocks, sms, operands)
    return _prefill(config, m, n, k_blocks, sms, operands)


def _slowest(sharpness: int, *times: float) -> float:
    """A maximum with a rounded corner: limits that are close to each other also get in each other's way."""
    return sum(time**sharpness for time in times) ** (1 / sharpness)


def _decode(config: Decode, m: int, n: int, k_blocks: int, sms: int, operands: Operands) -> float:
    blocks = config.clusters(m, n) * config.cluster
    waves, crowd = ceil_div(blocks, sms * config.blocks_per_sm), ceil_div(blocks, sms)
    quantizing = config.block_m * (1.75 if operands.rotated and not operands.quantized else 1)
    latency = _slowest(4, 0.0906, 0.0533 * quantizing / config.token_warps) * waves  # of one K block in one block
    throughput = (0.118 * config.wgmmas + 0.00628 * quantizing) * crowd  # of the blocks that share an SM
    loop = ceil_div(k_blocks, config.splits) * _slowest(3, latency, throughput)
    start = 0.685 + 0.678 * (waves - 1) + 0.561 * blocks / sms
    epilogue = 0.232 * (config.splits > 1) + 0.0165 * config.block_m * config.wgmmas
    reads = 1 + 0.605 * (ceil_div(m, config.block_m) - 1)  # further tiles of tokens hit L2
    reads += 0.108 * (config.splits > 2) + 0.0614 * (waves > 1)
    quantize = 0.99 * operands.quantized  # a launch that this kernel would otherwise save
    return quantize + _slowest(4, reads * n * k_blocks * BLOCK_K / _DRAM_BYTES, start + loop + epilogue)


def _prefill(config: Prefill, m: int, n: int, k_blocks: int, sms: int, operands: Operands) -> float:
    rows, columns = config.tile
    area, width = rows * columns / (64 * 128), columns // config.passes
    clusters, down = config.clusters(m, n), ceil_div(m, rows)
    waves = ceil_div(clusters, max(1, sms // config.cluster))
    busy = clusters * config.cluster / waves / sms
    weight_reads = ceil_div(down, config.multicast)

    latency = 0.106 * config.passes + 0.105 * columns / 128 * (1 + 0.663 * (operands.int8 + operands.row_scales))
    scale_runs = width // gcd(width, BLOCK_K)  # each costs two more multiplications a K block
    scaling = 0.219 * operands.int8 + (0.339 if operands.row_scales else 0.0723 * max(0, scale_runs - 3))
    tensor_cores = 0.162 * area * (1 + scaling)
    into_sm = (0.317 * min(rows, m) + 0.0121 * columns) / 128 * (0.585 + 0.415 * busy)
    from_l2 = 0.45 * columns / 128 * weight_reads / down * busy  # reads of the same tokens merge
    loop = ceil_div(k_blocks, config.splits) * _slowest(8, latency, tensor_cores, into_sm, from_l2)

    epilogue = 0.899 * area + (0.182 + 0.416 * area) * (config.splits > 1) + 0.156 * (config.splits > 2)
    quantize = 1.74 + 0.417e-6 * m * k_blocks * BLOCK_K
    crowded = 2 * clusters * config.cluster > sms  # with half the SMs free, a kernel starts beside the last
    start = 0.775 * crowded + 0.574 * (config.consumers > 1)
    dram = n * k_blocks * BLOCK_K / _DRAM_BYTES * (1.443 if weight_reads > 1 else 1)
    return quantize + start + epilogue + _slowest(4, dram, waves * loop + (waves - 1) * (epilogue + 0.837))
