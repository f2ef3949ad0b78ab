"""The suite cannot pass without running the tests and the kernels that it was asked for."""

import subprocess

import pytest

import fp8linear as fl
from fp8linear.paths import PATHS
from fp8linear.quant.schemes import SCHEMES

from .support import chips
from .support.forks import run_python
from .support.sampling import SHARES, sample_of, share
from .support.simulator import needs_simulator

CAPABILITIES = [(7, 5), (8, 0), (8, 6), (8, 9), (9, 0), (10, 0), (10, 3), (10, 7), (11, 0), (12, 0), (12, 1), (13, 0)]
OK, FAILED, REFUSED = pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED, pytest.ExitCode.USAGE_ERROR


def run_pytest(*arguments):
    program = "import pytest, sys; sys.exit(pytest.main())"
    done = run_python(
        program, "-p", "no:cacheprovider", *arguments, PYTEST_DISABLE_PLUGIN_AUTOLOAD=1, PYTEST_ADDOPTS=""
    )
    return done.returncode, done.stdout + done.stderr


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
    plugin = "-p", "tests.support.pretend_gpu", "tests/support/pretend_gpu.py"
    ending, output = run_pytest(*plugin, f"--basetemp={tmp_path}", *flags.split())
    assert (ending, words in output) == (status, True), output


@pytest.mark.parametrize(
    ("name", "text", "passes"),
    [
        ("test_b.py", "@pytest.mark.skipif(True, reason='no g++')\ndef test(): pass", False),
        ("test_b.py", "def test(): pytest.importorskip('a_renamed_module')", False),
        ("test_b.py", "pytest.importorskip('a_renamed_module')", False),
        ("test_b.py", "@pytest.mark.xfail\ndef test(): assert False", False),
        ("conftest.py", "collect_ignore_glob = ['test_*.py']", False),
        ("../conftest.py", "collect_ignore = ['folder']", False),
        ("test_b.py", "def test(): pytest.skip('needs a git checkout')", True),
    ],
)
def test_ci_fails_if_a_test_does_not_run(tmp_path, name, text, passes):
    (tmp_path / "folder").mkdir()
    for file in ("test_top.py", "folder/test_a.py"):
        (tmp_path / file).write_text("def test(): pass")
    (tmp_path / "folder" / name).write_text(f"import pytest\n{text}")
    ending, output = run_pytest("-p", "tests.support.no_skips", tmp_path)
    assert (ending == OK, "allows no skip" not in output) == (passes, passes), output


def test_the_sample_follows_the_commit_or_else_the_source(tmp_path):
    (tmp_path / "csrc").mkdir()
    samples = []
    for text in "aab":
        (tmp_path / "csrc/kernel.cu").write_text(text)
        samples.append(sample_of(tmp_path))
    assert samples[0] == samples[1] != samples[2]

    git = ["git", "-C", tmp_path, "-c", "user.name=test", "-c", "user.email=test@example.org"]
    subprocess.run([*git, "init", "--quiet"], check=True)
    samples = []
    for text in "abc":
        subprocess.run([*git, "commit", "--quiet", "--allow-empty", "--no-gpg-sign", "--message", text], check=True)
        samples.append(sample_of(tmp_path))
        (tmp_path / "csrc/kernel.cu").write_text(text)  # mending a failure must not take its case away
        assert sample_of(tmp_path) == samples[-1]
    assert len(set(samples)) > 1
    assert sorted(item for turn in range(SHARES) for item in share(range(10), 7 + turn)) == list(range(10))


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
