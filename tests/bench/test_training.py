"""benchmarks/training.py, on the CPU with tiny models."""

import re
import sys
from types import SimpleNamespace

import torch
from transformers import Qwen3Config, Qwen3MoeConfig

from benchmarks import gpu_time, training


def test_both_models_are_timed_and_profiled_beside_bf16(monkeypatch, capsys):
    sizes = {"vocab_size": 32, "hidden_size": 128, "num_hidden_layers": 1, "head_dim": 4}
    configs = {
        "dense": Qwen3Config(intermediate_size=128, **sizes),
        "moe": Qwen3MoeConfig(num_experts=2, num_experts_per_tok=2, moe_intermediate_size=128, **sizes),
    }
    settings = {"CONFIGS": configs, "VOCABULARY": 32, "DEVICE": "cpu", "ROUNDS": 1, "STEPS": 1}
    for name in ("DeviceType", "ProfilerActivity"):
        monkeypatch.setattr(gpu_time, name, SimpleNamespace(CUDA=getattr(gpu_time, name).CPU))
    for name, value in settings.items():
        monkeypatch.setattr(training, name, value)
    for name in ("synchronize", "get_device_name"):
        monkeypatch.setattr(torch.cuda, name, lambda: None)
    monkeypatch.setattr(sys, "argv", ["", "--tokens", "4", "--profile"])
    training.main()
    out = capsys.readouterr().out
    assert re.findall(r"(\w+), 4 tokens: [\d.]+ of BF16's speed", out) == ["dense", "moe"]
    assert re.findall(r"  (\S+): [\d.,]+ µs on the GPU, in [1-9]", out) == ["bf16", "fp8-block"] * 2
