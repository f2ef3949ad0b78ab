"""A card's tensor and memory rates, for the cost models.

Cards of one architecture differ: an H20 has a quarter of an H100's tensor rate for each SM, and GeForce cards sum FP8
and BF16 at half rate. The driver gives the memory's rate. The tensor cores' is counted once, in clocks, and cached.
Both are rounded to coarse steps around the architecture's usual figure, so like cards get equal rates and equal plans.
"""

import ctypes
import hashlib
import json
import logging
from concurrent.futures import ThreadPoolExecutor
from math import log2
from typing import NamedTuple

import torch

from ..errors import Error
from . import compiler, driver
from .cache import cache_folder, read_entry, write_entry
from .compiler import Source
from .device import identify
from .targets import Version, portable_target

_THREADS, _CHAINS, _STEPS = 512, 8, 64
_MMAS = _THREADS // 32 * _CHAINS * _STEPS // 4  # of one burst, on each of an SM's four tensor cores
_THROTTLED = 1.5  # times the usual clocks; a card that is held back is so by a factor of two or more

_log = logging.getLogger("fp8linear")
_known: dict[int, "Rates"] = {}


class Rates(NamedTuple):
    """The clocks are those for which one `mma.sync` (m16n8k32, or m16n8k16) occupies one of an SM's tensor cores."""

    int8_clocks: int
    bf16_clocks: int
    fp8_clocks: int  # without block scales; of no use on a chip that lacks the instruction or emulates it
    dram_bytes: float  # a clock, for each SM
    dram_gbps: int | None = None  # the whole card's peak, if the driver knows it

    @classmethod
    def usual(cls, capability: Version) -> "Rates":
        """Those of an architecture's fastest cards."""
        if tuple(capability) in ((8, 0), (8, 7)):
            return cls(8, 8, 8, 11)
        if capability[0] in (9, 10, 11):
            clocks = 6 if capability[0] == 9 else 8
            return cls(clocks, clocks, clocks, 13)
        return cls(16, 16, 16, 6 if tuple(capability) == (8, 6) else 3)

    def with_clocks(self, counted: list[float]) -> "Rates":
        """Each count leaves the usual figure alone, or replaces it with a power of two."""
        int8, bf16, fp8 = (
            usual if clocks < _THROTTLED * usual else 2 ** round(log2(clocks))
            for usual, clocks in zip((self.int8_clocks, self.bf16_clocks, self.fp8_clocks), counted, strict=True)
        )
        return self._replace(int8_clocks=int8, bf16_clocks=bf16, fp8_clocks=fp8)

    def with_memory(self, gbps: float, sms: int, ghz: float) -> "Rates":
        dram_bytes = self.dram_bytes * coarse_ratio(gbps / sms / ghz, self.dram_bytes)
        return self._replace(dram_bytes=dram_bytes, dram_gbps=round(gbps))


def coarse_ratio(value: float, usual: float) -> float:
    """In steps of a fourth root of two, so that all within 9% of `usual` give exactly 1."""
    return 2 ** (round(4 * log2(value / usual)) / 4)


def of(index: int) -> Rates:
    """The rates of GPU `index`. The first call on a model of card runs a kernel for about a millisecond."""
    if index in _known:
        return _known[index]
    rates = _with_reported_memory(Rates.usual(torch.cuda.get_device_capability(index)), index)
    facts = repr((identify(torch.device("cuda", index)), compiler.files_digest()))
    entry = cache_folder() / "rates" / f"clocks-{hashlib.sha256(facts.encode()).hexdigest()[:32]}.bin"
    if (stored := read_entry(entry)) is None:
        if torch.cuda.is_current_stream_capturing():  # which forbids waiting for a kernel
            return rates
        try:
            with ThreadPoolExecutor(1) as pool:  # leaves behind the caller's stream and tracers
                stored = json.dumps(pool.submit(count_clocks, index).result()).encode()
        except Error as error:
            _log.info("fp8linear: planning with this architecture's usual tensor rate, because %s", error)
            return _known.setdefault(index, rates)
        write_entry(entry, stored)
    return _known.setdefault(index, rates.with_clocks(json.loads(stored)))


def _with_reported_memory(rates: Rates, index: int) -> Rates:
    names = "MEMORY_CLOCK_RATE", "GLOBAL_MEMORY_BUS_WIDTH", "CLOCK_RATE", "MULTIPROCESSOR_COUNT", "INTEGRATED"
    memory_khz, bits, khz, sms, integrated = (driver.attribute(index, name) for name in names)
    if integrated or not (memory_khz and bits and khz):  # for memory shared with a CPU, the figures follow no one rule
        return rates
    return rates.with_memory(2 * memory_khz * bits / 8e6, sms, khz / 1e6)


class ProbeArguments(ctypes.Structure):
    _fields_ = [("clocks", ctypes.c_void_p), ("zero", ctypes.c_uint32)]


def probe_source(target: str) -> Source:
    return Source.of("probe_mma", target, {"THREADS": _THREADS, "CHAINS": _CHAINS, "STEPS": _STEPS})


def count_clocks(index: int) -> list[float]:
    """Of one `mma.sync` in INT8, BF16 and FP8, unrounded."""
    target = portable_target(torch.cuda.get_device_capability(index), compiler.version() or (0, 0))
    (kernel,) = driver.load([probe_source(target)], index)
    bursts = torch.zeros(3, dtype=torch.int32, device=torch.device("cuda", index))
    shared = driver.attribute(index, "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")
    driver.Launch(kernel, (1, 1), _THREADS, shared, dependent=False)(ProbeArguments(bursts.data_ptr(), 0))
    int8, bf16, fp8 = bursts.tolist()
    return [clocks / _MMAS for clocks in (int8, bf16, fp8 or int8)]
