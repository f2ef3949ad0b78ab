"""Engine settings under which the flag must still work, or must say why it cannot."""

import os
import pickle
from types import SimpleNamespace

import pytest
import torch
from vllm.config import set_current_vllm_config
from vllm.model_executor.layers.linear import ReplicatedLinear
from vllm.model_executor.model_loader.utils import process_weights_after_loading
from vllm.model_executor.utils import weights_already_processed

import fp8linear as fl
from fp8linear.integrations.vllm.methods import PackedMethod
from fp8linear.serving.options import read_options

from ..engines.checkpoints import FP8, FP8_BLOCK
from .harness import OneLayer, column, dialect_config, gate_up, stored
from .pieces import held, random_weight


def test_an_option_can_be_a_flat_override():
    given = SimpleNamespace(**{"fp8linear": {"ignore": ["mlp"]}, "fp8linear.scheme": "mxfp8"})
    assert (read_options(given, "vllm").scheme, read_options(given, "vllm").ignore) == ("mxfp8", ("mlp",))


def test_our_variables_reach_a_worker_that_does_not_inherit_them(monkeypatch):
    """As under Ray."""
    monkeypatch.setenv("FP8LINEAR_PATH", "weight-only")
    sent = pickle.dumps(dialect_config(FP8))
    monkeypatch.delenv("FP8LINEAR_PATH")
    pickle.loads(sent)
    assert os.environ["FP8LINEAR_PATH"] == "weight-only"


def test_a_draft_with_a_config_of_its_own_gets_the_targets_options():
    with set_current_vllm_config(dialect_config(FP8, {"scheme": "fp8-block", "path": "weight-only"})):
        draft = dialect_config(None)
    assert draft.quant_config.rules.options.path == "weight-only"


@pytest.mark.parametrize(("dialect", "name"), [(FP8, "fp8"), (FP8_BLOCK, "compressed-tensors")])
def test_vllm_takes_the_routes_that_it_takes_for_the_checkpoints_own_method(dialect, name):
    """It compares this name with "fp8" to choose the all-to-all kernel of expert parallelism."""
    claimed = pickle.loads(pickle.dumps(dialect_config(dialect).model_config)).quantization
    assert (claimed == name, claimed != name, claimed == "awq", str(claimed)) == (True, False, False, "fp8linear")


def test_a_layer_has_memory_before_it_loads_if_the_engine_offloads():
    config, weight = dialect_config(None), torch.randn(64, 256).bfloat16()
    config.offload_config.uva.cpu_offload_gb = 1
    model = OneLayer(column(256, 64), config)
    assert not model.layer.weight.is_meta  # vLLM's offloader skips those that are
    found = held(model.load({"proj.weight": weight}))
    assert torch.equal(found.dequantize(), fl.quantize(weight, "fp8-block").dequantize())


def test_weights_that_another_process_has_packed_are_served_as_they_are():
    """As with `--load-format ipc_cache`, which copies parameters and buffers by name."""
    spec, x = gate_up(256, (192, 192)), torch.randn(3, 256).bfloat16()
    cache = OneLayer(spec).load(stored(gate_proj=random_weight(192, 256), up_proj=random_weight(192, 256, 1)))
    model = OneLayer(spec)
    for name, parameter in cache.layer.named_parameters():
        setattr(model.layer, name, torch.nn.Parameter(parameter.data, requires_grad=False))
    for name, buffer in cache.layer.named_buffers():
        model.layer.register_buffer(name, buffer)
    with set_current_vllm_config(model.config), weights_already_processed():
        process_weights_after_loading(model, model.config.model_config, model.device)
    assert torch.equal(model(x), cache(x))
    assert model.layer.weight.data_ptr() == cache.layer.weight.data_ptr()


@pytest.mark.parametrize(("dialect", "key"), [(FP8, "ignored_layers"), (FP8_BLOCK, "ignore")])
def test_vllm_tries_only_a_layers_own_share_of_a_long_ignore_list(dialect, key, monkeypatch):
    names = [f"model.layers.{layer}.mlp.experts.{n}.up_proj" for layer in range(100, 150) for n in range(200, 220)]
    config = dialect_config(dialect | {key: [*names, "model.layers.101.o_proj"]})
    stock, lengths = type(config.quant_config).__bases__[1], []
    choose = stock.get_quant_method

    def counting(self, layer, prefix):
        lengths.append(len(getattr(self, key)))
        return choose(self, layer, prefix)

    monkeypatch.setattr(stock, "get_quant_method", counting)
    with set_current_vllm_config(config):
        names = [f"model.layers.{layer}.o_proj" for layer in (100, 101)]
        layers = [ReplicatedLinear(128, 128, quant_config=config.quant_config, prefix=name) for name in names]
    assert [isinstance(layer.quant_method, PackedMethod) for layer in layers] == [True, False]
    assert lengths == [20, 21]
    assert len(getattr(config.quant_config, key)) == 1001
