"""The grouped kernels prove themselves when experts are first packed."""

import os
from functools import partial

import pytest
import torch

import fp8linear as fl
from fp8linear.bench.diagnosis import diagnose
from fp8linear.kernels.moe.problem import Choices, ExpertsLayer
from fp8linear.ops.packed_experts import pack_experts
from fp8linear.paths import PATHS, self_check
from fp8linear.paths.experts import ReferenceBackend
from fp8linear.paths.reference import ReferencePath
from fp8linear.paths.self_check import child
from fp8linear.paths.self_check.experts import ExpertsProblem
from fp8linear.paths.self_check.trial import SIZES, Trial
from fp8linear.quant.schemes import FP8_BLOCK, MXFP8, SCHEMES

from ..support import chips
from ..support.experts import BY_ROW, random_experts, random_routing
from ..support.made_up import SMALL
from ..support.simulator import CHIPS, Simulator, needs_simulator

CPU = torch.device("cpu")


def last_token_lost(run, x, choices, up, down, out):
    run(x, choices, up, down, out)
    out[-1] = 0 if len(x) > 1 else out[-1]


def one_value_unwritten(run, x, choices, up, down, out):
    before = out[0, 5].clone()
    run(x, choices, up, down, out)
    out[0, 5] = before


def scales_of_another_expert(run, x, choices, up, down, out):
    run(x, choices, up, down._replace(scales=down.scales.roll(1, 0)), out)


def no_expert_means_the_first(run, x, choices, up, down, out):
    run(x, choices._replace(ids=choices.ids.clamp(min=0)), up, down, out)


def every_value_a_little_large(run, x, choices, up, down, out):
    run(x, choices, up, down, out)
    out *= 1.08


def crash(*_):
    os.abort()


class FlawedExperts(ReferencePath):
    """Its dense layers are right. `flaw` wraps the whole layer of experts."""

    has_kernels = True

    def __init__(self, name, flaw=None, untried=False):
        self.name, self.flaw, self.untried = name, flaw, untried

    def experts(self, layout):
        backend = super().experts(layout)

        def bind(signature, device):
            layer = ReferenceBackend.bind(backend, signature, device)
            layer.run = partial(self.flaw, layer.run) if self.flaw else layer.run
            return layer

        backend.bind = bind
        return backend


@pytest.mark.parametrize(
    "flaw",
    [
        last_token_lost,
        one_value_unwritten,
        scales_of_another_expert,
        no_expert_means_the_first,
        every_value_a_little_large,
    ],
)
def test_flawed_experts_give_way_and_dense_layers_stay(offer, flaw):
    offer(FlawedExperts("first", flaw), FlawedExperts("next"))
    weights = random_experts(2, 16, 8, "cpu")
    with pytest.warns(fl.SlowPathWarning, match="experts falls back to the path 'next'.*wrong result.*for experts"):
        assert pack_experts(weights).layout.path == "next"
    with pytest.raises(fl.Error, match=r"'first' was forced, but .* for experts.*doctor --full --recheck"):
        pack_experts(weights, path="first")
    assert fl.select_path("fp8-block").name == "first"


@pytest.mark.parametrize(("flaw", "outcome"), [(None, "passed"), (last_token_lost, "wrong")])
def test_a_config_that_only_other_shapes_reach_is_checked_too(monkeypatch, flaw, outcome):
    def variants(layer):
        other = FlawedExperts("other", flaw if layer.layout.inner % 128 == 0 else None)
        return {"wide": other.experts(layer.layout).bind(layer.signature, CPU)}

    monkeypatch.setattr(ExpertsLayer, "variants", variants)
    verdict = Trial(FlawedExperts("first"), FP8_BLOCK, CPU, (128, 128), experts=True, sizes=SMALL).run()
    assert (verdict.outcome, "9 tokens in wide" in verdict.detail) == (outcome, bool(flaw))


