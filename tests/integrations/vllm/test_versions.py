"""Which versions of vLLM the flag serves on, and what it says of the others."""

import ast
import logging
import sys
from pathlib import Path

import pytest
import vllm
from vllm.model_executor.layers.linear import LinearMethodBase

import fp8linear as fl
from fp8linear.integrations import vllm as plugin
from fp8linear.integrations.vllm import compatibility, engine, flag
from fp8linear.integrations.vllm.config import PluginConfig
from fp8linear.serving.compatibility import ENTRY

from ..engines.checkpoints import FP8
from .harness import RELEASE, dialect_config

UTILS = "vllm.model_executor.utils"


@pytest.fixture
def as_version(monkeypatch):
    def as_version(version):
        monkeypatch.setattr(vllm, "__version__", version)
        flag._plugin.cache_clear()

    yield as_version
    flag._plugin.cache_clear()


@pytest.fixture
def _newest(as_version):
    if RELEASE < compatibility.NEWEST:
        pytest.skip("the table describes the newest vLLM that we support")
    as_version("0.99.1")


@pytest.mark.parametrize("version", ["0.34.0", "0.35.2rc1", "0.36.1.dev3+g0a1b2c3"])
def test_a_tested_version_serves_in_silence(as_version, log, version):
    as_version(version)
    assert isinstance(dialect_config(FP8).quant_config, PluginConfig)
    assert (compatibility.verdict().serves, log()) == (True, [])


def test_an_older_version_is_refused(as_version):
    as_version("0.33.1")
    with pytest.raises(fl.Error, match=r"cannot use vLLM 0.33.1: it is too old; .* install vLLM 0.34 to 0.36"):
        dialect_config(FP8)


@pytest.mark.usefixtures("_newest")
@pytest.mark.parametrize("version", ["0.99.1", "1.0.0", "0.1.dev1+g0a1b2c3"])
def test_a_newer_version_with_the_same_names_serves_after_one_line(as_version, log, monkeypatch, version):
    as_version(version)
    monkeypatch.setattr(f"{UTILS}.replace_parameter", lambda layer, param_name, new_tensor, added=None: None)
    assert all(isinstance(dialect_config(dialect).quant_config, PluginConfig) for dialect in (FP8, None))
    assert log() == [f"fp8linear: {compatibility.verdict().message}"]
    assert f"vLLM {version} is untested" in log()[0]


@pytest.mark.usefixtures("_newest")
@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda patch: patch.delattr(f"{UTILS}.replace_parameter"), f"{UTILS}.replace_parameter is gone"),
        (
            lambda patch: patch.setitem(sys.modules, "vllm.model_executor.layers.fused_moe.oracle.base", None),
            "oracle.base cannot be imported",
        ),
        (
            lambda patch: patch.setattr(f"{UTILS}.replace_parameter", lambda layer, new_tensor, param_name: None),
            "replace_parameter now takes (layer, new_tensor, param_name)",
        ),
        (
            lambda patch: patch.setattr(f"{UTILS}.is_weights_pre_processed", lambda model: None),
            "is_weights_pre_processed now takes (model)",
        ),
        (
            lambda patch: patch.setattr(LinearMethodBase, "apply", lambda self, layer, x, bias=None, out=None: None),
            "LinearMethodBase.apply now takes (layer, x, bias, out)",
        ),
        (
            lambda patch: patch.delattr(LinearMethodBase.__base__, "process_weights_after_loading"),
            "LinearMethodBase.process_weights_after_loading is gone",
        ),
        (
            lambda patch: patch.setattr(LinearMethodBase, "__abstractmethods__", frozenset({"apply", "apply_into"})),
            "LinearMethodBase demands a new method, apply_into",
        ),
    ],
)
def test_a_newer_version_that_has_changed_stops_only_the_flag_with_one_line(monkeypatch, change, named):
    change(monkeypatch)
    plugin.register()
    assert dialect_config(FP8, flag=None).model_config.quantization == "fp8"
    verdict = compatibility.verdict()
    assert (verdict.version, verdict.serves, named in verdict.message) == ("0.99.1", False, True)
    for dialect in (FP8, None):
        with pytest.raises(fl.Error) as refusal:
            dialect_config(dialect)
        assert str(refusal.value).splitlines() == [verdict.message]


def test_without_vllm_there_is_no_verdict(monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm", None)
    assert compatibility.verdict() is None


@pytest.mark.parametrize(("words", "lines"), [(["--quantization=fp8linear"], 1), (["-q", "fp8linear"], 1), ([], 0)])
def test_registering_never_raises(monkeypatch, caplog, log, words, lines):
    monkeypatch.delitem(sys.modules, flag.__name__)
    monkeypatch.delattr("vllm.model_executor.layers.quantization.base_config.QuantizationConfig")
    monkeypatch.setattr(sys, "argv", ["vllm", "serve", "model", *words])
    plugin.register()
    errors = {record.message for record in caplog.records if record.levelno == logging.ERROR}
    assert ["cannot use vLLM" in error and "QuantizationConfig" in error for error in errors] == [True] * lines


def test_the_plugin_takes_nothing_from_vllm_that_the_table_lacks():
    assert all(ENTRY.fullmatch(entry) for entries in engine.USED.values() for entry in entries)
    files = [file for file in Path(plugin.__file__).parent.rglob("*.py") if not file.stem.endswith("rivals")]
    nodes = [node for file in files for node in ast.walk(ast.parse(file.read_text()))]
    imported = {node.module for node in nodes if isinstance(node, ast.ImportFrom) and not node.level}
    imported |= {name.name for node in nodes if isinstance(node, ast.Import) for name in node.names}
    assert {module.partition(".")[0] for module in imported} & {"torch", "vllm"} == {"torch"}
