"""The GPU suite cannot pass without running the kernels that it was asked for."""

import pytest

import fp8linear as fl
from fp8linear.paths import PATHS
from fp8linear.quant.schemes import SCHEMES

from .support import chips
from .support.forks import run_python
from .support.simulator import needs_simulator

CAPABILITIES = [(7, 5), (8, 0), (8, 6), (8, 9), (9, 0), (10, 0), (10, 3), (10, 7), (11, 0), (12, 0), (12, 1), (13, 0)]
OK, FAILED, REFUSED = pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED, pytest.ExitCode.USAGE_ERROR


@needs_simulator
@pytest.mark.parametrize(
    ("flags", "status", "words"),
    [
        ("--capability 9.0 --require-gpu", OK, "1 passed"),
        ("--capability 9.0 --idle-targets sm_", FAILED, "must take the path hopper, but takes reference"),
        ("--capability 9.0 --idle-targets sm_90a", FAILED, "must take the path hopper, but takes ada"),
        ("--capability 9.0 --idle-targets sm_ --path ampere", FAILED, "ampere: it gave a wrong result"),
        ("--capability 8.6 --path hopper", REFUSED, "cannot run the path hopper"),
        ("--capability 7.5 --require-gpu", REFUSED, "8.0 or later"),
        ("--require-gpu", REFUSED, "needs a CUDA GPU"),
    ],
)
def test_a_run_on_a_pretended_gpu(tmp_path, flags, status, words):
    arguments = ["-p", "tests.support.pretend_gpu", "tests/support/pretend_gpu.py", "-p", "no:cacheprovider"]
    arguments += [f"--basetemp={tmp_path}", *flags.split()]
    done = run_python("import pytest, sys; sys.exit(pytest.main())", *arguments, PYTEST_DISABLE_PLUGIN_AUTOLOAD=1)
    assert done.returncode == status, done.stdout + done.stderr
    assert words in done.stdout + done.stderr


@pytest.mark.parametrize("nvrtc", [(12, 8), (12, 9), (13, 0)])
@pytest.mark.parametrize("capability", CAPABILITIES)
def test_the_tables_and_the_selector_agree(capability, nvrtc):
    def can_be_forced(path):
        try:
            return bool(fl.select_path("mxfp8", capability=capability, nvrtc=nvrtc, path=path))
        except fl.Error:
            return False

    assert list(chips.RUNS_ON) == list(PATHS)
    assert [path for path in PATHS if chips.can_run(path, capability, nvrtc)] == list(filter(can_be_forced, PATHS))
    for scheme in SCHEMES:
        chosen = fl.select_path(scheme, capability=capability, nvrtc=nvrtc)
        assert chosen.name == chips.expected_path(scheme, capability, nvrtc)
