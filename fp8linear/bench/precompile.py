"""Fills the caches of the rivals that compile a kernel for each shape, in child processes that run side by side."""

import hashlib
import json
import os
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache, partial
from importlib import metadata
from itertools import groupby
from math import prod
from pathlib import Path

import torch

from ..cuda.cache import cache_folder, read_entry, write_entry
from .shapes import FLASHINFER_TOKENS, ExpertsShape, Shape

RIVALS = ("deepgemm", "flashinfer", "triton", "humming")

Job = tuple[Sequence[int], int]
"""A layer's sizes, which are two for a linear layer and four for experts; and a number of tokens."""

_MOST_CHILDREN = 16
_CONTEXT_BYTES, _BYTES_PER_WEIGHT = 2**31, 5  # of the GPU's memory, for one child


def in_parallel(
    shapes: Sequence[Shape] | Sequence[ExpertsShape], tokens: Sequence[int], names: Sequence[str] = RIVALS
) -> None:
    """A child that fails loses only time: the benchmark compiles what is missing, and reports any refusal."""
    jobs = [job for shape in shapes for m in tokens if read_entry(_mark(job := (shape[:-1], m), names)) is None]
    room = torch.cuda.mem_get_info()[0] // max((_child_bytes(sizes) for sizes, _ in jobs), default=1)
    count = min(len(jobs), len(os.sched_getaffinity(0)), _MOST_CHILDREN, room)

    def run_child(place: int) -> None:
        own = jobs[place * len(jobs) // count : (place + 1) * len(jobs) // count]
        command = [sys.executable, "-m", __name__, *names, json.dumps(own)]
        with suppress(OSError, subprocess.CalledProcessError):
            subprocess.run(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, check=True)
            for job in own:
                write_entry(_mark(job, names), b"")

    if count > 1:
        with ThreadPoolExecutor(count) as pool:
            list(pool.map(run_child, range(count)))


def _mark(job: Job, names: Sequence[str]) -> Path:
    """Says that the job was done, so that a second run starts no children."""
    vllm = [each.version for each in metadata.distributions(name="vllm")]
    facts = job, tuple(names), torch.cuda.get_device_name(), str(torch.__version__), vllm
    return cache_folder() / "rivals" / f"compiled-{hashlib.sha256(repr(facts).encode()).hexdigest()[:32]}.bin"


def _child_bytes(sizes: Sequence[int]) -> int:
    weights = prod(sizes) if len(sizes) == 2 else 3 * sizes[0] * sizes[2] * sizes[3]
    return _CONTEXT_BYTES + _BYTES_PER_WEIGHT * weights


@torch.no_grad()
def compile_for(jobs: Sequence[Job], names: Sequence[str] = RIVALS, device: str = "cuda") -> None:
    for sizes, group in groupby(jobs, lambda job: job[0]):
        (_call_linear if len(sizes) == 2 else _call_experts)(sizes, [m for _, m in group], names, device)


def _call_linear(sizes: Sequence[int], tokens: Sequence[int], names: Sequence[str], device: str) -> None:
    from ..integrations.vllm import rivals

    weight = torch.ones(*sizes, dtype=torch.bfloat16, device=device)
    with rivals.builders() as builders:
        for name in names:
            build = cache(partial(builders[name], weight))
            for m in (m for m in tokens if name != "flashinfer" or m < FLASHINFER_TOKENS):
                with suppress(Exception):  # each rival turns shapes and cards down in its own way
                    build()(weight.new_ones((m, sizes[1])))


def _call_experts(sizes: Sequence[int], tokens: Sequence[int], names: Sequence[str], device: str) -> None:
    from ..integrations.vllm import expert_rivals

    count, top_k, hidden, inner = sizes
    up = torch.ones(count, 2 * inner, hidden, dtype=torch.bfloat16, device=device)
    down = up.new_ones((count, hidden, inner))
    with expert_rivals.builders(device) as builders:
        for name in names:
            with suppress(Exception):
                layer = builders[name](up, down, top_k)
                for m in tokens:
                    shares, ids = torch.rand(m, count, device=device).topk(top_k)
                    layer(up.new_ones((m, hidden)), ids.int(), shares)


if __name__ == "__main__":
    compile_for(json.loads(sys.argv[-1]), sys.argv[1:-1])
