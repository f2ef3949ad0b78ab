import gc
import os
import zlib
from collections import defaultdict

import pytest
import torch
from hypothesis import HealthCheck, settings

from .support import chips, no_skips, twins
from .support.sampling import SHARES, sample_of, share
from .support.simulator import CHIPS, Simulator, needs_simulator

os.environ.update(VLLM_HOST_IP="127.0.0.1", VLLM_NO_USAGE_STATS="1", GLOO_SOCKET_IFNAME="lo")
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "0")  # its vectorized CPU code takes three times as long to build
if "PYTEST_XDIST_WORKER" in os.environ:  # each worker has one core, and so do its child processes
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)

# The libraries' millions of objects live to the end, so the collector runs seldom, and after the imports skips them.
gc.set_threshold(50_000, 20)

settings.register_profile(
    "quick", max_examples=40, deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")

SIMULATED = [name for name in CHIPS if name != "cublaslt"]  # cuBLASLt's GEMM is no kernel of ours
MOST_WORKERS = 4  # each imports vLLM, which takes time and memory


def pytest_addoption(parser):
    parser.addoption("--path", choices=list(CHIPS), help="pass over the paths that come before this one")
    parser.addoption("--twins", action="store_true", help="let an H100 run Blackwell's paths, on software twins")
    parser.addoption("--simulate", action="store_true", help="run only the tests that take a device, on the simulator")
    parser.addoption("--thorough", action="store_true", help="compile and simulate every combination, not a sample")
    parser.addoption("--sample", type=int, help="take this sample of the slow combinations, not the commit's")
    parser.addoption("--no-skips", action="store_true", help="fail if a test is skipped or ignored, as CI does")
    parser.addoption("--require-gpu", action="store_true", help="fail, and do not skip, if no GPU can run our kernels")


def pytest_configure(config):
    if config.option.sample is None:
        config.option.sample = sample_of()
    if config.getoption("--no-skips"):
        config.pluginmanager.register(no_skips)
    _refuse_kernels_that_cannot_run(config)


def pytest_report_header(config):
    return [] if config.getoption("--thorough") else [f"repeat this run with --sample {config.option.sample}"]


def _refuse_kernels_that_cannot_run(config):
    """A run that asks for kernels that this machine cannot run would skip everything, and so pass."""
    chosen, lack = config.getoption("--path"), _lack_of_a_gpu()
    if config.getoption("--simulate"):
        if chosen not in (None, *SIMULATED):
            raise pytest.UsageError(f"the simulator cannot run {chosen}; choose one of {', '.join(SIMULATED)}")
    elif lack and (chosen or config.getoption("--require-gpu")):
        raise pytest.UsageError(f"this run {lack}; use --simulate to run the kernels on the CPU")
    elif chosen:
        on_twins = config.getoption("--twins") and chips.runs_on_twins(chosen)
        if not (on_twins or chips.can_run(chosen, *chips.this_gpu())):
            raise pytest.UsageError(f"this GPU cannot run the path {chosen}; on an H100, add --twins")


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    return min(MOST_WORKERS, len(os.sched_getaffinity(0)))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    items[:] = [item for item in items if _is_wanted(item, config.getoption)]
    if not (config.getoption("--thorough") or config.getoption("--simulate")):
        left_out = _beyond_the_sample(items, config.option.sample)
        items[:] = [item for item in items if item not in left_out]
    if lack := _lack_of_a_gpu():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason=lack))


def pytest_collection_finish():
    gc.freeze()


def _is_wanted(item, option):
    """Every test that takes `device` has simulated cases. Without --simulate, only those of marked tests run."""
    simulated = _simulated_path(item)
    if option("--simulate"):
        return simulated is not None and option("--path") in (None, simulated)
    marked = item.get_closest_marker("simulated") and not item.get_closest_marker("slow_to_simulate")
    return simulated is None or marked


def _beyond_the_sample(items, sample):
    """The paths take a test's simulated cases in turns. Every case still runs on two paths, and every test on all."""
    cases = defaultdict(list)
    for item in filter(_simulated_path, items):
        cases[item.function, _simulated_path(item)].append(item)
    return {
        item
        for (_, path), own in cases.items()
        if len(own) >= SHARES
        for item in set(own) - set(share(own, sample + SIMULATED.index(path)))
    }


def _simulated_path(item):
    case = item.callspec.params.get("device") if hasattr(item, "callspec") else None
    return case if case in SIMULATED else None


def _lack_of_a_gpu():
    """The only reasons to skip a GPU test. A missing compiler or a failed self-check is none."""
    if torch.version.cuda is None or not torch.cuda.is_available():
        return "needs a CUDA GPU"
    if chips.expected_path("fp8-block", *chips.this_gpu()) == "reference":
        return "needs a GPU of compute capability 8.0 or later"
    return None


@pytest.fixture(autouse=True)
def _gpu_path(request, monkeypatch):
    """Unlike FP8LINEAR_PATH, `--path` leaves layers on the CPU alone, so that tests can move them to and fro."""
    if request.node.get_closest_marker("gpu"):
        if request.config.getoption("--twins"):
            twins.lend_to_hopper(monkeypatch)
        if chosen := request.config.getoption("--path"):
            chips.prefer_path(monkeypatch, chosen)
        chips.demand_expected_paths(chosen)
        chips.forbid_falling_back(monkeypatch)


@pytest.fixture
def sample(request):
    """Thins a list of kernels to compile. Each case of a test takes its own share of them."""
    if request.config.getoption("--thorough"):
        return list
    return lambda kernels: share(kernels, request.config.option.sample + zlib.crc32(request.node.name.encode()))


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _fresh_compiler():
    """PyTorch's own modules share one compiled frame, so one test's shapes would make the next one's dynamic."""
    torch.compiler.reset()


@pytest.fixture(
    params=[
        "cpu",
        pytest.param("cuda", marks=pytest.mark.gpu),
        *(pytest.param(name, id=f"simulated-{name}", marks=needs_simulator) for name in SIMULATED),
    ]
)
def device(request, monkeypatch):
    if request.param not in SIMULATED:
        return request.param
    Simulator(monkeypatch, CHIPS[request.param])
    chips.prefer_path(monkeypatch, request.param)
    chips.demand_expected_paths(request.param)
    return "cpu"


@pytest.fixture
def path_of(request, device):
    """Gives the path that layers of a scheme must take on `device`."""
    if device == "cuda":
        return lambda scheme: chips.expected_path(scheme, *chips.this_gpu(), request.config.getoption("--path"))
    return lambda scheme: _simulated_path(request.node) or "reference"


@pytest.fixture
def path(path_of):
    return path_of("fp8-block")
