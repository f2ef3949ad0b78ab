"""The grouped kernels prove themselves when experts are first packed, and race on a GPU that was never timed."""

import os
import time
from functools import partial

import pytest
import torch

import fp8linear as fl
from fp8linear.kernels.moe.problem import ExpertsLayer
from fp8linear.ops import expert_race
from fp8linear.ops.expert_race import ExpertsShape, Rival, race_experts
from fp8linear.ops.packed_experts import pack_experts
from fp8linear.paths import PATHS, self_check
from fp8linear.paths.diagnosis import diagnose
from fp8linear.paths.experts import ReferenceBackend
from fp8linear.paths.reference import ReferencePath
from fp8linear.paths.self_check import child, experts_trial, race
from fp8linear.paths.self_check.experts_trial import ExpertsTrial, bound_experts
from fp8linear.quant.experts import expert_blocks
from fp8linear.quant.schemes import SCHEMES

from ..compatibility.common import distance, qwen_moe
from ..support import chips
from ..support.experts import BY_ROW, random_experts, random_routing
from ..support.simulator import CHIPS, Simulator, needs_simulator
from .conftest import SMALL_EXPERTS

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


def crash(*_):
    os.abort()


def slow(run, *arguments):
    time.sleep(0.01)
    run(*arguments)


class FlawedExperts(ReferencePath):
    """Its dense layers are right. `flaw` wraps the whole layer of experts."""

    def __init__(self, name, flaw=None, untried=False):
        self.name, self.flaw, self.untried = name, flaw, untried

    def experts(self, layout):
        backend = ReferenceBackend(layout)

        def bind(signature, device):
            layer = ReferenceBackend.bind(backend, signature, device)
            layer.run = partial(self.flaw, layer.run) if self.flaw else layer.run
            return layer

        backend.bind = bind
        return backend


@pytest.fixture
def trials(monkeypatch):
    tried, run = [], ExpertsTrial.run
    monkeypatch.setattr(ExpertsTrial, "run", lambda self: tried.append((self.path.name, self.block)) or run(self))
    return tried


@pytest.mark.parametrize(
    "flaw", [last_token_lost, one_value_unwritten, scales_of_another_expert, no_expert_means_the_first]
)
def test_flawed_experts_give_way_and_dense_layers_stay(offer, flaw):
    offer(FlawedExperts("first", flaw), FlawedExperts("next"))
    weights = random_experts(2, 16, 8, "cpu")
    with pytest.warns(fl.SlowPathWarning, match="experts falls back to the path 'next'.*wrong result.*for experts"):
        assert pack_experts(weights).layout.path == "next"
    with pytest.raises(fl.Error, match=r"'first' was forced, but .* for experts.*doctor --experts --recheck"):
        pack_experts(weights, path="first")
    assert fl.select_path("fp8-block").name == "first"


@pytest.mark.parametrize(("flaw", "outcome"), [(None, "passed"), (last_token_lost, "wrong")])
def test_a_config_that_only_other_shapes_reach_is_checked_too(monkeypatch, flaw, outcome):
    def variants(layer):
        other = FlawedExperts("other", flaw if layer.layout.inner % 128 == 0 else None)
        return {"wide": other.experts(layer.layout).bind(layer.signature, CPU)}

    monkeypatch.setattr(ExpertsLayer, "variants", variants)
    verdict = ExpertsTrial(FlawedExperts("first"), SCHEMES["fp8-block"], CPU, (128, 128), SMALL_EXPERTS, (9,)).run()
    assert (verdict.outcome, "9 tokens in wide" in verdict.detail) == (outcome, bool(flaw))


def test_an_untried_path_is_checked_in_a_child(offer, monkeypatch):
    offer(FlawedExperts("first", crash, untried=True), FlawedExperts("next"))
    run = child.run
    monkeypatch.setenv("FP8LINEAR_SELF_CHECK", "untimed")
    monkeypatch.setattr(child, "run", lambda trial: run(trial) if trial.for_experts else trial.run())
    with pytest.warns(fl.SlowPathWarning, match="faulted in its self-check for experts"):
        assert fl.select_path("fp8-block", experts=True).name == "next"


def test_the_check_runs_once_for_each_kind_of_scales_and_only_for_experts(offer, trials):
    offer(FlawedExperts("first"))
    assert diagnose().devices[0].experts["fp8-block"] == trials == []
    for block in (None, BY_ROW, None):
        pack_experts(random_experts(2, 136, 8, "cpu", block=block))
        self_check._verdicts.clear()  # as in another process
    assert trials == [("first", (128, 128)), ("first", BY_ROW)]
    assert [each.outcome for each in diagnose().devices[0].experts["fp8-block"]] == ["passed"] * 2


def test_the_doctor_checks_experts_on_request(offer):
    offer(FlawedExperts("first", last_token_lost), FlawedExperts("next"))
    verdicts = diagnose(experts=True).devices[0].experts["mxfp8"]
    assert [(each.path, each.outcome) for each in verdicts] == [("first", "wrong"), ("next", "passed")]


