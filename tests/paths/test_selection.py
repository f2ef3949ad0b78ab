import pytest
import torch

import fp8linear as fl
from fp8linear.paths import PREFER_WEIGHT_ONLY, select_quantizer, selection
from fp8linear.quant.schemes import FP8_BLOCK, MXFP8, SCHEMES

from ..support.forks import output_of
from ..support.made_up import Faulty
from ..support.simulator import Simulator, needs_simulator


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize(
    ("capability", "nvrtc", "path", "target"),
    [
        ((7, 5), (13, 0), "reference", None),
        ((8, 0), (12, 6), "ampere", "sm_80"),
        ((8, 6), (13, 0), "ampere", "sm_86"),
        ((8, 7), (13, 0), "ampere", "sm_87"),
        ((8, 9), (12, 6), "ada", "sm_89"),
        ((8, 9), (12, 4), "reference", None),
        ((9, 0), (12, 6), "hopper", "sm_90a"),
        ((10, 0), (12, 6), "reference", None),
        ((10, 1), (12, 9), "blackwell", "sm_101a"),
        ((10, 0), (12, 8), "blackwell", "sm_100a"),
        ((10, 0), (13, 0), "blackwell", "sm_100a"),
        ((10, 3), (12, 8), "ada", "sm_100"),
        ((10, 3), (12, 9), "blackwell", "sm_103a"),
        ((10, 7), (12, 8), "ada", "sm_100"),
        ((10, 7), (13, 0), "blackwell", "sm_100f"),
        ((11, 0), (12, 9), "ada", "compute_90"),
        ((11, 0), (13, 0), "blackwell", "sm_110a"),
        ((12, 0), (12, 8), "blackwell-rtx", "sm_120a"),
        ((12, 1), (12, 8), "ada", "sm_120"),
        ((12, 1), (12, 9), "blackwell-rtx", "sm_121a"),
        ((13, 0), (13, 0), "ada", "compute_90"),
    ],
)
def test_every_chip_gets_code_that_it_can_load_or_a_reason(scheme, capability, nvrtc, path, target):
    if (scheme, path) == ("mxfp8", "ada") and 10 <= capability[0] <= 12:
        path = "cublaslt"
    if (scheme, capability) == ("int8-block", (10, 3)):
        path, target = "weight-only", target.removesuffix("a")
    chosen = fl.select_path(scheme, capability=capability, nvrtc=nvrtc)
    assert (chosen.name, chosen.target) == (path, target)
    assert "{}.{}".format(*capability) in chosen.reason


@pytest.mark.parametrize(
    ("capability", "nvrtc", "wanted"),
    [((8, 9), (12, 4), "12.6"), ((10, 3), (12, 8), "12.9"), ((11, 0), (12, 9), "13.0"), ((12, 0), (12, 6), "12.8")],
)
def test_an_old_compiler_gets_one_message_with_the_version_to_install(capability, nvrtc, wanted):
    reason = fl.select_path("fp8-block", capability=capability, nvrtc=nvrtc).reason
    assert reason.count("NVRTC") == reason.count(f"NVRTC {wanted} or later") == 1


@pytest.mark.parametrize(
    ("path", "scheme", "capability", "message"),
    [
        ("ada", "fp8-block", (8, 6), r"needs compute capability 8\.9 or later and the GPU has 8\.6"),
        ("blackwell", "fp8-block", (12, 0), r"10\.x or 11\.x and the GPU has 12\.0"),
        ("blackwell-rtx", "mxfp8", (10, 0), r"12\.x and the GPU has 10\.0"),
        ("cublaslt", "mxfp8", (9, 0), r"the GPU has 9\.0"),
        ("cublaslt", "fp8-block", (10, 0), "only mxfp8"),
    ],
)
def test_a_path_cannot_be_forced_where_it_cannot_run(path, scheme, capability, message):
    with pytest.raises(fl.Error, match=message):
        fl.select_path(scheme, capability=capability, nvrtc=(13, 0), path=path)


def test_an_older_path_can_be_forced():
    assert fl.select_path("fp8-block", capability=(9, 0), nvrtc=(13, 0), path="ampere").target == "sm_90"


def test_weight_only_can_be_preferred_without_being_forced(monkeypatch):
    def chosen(**options):
        return fl.select_path("fp8-block", path=PREFER_WEIGHT_ONLY, **options).name

    cards = [chosen(capability=capability, nvrtc=(13, 0)) for capability in ((7, 5), (8, 0), (9, 0), (10, 0))]
    assert [chosen(device="cpu"), *cards] == ["reference-weight-only"] * 2 + ["weight-only"] * 3
    monkeypatch.setenv("FP8LINEAR_PATH", "ada")
    assert chosen(capability=(9, 0)) == "ada"


def test_a_preferred_path_that_is_wrong_gives_way_with_a_warning(offer):
    offer(Faulty("usual"), Faulty("weight-only", lambda gemm, m: True))
    with pytest.warns(fl.SlowPathWarning, match="weight-only: it gave a wrong result"):
        assert fl.select_path("fp8-block", path=PREFER_WEIGHT_ONLY).name == "usual"


def test_a_card_without_kernels_is_told_why():
    chosen = fl.select_path("fp8-block", capability=(7, 5), nvrtc=(13, 0))
    assert chosen.name == "reference"
    assert "7.5" in chosen.reason


def test_a_forced_path_never_falls_back(monkeypatch):
    with pytest.raises(fl.Error, match=r"needs compute capability 9\.0"):
        fl.select_path("fp8-block", capability=(8, 0), nvrtc=(13, 0), path="hopper")
    with pytest.raises(fl.Error, match="unknown path 'volta'"):
        fl.select_path("fp8-block", path="volta")
    monkeypatch.setenv("FP8LINEAR_PATH", "hopper")
    with pytest.raises(fl.Error, match="not on an NVIDIA GPU"):
        fl.BlockFP8Linear.from_linear(torch.nn.Linear(8, 8))


@needs_simulator
def test_a_path_forced_for_one_scheme_lets_the_others_be_quantized(monkeypatch):
    Simulator(monkeypatch, (10, 0))
    monkeypatch.setenv("FP8LINEAR_PATH", "cublaslt")
    chosen = [select_quantizer(scheme, torch.device("cpu")).name for scheme in (MXFP8, FP8_BLOCK)]
    assert chosen == ["cublaslt", "blackwell"]


def test_both_versions_make_the_answer_independent_of_the_environment(monkeypatch):
    monkeypatch.setenv("FP8LINEAR_PATH", "reference")
    assert fl.select_path("fp8-block", capability=(9, 0), nvrtc=(13, 0)).name == "hopper"


@pytest.mark.gpu
def test_a_gpu_warns_when_it_lands_on_the_reference_path(monkeypatch):
    monkeypatch.setattr("fp8linear.cuda.compiler.version", lambda: None)
    with pytest.warns(fl.SlowPathWarning, match="NVRTC"):
        assert fl.BlockFP8Linear.from_linear(torch.nn.Linear(8, 8, device="cuda")).path == "reference"


def test_importing_starts_nothing():
    code = (
        "import sys, torch, fp8linear; print(torch.cuda.is_initialized(), {'vllm', 'transformers'} & set(sys.modules))"
    )
    assert output_of(code).strip() == "False set()"


@pytest.mark.parametrize(("capability", "timed"), [((9, 0), True), ((8, 9), False), ((10, 0), False), (None, False)])
def test_only_hopper_has_been_timed(monkeypatch, capability, timed):
    monkeypatch.setattr(selection, "capability_of", lambda _: capability)
    assert selection.is_timed("cuda") is timed
