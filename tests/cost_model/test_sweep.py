"""The sweep, on a simulated GPU and with a stand-in for its clock."""

import math

import pytest
import torch

from benchmarks.cost_model import sweep, timings
from benchmarks.cost_model.layers import Layers
from benchmarks.cost_model.problems import FITTED, HELD_OUT, KINDS, Problem
from fp8linear.cuda import compiler, driver

from ..support.simulator import CHIPS, Simulator, needs_simulator

pytestmark = needs_simulator


def test_held_out_shapes_are_not_fitted():
    assert not set(FITTED) & set(HELD_OUT)


@pytest.mark.parametrize("kind", KINDS)
def test_each_time_is_filed_under_the_config_that_was_launched(kind, monkeypatch, tmp_path):
    Simulator(monkeypatch, CHIPS[KINDS[kind].path])
    launched, built, problem = [], set(), Problem(kind, 256, 512, 40 if kind == "ampere int8-rotated by row" else 24)
    monkeypatch.setattr(driver, "queue", lambda calls, _: launched.extend(call.launch.kernel.source for call in calls))
    monkeypatch.setattr(compiler, "build", built.add)
    monkeypatch.setattr(sweep, "problems", lambda kinds: [problem])
    monkeypatch.setattr(sweep.timing, "copies_needed", lambda *_: 2)

    def timer(calls):
        """Gives the number of the last launch, which is the GEMM's."""
        calls[0]()
        return len(launched)

    layers = Layers(KINDS[kind], torch.device("cpu"))
    sweep.sweep({kind: layers}, timer, tmp_path / "timings.jsonl", math.inf, math.inf)
    (row,) = timings.read(tmp_path / "timings.jsonl")[KINDS[kind].model]
    assert row.problem == problem
    assert row.model.choice(problem, row.model.cost.SHIPPED) in row.times
    assert set(launched) <= built
    for config, number in row.times.items():
        assert launched[int(number) - 1] == layers.gemm(256, 512, None).route_for(problem.m).kernel(config).source
