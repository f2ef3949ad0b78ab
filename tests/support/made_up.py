"""Made-up paths and small problems, on which the self-check and `fp8linear doctor` run without a GPU."""

from dataclasses import replace
from functools import cache

import pytest
import torch

import fp8linear as fl
from fp8linear.bench import diagnosis
from fp8linear.ops import linear, packed, packed_experts
from fp8linear.paths import PATHS, selection, self_check
from fp8linear.paths.reference import ReferencePath, _ReferenceGemm
from fp8linear.paths.self_check import store, trial

_RAGGED = ((3, 136, 1192), (70, 136, 680))
SMALL = trial.Sizes(_RAGGED, *[(*_RAGGED, (40, 256, 384))] * 2, ((16, 64, 256),), (4, 2, 264, 136), (1, 9), 9)


@pytest.fixture
def offer(monkeypatch, tmp_path):
    """Makes the given paths the only ones besides the reference, and lets the CPU pass for a GPU."""
    monkeypatch.setenv("FP8LINEAR_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(self_check, "_verdicts", {})
    monkeypatch.setattr(trial, "SIZES", SMALL)

    def install(*paths, device="cpu"):
        if device == "cpu":
            for module in (selection, diagnosis):
                monkeypatch.setattr(module, "capability_of", lambda _: (10, 0))
                monkeypatch.setattr(module, "resolve", lambda _: torch.device("cpu"))
            monkeypatch.setattr(store, "identify", str)
        for path in paths:
            monkeypatch.setitem(PATHS, path.name, path)
        caches = (packed, "bind"), (linear, "bind_call"), (packed_experts, "bind"), (packed_experts, "backend_of")
        for module, name in caches:
            monkeypatch.setattr(module, name, cache(getattr(module, name).__wrapped__))  # they remember the path
        plain = [path for path in PATHS.values() if not path.has_kernels]
        for module in (selection, diagnosis):
            monkeypatch.setattr(module, "PATHS", {path.name: path for path in (*paths, *plain)})

    return install


class Faulty(ReferencePath):
    """It fuses, and has the configs "narrow" and "wide". `flaw` sees each call, and says whether to spoil it."""

    has_kernels = True

    def __init__(self, name, flaw=lambda gemm, m: False):
        self.name, self.flaw = name, flaw

    def fuses(self, layout):
        return True

    def bind(self, layout, signature, device):
        return FaultyGemm(self, layout, signature)


class FaultyGemm(_ReferenceGemm):
    config, calls = "narrow", 0

    def variants(self, m):
        wide = replace(self)
        wide.config = "wide"
        return {"narrow": self, "wide": wide}

    def linear_quantized(self, x, codes, scales, bias, out):
        super().linear_quantized(x, codes, scales, bias, out)
        self.calls += 1
        if callable(self.path.flaw) and self.path.flaw(self, len(out)):
            out[-1, -1] += 16

    def linear_fused(self, x, norm, codes, scales, bias, out):
        if norm:
            total = torch.add(x, norm.residual, out=norm.sum).float()
            x = torch.rms_norm(total, total.shape[1:], norm.gains.float() + norm.gain_offset, norm.epsilon)
        else:
            x = fl.Activation()(*x.float().chunk(2, 1))
        self.linear(x, codes, scales, bias, out)

    @property
    def with_swiglu(self):
        return self if self.config == "wide" else None

    def swiglu(self, x, norm, codes, scales, bias):
        out = x.new_empty((len(x), self.layout.n))
        self.linear_fused(x, norm, codes, scales, bias, out) if norm else self.linear(x, codes, scales, bias, out)
        halves = out.float().chunk(2, 1)
        values = fl.Activation()(*(reversed(halves) if self.path.flaw == "halves" else halves))
        return fl.quantize(values, self.layout.scheme.activations, block=(1, 128))
