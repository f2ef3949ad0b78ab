"""Processes that start side by side, which is slow and needs only cores, and then have the GPU one at a time."""

import multiprocessing
import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from fp8linear.bench.engines import process_group

Name = TypeVar("Name")

_READY, _DONE = "ready", "done"


class Job(NamedTuple):
    start: Callable[[], Iterator[Any]]  # gets ready, and returns a generator that measures
    log: Path


def in_turn(
    jobs: Mapping[Name, Job], failed: list[Name], start_seconds: float, result_seconds: float
) -> Iterator[tuple[Name, Any]]:
    """Each result as it comes. A job that fails or runs out of time is reported and added to `failed`."""
    with ExitStack() as stack:
        children = {}
        for name, job in jobs.items():
            children[name] = _Child(str(name), job)
            stack.callback(children[name].stop)
        deadline = time.monotonic() + start_seconds
        ready = [name for name, child in children.items() if child.receive(deadline) == _READY]
        failed += [name for name in jobs if name not in ready]
        for name in ready:
            with suppress(ConnectionError):
                children[name].pipe.send(None)
            while (result := children[name].receive(time.monotonic() + result_seconds)) not in (None, _DONE):
                yield name, result
            failed += [name] * (result is None)


def _work(job: Job, group: int, parent: Connection) -> None:
    os.setpgid(0, group)
    with job.log.open("w") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    results = job.start()
    parent.send(_READY)
    parent.recv()
    for result in results:
        parent.send(result)
    parent.send(_DONE)
    parent.recv()  # shutting down would disturb the next job


class _Child:
    """The parent's end of `_work`."""

    def __init__(self, name: str, job: Job) -> None:
        context = multiprocessing.get_context("spawn")
        self.name, self.log = name, job.log
        self.pipe, theirs = context.Pipe()
        self.cleanup = ExitStack()
        group = self.cleanup.enter_context(process_group())
        self.process = context.Process(target=_work, args=(job, group, theirs))
        self.process.start()
        theirs.close()

    def receive(self, deadline: float) -> Any:
        while not self.pipe.poll(0.2) and self.process.is_alive() and time.monotonic() < deadline:
            pass
        with suppress(EOFError, ConnectionError):
            if self.pipe.poll():
                return self.pipe.recv()
        what = "ran out of time" if time.monotonic() >= deadline else "failed"
        self.stop()
        lines = self.log.read_text(errors="replace").splitlines() if self.log.exists() else []
        print(f"{self.name} {what}. {self.log} ends with:", *lines[-12:], sep="\n", file=sys.stderr, flush=True)
        return None

    def stop(self) -> None:
        """End the process, and those that it started."""
        self.process.kill()  # which may not have joined its group yet
        self.process.join()
        self.cleanup.close()
