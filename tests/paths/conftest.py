from functools import cache

import pytest
import torch

from fp8linear.ops import expert_race, packed, packed_experts
from fp8linear.paths import PATHS, diagnosis, selection, self_check
from fp8linear.paths.self_check import experts_trial, store, trial
from fp8linear.paths.self_check.problems import Shape

SMALL = (Shape(3, 136, 1192), Shape(70, 136, 680))
SMALL_CONFIGS = (*SMALL, Shape(40, 256, 384))
SMALL_EXPERTS = experts_trial.ExpertsShape(4, 2, 264, 136)


@pytest.fixture
def offer(monkeypatch, tmp_path):
    """Makes the given paths the only ones besides the reference, and lets the CPU pass for a GPU."""
    monkeypatch.setenv("FP8LINEAR_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(self_check, "_verdicts", {})
    monkeypatch.setattr(trial, "SHAPES", SMALL)
    monkeypatch.setattr(trial, "CONFIG_SHAPES", SMALL_CONFIGS)
    monkeypatch.setattr(trial, "SAMPLE_SHAPES", SMALL_CONFIGS)
    monkeypatch.setattr(trial, "_ROUNDS", 2)
    monkeypatch.setattr(trial, "_CALLS", 1)
    monkeypatch.setattr(experts_trial, "SHAPE", SMALL_EXPERTS)
    monkeypatch.setattr(experts_trial, "TOKENS", (1, 9))
    monkeypatch.setattr(trial, "RACE", Shape(16, 64, 256))

    def install(*paths, device="cpu"):
        if device == "cpu":
            for module in (selection, diagnosis, expert_race):
                monkeypatch.setattr(module, "capability_of", lambda _: (10, 0))
                monkeypatch.setattr(module, "resolve", lambda _: torch.device("cpu"))
            monkeypatch.setattr(store, "identify", str)
            monkeypatch.setattr(trial.ConfigsTrial, "_race", lambda self, shape, solved: self.verdict("passed", solved))
        for path in paths:
            monkeypatch.setitem(PATHS, path.name, path)
        for module, name in ((packed, "bind"), (packed_experts, "bind"), (packed_experts, "backend_of")):
            monkeypatch.setattr(module, name, cache(getattr(module, name).__wrapped__))  # they remember the path
        monkeypatch.setattr(selection, "PATHS", {path.name: path for path in (*paths, PATHS["reference"])})

    return install
