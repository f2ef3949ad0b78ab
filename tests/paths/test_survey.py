"""`fp8linear doctor --full`. On the CPU the paths and the clock are made up, and all else is real."""

import getpass
import json
import platform
from functools import partial
from importlib import import_module
from pathlib import Path

import pytest
import torch

import fp8linear as fl
from fp8linear.bench import cases, privacy, shapes, survey, timing
from fp8linear.cli import main
from fp8linear.cuda import rates
from fp8linear.ops import packed, packed_experts
from fp8linear.paths import self_check
from fp8linear.paths.diagnosis import diagnose
from fp8linear.paths.self_check import trial

from .test_configs_check import Faulty

UUID = "GPU-0b6c1f0e-9d2a-4c57-8e13-5a7f42d9c6b1"
PERSONAL = "Grace Doe", "gdoe", "lab-box7", "example.org", UUID[4:12], "192.0.2.7", "1652522071234", "secret-project"


@pytest.fixture
def someone(monkeypatch):
    monkeypatch.setattr(Path, "home", lambda: Path("/home/Grace Doe"))
    monkeypatch.setattr(getpass, "getuser", lambda: "gdoe")
    monkeypatch.setattr(platform, "node", lambda: "lab-box7.example.org")


@pytest.fixture
def doctor(capsys):
    def run(*flags):
        capsys.readouterr()
        with pytest.raises(SystemExit) as ending:
            main(["doctor", *flags])
        return ending.value.code, *capsys.readouterr()

    return run


@pytest.fixture
def card(monkeypatch):
    """Our layers take 10 µs on it, and any other 25."""

    def microseconds(layers, x):
        return 10.0 if isinstance(getattr(layers[0], "args", layers)[0], torch.nn.Module) else 25.0

    monkeypatch.setattr(timing, "microseconds", microseconds)
    monkeypatch.setattr(timing, "copies_needed", lambda *_: 1)
    monkeypatch.setattr(timing, "cold_bytes", lambda: 1)
    monkeypatch.setattr(timing, "check_gpu", lambda: None)
    monkeypatch.setattr(timing, "ceilings", lambda: (3000.0, 1500.0))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "Card")
    monkeypatch.setattr(rates, "of", lambda _: rates.Rates.usual((10, 0)))
    monkeypatch.setattr(survey, "describe", lambda _: "Card, compute capability 10.0")
    monkeypatch.setattr(survey, "capability_of", lambda _: (10, 0))
    monkeypatch.setattr(survey, "resolve", torch.device)
    monkeypatch.setattr(shapes, "SURVEY_SHAPES", [shapes.Shape(64, 128), shapes.Shape(32, 256)])
    monkeypatch.setattr(shapes, "SURVEY_EXPERTS", [shapes.ExpertsShape(2, 1, 128, 128)])
    monkeypatch.setattr(shapes, "SURVEY_TOKENS", (1, 41))
    monkeypatch.setattr(packed, "capability_of", lambda _: (10, 0))
    monkeypatch.setattr(packed_experts, "capability_of", lambda _: (10, 0))
    monkeypatch.setenv("FP8LINEAR_SELF_CHECK", "untimed")
    monkeypatch.setattr(import_module("fp8linear.cli.doctor"), "survey", partial(survey.survey, device="cpu"))


@pytest.mark.usefixtures("card")
def test_every_kind_of_weights_is_checked_and_timed(offer, doctor):
    offer(Faulty("first"))
    status, out, _ = doctor("--full", "--scheme", "int8-rotated", "--no-rivals")
    assert status == 0, out
    rows = [line.strip("| ").split(" | ") for line in out.splitlines() if line.startswith("| int8")]
    kinds = [
        f"int8-rotated {kind}" for kind in ("1×128", "channel", "1×128 experts", "channel experts", "tensor experts")
    ]
    assert [row[:3] for row in rows[:5]] == [[kind, "first", "passed"] for kind in kinds]
    assert [[*row[:4], row[5]] for row in rows[5:]] == [
        [kind, "first", m, "10.0", "2.50×"] for kind in kinds[:3] for m in ("1", "41")
    ]
    assert [each.block for each in diagnose().devices[0].configs["int8-rotated"]] == ["1×128", "channel"]
    assert "first for channel scales: passed" in doctor()[1]


