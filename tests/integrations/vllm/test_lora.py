"""vLLM's LoRA manager around our layers, on the simulator's Hopper kernels."""

import pytest
import torch
from vllm.config import LoRAConfig, set_current_vllm_config
from vllm.lora import model_manager
from vllm.lora.layers import LoRAMapping
from vllm.lora.layers.base_linear import BaseLinearLayerWithLoRA
from vllm.lora.ops.triton_ops import LoRAKernelMeta
from vllm.lora.punica_wrapper import punica_gpu
from vllm.model_executor.model_loader import get_model

from ...support.adapters import assert_adapted
from ...support.simulator import Simulator, needs_simulator
from ..engines import checkpoints
from .harness import RELEASE, engine_config
from .models import CPU_ONLY
from .test_refined_head import REFINED, WEIGHT, assert_refined, hidden

pytestmark = [CPU_ONLY, needs_simulator, pytest.mark.usefixtures("attention_without_a_gpu")]
BF16, LOADED = torch.bfloat16, [7, 9]


@pytest.fixture(autouse=True)
def gpu(monkeypatch):
    """vLLM's bookkeeping for a GPU works on a CPU too, but its kernels do not."""
    monkeypatch.setattr("vllm.utils.torch_utils.PIN_MEMORY", False)
    monkeypatch.setattr(punica_gpu, "LoRAKernelMeta", LoRAKernelMeta, raising=False)
    monkeypatch.setattr(model_manager, "get_punica_wrapper", punica_gpu.PunicaWrapperGPU)
    with torch.no_grad():
        yield Simulator(monkeypatch, (9, 0))


def managed(source, options=None, flag="fp8linear", **settings):
    config = engine_config(source, options, flag=flag)
    config.lora_config = LoRAConfig(max_loras=2, lora_dtype=BF16, **settings)
    with set_current_vllm_config(config):
        model = get_model(vllm_config=config)
        manager = model_manager.LoRAModelManager(model, 8, 64, 300, config.lora_config, torch.device("cpu"), config)
    layers = [each for each in manager.modules.values() if isinstance(each, BaseLinearLayerWithLoRA)]
    for layer in layers:
        for stack in (*layer.lora_a_stacked, *layer.lora_b_stacked):
            stack.normal_(std=0.1)
    return model, layers, getattr(config.model_config.hf_config, "fp8linear_layouts", [])


def assign(layer, choices):
    ids = tuple(LOADED[choice] if choice >= 0 else 0 for choice in choices)
    layer.punica_wrapper.update_metadata(LoRAMapping(ids, ids), LOADED, 3, 300)


def lora_launches(gpu):
    launched, gpu.launched = gpu.launched, []
    return [each.name for each in launched if "lora" in each.name]


def assert_serves(layer, call, choices):
    assign(layer, choices)
    x, base = torch.randn(len(choices), layer.lora_a_stacked[0].shape[-1]).to(BF16), layer.base_layer
    adapters = layer.lora_a_stacked, layer.lora_b_stacked
    assert_adapted(call(x)[0], base.quant_method.apply(base, x), x, adapters, choices)


def test_each_kind_of_layer_gives_each_token_its_adapter(source, gpu, log):
    _, layers, _ = managed(source)
    assert [len(layer.lora_a_stacked) for layer in layers[:4]] == [3, 1, 2, 1]
    for layer in layers[:4]:
        assert_serves(layer, layer, [1, -1, 0, 1, 1])
        assert lora_launches(gpu) == ["lora_shrink", "lora_expand"]
        assert_serves(layer, layer, [-1, -1])
        assert not lora_launches(gpu)
    assert log().count("fp8linear: LoRA adapters run on our kernels") == 1


def test_one_traced_graph_serves_every_assignment(source, gpu):
    layer, graphs = managed(source)[1][0], []
    compiled = torch.compile(
        layer, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True, dynamic=True
    )
    for choices in (5 * [-1], 3 * [0, 1], [1, -1, 1, 1, 0, 0, 1]):
        assert_serves(layer, compiled, choices)
    assert len(graphs) == 1
    assert lora_launches(gpu) == 2 * ["lora_shrink", "lora_expand"]


@pytest.mark.parametrize(
    ("given", "environment"),
    [
        ({"max_lora_rank": 1}, {}),
        ({"flag": None}, {}),
        ({"options": {"fuse_steps": False}}, {}),
        ({}, {"VLLM_BATCH_INVARIANT": "1"}),
    ],
)
def test_other_adapters_stay_vllms_and_get_other_compiled_graphs(source, monkeypatch, given, environment):
    ours = managed(source)[2]
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    _, layers, facts = managed(source, **given)
    assert not any("_apply_sync" in vars(layer) for layer in layers)
    assert facts != ours


def test_a_layer_whose_input_vllm_is_to_quantize_keeps_vllms_adapters(source):
    layers = managed(source, {"fuse_inputs": ["*.gate_up_proj"]})[1]
    assert ["_apply_sync" in vars(layer) for layer in layers[:4]] == [True, True, False, True]


@pytest.mark.parametrize("targets", [["o_proj"], *[None] * (RELEASE >= (0, 35))])
def test_a_head_that_takes_no_adapter_is_refined(source, targets):
    model, x = managed(source, REFINED, target_modules=targets)[0], hidden()
    assert_refined(model.compute_logits(x), x, checkpoints.read(source)[1][WEIGHT])
