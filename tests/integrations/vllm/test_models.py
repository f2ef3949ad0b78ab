"""Whole vLLM models, built and filled by vLLM's own loader. Only their attention kernel is replaced."""

import re

import pytest
import torch
from vllm.config import set_current_vllm_config
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.quantization.online.fp8 import Fp8PerBlockOnlineMoEMethod
from vllm.model_executor.model_loader import get_model

import fp8linear as fl
from fp8linear.integrations.vllm.methods import PackedMethod

from ..engines import checkpoints
from ..engines.checkpoints import FP8, FP8_BLOCK, INT8, QWEN3_MOE
from ..engines.oracle import Oracle
from ..engines.scenarios import SCENARIOS
from .harness import engine_config
from .models import CPU_ONLY, answer, load, load_with_experts
from .pieces import held_by

TO_VLLM = {"experts": "vllm"}

pytestmark = [CPU_ONLY, pytest.mark.usefixtures("attention_without_a_gpu")]


@pytest.mark.parametrize(
    "name", ["fp8_block", "smollm2", "ragged", "on_load", "fp16", "fused_inputs", "head", "fp8_by_row", "w8a8"]
)
def test_a_model_is_within_the_bound_of_its_engine_test(name, tmp_path):
    scenario = SCENARIOS[name]
    folder = scenario.build(tmp_path)
    model = load(folder, scenario.options)
    methods = [layer.quant_method for layer in model.modules() if isinstance(layer, LinearBase)]
    assert [isinstance(method, PackedMethod) for method in methods] == [True] * 8
    oracle, answers = Oracle(folder, scenario.options), [answer(model)]
    assert scenario.accepts(oracle.distance(answers))
    with oracle.doubled_scale("model.layers.0.mlp.down_proj"):
        assert not scenario.accepts(oracle.distance(answers))


@pytest.mark.parametrize(
    ("dialect", "method", "scale_name"),
    [(FP8, "Fp8MoEMethod", "weight_scale_inv"), (FP8_BLOCK, "CompressedTensorsW8A8Fp8MoEMethod", "weight_scale")],
)
def test_experts_go_to_vllms_method_for_the_dialect(dialect, method, scale_name, tmp_path):
    tensors = checkpoints.read(checkpoints.random_quantized_model(tmp_path, QWEN3_MOE, dialect))[1]
    model, experts = load_with_experts(tmp_path, TO_VLLM)
    assert type(experts.quant_method).__name__ == method
    scales = tensors[f"model.layers.1.mlp.experts.3.down_proj.{scale_name}"]
    assert torch.equal(getattr(experts, f"w2_{scale_name}")[3], scales)
    scales = tensors[f"model.layers.1.self_attn.o_proj.{scale_name}"]
    assert torch.equal(held_by(model.model.layers[1].self_attn.o_proj).scales, scales)


def test_16_bit_experts_go_whole_to_vllms_on_load_method(tmp_path, log):
    """The method's own work needs a GPU, so this stops at what it is given."""
    scenario = SCENARIOS["qwen3_moe_on_load"]
    tensors = checkpoints.read(scenario.build(tmp_path))[1]
    experts = load_with_experts(tmp_path, TO_VLLM)[1]
    assert type(experts.quant_method) is Fp8PerBlockOnlineMoEMethod
    assert torch.equal(experts.w2_weight[3], tensors["model.layers.1.mlp.experts.3.down_proj.weight"])
    assert "experts go to vLLM's Fp8PerBlockOnlineMoEMethod" in log()[-1]


def test_int8_experts_that_are_not_ours_are_served_in_16_bits(tmp_path, log):
    name = "model.layers.1.mlp.experts.3.down_proj.weight"
    tensors = checkpoints.read(checkpoints.random_quantized_model(tmp_path / "int8", QWEN3_MOE, INT8, "int8-block"))[1]
    weight = fl.Quantized(tensors[name], tensors[f"{name}_scale_inv"], (128, 128))
    assert torch.equal(load_with_experts(tmp_path / "int8", TO_VLLM)[1].w2_weight[3], weight.dequantize(torch.bfloat16))
    assert re.search("experts are served in 16 bits, because .* vLLM has no method for int8-block", log()[0])
    tensors = checkpoints.read(checkpoints.random_model(tmp_path / "bf16", QWEN3_MOE))[1]
    experts = load_with_experts(tmp_path / "bf16", TO_VLLM | {"scheme": "int8-block"})[1]
    assert torch.equal(experts.w2_weight[3], tensors[name])


def test_deepseek_loads_its_latent_projections(tmp_path):
    tensors = checkpoints.read(SCENARIOS["deepseek_v3"].build(tmp_path))[1]

    def weight(name):
        name = f"model.layers.1.self_attn.{name}.weight"
        return fl.Quantized(tensors[name], tensors[f"{name}_scale_inv"], (128, 128)).dequantize()

    attention = load_with_experts(tmp_path)[0].model.layers[1].self_attn
    latents = torch.cat([weight("q_a_proj"), weight("kv_a_proj_with_mqa")])
    assert torch.equal(held_by(attention.fused_qkv_a_proj).dequantize(), latents)
    attention.mla_attn.mla_attn.process_weights_after_loading()
    values = weight("kv_b_proj").view(4, 256, 512)[:, 128:].transpose(1, 2)
    torch.testing.assert_close(attention.mla_attn.mla_attn.W_UV.float(), values, rtol=2**-7, atol=0)


@pytest.mark.parametrize("dialect", [FP8, INT8])
def test_an_8_bit_kv_cache_is_within_its_bound_only_with_the_stored_scales(tmp_path, dialect):
    scenario = SCENARIOS["cache_scales"]
    config, tensors = checkpoints.read(scenario.build(tmp_path))
    if dialect is INT8:  # which vLLM has no reader for
        codes = [name for name, tensor in tensors.items() if tensor.element_size() == 1]
        tensors |= {name: (tensors[name].float() / 4).round().to(torch.int8) for name in codes}
        tensors |= {f"{name}_scale_inv": tensors[f"{name}_scale_inv"] * 4 for name in codes}
        tmp_path = checkpoints.write(tmp_path / "int8", config | {"quantization_config": INT8}, tensors)
    config = engine_config(tmp_path)
    config.cache_config.cache_dtype = "fp8"
    with set_current_vllm_config(config):
        model, oracle = get_model(vllm_config=config), Oracle(tmp_path)
    assert scenario.accepts(oracle.distance([answer(model)]))
    for layer in model.modules():
        if hasattr(layer, "_v_scale"):
            layer._v_scale.fill_(1)
    assert not scenario.accepts(oracle.distance([answer(model)]))
