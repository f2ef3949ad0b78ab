"""Starts every engine that the selected tests need, side by side, and collects its answers."""

import importlib.util
import os
import random
import re
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import pytest

import fp8linear as fl

from ...support.chips import need_path
from . import checkpoints
from .oracle import Answer, Oracle
from .scenarios import SCENARIOS, Scenario
from .server import Server

PROMPT_LENGTHS = (5, 37, 130, 200)


@dataclass
class Run:
    """One engine's life."""

    scenario: Scenario
    log: Path
    model: Path | None = None
    adapter: Path | None = None
    seconds_to_start: float = 0
    together: list[Answer] = field(default_factory=list)  # the prompts in one request
    alone: list[Answer] = field(default_factory=list)  # the second prompt by itself, twice
    without_adapter: list[Answer] = field(default_factory=list)
    before_reload: list[Answer] = field(default_factory=list)
    draft_tokens: tuple[float, float] = (0, 0)  # proposed and accepted
    kernels_at_start: set[str] = field(default_factory=set)
    kernels_at_end: set[str] = field(default_factory=set)

    @cached_property
    def oracle(self):
        return Oracle(self.model, adapter=self.adapter, path=fl.select_path("fp8-block", path=self.scenario.path).name)

    @property
    def tail(self):
        """The log's first error, which is usually the cause, and its end."""
        lines = self.log.read_text(errors="replace").splitlines() if self.log.exists() else []
        cause = [line for line in lines[:-25] if " ERROR " in line]
        cause = cause[: next((at for at, line in enumerate(cause) if re.search(r"\] \w+Error", line)), 24) + 1][-25:]
        return "\n".join([f"--- {self.log}", *(line[-240:] for line in (*cause, *lines[-25:]))])

    def prepare(self, scratch):
        self.model = self.scenario.build(scratch / "model")
        flags = dict(self.scenario.flags)
        if self.scenario.adapter:
            self.adapter = checkpoints.random_adapter(scratch / "adapter", self.model)
            flags["lora-modules"] = f"adapter={self.adapter}"
        if self.scenario.drafts_itself:
            flags["speculative-config"] = flags["speculative-config"] | {"model": str(self.model)}
        first = self.scenario.start_from(scratch / "first") if self.scenario.start_from else self.model
        seconds = float(os.environ.get("FP8LINEAR_TEST_TIMEOUT", 240))
        return Server(first, flags, self.scenario.environment, scratch, self.log, seconds)

    def ask(self, server):
        started, generator = time.monotonic(), random.Random(0)
        prompts = [[generator.randrange(256) for _ in range(length)] for length in PROMPT_LENGTHS]
        name = "adapter" if self.adapter else "model"
        try:
            server.start()
            server.wait_until_ready()
            self.seconds_to_start = time.monotonic() - started
            self.kernels_at_start = server.kernels()
            if self.scenario.start_from:
                self.before_reload = server.complete(prompts)
                server.reload(self.model)
            self.together = server.complete(prompts, name)
            self.alone = server.complete(prompts[1:2], name) + server.complete(prompts[1:2], name)
            if self.adapter:
                self.without_adapter = server.complete(prompts)
            if "speculative-config" in self.scenario.flags:
                self.draft_tokens = server.draft_tokens()
            self.kernels_at_end = server.kernels()
        finally:
            server.stop()


@pytest.fixture(scope="package", autouse=True)
def finished_run(request, tmp_path_factory):
    """A function from a scenario's name to its `Run`. One engine's failure fails only its own tests.

    The engines start before the first test of this package, so the tests of single layers run while they load.
    """
    if importlib.util.find_spec("vllm") is None:
        pytest.skip("needs vLLM")
    logs = Path(os.environ.get("FP8LINEAR_TEST_LOGS") or tmp_path_factory.mktemp("logs"))
    logs.mkdir(parents=True, exist_ok=True)
    runs, outcomes = {}, {}

    def start(name):
        runs[name] = run = Run(SCENARIOS[name], logs / f"{name}.log")
        try:
            server = run.prepare(tmp_path_factory.mktemp(name))
        except Exception as error:
            outcomes[name] = lambda error=error: error
        else:
            servers.callback(server.stop)
            outcomes[name] = pool.submit(run.ask, server).exception

    def finish(name):
        if name not in runs:
            start(name)
        if error := outcomes[name]():
            pytest.fail(f"{name}: {error!r}\n{runs[name].tail}", pytrace=False)
        return runs[name]

    at_once = int(os.environ.get("FP8LINEAR_TEST_ENGINES", 20))  # bounded by the host's memory
    with ThreadPoolExecutor(at_once) as pool, ExitStack() as servers:
        if "PYTEST_XDIST_WORKER" not in os.environ:  # a worker cannot know which tests will be its own
            calls = [item.callspec for item in request.session.items if hasattr(item, "callspec")]
            names = dict.fromkeys(call.params["engine"] for call in calls if "engine" in call.params)
            for name in sorted(names, key=lambda name: SCENARIOS[name].is_quick):
                start(name)
        yield finish
        pool.shutdown(wait=False, cancel_futures=True)


@pytest.fixture
def engine(request, finished_run):
    need_path(SCENARIOS[request.param].path)
    return finished_run(request.param)