def test_an_untried_path_is_checked_in_a_child(offer, monkeypatch):
    offer(FlawedExperts("first", crash, untried=True), FlawedExperts("next"))
    run = child.run
    monkeypatch.setattr(child, "run", lambda trial: run(trial) if trial.experts else trial.run())
    with pytest.warns(fl.SlowPathWarning, match="faulted in its self-check for experts"):
        assert fl.select_path("fp8-block", experts=True).name == "next"


def test_the_check_runs_once_for_each_kind_of_scales_and_only_for_experts(offer, monkeypatch):
    offer(FlawedExperts("first"))
    tried, run = [], Trial.run
    monkeypatch.setattr(Trial, "run", lambda self: tried.append((self.experts, self.block)) or run(self))
    assert [each.scope for each in diagnose([FP8_BLOCK]).devices[0].verdicts] == [""]
    for block in (None, BY_ROW, None):
        pack_experts(random_experts(2, 136, 8, "cpu", block=block))
        self_check._verdicts.clear()  # as in another process
    assert tried == [(False, None), (True, (128, 128)), (True, BY_ROW)]
    found = [(each.block, each.outcome) for each in diagnose([FP8_BLOCK]).devices[0].verdicts if each.experts]
    assert found == [("128×128", "passed"), ("channel", "passed")]


def test_the_doctor_checks_experts_on_request(offer):
    offer(FlawedExperts("first", last_token_lost), FlawedExperts("next"))
    verdicts = diagnose([MXFP8], experts=True).devices[0].paths["mxfp8 1×32 experts"].checks
    assert [(each.path, each.outcome) for each in verdicts] == [("first", "wrong"), ("next", "passed")]


@pytest.mark.filterwarnings("ignore::fp8linear.SlowPathWarning")
def test_a_gpu_test_fails_if_its_experts_fall_back(offer, monkeypatch):
    offer(FlawedExperts("first", last_token_lost))
    chips.forbid_falling_back(monkeypatch)
    with pytest.raises(pytest.fail.Exception, match=r"for experts .* fell back to the path reference"):
        pack_experts(random_experts(2, 16, 8, "cpu"))


@pytest.mark.gpu
@pytest.mark.parametrize("scheme", SCHEMES)
def test_experts_take_the_expected_path(request, scheme):
    chosen = fl.select_path(scheme, experts=True)
    assert chosen.name == chips.expected_path(scheme, *chips.this_gpu(), request.config.getoption("--path"))
    assert all(verdict.experts and verdict.passed for verdict in chosen.checks)


@pytest.mark.simulated
@pytest.mark.parametrize(
    ("scheme", "block"),
    [
        pytest.param(scheme, block, id=f"{name}-{block}", marks=[pytest.mark.slow_to_simulate] * (number + place > 0))
        for number, (name, scheme) in enumerate(SCHEMES.items())
        for place, block in enumerate(scheme.stored_blocks)
    ],
)
def test_sound_kernels_pass(device, scheme, block):
    path, place = PATHS[fl.select_path(scheme, device=device).name], torch.empty(0, device=device).device
    scheme, block = path.held(scheme, block)
    verdict = Trial(path, scheme, place, block, experts=True, sizes=SIZES if device == "cuda" else SMALL).run()
    assert verdict.passed, verdict.detail


@needs_simulator
@pytest.mark.parametrize(("name", "sms"), [("hopper", 132), ("ada", 58), ("blackwell", 148)])
def test_the_numbers_of_tokens_reach_every_kernel_of_the_chains(monkeypatch, name, sms):
    launched, (count, top_k, hidden, _) = set(), SIZES.experts
    monkeypatch.setattr(Simulator, "_launch", lambda _, kernel, *a, **k: lambda _: launched.add(kernel.source))
    Simulator(monkeypatch, CHIPS[name], sms=sms)
    problem = ExpertsProblem(PATHS[name], *PATHS[name].held(FP8_BLOCK, (128, 128)), CPU, *SIZES.experts, (1,))
    for m in SIZES.experts_tokens:
        x, choices = torch.empty(m, hidden, dtype=torch.bfloat16), (*random_routing(m, count, top_k, "cpu"), None)
        problem.layer.run(x, Choices(*choices), problem._up, problem._down, x)
    assert launched == set(problem.layer.sources())
