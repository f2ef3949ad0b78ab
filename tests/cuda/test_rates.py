import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fp8linear as fl
from fp8linear.cuda import driver, rates
from fp8linear.cuda.rates import Rates
from fp8linear.kernels.sm90 import expert_heuristics, heuristics
from fp8linear.kernels.sm90.configs import Decode, Prefill
from fp8linear.kernels.sm90.cost import H100, Card

from ..support.sass import disassemble, needs_compiler

HOPPER = Rates.usual((9, 0))
H20 = Card.of(HOPPER.with_clocks([16.1, 16.1, 32.2]).with_memory(4023, 78, 1.98))


@pytest.fixture
def card(monkeypatch, tmp_path):
    """An A10 as its driver describes it. Each probe takes the next of `counts`."""
    reported = {
        "MEMORY_CLOCK_RATE": 6_251_000,
        "GLOBAL_MEMORY_BUS_WIDTH": 384,
        "CLOCK_RATE": 1_695_000,
        "MULTIPROCESSOR_COUNT": 72,
        "INTEGRATED": 0,
        "counts": [[16.2, 31.7, 16.2], [64.0, 64.0, 64.0]],
    }
    monkeypatch.setenv("FP8LINEAR_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(rates, "_known", {})
    monkeypatch.setattr(rates, "identify", lambda device: "a model of card")
    monkeypatch.setattr(rates, "count_clocks", lambda index: reported["counts"].pop(0))
    monkeypatch.setattr(driver, "attribute", lambda index, name: reported[name])
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 6))
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    return reported


def test_rates_are_measured_once_for_all_starts_and_like_cards(card):
    first = rates.of(0)
    assert first == (16, 32, 16, pytest.approx(5.0, abs=0.1), 600)
    rates._known.clear()
    assert rates.of(0) == rates.of(1) == first
    assert len(card["counts"]) == 1


@pytest.mark.parametrize("report", [{"INTEGRATED": 1}, {"MEMORY_CLOCK_RATE": 0}])
def test_memory_that_the_driver_cannot_describe_gets_the_usual_rate(card, report):
    card.update(report)
    assert rates.of(0)[3:] == (6, None)


def test_nothing_is_measured_or_kept_during_a_graph_capture(card, monkeypatch):
    with monkeypatch.context() as capture:
        capture.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
        assert rates.of(0).bf16_clocks == 16
    assert rates.of(0).bf16_clocks == 32


def test_a_probe_that_fails_costs_no_path_and_is_not_stored(card, monkeypatch, tmp_path):
    def fail(index):
        raise fl.Error("no")

    monkeypatch.setattr(rates, "count_clocks", fail)
    assert rates.of(0)[:3] == (16, 16, 16)
    assert not list(tmp_path.iterdir())


@given(st.floats(4, 8.9), st.floats(3100, 3600))
def test_an_h100_is_planned_as_one_whatever_the_noise(clocks, gbps):
    assert Card.of(HOPPER.with_clocks([clocks] * 3).with_memory(gbps, 132, 1.98)) == H100 == (1, 1)


def test_an_h20_has_a_quarter_of_the_tensor_rate_and_faster_memory():
    assert (4, pytest.approx(0.84, abs=0.01)) == H20


@pytest.mark.parametrize(("n", "k_blocks"), [(4096, 32), (24576, 32), (7168, 128)])
def test_an_h20_pads_fewer_tokens_than_an_h100_of_its_size(n, k_blocks):
    def padded(card):
        layer = heuristics.Layer(n, k_blocks, 78, card=card)
        return sum(-m % heuristics.config_for(m, layer).tile[0] for m in range(8, 513, 8))

    assert padded(H20) < padded(H100)


def test_an_h20_keeps_experts_on_the_decode_kernel_for_longer():
    layer = expert_heuristics.Layer(128, 128, 8, 1536, 2048, 768, 78, False)
    assert isinstance(expert_heuristics.chain_for(200, layer).up, Prefill)
    assert isinstance(expert_heuristics.chain_for(200, layer._replace(card=H20)).up, Decode)


@needs_compiler
@pytest.mark.parametrize(("target", "fp8"), [("sm_80", 0), ("sm_89", 8), ("sm_120", 8)])
def test_the_probe_issues_the_instructions_that_it_counts(target, fp8):
    machine = disassemble(rates.probe_source(target))
    assert [machine.count(rf"{kind}MMA\S*") for kind in "IHQ"] == [8, 8, fp8]
    assert machine.stack_bytes == 0


@pytest.mark.gpu
def test_this_cards_rates_repeat():
    usual, known = Rates.usual(torch.cuda.get_device_capability(0)), rates.of(0)
    counts = [rates.count_clocks(0) for _ in range(3)]
    assert {usual.with_clocks(each)[:3] for each in counts} == {known[:3]}
    assert min(counts[0][:2]) >= 2  # no tensor core is faster, so the instructions ran
