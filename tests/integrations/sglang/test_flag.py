"""The flag, its options, and what goes to SGLang's own methods."""

import argparse
import pickle
import re
import tomllib
from pathlib import Path
from pkgutil import resolve_name

import pytest
import torch

import fp8linear as fl
from fp8linear.integrations import sglang as plugin

from ...support.docs import check_options, commands
from ..engines import checkpoints as c
from . import models

pytestmark = pytest.mark.sglang

EXPERTS = "model.layers.1.mlp.experts"
ROOT = Path(__file__).parents[3]


def test_the_entry_point_adds_the_flag(sglang):
    points = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]
    assert resolve_name(points["sglang.srt.plugins"]["fp8linear"]) is plugin.register
    parser = argparse.ArgumentParser()
    sglang.ServerArgs.add_cli_args(parser)
    assert parser.parse_args(["--model-path", "dummy", "--quantization", "fp8linear"]).quantization == "fp8linear"
    for asked in map(parser.parse_args, commands("python", "-m", "sglang.launch_server")):  # in the manual
        assert asked.quantization == "fp8linear"
        check_options(asked.json_model_override_args, "sglang")


def test_one_file_imports_sglang_and_its_table_holds(sglang):
    sources = (ROOT / "fp8linear").rglob("*.py")
    assert not [file for file in sources if re.search(r"(?m)^\s*(from|import) sglang", file.read_text())]
    assert list(plugin.INTERFACE.changes()) == []


@pytest.mark.parametrize(
    ("version", "lost", "words"),
    [("1.7.0", None, "is untested"), ("1.7.0", "is_cuda", "utils.is_cuda is gone"), ("0.5.17", None, "too old")],
)
def test_another_version_is_judged_by_the_table(sglang, stored, monkeypatch, log, version, lost, words):
    monkeypatch.setattr("sglang.__version__", version)
    monkeypatch.setattr(plugin, "_plugin", plugin._plugin.__wrapped__)
    if lost:
        monkeypatch.delattr(f"sglang.srt.utils.{lost}")
    folder, _ = stored("qwen3", "fp8-native")
    if words == "is untested":
        assert "PackedMethod" in sglang.methods(sglang.load(folder)).values()
        assert words in log()
    else:
        with pytest.raises(fl.Error, match=words):
            sglang.configure(folder)
    assert sglang.configure(folder, flag=None).quantization == "fp8"


def test_without_the_flag_nothing_changes(sglang, stored, log):
    folder, _ = stored("qwen3", "fp8-native")
    sglang.configure(folder)
    stock = sglang.load(folder, flag=None)
    assert (set(sglang.methods(stock).values()), "load_weights" in vars(stock), log()) == (
        {"Fp8LinearMethod"},
        False,
        "",
    )


def test_the_config_keeps_stocks_name_and_survives_a_pickle(sglang, stored):
    config = pickle.loads(pickle.dumps(sglang.configure(stored("qwen3", "fp8-native")[0], strict=True)))
    assert (config.quantization, config.fp8linear_claim.options.strict) == ("fp8", True)


def test_the_log_says_what_serves_the_model(sglang, stored, log):
    sglang.load(stored("qwen3_moe", "fp8-native")[0], fuse_inputs=["no_such_layer"])
    assert "4 linear layers run fp8-block on path reference" in log()
    assert "2 layers of experts run fp8-block" in log()
    assert "['no_such_layer'] in the options match no layer" in log()


@pytest.mark.parametrize("ignored", ["o_proj", "experts"])
def test_ignored_layers_are_dequantized(sglang, stored, ignored):
    folder, plain = stored("qwen3_moe", "fp8-native")
    ours = sglang.load(folder, ignore=[ignored], strict=True)
    assert {kind[:11] for name, kind in sglang.methods(ours).items() if name.endswith(ignored)} == {"Unquantized"}
    models.assert_same_values(sglang.values(ours), sglang.values(sglang.load(plain, None)))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"shceme": "mxfp8"}, "shceme"),
        ({"experts": "vllm"}, "auto, sglang or"),
        ({"scheme": "mxfp8"}, "already quantized"),
    ],
)
def test_bad_options_are_refused(sglang, stored, options, words):
    with pytest.raises(fl.Error, match=words):
        sglang.load(stored("qwen3", "fp8-native")[0], **options)


