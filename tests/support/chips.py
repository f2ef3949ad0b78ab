"""Which paths each GPU must take, and how a test chooses one on the simulator or on a GPU.

The tables restate docs/gpus.md. They must not ask the selector, or a fallback would pass for the right answer.
"""

import warnings
from types import SimpleNamespace

import pytest
import torch

import fp8linear as fl
from fp8linear.cuda import compiler, rates
from fp8linear.ops import packed
from fp8linear.paths import PATHS
from fp8linear.quant.schemes import SCHEMES

from . import twins
from .simulator import CHIPS, Simulator, needs_simulator

on_each_machine = pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=needs_simulator, id="simulator"), pytest.param("cuda", marks=pytest.mark.gpu)]
)

RUNS_ON = {
    "blackwell": ((10, 0), (12, 0)),
    "blackwell-rtx": ((12, 0), (13, 0)),
    "hopper": ((9, 0), (9, 1)),
    "cublaslt": ((10, 0), (13, 0)),
    "ada": ((8, 9), (99, 0)),
    "ampere": ((8, 0), (99, 0)),
    "weight-only": ((8, 0), (99, 0)),
    "reference": ((0, 0), (99, 0)),
    "reference-weight-only": ((0, 0), (99, 0)),
}
"""In order of preference, each path's first compute capability, and the first that it does not run on."""

_FIRST_NVRTC = {(10, 0): (12, 8), (12, 0): (12, 8), (11, 0): (13, 0)}
"""For Blackwell's own instructions. Its other chips need 12.9."""


def can_run(path, capability, nvrtc=(13, 0)):
    first, beyond = RUNS_ON[path]
    compiles = not path.startswith("blackwell") or nvrtc >= _FIRST_NVRTC.get(capability, (12, 9))
    return first <= capability < beyond and compiles


def expected_path(scheme, capability, nvrtc=(13, 0), preferred=None):
    """The path that `scheme` must take on a GPU, after `prefer_path(preferred)` if that is given."""
    if preferred:
        return "ada" if preferred == "cublaslt" and scheme != "mxfp8" else preferred
    if (scheme, capability) == ("int8-block", (10, 3)):
        return "weight-only"
    return next(p for p in RUNS_ON if can_run(p, capability, nvrtc) and (p != "cublaslt" or scheme == "mxfp8"))


def this_gpu():
    """Its compute capability and NVRTC's version. A missing NVRTC excuses nothing, so it counts as a recent one."""
    return torch.cuda.get_device_capability(None), compiler.version() or (13, 0)


def describe_card(monkeypatch, capability, sms):
    """Lets layers plan for such a card, and list their kernels, without one."""
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(multi_processor_count=sms))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _=None: capability)
    monkeypatch.setattr(rates, "of", lambda _: rates.Rates.usual(capability))


def runs_on_twins(path):
    return this_gpu()[0] == (9, 0) and CHIPS.get(path, (0, 0)) > (9, 0)


def demand_expected_paths(preferred=None):
    """Fails the test if any scheme falls back on this GPU, as it does after a failed self-check."""
    for scheme in SCHEMES:
        with warnings.catch_warnings(action="ignore", category=fl.SlowPathWarning):  # the failure says the same
            chosen = fl.select_path(scheme)
        if chosen.name != (wanted := expected_path(scheme, *this_gpu(), preferred)):
            pytest.fail(f"{scheme} must take the path {wanted}, but takes {chosen.name}: {chosen.reason}", False)


def forbid_falling_back(monkeypatch):
    """The checks of experts and of a block's configs run only when such weights are packed, so a test fails then."""

    def select_path(scheme, **options):
        chosen = fl.select_path(scheme, **options)
        for verdict in chosen.checks:
            if verdict.scope and not verdict.passed:
                pytest.fail(f"{scheme.name}{verdict.scope} fell back to the path {chosen.name}: {chosen.reason}", False)
        return chosen

    monkeypatch.setattr(packed, "select_path", select_path)


def need_path(path):
    """Skips the test only if the table says that this GPU cannot run `path`. Any other refusal is then an error."""
    if path != "auto" and not can_run(path, *this_gpu()):
        pytest.skip(f"this GPU cannot run the path {path}")


def prefer_path(monkeypatch, path):
    """Has selection reach `path` first, without forcing it."""
    for name in list(PATHS)[: list(PATHS).index(path) + 1]:
        monkeypatch.setattr(PATHS[name], "suits", lambda scheme, capability, name=name: name == path)


def use_path(monkeypatch, device, path):
    """Forces `path` for the rest of the test. An H100 runs Blackwell's on their twins."""
    if device == "cpu":
        Simulator(monkeypatch, CHIPS[path])
    elif runs_on_twins(path):
        twins.lend_to_hopper(monkeypatch)
    else:
        need_path(path)
    monkeypatch.setenv("FP8LINEAR_PATH", path)
