"""Starts every engine that the selected tests need, side by side, and collects its answers."""

import importlib.util
import os
import random
import re
import time
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import closing
from dataclasses import dataclass, field
from functools import cached_property
from itertools import takewhile
from pathlib import Path

import pytest

import fp8linear as fl

from ...support.chips import need_path
from . import checkpoints
from .oracle import Answer, Oracle
from .scenarios import SCENARIOS, Scenario
from .server import Server

PROMPT_LENGTHS = (5, 37, 130, 200)
SHORT_PROMPT = 24
"""Weights with a scale a row take other kernels above 32 tokens, so one prompt below that is sent by itself."""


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
    short: list[Answer] = field(default_factory=list)
    without_adapter: list[Answer] = field(default_factory=list)
    mixed: list[Answer] = field(default_factory=list)  # sent at once, and every second one with the adapter
    before_reload: list[Answer] = field(default_factory=list)
    draft_tokens: tuple[float, float] = (0, 0)  # proposed and accepted
    kernels_at_start: set[str] = field(default_factory=set)
    kernels_at_end: set[str] = field(default_factory=set)
    launched: str = ""

    @cached_property
    def oracle(self):
        path = fl.select_path("fp8-block", path=self.scenario.path).name
        return Oracle(self.model, self.scenario.options, self.adapter, path)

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
            self.short = server.complete([prompts[-1][:SHORT_PROMPT]], name)
            if self.adapter:
                self.without_adapter = server.complete(prompts)
                with ThreadPoolExecutor(2 * len(prompts)) as pool:
                    sent = [pool.submit(server.complete, [each], by) for each in prompts for by in ("model", name)]
                self.mixed = [each.result()[0] for each in sent]
            if "speculative-config" in self.scenario.flags:
                self.draft_tokens = server.draft_tokens()
            self.kernels_at_end, self.launched = server.kernels(), server.launched()
        finally:
            server.stop()


class Engines:
    """Runs scenarios side by side. One engine's failure fails only its own tests."""

    def __init__(self, folders):
        self.folders, self.runs, self.outcomes, self.servers = folders, {}, {}, []
        self.logs = Path(os.environ.get("FP8LINEAR_TEST_LOGS") or folders.mktemp("logs"))
        self.logs.mkdir(parents=True, exist_ok=True)
        self.pool = ThreadPoolExecutor(int(os.environ.get("FP8LINEAR_TEST_ENGINES", 20)))  # for the host's memory

    def start(self, name):
        self.runs[name] = run = Run(SCENARIOS[name], self.logs / f"{name}.log")
        try:
            self.servers.append(run.prepare(self.folders.mktemp(name)))
        except Exception as error:
            self.outcomes[name] = Future()
            self.outcomes[name].set_exception(error)
        else:
            self.outcomes[name] = self.pool.submit(run.ask, self.servers[-1])

    def finish(self, name):
        if name not in self.runs:
            self.start(name)
        if error := self.outcomes[name].exception():
            pytest.fail(f"{name}: {error!r}\n{self.runs[name].tail}", pytrace=False)
        return self.runs[name]

    def finished_first(self, tests):
        """The same tests, with those of finished engines first. It waits until there is one."""
        wait([self.outcomes[_engine_of(test)] for test in tests], return_when=FIRST_COMPLETED)
        return sorted(tests, key=lambda test: not self.outcomes[_engine_of(test)].done())

    def close(self):
        self.pool.shutdown(wait=False, cancel_futures=True)
        for server in self.servers:
            server.stop(patience=0)


def _engine_of(test):
    return test.callspec.params.get("engine") if hasattr(test, "callspec") else None


@pytest.fixture(scope="package")
def all_engines(request, tmp_path_factory):
    """The engines start before the first test of this package, so the tests of single layers run while they load."""
    if importlib.util.find_spec("vllm") is None:
        pytest.skip("needs vLLM")
    with closing(Engines(tmp_path_factory)) as engines:
        if "PYTEST_XDIST_WORKER" not in os.environ:  # a worker cannot know which tests will be its own
            names = list(dict.fromkeys(filter(None, map(_engine_of, request.session.items))))
            for name in sorted(names, key=lambda name: SCENARIOS[name].is_quick and name != names[0]):
                engines.start(name)
        yield engines


@pytest.fixture(autouse=True)
def _report_as_engines_finish(request, all_engines):
    """After each test, reorder the next ones. They stay within their module, whose fixtures pytest keeps for them."""
    yield
    items = request.session.items
    if "PYTEST_XDIST_WORKER" not in os.environ and not _interrupted:
        start = items.index(request.node) + 1
        tests = list(takewhile(lambda test: _engine_of(test) and test.path == items[start].path, items[start:]))
        if tests:
            items[start : start + len(tests)] = all_engines.finished_first(tests)


_interrupted = []


def pytest_keyboard_interrupt():
    _interrupted.append(True)


def pytest_runtest_logreport(report):
    """A run that is cut short should still say why its failures failed."""
    if report.failed:
        print(f"\n{report.longreprtext[-6000:]}", flush=True)


@pytest.fixture
def engine(request, all_engines):
    need_path(SCENARIOS[request.param].path)
    return all_engines.finish(request.param)


@pytest.fixture
def _stored_codes(monkeypatch):
    """For a test that compares a layer's FP8 codes with its checkpoint's. Ampere keeps them only on `weight-only`."""
    if fl.select_path("fp8-block").name == "ampere":
        monkeypatch.setenv("FP8LINEAR_PATH", "weight-only")
