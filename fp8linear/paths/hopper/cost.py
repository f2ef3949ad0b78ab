"""How long a form takes, in microseconds, from its traffic and its arithmetic.

The rates were fitted to timings of all forms on an H100. They only rank forms, so another card's need not match.
"""

from math import gcd

from ...schemes import GROUP, ceil_div
from .forms import Decode, Form, Prefill

_DRAM_BYTES = 3.15e6  # a microsecond


def microseconds(form: Form, m: int, n: int, groups: int, sms: int) -> float:
    if form.cluster > 2:
        sms = sms * 10 // 11  # a cluster lies within one GPC, and large ones leave some of each GPC's SMs over
    return _decode(form, m, n, groups, sms) if isinstance(form, Decode) else _prefill(form, m, n, groups, sms)


def _slowest(sharpness: int, *times: float) -> float:
    """A maximum with a rounded corner: limits that are close to each other also get in each other's way."""
    return sum(time**sharpness for time in times) ** (1 / sharpness)


def _decode(form: Decode, m: int, n: int, groups: int, sms: int) -> float:
    blocks = form.clusters(m, n) * form.cluster
    waves, crowd = ceil_div(blocks, sms * form.blocks_an_sm), ceil_div(blocks, sms)
    latency = 0.143 * waves  # of one group in one block
    throughput = (0.094 * form.slabs + 0.005 * form.tokens) * crowd  # of the blocks that share an SM
    loop = ceil_div(groups, form.splits) * _slowest(3, latency, throughput)
    start = 0.69 + 1.8 * (waves - 1) + 0.5 * blocks / sms
    epilogue = 0.32 * (form.splits > 1) + 0.026 * form.tokens * form.slabs
    reads = 1 + 0.56 * (ceil_div(m, form.tokens) - 1) + 0.1 * (form.splits > 2)  # further tiles of tokens hit L2
    return _slowest(4, reads * n * groups * GROUP / _DRAM_BYTES, start + loop + epilogue)


def _prefill(form: Prefill, m: int, n: int, groups: int, sms: int) -> float:
    rows, columns = form.tile
    area = rows * columns / (64 * 128)
    clusters = form.clusters(m, n)
    waves = ceil_div(clusters, max(1, sms // form.cluster))
    busy = clusters * form.cluster / waves / sms

    latency = 0.185 * form.passes
    scale_runs = columns // gcd(columns, GROUP)  # each costs two more multiplications a group
    tensor_cores = 0.169 * area * (1 + 0.02 * max(0, scale_runs - 3))
    into_sm = (0.138 * rows + 0.166 * columns) / 128
    from_l2 = (0.071 * rows + 0.364 * columns / form.sharers) / 128 * busy  # reads of the same tokens merge
    loop = ceil_div(groups, form.splits) * _slowest(8, latency, tensor_cores, into_sm, from_l2)

    epilogue = 0.29 * area + (0.67 + 0.29 * area) * (form.splits > 1) + 0.59 * (form.splits > 2)
    quantize = 2.7 + 1.04e-6 * m * groups * GROUP
    dram = max(0, n * groups * GROUP - 1.7e6) / _DRAM_BYTES  # the rest arrives while the tokens are quantized
    dram *= 1.036 if form.sharers == 1 and m > 64 else 1
    return quantize + epilogue + _slowest(4, dram, waves * loop + (waves - 1) * (epilogue + 1.03))