@pytest.mark.usefixtures("card")
def test_on_a_tested_chip_it_goes_beyond_the_sample_and_layers_heed_it(offer, doctor, monkeypatch):
    offer(Faulty("first", lambda gemm, m: gemm.config == "wide"), Faulty("next"))
    monkeypatch.setattr(self_check, "TIMED", {(10, 0)})
    assert fl.select_path("mxfp8", block=(1, 32)).name == "first"
    status, out, _ = doctor("--full", "--scheme", "mxfp8", "--no-rivals")
    assert (status, "| mxfp8 1×32 | next | passed | 10 problems in 2 configs |" in out) == (1, True)
    self_check._verdicts.clear()  # as in another process
    with pytest.warns(fl.SlowPathWarning, match="in wide"):
        assert fl.select_path("mxfp8", block=(1, 32)).name == "next"


@pytest.mark.usefixtures("card", "someone")
@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_faults_are_reported_without_personal_details(offer, doctor, monkeypatch, tmp_path, flags):
    def refuse(*_, **__):
        raise RuntimeError(f"gdoe on lab-box7 has no /home/Grace Doe/secret-project/a.cu or {tmp_path} for {UUID}")

    offer(Faulty("first", lambda gemm, m: gemm.config == "wide"), Faulty("next", lambda gemm, m: m == 41))
    monkeypatch.setattr(cases, "_bf16", refuse)
    monkeypatch.setattr(survey, "ExpertsBenchmark", refuse)
    status, out, err = doctor("--full", "--scheme", "mxfp8", "--no-rivals", *flags)
    assert (status, "first: it gave a wrong result" in err) == (1, True)
    assert [word for word in (*PERSONAL, str(tmp_path)) if word in out] == []
    out = "".join(json.loads(out)["faults"]) if flags else out.replace("\\", "")
    assert "mxfp8 1×32: the timed result for 41 tokens is off by" in out
    assert "experts: RuntimeError: <name> on <name> has no <path> or <path> for <id>" in out


@pytest.mark.usefixtures("someone")
@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("No such file: '/data/secret-project/x.cu'", "No such file: '<path>'"),
        ("at ~/secret-project/a.py:12, ../secret-project/b", "at <path>, <path>"),
        ("-I/opt/secret-project failed", "-I<path> failed"),
        ("see https://example.org/gdoe", "see <path>"),
        ("in torchinductor_gdoe on LAB-BOX7.example.org", "in torchinductor_<name> on <name>"),
        ("grace@example.org, 192.0.2.7, 2001:db8::7:1", "<address>, <address>, <address>"),
        ("serial 1652522071234", "serial <id>"),
        ("3 of 408 values, 900 GB/s; [0, 1] is 1.5, in Decode(block_m=8); NVRTC 12.6", None),
    ],
)
def test_scrubbing(text, expected):
    assert privacy.scrub(text) == (expected or text)


def test_a_user_with_the_name_of_a_path_leaves_no_gap(monkeypatch):
    monkeypatch.setattr(getpass, "getuser", lambda: "ada")
    assert privacy.scrub("against 7 on ada, in /home/ada", ["ada"]) == "against 7 on ada, in <path>"


@pytest.mark.parametrize(
    ("flags", "mode", "message"),
    [
        (["--full"], "full", "needs a CUDA GPU"),
        (["--full"], "off", "would skip the checks"),
        (["--full", "--scheme", "fp4"], "full", "unknown scheme"),
        (["--scheme", "mxfp8"], "full", "add --full"),
    ],
)
def test_bad_input_is_one_line(doctor, monkeypatch, flags, mode, message):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setenv("FP8LINEAR_SELF_CHECK", mode)
    status, out, err = doctor(*flags)
    assert (status, out, err.count("\n"), message in err) == (1, "", 1, True)


@pytest.mark.gpu
def test_a_report_on_this_gpu(doctor, monkeypatch, request):
    if request.config.getoption("--twins"):
        pytest.skip("the self-check's child process would not have the twins")
    monkeypatch.setattr(shapes, "SURVEY_TOKENS", (1, 256))
    monkeypatch.setattr(trial, "CONFIG_SHAPES", trial.CONFIG_SHAPES[:1])  # the others compile for too long
    monkeypatch.setenv("FP8LINEAR_SELF_CHECK", "full")
    status, out, _ = doctor("--full", "--scheme", "mxfp8", "--no-rivals")
    assert status == 0, out
    assert out.count("| mxfp8 1×32") >= 6
