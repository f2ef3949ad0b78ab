"""The time that the GPU works, and on which kernels, by PyTorch's profiler."""

import re
from collections import Counter
from collections.abc import Iterable
from heapq import heappop, heappush
from typing import NamedTuple

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

_NAME_LENGTH = 100


class Kernel(NamedTuple):
    name: str
    launches: float
    microseconds: float


class Trace:
    """Records from now until `stop`."""

    def __init__(self) -> None:
        torch.cuda.synchronize()
        self._profile = profile(activities=[ProfilerActivity.CUDA])
        self._profile.start()

    def stop(self) -> list[Kernel]:
        torch.cuda.synchronize()
        self._profile.stop()
        # The raw events, since building `events()` takes seconds for an engine's steps.
        events = self._profile.profiler.kineto_results.events()  # type: ignore[union-attr]
        on_gpu = (each for each in events if each.device_type() == DeviceType.CUDA)
        return by_kernel((each.name(), each.start_ns(), each.start_ns() + each.duration_ns()) for each in on_gpu)


def by_kernel(spans: Iterable[tuple[str, int, int]]) -> list[Kernel]:
    """From each launch's name, start and end in nanoseconds; the longest first.

    Kernels overlap. Each moment counts once, for the one that ends first among those that run.
    """
    launches, nanoseconds = Counter[str](), Counter[str]()
    named = ((re.sub("void |at::native::", "", name)[:_NAME_LENGTH], start, end) for name, start, end in spans)
    waiting, running, now = sorted(named, key=lambda span: -span[1]), list[tuple[int, str]](), 0
    while waiting or running:
        if waiting and (not running or waiting[-1][1] < running[0][0]):
            name, start, end = waiting.pop()
            if running:
                nanoseconds[running[0][1]] += start - now
            launches[name], now = launches[name] + 1, start
            heappush(running, (end, name))
        else:
            end, name = heappop(running)
            nanoseconds[name], now = nanoseconds[name] + end - now, end
    return [Kernel(name, launches[name], time / 1e3) for name, time in nanoseconds.most_common()]


def print_kernels(title: str, kernels: Iterable[Kernel], most: int = 16) -> None:
    kernels = list(kernels)
    total = sum(kernel.microseconds for kernel in kernels)
    print(f"  {title}: {total:,.1f} µs on the GPU, in {sum(kernel.launches for kernel in kernels):.0f} launches")
    for name, launches, microseconds in kernels[:most]:
        print(f"  {microseconds:11,.1f} µs {microseconds / total:4.0%} {launches:5.0f} × {name}")
