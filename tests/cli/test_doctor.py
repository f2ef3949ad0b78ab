import json

import pytest
import torch

import fp8linear as fl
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
def test_it_gives_the_flags_verdict_on_vllm(run, monkeypatch, serves):
    def verdict():
        print("a line of vLLM's log")
        return compatibility.Verdict("9.9", serves, "what the flag would say")

    monkeypatch.setattr(compatibility, "verdict", verdict)
    status, out, err = run("doctor", "--json")
    assert (status, json.loads(out)["vllm"]) == (0 if serves else 1, "what the flag would say")
    assert ("error: what the flag would say" in err) != serves
    assert "- Serving: what the flag would say" in run("doctor").out


def test_without_vllm_it_says_nothing_of_serving(run, monkeypatch):
    monkeypatch.setattr(compatibility, "verdict", lambda: None)
    status, out, _ = run("doctor")
    assert (status, "Serving" in out) == (0, False)
