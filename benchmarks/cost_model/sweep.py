"""Times every config of the kernels that this GPU runs: python -m benchmarks.cost_model.sweep timings.jsonl"""

import argparse
import json
import math
import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch

from fp8linear.bench import timing
from fp8linear.cuda import compiler
from fp8linear.paths import PATHS
from fp8linear.quant.schemes import SCHEMES

from .layers import Layers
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


def time_problem(layers: Layers, problem: Problem, timer: Callable[..., float], within: float) -> list[float]:
    """Microseconds for each config, and 0 for one that was left out."""
    _, n, k, m = problem
    copies = min(timing.copies_needed(n * k), max(2, int(_MOST_OPERATIONS / (2 * m * n * k))))
    calls = layers.calls(n, k, m, copies)
    predicted = [layers.predicted(config, n, k, m) for config in layers.configs]
    wanted = [math.isfinite(cost) and cost <= within * min(predicted) for cost in predicted]
    return [float(f"{timer(calls(c)):.4g}") if want else 0 for c, want in zip(layers.configs, wanted, strict=True)]


def sweep(layers: dict[str, Layers], timer: Callable[..., float], file: Path, seconds: float, within: float) -> None:
    """Times the kinds that are compiled while the others compile. Writes what it has, however it ends."""
    deadline, pending = time.monotonic() + seconds, problems(list(layers))
    rows: list[list[Any]] = []
    pool = ThreadPoolExecutor(max(1, len(os.sched_getaffinity(0)) - 1))
    sources = {kind: each.sources() for kind, each in layers.items()}
    distinct = dict.fromkeys(source for each in sources.values() for source in each)
    builds = {source: pool.submit(compiler.build, source) for source in distinct}
    try:
        while pending and time.monotonic() < deadline:
            ready = {kind for kind in layers if all(builds[source].done() for source in sources[kind])}
            problem = next((problem for problem in pending if problem.kind in ready), None)
            if problem is None:
                time.sleep(0.05)
                continue
            pending.remove(problem)
            rows.append([*problem, time_problem(layers[problem.kind], problem, timer, within)])
    finally:
        header = {
            "device": torch.cuda.get_device_name(),
            "versions": timing.versions(),
            "within": within if math.isfinite(within) else None,
            "kinds": {kind: each.description() for kind, each in layers.items()},
        }
        file.write_text("".join(json.dumps(line, separators=(",", ":")) + "\n" for line in (header, *sorted(rows))))
        points = sum(bool(value) for row in rows for value in row[-1])
        print(f"{file}: {points} timings of {len(rows)} problems; {len(pending)} problems were not reached", flush=True)
        pool.shutdown(cancel_futures=True)


def sweep_this_gpu(file: Path, seconds: float, within: float) -> None:
    timing.check_gpu()
    device, gpu = torch.device("cuda", torch.cuda.current_device()), torch.cuda.get_device_capability()
    layers = {
        name: Layers(kind, device)
        for name, kind in KINDS.items()
        if not PATHS[kind.path].refusal(SCHEMES[kind.scheme], gpu, compiler.version())
    }
    sweep(layers, Timer(), file, seconds, within)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="where to write the timings")
    parser.add_argument("--seconds", type=float, default=math.inf, help="stop after this long, compilation included")
    parser.add_argument(
        "--within", type=float, default=math.inf, help="leave out configs predicted to be this many times the best"
    )
    sweep_this_gpu(**vars(parser.parse_args()))


if __name__ == "__main__":
    main()
