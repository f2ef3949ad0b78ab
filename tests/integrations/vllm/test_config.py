"""The flag, the options, and which layers they pick."""

import copy
import json
import pickle
import re
import tomllib
from importlib.metadata import EntryPoint
from pathlib import Path
from types import SimpleNamespace

import pytest
from vllm.compilation.caching import compute_env_and_config_hashes
from vllm.config import set_current_vllm_config
from vllm.model_executor.layers.linear import ReplicatedLinear, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization import QUANTIZATION_METHODS, get_quantization_config
from vllm.model_executor.layers.quantization.fp8 import Fp8Config
from vllm.model_executor.models.utils import WeightsMapper

import fp8linear as fl
from fp8linear.integrations.vllm.config import PluginConfig
from fp8linear.integrations.vllm.flag import Flag
from fp8linear.nn import rounded

from ..engines.checkpoints import FP8, FP8_BLOCK, LLAMA
from .harness import OneLayer, column, dialect_config, engine_config, stored
from .pieces import random_weight


def quantizes(config, name):
    config.quant_config.packed_modules_mapping = {"gate_up_proj": ["gate_proj", "up_proj"]}
    with set_current_vllm_config(config):
        layer = ReplicatedLinear(128, 128, quant_config=config.quant_config, prefix=name)
    return not isinstance(layer.quant_method, UnquantizedLinearMethod)


def test_the_entry_point_registers_us_and_can_run_twice():
    project = tomllib.loads((Path(__file__).parents[3] / "pyproject.toml").read_text())["project"]
    register = EntryPoint("fp8linear", project["entry-points"]["vllm.general_plugins"]["fp8linear"], "").load()
    register()
    register()
    assert QUANTIZATION_METHODS.count("fp8linear") == 1
    assert get_quantization_config("fp8linear") is Flag


@pytest.mark.parametrize("dialect", [FP8, FP8_BLOCK, None])
def test_only_the_flag_claims_a_checkpoint(dialect):
    assert isinstance(dialect_config(dialect).quant_config, PluginConfig)
    without = dialect_config(dialect, flag=None)
    assert without.model_config.quantization == (dialect and dialect["quant_method"])
    assert not isinstance(without.quant_config, PluginConfig)


def test_a_checkpoint_that_we_cannot_serve_is_refused_at_the_start():
    with pytest.raises(fl.Error, match=r"cannot read the method 'awq'.*without --quantization fp8linear"):
        dialect_config({"quant_method": "awq", "bits": 4})


def test_a_model_with_a_method_of_its_own_keeps_it(log):
    model = SimpleNamespace(model_type="deepseek_v4")
    assert Flag.override_quantization_method(FP8, "fp8linear", model) == "deepseek_v4_fp8"
    assert "this whole model goes to vLLM's deepseek_v4_fp8" in log()[0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shceme": "mxfp8"}, "shceme: extra inputs are not permitted"),
        ({"scheme": "fp4"}, "unknown scheme 'fp4'"),
        ({"path": "volta"}, "unknown path 'volta'"),
        ({"ignore": "lm_head"}, "ignore: input should be a valid tuple"),
        ({"fuse_inputs": ["re:("]}, "not a regular expression"),
        ({"scheme": "mxfp8"}, "already quantized as fp8-block, not mxfp8"),
    ],
)
def test_a_bad_option_is_an_error(options, message):
    with pytest.raises(fl.Error, match=message):
        dialect_config(FP8, options)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda config: pickle.loads(pickle.dumps(config))])
@pytest.mark.parametrize("dialect", [FP8, FP8_BLOCK, None])
def test_the_config_reaches_workers_whole(dialect, duplicate):
    config = dialect_config(dialect, {"ignore": ["down_proj"]})
    assert quantizes(config, "up_proj")
    config = duplicate(config)
    assert (quantizes(config, "up_proj"), quantizes(config, "down_proj")) == (True, False)


def test_the_ignore_option_picks_whole_names_under_any_prefix():
    config = dialect_config(None, {"ignore": ["mlp.gate", "layers.1", "layers.2.mlp.up_proj"]})
    names = ["layers.0.mlp.gate", "layers.1.mlp.gate_up_proj", "layers.0.mlp.gate_up_proj", "layers.10.mlp.down_proj"]
    assert [quantizes(config, f"model.{name}") for name in names] == [False, False, True, True]
    with pytest.raises(fl.Error, match=r"layers.2.mlp.gate_up_proj: vLLM fuses gate_proj, up_proj .* all of them"):
        quantizes(config, "model.layers.2.mlp.gate_up_proj")


@pytest.mark.parametrize(
    ("pattern", "mapper"),
    [
        ("model.visual.fc", WeightsMapper(orig_to_new_prefix={"model.visual.": "tower."})),
        (r"re:model\.visual\..*", WeightsMapper(orig_to_new_prefix={"model.visual.": "tower."})),
        ("vision.fc", WeightsMapper(orig_to_new_regex={re.compile(r"^vision\."): "tower."})),
    ],
)
def test_an_ignore_list_follows_a_model_that_renames_its_layers(pattern, mapper):
    config = dialect_config(FP8_BLOCK | {"ignore": [pattern]})
    assert quantizes(config, "tower.fc")
    config.quant_config.apply_vllm_mapper(mapper)
    assert (quantizes(config, "tower.fc"), quantizes(config, "text.fc")) == (False, True)


def test_towers_routers_and_heads_of_a_16_bit_model_stay_as_they_are():
    config = dialect_config(None)
    names = ["visual.blocks.0.fc", "model.layers.0.mlp.gate", "score", "model.layers.0.mlp.down_proj"]
    assert [quantizes(config, name) for name in names] == [False, False, False, True]


def test_models_can_read_and_edit_an_fp8_config_as_the_stock_one():
    config = dialect_config(FP8)
    assert isinstance(config.quant_config, Fp8Config)
    assert config.quant_config.weight_block_size == [128, 128]
    config.quant_config.ignored_layers.append("tower.fc")
    assert not quantizes(config, "tower.fc")


def test_whatever_changes_the_graph_changes_the_compile_cache_key():
    def key(options=None, n=128):
        config = dialect_config(FP8, options)
        config.model_config.model = config.model_config.hf_config.name_or_path = "the same folder"
        OneLayer(column(128, n), config).load(stored(proj=random_weight(n, 128)))
        return compute_env_and_config_hashes(config)[1]

    assert key() == key()
    # Another N stands for any other layout, such as another GPU's: the engine's settings do not tell them apart.
    assert len({key(), key({"fuse_inputs": ["*"]}), key(n=256)}) == 3


def test_a_model_that_was_dequantized_and_merged_is_not_rounded_again(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA | {rounded.HISTORY: rounded.CHANGED}))
    assert engine_config(tmp_path, flag=None).quant_config is None
    with pytest.raises(fl.Error, match="dequantized"):
        engine_config(tmp_path)
