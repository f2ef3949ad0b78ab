"""The method: whole layers, replayed in a CUDA graph, with weights that come from DRAM."""

import statistics
import time
from collections.abc import Callable, Sequence

import torch

from ..errors import Error
from ..kernels.family import MOST_TOKENS_TO_PREFETCH
from ..version import __version__

Call = Callable[[torch.Tensor], object]

_FEWEST_COPIES, _MOST_COPIES = 8, 1024
_PREFETCHES = 48  # that many overflow L2 four times
_SHARES_OF_MEMORY = 24  # a large weight's copies stop at one, so that those of all contenders take a third of the card
_FEWEST_SAMPLES, _MOST_SAMPLES = 3, 9
_ENOUGH_MS = 6  # of timed work; long replays vary little, and would take most of a run
# An H100 lowers its clock by up to a fifth after some tens of milliseconds at full load. Without rests, a contender's
# time would depend on what ran before it.
_REST_OVER_WORK = 3
_CLEARED_BYTES = 1e11  # a second, at the least: the driver zeroes freed memory in the background, which occupies DRAM


def check_gpu() -> None:
    if not torch.cuda.is_available():
        raise Error("timing kernels needs a CUDA GPU, and PyTorch sees none; run this on a machine that has one")


def versions() -> dict[str, str]:
    return {"fp8linear": __version__, "torch": str(torch.__version__), "cuda": str(torch.version.cuda)}


def cold_bytes() -> int:
    """Enough to overflow L2 four times."""
    return 4 * torch.cuda.get_device_properties().L2_cache_size


def copies_needed(weight_bytes: int, tokens: int = 1) -> int:
    """Of a weight, to keep it cold. Tiny layers stop short of that, and are partly warm.

    What our kernels prefetch stays in L2, since the rest of a weight passes through with the evict-first policy. So the
    prefetched parts alone must overflow L2, as they do in a model, or they would never come from DRAM.
    """
    room = torch.cuda.get_device_properties().total_memory // _SHARES_OF_MEMORY
    prefetching = min(_PREFETCHES, room // weight_bytes) if tokens <= MOST_TOKENS_TO_PREFETCH else 0
    return min(_MOST_COPIES, max(_FEWEST_COPIES, prefetching, cold_bytes() // weight_bytes))


def microseconds(layers: Sequence[Call], x: torch.Tensor) -> float:
    """The median time of one layer, when all of them run in a row on a card that is under its power limit."""
    layers[0](x)
    graph, reserved = torch.cuda.CUDAGraph(), torch.cuda.memory_reserved()
    with torch.cuda.graph(graph):  # this frees what the allocator has cached, such as the last shape's weights
        for layer in layers:
            layer(x)
    time.sleep(max(0, reserved - torch.cuda.memory_reserved()) / _CLEARED_BYTES)
    samples: list[float] = []
    while len(samples) < (_MOST_SAMPLES if sum(samples) < _ENOUGH_MS else _FEWEST_SAMPLES):
        before, after = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        graph.replay()  # the timed replay is queued behind this one, so its launch costs nothing
        before.record()
        graph.replay()
        after.record()
        after.synchronize()
        samples.append(before.elapsed_time(after))
        time.sleep(_REST_OVER_WORK * 2e-3 * samples[-1])
    return 1e3 * statistics.median(samples) / len(layers)


def ceilings() -> tuple[float, float]:
    """This card's roofline: GB/s of a large copy, and TFLOPS of cuBLAS's fastest 8-bit GEMM at 8192³."""
    side, source = 8192, torch.ones(2**28, dtype=torch.uint8, device="cuda")
    gbps = 2 * len(source) / microseconds([torch.empty_like(source).copy_] * 4, source) / 1e3
    values = torch.randn(side, side, device="cuda") * 32
    if torch.cuda.get_device_capability() >= (8, 9):
        one, codes = values.new_ones(()), values.to(torch.float8_e4m3fn)

        def multiply(a: torch.Tensor) -> torch.Tensor:
            return torch._scaled_mm(a, a.T, one, one, out_dtype=torch.bfloat16, use_fast_accum=True)
    else:
        codes = values.to(torch.int8)

        def multiply(a: torch.Tensor) -> torch.Tensor:
            return torch._int_mm(a, a.T)

    return gbps, 2 * side**3 / microseconds([multiply] * 2, codes) / 1e6