@pytest.mark.parametrize("cause", ["option", "LoRA", "eplb", "a2a-backend deepep", "runner-backend asks for triton"])
def test_experts_go_to_sglang_and_the_log_says_why(sglang, stored, log, monkeypatch, cause):
    from sglang.srt.layers.moe.fused_moe_triton import layer
    from sglang.srt.layers.moe.utils import MoeA2ABackend, MoeRunnerBackend
    from sglang.srt.runtime_context import get_flags

    monkeypatch.setattr(
        layer, "create_moe_dispatcher", lambda config, **_: layer.StandardDispatcher(config)
    )  # not DeepEP's
    monkeypatch.setattr("sglang.srt.layers.deep_gemm_wrapper.ENABLE_JIT_DEEPGEMM", "deepep" in cause)
    contexts = {
        "a2a-backend deepep": get_flags().moe.override(a2a_backend=MoeA2ABackend.DEEPEP),
        "runner-backend asks for triton": get_flags().moe.override(runner_backend=MoeRunnerBackend.TRITON),
        "option": sglang.get_lora().override(),
        "LoRA": sglang.get_lora().override(enable_lora=True),
        "eplb": sglang.get_exec().moe.override(enable_eplb=True),
    }
    with contexts[cause]:
        ours = sglang.load(stored("qwen3_moe", "fp8-native")[0], experts="sglang" if cause == "option" else "auto")
    assert set(sglang.methods(ours).values()) == {"PackedMethod", "Fp8MoEMethod", "UnquantizedLinearMethod"}
    assert re.search(f"experts go to SGLang's Fp8MoEMethod .*{cause}", log())


def test_experts_that_only_we_read_are_dequantized_where_we_cannot_run_them(sglang, stored, log):
    folder, plain = stored("qwen3_moe", "int8-rotated")
    with sglang.get_exec().moe.override(enable_eplb=True):
        ours = sglang.load(folder)
        with pytest.raises(fl.Error, match="strict"):
            sglang.load(folder, strict=True)
    assert "experts are served in 16 bits" in log()
    models.assert_same_values(sglang.values(ours), sglang.values(sglang.load(plain, None)))


@pytest.mark.parametrize("cause", ["qwen3.py uses", "cpu-offload-gb", "weight-cache-mode", "startup-weight-load-mode"])
def test_a_whole_model_goes_to_sglang_or_is_refused(sglang, stored, monkeypatch, log, cause):
    from fp8linear.integrations.sglang import sources

    if cause == "qwen3.py uses":
        monkeypatch.setattr(sources, "CHECKED", re.compile("none"))
        monkeypatch.setattr("fp8linear.integrations.sglang.loader.study", sources.study.__wrapped__)
    contexts = {
        "cpu-offload-gb": sglang.get_exec().offload.override(cpu_offload_gb=1),
        "weight-cache-mode": sglang.get_model().override(weight_cache_mode="daemon"),
        "startup-weight-load-mode": sglang.get_model().override(startup_weight_load_mode="overlap"),
    }
    with contexts.get(cause, sglang.get_model().override()):
        assert set(sglang.methods(sglang.load(stored("qwen3", "fp8-native")[0])).values()) == {"Fp8LinearMethod"}
        assert re.search(f"this whole model goes to SGLang's fp8 .*{cause}", log())
        with pytest.raises(fl.Error, match="SGLang cannot serve this checkpoint itself"):
            sglang.load(stored("qwen3", "int8-rotated")[0])


