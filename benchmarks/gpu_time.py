"""The time that the GPU works, and on which kernels, by PyTorch's profiler."""

from collections import Counter
from collections.abc import Iterable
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

    A kernel may start while the one before it runs. It is charged only from that one's end, so no time counts twice.
    """
    launches, nanoseconds, busy_until = Counter[str](), Counter[str](), 0
    for name, start, end in sorted(spans, key=lambda span: span[2]):
        name = name.replace("void ", "").replace("at::native::", "")[:_NAME_LENGTH]
        launches[name] += 1
        nanoseconds[name] += end - max(start, busy_until)
        busy_until = end
    return [Kernel(name, launches[name], time / 1e3) for name, time in nanoseconds.most_common()]


def print_kernels(title: str, kernels: Iterable[Kernel], most: int = 16) -> None:
    kernels = list(kernels)
    total = sum(kernel.microseconds for kernel in kernels)
    print(f"  {title}: {total:,.1f} µs on the GPU, in {sum(kernel.launches for kernel in kernels):.0f} launches")
    for name, launches, microseconds in kernels[:most]:
        print(f"  {microseconds:11,.1f} µs {microseconds / total:4.0%} {launches:5.0f} × {name}")
