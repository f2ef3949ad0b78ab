"""`fp8linear doctor`. On the CPU the paths and the clock are made up, and all else is real."""

import getpass
import json
import platform
from pathlib import Path

import pytest
import torch

import fp8linear as fl
from fp8linear.bench import cases, diagnosis, privacy, shapes, timing
from fp8linear.cli import main
from fp8linear.cuda import rates
from fp8linear.kernels import head
from fp8linear.kernels.moe import layer as grouped
from fp8linear.kernels.moe.router import Router
from fp8linear.kernels.small import SmallGemm
from fp8linear.ops import packed
from fp8linear.paths import selection, self_check
from fp8linear.paths.self_check import child, trial
from fp8linear.quant.schemes import SCHEMES

from ..support.made_up import Faulty
from ..support.simulator import Simulator, needs_simulator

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
    monkeypatch.setattr(shapes, "DOCTOR_SHAPES", [shapes.Shape(64, 128), shapes.Shape(32, 256)])
    monkeypatch.setattr(shapes, "DOCTOR_EXPERTS", [shapes.ExpertsShape(2, 1, 128, 128)])
    monkeypatch.setattr(shapes, "DOCTOR_TOKENS", (1, 41))
    monkeypatch.setattr(shapes, "DOCTOR_HEAD", (64, 128))
    monkeypatch.setattr(packed, "capability_of", lambda _: (10, 0))


def rows_of(out, start):
    rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in out.splitlines() if line.startswith("|"))
    return [row for row in rows if row[0].startswith(start)]


@pytest.mark.parametrize(
    ("flaw", "wrong"),
    [
        (None, []),
        ((head.Refiner, "__call__", lambda *_: None), ["refined head"]),
        ((SmallGemm, "__call__", lambda gemm, x, *_: x.new_zeros(len(x), gemm.n)), ["router"]),
        ((Router, "arguments", lambda rule, ids, right=Router.arguments: (2.0, *right(rule, ids)[1:])), ["router"]),
    ],
)
@needs_simulator
def test_the_head_and_the_router_are_checked(monkeypatch, flaw, wrong):
    Simulator(monkeypatch, (9, 0))
    monkeypatch.setattr(shapes, "DOCTOR_HEAD", (320, 128))
    monkeypatch.setattr(shapes, "DOCTOR_ROUTER", shapes.ExpertsShape(6, 2, 136, 128))
    monkeypatch.setattr(grouped, "MOST_TOKENS_IN_SORT", 6)
    monkeypatch.setattr(self_check, "check", lambda path, *_: self_check.Verdict(path.name, "passed", "", ""))
    monkeypatch.setenv("FP8LINEAR_SELF_CHECK", "full")
    if flaw:
        monkeypatch.setattr(*flaw)
    device = diagnosis.Device("cpu", "")
    for _, step in diagnosis._spot_checks(list(SCHEMES.values()), experts=True):
        step(device)
    assert [(each.scheme, each.path) for each in device.verdicts] == [("refined head", "hopper"), ("router", "hopper")]
    assert [each.scheme for each in device.verdicts if not each.passed] == wrong
    assert [fault.split(":")[0] for fault in device.faults] == wrong


def test_every_verdict_is_reported(offer, doctor):
    offer(Faulty("first", lambda gemm, m: True), Faulty("next"))
    status, out, _ = doctor("--scheme", "mxfp8", "--json")
    checks = json.loads(out)["devices"][0]["paths"]["mxfp8"]["checks"]
    assert [(each["path"], each["outcome"]) for each in checks] == [("first", "wrong"), ("next", "passed")]
    rows = [row[:3] for row in rows_of(doctor("--scheme", "mxfp8")[1], "mxfp8")]
    assert (status, rows[0][1], rows[1:]) == (0, "next", [["mxfp8", "first", "wrong"], ["mxfp8", "next", "passed"]])


@pytest.mark.usefixtures("card")
def test_every_kind_of_weights_is_checked_and_timed(offer, doctor):
    offer(Faulty("first"))
    status, out, _ = doctor("--full", "--scheme", "int8-rotated", "--no-rivals")
    assert status == 0, out
    rows = rows_of(out, "int8")
    kinds = [
        f"int8-rotated {kind}" for kind in ("1×128", "channel", "1×128 experts", "channel experts", "tensor experts")
    ]
    assert [row[:2] for row in rows[:5]] == [[kind, "first"] for kind in kinds]
    assert [row[1:3] for row in rows[5:11]] == [["first", "passed"]] * 6
    assert [[*row[:4], row[5]] for row in rows[11:]] == [
        [kind, "first", m, "10.0", "2.50×"] for kind in kinds[:3] for m in ("1", "41")
    ]
    self_check._verdicts.clear()  # as in another process
    assert rows_of(doctor("--scheme", "int8-rotated")[1], "int8")[1:] == rows[5:11]


@pytest.mark.usefixtures("card")
def test_an_untried_path_is_timed_beside_the_next(offer, doctor, monkeypatch):
    offer(first := Faulty("first"), Faulty("next"), Faulty("last"))
    first.untried = True
    monkeypatch.setattr(child, "run", trial.Trial.run)
    timings = json.loads(doctor("--full", "--scheme", "mxfp8", "--no-rivals", "--json")[1])["devices"][0]["timings"]
    assert [each["report"]["path"] for each in timings] == ["first", "next"] * 2


@pytest.mark.usefixtures("card")
def test_on_a_tested_chip_it_goes_beyond_the_sample_and_layers_heed_it(offer, doctor, monkeypatch):
    offer(Faulty("first", lambda gemm, m: gemm.config == "wide"), Faulty("next"))
    monkeypatch.setattr(selection, "capability_of", lambda _: (9, 0))
    assert fl.select_path("mxfp8", block=(1, 32)).name == "first"
    status, out, _ = doctor("--full", "--scheme", "mxfp8", "--no-rivals")
    assert status == 1
    assert ["mxfp8 for 1×32 scales", "next", "passed", "11 problems in 2 configs"] in rows_of(out, "mxfp8")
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
    monkeypatch.setattr(diagnosis, "ExpertsBenchmark", refuse)
    status, out, err = doctor("--full", "--scheme", "mxfp8", "--no-rivals", *flags)
    assert (status, "first: it gave a wrong result" in err) == (1, True)
    assert [word for word in (*PERSONAL, str(tmp_path)) if word in out] == []
    out = "".join(json.loads(out)["faults"]) if flags else out.replace("\\", "")
    assert "mxfp8 1×32: next's timed result for 41 tokens is off by" in out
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
        (["--full"], "off", "would skip the checks"),
        (["--full", "--scheme", "fp4"], "full", "unknown scheme"),
        (["--full"], "no", "choose full or off"),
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
    monkeypatch.setattr(shapes, "DOCTOR_TOKENS", (1, 256))
    one_shape = trial.SIZES.every_config[:1]  # the others compile for too long
    monkeypatch.setattr(trial, "SIZES", trial.SIZES._replace(every_config=one_shape))
    monkeypatch.setenv("FP8LINEAR_SELF_CHECK", "full")
    status, out, _ = doctor("--full", "--scheme", "mxfp8", "--no-rivals")
    assert status == 0, out
    assert len(rows_of(out, "mxfp8 1×32")) >= 6
