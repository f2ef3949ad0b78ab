"""A test of one path's kernels, on the simulator and on any GPU that can run them."""

import pytest
import torch

import fp8linear as fl
from fp8linear.paths import PATHS

from . import twins
from .simulator import CHIPS, Simulator, needs_simulator

on_each_machine = pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=needs_simulator, id="simulator"), pytest.param("cuda", marks=pytest.mark.gpu)]
)


def prefer_path(monkeypatch, path):
    """Has selection reach `path` first, without forcing it."""
    for name in list(PATHS)[: list(PATHS).index(path) + 1]:
        monkeypatch.setattr(PATHS[name], "suits", lambda scheme, capability, name=name: name == path)


def use_path(monkeypatch, device, path):
    """Forces `path` for the rest of the test. An H100 runs Blackwell's on their twins."""
    if device == "cpu":
        Simulator(monkeypatch, CHIPS[path])
    elif torch.cuda.get_device_capability() == (9, 0) and CHIPS[path] > (9, 0):
        twins.lend_to_hopper(monkeypatch)
    else:
        try:
            fl.select_path("mxfp8", capability=torch.cuda.get_device_capability(), path=path)
        except fl.Error as refusal:
            pytest.skip(str(refusal))
    monkeypatch.setenv("FP8LINEAR_PATH", path)
