"""The scripts that measure the refined head, on the CPU with a made-up clock."""

import torch
from torch import nn

import fp8linear as fl
from benchmarks import head, head_accuracy
from fp8linear.bench import timing


def test_each_contender_is_run_for_each_batch(monkeypatch, capsys):
    results = []
    monkeypatch.setattr(timing, "microseconds", lambda layers, x: results.append(layers[0](x)) or len(results))
    head.measure(300, 128, [1, 40], "cpu")
    assert capsys.readouterr().out.splitlines()[-1].split() == ["40", "5.00", "6.00", "7.00", "8.00", "0.62"]
    exact, rough, refined = results[-3:]
    assert (refined.amax(1) - exact.amax(1)).abs().max() < 1e-5 < (rough.amax(1) - exact.amax(1)).abs().max()


def test_the_comparison_passes_the_refined_head_and_fails_a_plain_8_bit_one(monkeypatch):
    plain, hidden = nn.Linear(256, 900, False, dtype=torch.bfloat16), 12 * torch.randn(64, 256).bfloat16()
    assert head_accuracy.compare(plain, hidden)
    monkeypatch.setattr(fl.RefinedHead, "from_linear", fl.RotatedInt8Linear.from_linear)
    assert not head_accuracy.compare(plain, hidden)
