"""Writing a plan's shards on a pool of threads, and reusing those that an earlier run finished.

Each thread reads, converts and writes a piece at a time, so the three overlap. PyTorch and the system calls release
the interpreter's lock. The calling thread takes the results in order, reports progress and syncs what is written.
"""

import hashlib
import json
import math
import os
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import BinaryIO

import torch

from ...errors import Error
from ...version import __version__
from ..folder.shards import ShardWriter, total_size
from ..folder.staging import Staging
from .plan import ConversionPlan, Step, output_specs
from .transcode import Outcome, Transcoder

Errors = dict[str, float]
"""Each quantized tensor's relative error, and NaN for each copied tensor that holds one."""

_MOST_WORKERS = {"cpu": 32, "cuda": 4}  # a container can see many more cores than it may use; a GPU needs only feeding
_TASKS_AHEAD = 2048  # enough work for the threads while a shard is synced
_SHARDS_OPEN = 16
_SYNC_BYTES = 2**28  # of the source


def choose_workers(workers: int | None, device: torch.device) -> int:
    if workers is None:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        return min(cores or 1, _MOST_WORKERS[device.type])
    if not isinstance(workers, int) or workers < 1:
        raise Error(f"the number of workers is {workers!r}; pass 1 or more, or leave it out to use every core")
    return workers


class Writing:
    def __init__(
        self, plan: ConversionPlan, transcoder: Transcoder, progress: Callable[[int, int], None] | None
    ) -> None:
        self._plan, self._transcoder, self._progress = plan, transcoder, progress
        self._total, self._done = total_size(step.source for step in plan.steps), 0
        self._norms: dict[str, tuple[float, float]] = {}
        self.errors: Errors = {}
        self.resumed = self._finished = self._synced = 0
        # A step holds the state of its source files, so a fingerprint changes with all that the shard depends on.
        self.fingerprints = {
            shard: hashlib.sha256(repr((__version__, transcoder.search, steps)).encode()).hexdigest()
            for shard, steps in plan.shards.items()
        }

    def run(self, staging: Staging) -> None:
        unwritten = self._resume(staging)
        staging.check_room(sum(total_size(output_specs(steps).values()) for steps in unwritten.values()))
        pending: deque[Callable[[], None]] = deque()
        with ExitStack() as opened, _pool(self._transcoder.workers) as pool:
            for number, (shard, steps) in enumerate(unwritten.items()):
                while number - self._finished >= _SHARDS_OPEN:
                    pending.popleft()()
                file = opened.enter_context((staging.new / shard).open("wb"))
                writer = ShardWriter(file, output_specs(steps))
                for step in steps:
                    for task in self._transcoder.tasks(step, writer):
                        pending.append(partial(self._collect, step, file, pool.submit(task)))
                        while len(pending) > _TASKS_AHEAD:
                            pending.popleft()()
                pending.append(partial(self._finish, staging, shard, writer, file))
            while pending:
                pending.popleft()()

    def _resume(self, staging: Staging) -> dict[str, list[Step]]:
        """Take over the shards that are finished, and return the others."""
        unwritten = {}
        for shard, steps in self._plan.shards.items():
            if (errors := self._read_receipt(staging, shard)) is None:
                unwritten[shard] = steps
            else:
                self.errors |= errors
                self.resumed += 1
                self._advance(total_size(step.source for step in steps))
        staging.keep_only(self._plan.shards.keys() - unwritten)
        return unwritten

    def _read_receipt(self, staging: Staging, shard: str) -> Errors | None:
        try:
            receipt = json.loads((staging.receipts / shard).read_bytes())
            expected = self.fingerprints[shard], (staging.new / shard).stat().st_size
            return receipt["errors"] if (receipt["fingerprint"], receipt["size"]) == expected else None
        except (OSError, ValueError, KeyError, TypeError):  # absent, or cut short
            return None

    def _collect(self, step: Step, file: BinaryIO, future: Future[Outcome]) -> None:
        outcome = future.result()
        if step.scheme or math.isnan(outcome.error):
            error, norm = self._norms.get(step.source.name, (0.0, 0.0))
            self._norms[step.source.name] = math.hypot(error, outcome.error), math.hypot(norm, outcome.norm)
        self._advance(outcome.source_bytes)
        if self._done - self._synced >= _SYNC_BYTES:  # so that the disk works while the threads do, and not after them
            os.fsync(file.fileno())
            self._synced = self._done

    def _finish(self, staging: Staging, shard: str, writer: ShardWriter, file: BinaryIO) -> None:
        writer.finish()
        file.close()
        errors = {name: error / (norm or 1.0) for name, (error, norm) in self._norms.items()}
        self._norms.clear()
        size = (staging.new / shard).stat().st_size
        receipt = {"fingerprint": self.fingerprints[shard], "size": size, "errors": errors}
        (staging.receipts / shard).write_text(json.dumps(receipt))
        self._finished += 1
        self.errors |= errors

    def _advance(self, count: int) -> None:
        self._done += count
        if self._progress is not None:
            self._progress(self._done, self._total)


@contextmanager
def _pool(workers: int) -> Iterator[ThreadPoolExecutor]:
    """Threads that each compute on one core, since PyTorch's own threads would multiply with ours."""
    # glibc hands free memory back to the kernel once it exceeds twice the largest block yet freed, up to 64 MiB. This
    # raises that limit, so that threads reuse their temporaries and do not queue for page faults after every strip.
    torch.empty(2**25 - 2**16, dtype=torch.uint8, device="cpu")
    threads = torch.get_num_threads()
    pool = ThreadPoolExecutor(workers, "fp8linear-convert", torch.set_num_threads, (1,))
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(threads)
