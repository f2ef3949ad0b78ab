"""Times the configs of every kernel that this GPU runs."""

import math
import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import chain, pairwise
from pathlib import Path

import torch

from fp8linear.bench import timing
from fp8linear.cuda import compiler
from fp8linear.errors import Error
from fp8linear.paths import PATHS
from fp8linear.quant.schemes import SCHEMES

from . import timings
from .layers import Layers
from .models import MODELS
from .problems import KINDS, Problem, problems

_SAMPLES = 3
_REST_OVER_WORK = 2  # keeps the card under its power limit, so that its clock is steady
_MOST_OPERATIONS = 3e11  # in one graph; a GEMM this large is compute-bound, and needs no more than two weights


class Timer:
    """The method of `fp8linear bench`, with fewer replays: a CUDA graph of layers whose weights overflow L2."""

    def __init__(self) -> None:
        self._stream, self._rested_at = torch.cuda.Stream(), 0.0
        self._events = [torch.cuda.Event(enable_timing=True) for _ in range(_SAMPLES + 1)]
        self._pool = torch.cuda.graph_pool_handle()
        self._graph: torch.cuda.CUDAGraph | None = None  # the pool lives only as long as a graph uses it

    def __call__(self, calls: Sequence[Callable[[], None]]) -> float:
        """Microseconds for one call, in the fastest replay."""
        calls[0]()  # loads the kernel
        torch.cuda.synchronize()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(self._stream):  # torch.cuda.graph would empty the allocator's cache every time
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                for call in calls:
                    call()
            finally:
                graph.capture_end()
        self._graph = graph
        time.sleep(max(0.0, self._rested_at - time.monotonic()))
        for event in self._events:  # the first replay is not timed, and hides the launch of the next
            graph.replay()
            event.record()
        self._events[-1].synchronize()
        milliseconds = min(before.elapsed_time(after) for before, after in pairwise(self._events))
        self._rested_at = time.monotonic() + _REST_OVER_WORK * len(self._events) * 1e-3 * milliseconds
        return 1e3 * milliseconds / len(calls)


def time_problem(layers: Layers, problem: Problem, timer: Callable[..., float], within: float) -> timings.Timed:
    """Leaves out configs that the shipped constants put at more than `within` times the best."""
    (_, n, k, m), model = problem, layers.model
    copies = min(timing.copies_needed(n * k, m), max(2, int(_MOST_OPERATIONS / (2 * m * n * k))))
    calls = layers.calls(n, k, m, copies)
    estimates = {config: model.estimate(config, problem, model.cost.SHIPPED) for config in model.configs}
    limit = within * min(estimates.values())
    wanted = [config for config, estimate in estimates.items() if math.isfinite(estimate) and estimate <= limit]
    return timings.Timed(problem, model, {config: float(f"{timer(calls(config)):.4g}") for config in wanted})


def sweep(layers: dict[str, Layers], timer: Callable[..., float], file: Path, seconds: float, within: float) -> None:
    """Times the kinds that are compiled while the others compile. Writes what it has, however it ends."""
    deadline, pending = time.monotonic() + seconds, problems(list(layers))
    about = {
        "device": torch.cuda.get_device_properties(None).name,
        "versions": timing.versions(),
        "within": within if math.isfinite(within) else None,
    }
    pool = ThreadPoolExecutor(max(1, len(os.sched_getaffinity(0)) - 1))
    build = cache(lambda source: pool.submit(compiler.build, source))  # kinds share some kernels
    builds = {kind: [build(source) for source in each.sources()] for kind, each in layers.items()}
    rows = []
    try:
        while pending and time.monotonic() < deadline:
            done = {kind for kind in layers if all(future.done() for future in builds[kind])}
            ready = {kind for kind in done if not any(future.exception() for future in builds[kind])}
            problem = next((problem for problem in pending if problem.kind in ready), None)
            if problem is None:
                if len(done) == len(layers):
                    break
                time.sleep(0.05)
                continue
            pending.remove(problem)
            rows.append(time_problem(layers[problem.kind], problem, timer, within))
    finally:
        timings.write(file, about, {kind: each.model for kind, each in layers.items()}, rows)
        count = sum(len(row.times) for row in rows)
        print(f"{file}: {count} timings of {len(rows)} problems; {len(pending)} problems were not reached", flush=True)
        pool.shutdown(cancel_futures=True)
    for future in chain(*builds.values()):
        if not future.cancelled():
            future.result()  # a kind that failed to compile was passed over, so that the others were still timed


def sweep_this_gpu(file: Path, seconds: float, within: float, model: str | None = None) -> None:
    if model not in (None, *MODELS):
        raise Error(f"there is no cost model {model!r}; choose one of {', '.join(MODELS)}")
    timing.check_gpu()
    file.touch()  # fail now if it cannot be written
    device, gpu = torch.device("cuda", torch.cuda.current_device()), torch.cuda.get_device_capability()
    refusals = {name: PATHS[k.path].refusal(SCHEMES[k.scheme], gpu, compiler.version()) for name, k in KINDS.items()}
    if all(refusals.values()):
        raise Error(f"this GPU runs none of the kernels that have a cost model: {refusals['weight-only fp8']}")
    names = [name for name, refusal in refusals.items() if not refusal and model in (None, KINDS[name].model)]
    names = [name for name in names if gpu == (9, 0) or not KINDS[name].wgmma]
    layers = {name: Layers(KINDS[name], device) for name in names}
    sweep(layers, Timer(), file, seconds, within)
