"""What every measurement of a live engine needs: processes that cannot be left behind, and timed batches."""

import os
import random
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import NamedTuple

LOCAL_ONLY = {
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}
"""The environment in which an engine's processes talk on loopback and report to nobody."""

REPEATS = 3
_DYING_SECONDS = 10  # bounded, because the dead stay in their group where nothing reaps orphans

Generate = Callable[[list[list[int]], int], object]
"""Continues prompts, sent together, by this many tokens each."""


class Batch(NamedTuple):
    requests: int
    prompt_tokens: int
    new_tokens: int


BATCHES = {
    "decode_1": Batch(1, 8, 96),
    "decode_16": Batch(16, 8, 96),
    "decode_64": Batch(64, 8, 96),
    "decode_256": Batch(256, 8, 64),
    "prefill": Batch(8, 2048, 1),
}


@contextmanager
def process_group() -> Iterator[int]:
    """A new group's id. Its processes are killed when the block ends, or when this process does, even by SIGKILL.

    Its leader waits on a pipe that only this process holds open. Ctrl-C does not reach the group.
    """
    leader = subprocess.Popen(["/bin/sh", "-c", "read line; kill -KILL 0"], stdin=subprocess.PIPE, process_group=0)
    try:
        yield leader.pid
    finally:
        leader.communicate()
        deadline = time.monotonic() + _DYING_SECONDS
        with suppress(ProcessLookupError):
            while time.monotonic() < deadline:  # the GPU's memory is free only once they are gone
                with suppress(ChildProcessError):
                    os.waitpid(-leader.pid, os.WNOHANG)
                os.killpg(leader.pid, 0)
                time.sleep(0.05)


def prompt_of(request: int, length: int, vocabulary: Sequence[int]) -> list[int]:
    return random.Random(request).choices(vocabulary, k=length)


def warm_up(generate: Generate, batch: Batch, vocabulary: Sequence[int]) -> None:
    """Stock vLLM compiles some kernels at their first use."""
    _seconds(generate, batch._replace(new_tokens=min(batch.new_tokens, 3)), vocabulary)


def tokens_a_second(generate: Generate, batch: Batch, vocabulary: Sequence[int]) -> float:
    """In the fastest of a few runs. New tokens count, or the prompts' if there is only one."""
    counted = batch.new_tokens if batch.new_tokens > 1 else batch.prompt_tokens
    return batch.requests * counted / min(_seconds(generate, batch, vocabulary) for _ in range(REPEATS))


def _seconds(generate: Generate, batch: Batch, vocabulary: Sequence[int]) -> float:
    prompts = [prompt_of(request, batch.prompt_tokens, vocabulary) for request in range(batch.requests)]
    started = time.perf_counter()
    generate(prompts, batch.new_tokens)
    return time.perf_counter() - started
