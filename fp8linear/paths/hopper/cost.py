"""How long a form takes, in microseconds, from its traffic and its arithmetic.

The rates were fitted to timings of all forms on an H100. They only rank forms, so another card's need not match.
"""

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
    latency = 0.147 * waves  # of one group in one block
    throughput = (0.088 * form.slabs + 0.0059 * form.tokens) * crowd  # of the blocks that share an SM
    ends = (
        0.61 + 0.39 * (form.splits > 1) + 0.0265 * form.tokens * form.slabs + 1.96 * (waves - 1) + 0.41 * blocks / sms
    )
    dram = n * groups * GROUP / _DRAM_BYTES * (1.14 if form.splits > 2 else 1)
    return _slowest(4, dram, ends + ceil_div(groups, form.splits) * _slowest(3, latency, throughput))


def _prefill(form: Prefill, m: int, n: int, groups: int, sms: int) -> float:
    rows, columns = form.tile
    area = rows * columns / (64 * 128)
    clusters = form.clusters(m, n)
    waves = ceil_div(clusters, max(1, sms // form.cluster))
    busy = clusters * form.cluster / waves / sms

    latency, tensor_cores = 0.209 * form.passes, 0.172 * area
    into_sm, from_l2 = 0.165 * (rows + columns) / 128, 0.233 * (rows + columns / form.sharers) / 128 * busy
    loop = ceil_div(groups, form.splits) * _slowest(8, latency, tensor_cores, into_sm, from_l2)
    epilogue = 0.54 * area + (0.785 + 0.537 * area) * (form.splits > 1)
    quantize = 2.46 + 0.674e-6 * m * groups * GROUP
    dram = max(0, n * groups * GROUP - 4e6) / _DRAM_BYTES  # the rest arrives while the tokens are quantized
    return quantize + epilogue + _slowest(4, dram, waves * loop + (waves - 1) * epilogue)
