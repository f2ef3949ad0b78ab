import json

import pytest
import torch

import fp8linear as fl
from fp8linear.bench import diagnosis
from fp8linear.cuda.cache import write_entry
from fp8linear.integrations.vllm import compatibility


def test_it_reports_versions_and_a_path_for_each_scheme(run):
    status, out, _ = run("doctor", "--json")
    report = json.loads(out)
    assert (status, report["versions"]["torch"]) == (0, torch.__version__)
    assert report["devices"][0]["paths"]["fp8-block"]["name"] == fl.select_path("fp8-block").name
    assert fl.select_path("int8-block").reason in run("doctor").out


def test_a_bad_setting_still_gives_the_report(run, monkeypatch):
    monkeypatch.setenv("FP8LINEAR_PATH", "volta")
    status, out, err = run("doctor")
    assert status == 1
    assert torch.__version__ in out
    assert "unknown path 'volta'" in err


@pytest.mark.parametrize("flags", [[], ["--json"], ["--experts"], ["--full"], ["--full", "--json"]])
def test_it_needs_no_gpu(run, monkeypatch, tmp_path, flags):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setenv("FP8LINEAR_CACHE_DIR", str(tmp_path))
    status, out, _ = run("doctor", *flags)
    assert (status, "sees no CUDA GPU" in out, "reference" in out) == (0, True, True)
    assert (str(tmp_path) in out) == ("--full" not in flags)


@pytest.mark.parametrize("serves", [True, False])
@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_it_gives_the_flags_verdict_on_each_engine(run, monkeypatch, engine, serves):
    def verdict():
        print("a line of vLLM's log")
        return compatibility.Verdict("9.9", serves, "what the flag would say")

    for name, judge in (("vllm", compatibility), ("sglang", diagnosis.SGLANG)):
        monkeypatch.setattr(judge, "verdict", verdict if name == engine else lambda: None)
    status, out, err = run("doctor", "--json")
    assert (status, json.loads(out)[engine]) == (0 if serves else 1, "what the flag would say")
    assert ("error: what the flag would say" in err) != serves
    assert "- Serving: what the flag would say" in run("doctor").out


def test_without_an_engine_it_says_nothing_of_serving(run, monkeypatch):
    monkeypatch.setattr(diagnosis.SGLANG, "verdict", lambda: None)
    monkeypatch.setattr(compatibility, "verdict", lambda: None)
    status, out, _ = run("doctor")
    assert (status, "Serving" in out) == (0, False)


def test_a_cache_that_cannot_be_written_must_be_filled_and_whole(run, monkeypatch, tmp_path):
    def refuse(**_):
        raise OSError("Read-only file system")

    monkeypatch.setattr(compatibility, "verdict", lambda: None)
    monkeypatch.setenv("FP8LINEAR_CACHE_DIR", str(tmp_path))
    assert "kernels, writable" in run("doctor").out
    monkeypatch.setenv("FP8LINEAR_CACHE_DIR", str(cache := tmp_path / "mounted"))
    monkeypatch.setattr("tempfile.TemporaryFile", refuse)
    assert "it is empty and cannot be written" in run("doctor").err
    write_entry(entry := cache / f"kernel-{'0' * 32}.bin", b"code")
    status, out, _ = run("doctor")
    assert (status, "kernels, read-only" in out) == (0, True)
    entry.write_bytes(b"cut")
    assert "it has 1 damaged or unreadable entries" in run("doctor").err


@pytest.mark.parametrize(
    ("driver", "built", "nvrtc", "faults"),
    [
        ((13, 0), "13.2", (13, 2), []),
        ((13, 0), "12.8", (12, 8), []),
        (None, None, None, []),
        ((12, 8), "13.0", (13, 0), ["PyTorch is built for CUDA 13", "NVRTC is built for CUDA 13"]),
        ((12, 8), "12.8", (13, 0), ["NVRTC is built for CUDA 13"]),
        ((13, 0), None, None, ["there is an NVIDIA driver"]),
    ],
)
def test_it_names_a_driver_that_cannot_run_what_is_installed(monkeypatch, driver, built, nvrtc, faults):
    monkeypatch.setattr(diagnosis, "driver_cuda", lambda: driver)
    monkeypatch.setattr(torch.version, "cuda", built)
    monkeypatch.setattr(diagnosis.compiler, "version", lambda: nvrtc)
    assert [fault.partition(",")[0] for fault in diagnosis._cuda_faults()] == faults
