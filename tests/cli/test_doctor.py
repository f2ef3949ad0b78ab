import json

import torch

import fp8linear as fl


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
