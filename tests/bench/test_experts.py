"""`fp8linear bench --experts`. On the CPU the clock is made up, and all else is real."""

import json
from functools import partial
from importlib import import_module

import pytest
import torch

from fp8linear.bench import experts, precompile, timing
from fp8linear.cli import main

COMMAND = import_module("fp8linear.cli.bench")
EXPERT_BYTES = 3 * 256 * 128


@pytest.fixture
def bench(capsys):
    def run(*flags):
        capsys.readouterr()
        with pytest.raises(SystemExit, match="0"):
            main(["bench", "--experts", *flags])
        return capsys.readouterr()

    return run


@pytest.fixture
def graphs(monkeypatch):
    """The layer and the ids of each call of each graph. Ours takes 10 µs, and any other contender 25."""
    timed = []

    def microseconds(calls, x):
        timed.append([(call.args[0], call.args[1][0]) for call in calls])
        return 10.0 if isinstance(calls[0].args[0], torch.nn.Module) else 25.0

    monkeypatch.setattr(timing, "microseconds", microseconds)
    monkeypatch.setattr(timing, "cold_bytes", lambda: 5 * EXPERT_BYTES)
    monkeypatch.setattr(timing, "check_gpu", lambda: None)
    monkeypatch.setattr(timing, "ceilings", lambda: (100.0, 1.0))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "Card")
    monkeypatch.setattr(COMMAND, "ExpertsBenchmark", partial(experts.ExpertsBenchmark, device="cpu"))
    return timed


def test_every_contender_gets_the_same_fresh_routings_on_cold_weights(bench, graphs):
    one, many = json.loads(bench("--shape", "4x2x256x128", "--tokens", "1,40", "--no-rivals", "--json").out)["cases"]
    assert one["floor"] == pytest.approx(2 * EXPERT_BYTES / 100e3)
    assert many["floor"] == pytest.approx(2 * 40 * 2 * EXPERT_BYTES / 1e6)
    assert all(0.04 < case["error"] < 0.09 and 0 < case["others"]["bf16"]["error"] < 0.01 for case in (one, many))
    assert [len({layer for layer, _ in calls}) for calls in graphs] == [3, 2, 3, 2]
    ours, theirs = ([str(ids.tolist()) for _, ids in calls] for calls in graphs[1::2])
    assert (ours, len(set(ours))) == (theirs, 8)


@pytest.mark.usefixtures("graphs")
def test_rivals_are_printed_beside_ours_or_say_why_not(bench, monkeypatch):
    pytest.importorskip("vllm")
    from fp8linear.integrations.vllm import expert_rivals

    build = expert_rivals._build  # which has no backend for a CPU
    monkeypatch.setattr(
        expert_rivals, "_build", lambda *given: experts._bf16(*given[2:]) if given[1] == "triton" else build(*given)
    )
    out, err = bench("--shape", "4x2x256x128", "--tokens", "3")
    *_, heading, _, row, _, _, stock, _ = (line.replace("|", "").split() for line in out.splitlines())
    assert (heading[-3:], row[:6], row[-3:]) == (
        ["bf16", "triton", "deepgemm"],
        ["4", "2", "256", "128", "3", "10.0"],
        ["2.50×", "2.50×", "-"],
    )
    assert " ".join(stock).endswith("stock vLLM on Hopper: 2.50× at M=3")
    assert "deepgemm refused 1 of 1 cases" in err


@pytest.mark.usefixtures("graphs")
def test_only_the_rivals_that_are_named_are_timed(bench, monkeypatch, capsys):
    pytest.importorskip("vllm")
    from fp8linear.integrations.vllm import expert_rivals

    backends = []
    monkeypatch.setattr(expert_rivals, "_build", lambda *given: backends.append(given[1]) or experts._bf16(*given[2:]))
    means = json.loads(bench("--shape", "4x2x256x128", "--tokens", "20", "--rival", "flashinfer", "--json").out)[
        "means"
    ]
    assert (set(backends), list(means)) == ({"flashinfer_cutlass"}, ["floor", "bf16", "flashinfer", "best"])
    assert means["best"] == pytest.approx({"20": 2.5, "17-256": 2.5})
    with pytest.raises(SystemExit, match="1"):
        main(["bench", "--experts", "--rival", "cutlass"])
    assert "choose among triton, deepgemm, flashinfer" in capsys.readouterr().err


def test_a_child_calls_each_rival_for_its_numbers_of_tokens(monkeypatch):
    pytest.importorskip("vllm")
    from fp8linear.integrations.vllm import expert_rivals

    calls = []

    def build(config, backend, *weights):
        return lambda *tokens: calls.append((backend, *experts._bf16(*weights)(*tokens).shape))

    monkeypatch.setattr(expert_rivals, "_build", build)
    precompile.compile_for([([4, 2, 32, 16], 1), ([4, 2, 32, 16], 5)], ["triton", "deepgemm"], device="cpu")
    assert calls == [(backend, m, 32) for backend in ("triton", "deep_gemm") for m in (1, 5)]


@pytest.mark.gpu
def test_a_short_run(bench):
    cases = json.loads(bench("--shape", "32x4x1024x512", "--tokens", "1,100", "--no-rivals", "--json").out)["cases"]
    assert [(case["m"], 0.04 < case["error"] < 0.09) for case in cases] == [(1, True), (100, True)]
