import os

import pytest
import torch
from hypothesis import HealthCheck, settings

import fp8linear as fl
from fp8linear.paths import PATHS

from .support import twins
from .support.chips import prefer_path
from .support.simulator import CHIPS, Simulator

os.environ.update(VLLM_HOST_IP="127.0.0.1", VLLM_NO_USAGE_STATS="1", GLOO_SOCKET_IFNAME="lo")

settings.register_profile(
    "quick", max_examples=40, deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption("--path", choices=list(PATHS), help="on the GPU, pass over the paths that come before this one")
    parser.addoption("--twins", action="store_true", help="let an H100 run Blackwell's paths, on software twins")
    parser.addoption("--simulate", action="store_true", help="run CPU layers on the simulated kernels of --path")


@pytest.fixture(autouse=True)
def _chosen_path(request, monkeypatch):
    """Unlike FP8LINEAR_PATH, `--path` leaves layers on the CPU alone, so that tests can move them to and fro."""
    option = request.config.getoption
    chosen, on_gpu = option("--path"), request.node.get_closest_marker("gpu")
    if option("--simulate"):
        if not chosen or on_gpu or "device" not in request.fixturenames:
            pytest.skip("--simulate needs --path, and takes the CPU case of tests that run on either device")
        Simulator(monkeypatch, CHIPS[chosen])
    elif option("--twins") and on_gpu:
        twins.lend_to_hopper(monkeypatch)
    if chosen and (on_gpu or option("--simulate")):
        prefer_path(monkeypatch, chosen)
        if fl.select_path("mxfp8").name != chosen:
            pytest.skip(f"this GPU cannot run the path {chosen}")


def pytest_collection_modifyitems(items):
    needy = [item for item in items if item.get_closest_marker("gpu")]
    if needy and (selection := fl.select_path("fp8-block")).name == "reference":
        reason = f"no kernels here: {selection.reason}" if torch.cuda.is_available() else "needs a CUDA GPU"
        for item in needy:
            item.add_marker(pytest.mark.skip(reason=reason))


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def path(device):
    """The path that blockwise layers must take on `device`."""
    return fl.select_path("fp8-block", device=device).name
