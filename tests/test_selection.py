import subprocess
import sys

import pytest
import torch

import fp8linear as fl


@pytest.mark.parametrize("scheme", ["fp8-block", "int8-block"])
def test_hopper_takes_its_own_path(scheme):
    selection = fl.select_path(scheme, capability=(9, 0), nvrtc=(12, 8))
    assert (selection.name, selection.target) == ("hopper", "sm_90a")


def test_a_card_without_kernels_is_told_why():
    selection = fl.select_path("fp8-block", capability=(7, 5), nvrtc=(13, 0))
    assert selection.name == "reference"
    assert "7.5" in selection.reason


def test_a_forced_path_never_falls_back(monkeypatch):
    with pytest.raises(fl.Error, match=r"needs compute capability 9\.0"):
        fl.select_path("fp8-block", capability=(8, 0), nvrtc=(13, 0), path="hopper")
    with pytest.raises(fl.Error, match="unknown path 'volta'"):
        fl.select_path("fp8-block", path="volta")
    monkeypatch.setenv("FP8LINEAR_PATH", "hopper")
    with pytest.raises(fl.Error, match="not on an NVIDIA GPU"):
        fl.BlockFP8Linear.from_linear(torch.nn.Linear(8, 8))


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
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False set()"