@pytest.mark.parametrize("form", ["bf16", "fp8-native"])
@pytest.mark.parametrize("load_format", ["ipc_cache", "remote_instance", "flash_rl", "sharded_state", "layered"])
def test_a_load_format_that_needs_sglangs_layout_gets_stocks_config(sglang, stored, log, load_format, form):
    def config(flag):
        model_config = sglang.configure(stored("qwen3", form)[0], flag, load_format=load_format)
        quant_config = sglang.loader.built_quant_config(model_config, sglang.LoadConfig(load_format=load_format))
        return model_config.quantization, type(quant_config)

    assert config("fp8linear") == config(None)
    assert f"--load-format {load_format} needs SGLang's layout" in log()


def test_a_16_bit_model_goes_to_sglang_whole_if_its_tokens_travel(sglang, stored, log):
    from sglang.srt.layers.moe.utils import MoeA2ABackend
    from sglang.srt.runtime_context import get_flags

    with get_flags().moe.override(a2a_backend=MoeA2ABackend.DEEPEP):
        assert sglang.load(stored("qwen3", "bf16")[0]).quant_config is None
    assert "--moe-a2a-backend needs SGLang's layout" in log()


def test_the_weight_caches_process_loads_the_plugins(sglang, stored, monkeypatch):
    from sglang.srt.weight_cache import daemon

    sglang.configure(stored("qwen3", "bf16")[0])
    calls = []
    monkeypatch.setattr("sglang.srt.plugins.load_plugins", lambda: calls.append("plugins"))
    monkeypatch.setattr("fp8linear.integrations.sglang.loader.run_weight_cache_daemon", calls.append)
    pickle.loads(pickle.dumps(daemon.run_weight_cache_daemon))("arguments")
    assert calls == ["plugins", "arguments"]


def test_a_format_that_we_do_not_read_goes_to_sglang(sglang, tmp_path, log):
    awq = {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True, "version": "gemm"}
    folder = c.write(tmp_path, c.LLAMA | {"quantization_config": awq}, {})
    config = sglang.configure(folder)
    assert config.quantization == sglang.configure(folder, flag=None).quantization
    assert not hasattr(config, "fp8linear_claim")
    assert "this whole model goes to SGLang's awq" in log()


def test_on_cuda_the_method_applies_the_routed_scaling_factor(sglang, stored, monkeypatch):
    folder, _ = stored("deepseek_v3", "fp8-native")
    by_model = sglang.hidden_states(sglang.load(folder))
    with monkeypatch.context() as on_cuda:
        on_cuda.setattr("sglang.srt.utils.is_cuda", lambda: True)
        served = sglang.load(folder)
    assert models.distance(sglang.hidden_states(served), by_model) > 0.2  # both apply it
    served.model.layers[1].mlp.routed_scaling_factor = 1.0
    assert models.distance(sglang.hidden_states(served), by_model) < 0.01


@pytest.mark.parametrize(("layers", "fuses"), [([], True), (["model.layers.1.mlp.shared_experts.up_proj"], False)])
def test_a_shared_expert_joins_the_routed_ones_only_if_it_is_stored_alike(sglang, stored, tmp_path, layers, fuses):
    config, _ = c.read(stored("deepseek_v3", "fp8-native")[0])
    config["quantization_config"]["modules_to_not_convert"] += layers
    quant_config = sglang.loader.built_quant_config(
        sglang.configure(c.write(tmp_path, config, {})), sglang.LoadConfig()
    )
    assert quant_config.can_fuse_shared_expert() == fuses


def test_a_shared_expert_among_the_routed_ones(sglang, stored):
    folder, plain = stored("deepseek_v3", "fp8-native")
    with sglang.get_exec().moe.override(enforce_shared_experts_fusion=True):
        ours, stock = sglang.load(folder), sglang.load(plain, None)
    assert len(sglang.values(ours)[f"{EXPERTS}.w2_weight"]) == 5
    models.assert_same_values(sglang.values(ours), sglang.values(stock))


def test_an_input_that_is_already_quantized_is_refused(sglang, stored):
    layer = sglang.load(stored("qwen3", "fp8-native")[0]).model.layers[0].mlp.gate_up_proj
    with pytest.raises(fl.Error, match="quantized its input"):
        layer((torch.zeros(1, 256), torch.ones(1, 2)))