@pytest.mark.filterwarnings("ignore::fp8linear.SlowPathWarning")
def test_a_gpu_test_fails_if_its_experts_fall_back(offer, monkeypatch):
    offer(FlawedExperts("first", last_token_lost))
    chips.forbid_falling_back(monkeypatch)
    with pytest.raises(pytest.fail.Exception, match="experts fell back to the path reference"):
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
        for place, block in enumerate(expert_blocks(scheme))
    ],
)
def test_sound_kernels_pass(device, scheme, block):
    trial = self_check._experts_trial(PATHS[fl.select_path(scheme, device=device).name], scheme, block, CPU)
    sizes = (trial.shape, trial.tokens) if device == "cuda" else (SMALL_EXPERTS, (1, 9))
    verdict = ExpertsTrial(trial.path, trial.scheme, torch.empty(0, device=device).device, trial.block, *sizes).run()
    assert verdict.passed, verdict.detail


@needs_simulator
@pytest.mark.parametrize(("name", "sms"), [("hopper", 132), ("ada", 58), ("blackwell", 148)])
def test_the_numbers_of_tokens_reach_every_kernel_of_the_chains(monkeypatch, name, sms):
    launched, (count, top_k, hidden, inner, _) = set(), experts_trial.SHAPE
    monkeypatch.setattr(Simulator, "_launch", lambda _, kernel, *a, **k: lambda _: launched.add(kernel.source))
    Simulator(monkeypatch, CHIPS[name], sms=sms)
    layer, up, down = bound_experts(PATHS[name], random_experts(count, hidden, inner, "cpu"), top_k)
    for m in experts_trial.TOKENS:
        x, choices = torch.empty(m, hidden, dtype=torch.bfloat16), (*random_routing(m, count, top_k, "cpu"), None)
        layer.run(x, experts_trial.Choices(*choices), up, down, x)
    assert launched == set(layer.sources())


def resting(seconds):
    return Rival(f"a rest of {seconds} s", lambda weights: lambda *routed: time.sleep(seconds))


@pytest.fixture
def quick(monkeypatch):
    monkeypatch.setattr(race, "_ROUNDS", 0)
    monkeypatch.setattr(race, "_CALLS", 1)


@pytest.mark.usefixtures("quick")
def test_a_race_is_run_once_and_only_where_it_decides_something(offer, monkeypatch):
    offer(FlawedExperts("first", slow))
    run = partial(race_experts, "fp8-block", ExpertsShape(2, 2, 20, 12), "cpu")
    assert (run(resting(0)).outcome, run(resting(0.2)).outcome) == ("slower", "passed")
    assert run(Rival("broken", lambda weights: 1 / 0)).outcome == "unfinished"
    self_check._verdicts.clear()
    assert run(resting(0)._replace(build=None)).outcome == "slower"
    assert run(resting(0), path="first") is None
    with monkeypatch.context() as patch:
        patch.setattr(expert_race, "capability_of", lambda _: (9, 0))
        assert run(resting(0)) is None
    monkeypatch.setenv("FP8LINEAR_SELF_CHECK", "untimed")
    assert run(resting(0)) is None


def test_pytorch_keeps_faster_16_bit_experts_or_warns_that_it_has_none(offer, monkeypatch):
    offer(FlawedExperts("first"))
    monkeypatch.setattr(race.Race, "_microseconds", lambda self: ([1], [30], [20]))
    with pytest.warns(fl.UnquantizedWarning, match="stay in 16 bits.*30 µs for 1 tokens, against 20 on BF16"):
        layer = fl.quantize_model(qwen_moe()).model.layers[0]
    assert (layer.self_attn.q_proj.path, layer.mlp.experts.down_proj.dtype) == ("first", torch.bfloat16)
    weights = random_experts(2, 16, 8, "cpu")
    with pytest.warns(fl.SlowPathWarning, match="BF16 experts would be faster"):
        fl.QuantExperts.from_quantized(weights.up.codes, weights.up.scales, weights.down.codes, weights.down.scales)


@pytest.mark.parametrize("gated", [True, False])
def test_the_bf16_rival_computes_the_layer(device, gated):
    up, down = (torch.randn(3, *shape, device=device).bfloat16() for shape in ((16 << gated, 24), (24, 16)))
    x, (ids, weights) = torch.randn(7, 24, device=device).bfloat16(), random_routing(7, 3, 2, device)
    values = torch.einsum("mk,msnk->msn", x.float(), up.float()[ids])
    slots = torch.einsum("msk,msnk->msn", fl.Activation()(*values.chunk(1 + gated, -1)), down.float()[ids])
    assert distance(race.bf16_experts(up, down)(x, ids, weights), (slots * weights[..., None]).sum(1)) < 0.02


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.usefixtures("quick")
def test_a_race_against_bf16_finishes(device, scheme):
    path, place = PATHS[fl.select_path(scheme, device=device).name], torch.empty(0, device=device).device
    shape = ExpertsShape(128, 8, 2048, 768) if device == "cuda" else ExpertsShape(2, 2, 20, 12)
    verdict = race.Race(path, SCHEMES[scheme], place, shape, race.BF16).run()
    print(verdict)
    assert verdict.outcome in ("passed", "slower"), verdict.detail
