"""A pytest plugin that lets the simulator pass for this machine's GPU, and one GPU test for it to run."""

import pytest
import torch

import fp8linear as fl
from fp8linear.paths.self_check import trial

from .oracle import ones_layer
from .simulator import Simulator


def pytest_addoption(parser):
    parser.addoption("--capability", help="of the GPU, such as 9.0; without it there is none")
    parser.addoption("--idle-targets", help="kernels whose target starts with this write nothing")


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config):
    patch, capability, idle = pytest.MonkeyPatch(), config.getoption("--capability"), config.getoption("--idle-targets")
    patch.setattr(torch.cuda, "is_available", lambda: bool(capability))
    if not capability:
        return
    if idle:
        launch = Simulator._launch

        def sabotaged(self, kernel, *arguments, **options):
            call = launch(self, kernel, *arguments, **options)
            return (lambda *_: None) if kernel.source.target.startswith(idle) else call

        patch.setattr(Simulator, "_launch", sabotaged)
    Simulator(patch, tuple(map(int, capability.split("."))))
    patch.setattr(torch.version, "cuda", "13.0")
    patch.setattr(trial, "SIZES", trial.Sizes(with_bias=((3, 136, 296),), sample=()))
    patch.setenv("FP8LINEAR_SELF_CHECK", "full")
    patch.setenv("FP8LINEAR_CACHE_DIR", config.getoption("--basetemp"))  # a verdict is kept, and these are not real


@pytest.mark.gpu
def test_a_layer_is_right_on_whichever_path():
    layer = ones_layer([[0.25]], 128, 128, "cpu")
    assert layer.path == fl.select_path("fp8-block").name
    assert (layer(torch.ones(1, 128, dtype=torch.bfloat16)) == 32).all()
