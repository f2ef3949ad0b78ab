"""How long a form takes, in microseconds, from its traffic and its arithmetic.

The rates were fitted to timings of the forms on an H100, so as to pick the fastest. They only rank forms, so another
card's need not match.
"""

from math import gcd

from ...quant.schemes import BLOCK_K, ceil_div
from .configs import Decode, Form, Operands, Prefill

_DRAM_BYTES = 3.15e6  # a microsecond


def microseconds(form: Form, m: int, n: int, groups: int, sms: int, operands: Operands) -> float:
    if form.cluster > 2:
        sms = sms * 10 // 11  # a cluster lies within one GPC, and large ones leave some of each GPC's SMs over
    if isinstance(form, Decode):
        return _decode(form, m, n, groups, sms, operands)
    return _prefill(form, m, n, groups, sms, operands)


def _slowest(sharpness: int, *times: float) -> float:
    """A maximum with a rounded corner: limits that are close to each other also get in each other's way."""
    return sum(time**sharpness for time in times) ** (1 / sharpness)


def _decode(form: Decode, m: int, n: int, groups: int, sms: int, operands: Operands) -> float:
    blocks = form.clusters(m, n) * form.cluster
    waves, crowd = ceil_div(blocks, sms * form.blocks_an_sm), ceil_div(blocks, sms)
    quantizing = form.tokens * (1.75 if operands.rotated and not operands.quantized else 1)
    latency = _slowest(4, 0.0906, 0.0533 * quantizing / form.token_warps) * waves  # of one group in one block
    throughput = (0.118 * form.slabs + 0.00628 * quantizing) * crowd  # of the blocks that share an SM
    loop = ceil_div(groups, form.splits) * _slowest(3, latency, throughput)
    start = 0.685 + 0.678 * (waves - 1) + 0.561 * blocks / sms
    epilogue = 0.232 * (form.splits > 1) + 0.0165 * form.tokens * form.slabs
    reads = 1 + 0.605 * (ceil_div(m, form.tokens) - 1)  # further tiles of tokens hit L2
    reads += 0.108 * (form.splits > 2) + 0.0614 * (waves > 1)
    quantize = 0.99 * operands.quantized  # a launch that this kernel would otherwise save
    return quantize + _slowest(4, reads * n * groups * BLOCK_K / _DRAM_BYTES, start + loop + epilogue)


def _prefill(form: Prefill, m: int, n: int, groups: int, sms: int, operands: Operands) -> float:
    rows, columns = form.tile
    area, width = rows * columns / (64 * 128), columns // form.passes
    clusters, down = form.clusters(m, n), ceil_div(m, rows)
    waves = ceil_div(clusters, max(1, sms // form.cluster))
    busy = clusters * form.cluster / waves / sms
    weight_reads = ceil_div(down, form.sharers)

    latency = 0.106 * form.passes + 0.105 * columns / 128 * (1 + 0.663 * (operands.int8 + operands.row_scales))
    scale_runs = width // gcd(width, BLOCK_K)  # each costs two more multiplications a group
    scaling = 0.219 * operands.int8 + (0.339 if operands.row_scales else 0.0723 * max(0, scale_runs - 3))
    tensor_cores = 0.162 * area * (1 + scaling)
    into_sm = (0.317 * min(rows, m) + 0.0121 * columns) / 128 * (0.585 + 0.415 * busy)
    from_l2 = 0.45 * columns / 128 * weight_reads / down * busy  # reads of the same tokens merge
    loop = ceil_div(groups, form.splits) * _slowest(8, latency, tensor_cores, into_sm, from_l2)

    epilogue = 0.899 * area + (0.182 + 0.416 * area) * (form.splits > 1) + 0.156 * (form.splits > 2)
    quantize = 1.74 + 0.417e-6 * m * groups * BLOCK_K
    crowded = 2 * clusters * form.cluster > sms  # with half the SMs free, a kernel starts beside the last
    start = 0.775 * crowded + 0.574 * (form.consumers > 1)
    dram = n * groups * BLOCK_K / _DRAM_BYTES * (1.443 if weight_reads > 1 else 1)
    return quantize + start + epilogue + _slowest(4, dram, waves * loop + (waves - 1) * (epilogue + 0.837))
