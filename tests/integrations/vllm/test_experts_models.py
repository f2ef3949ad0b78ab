"""Whole mixtures of experts in vLLM on a CPU, against the oracle of the live engines."""

import pytest
import torch
from vllm.config import set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.fused_moe.router.base_router import BaseRouter
from vllm.model_executor.model_loader import get_model

from fp8linear.quant import reference
from fp8linear.quant.schemes import FP8_BLOCK

from ..engines import checkpoints
from ..engines.oracle import Oracle
from ..engines.scenarios import SCENARIOS
from . import whole
from .harness import engine_config
from .models import CPU_ONLY, answer
from .sweep.families import FAMILIES
from .sweep.tiny import write_tiny

pytestmark = [CPU_ONLY, pytest.mark.usefixtures("attention_without_a_gpu", "experts_workspace")]


@pytest.fixture(autouse=True)
def _routing_without_a_gpu(monkeypatch):
    def select_experts(self, hidden_states, router_logits, **_):
        return router_logits.float().softmax(-1).topk(self.top_k)

    monkeypatch.setattr(BaseRouter, "select_experts", select_experts)


@pytest.mark.parametrize(
    "name", ["qwen3_moe", "qwen3_moe_on_load", "qwen3_moe_rotated_tp2", "rotated_by_row_on_load", "reencoded"]
)
def test_a_model_answers_like_the_oracle(name, tmp_path, log):
    scenario = SCENARIOS[name]
    config = engine_config(scenario.build(tmp_path), scenario.options)
    with set_current_vllm_config(config):
        model = get_model(vllm_config=config)
        runner = model.model.layers[1].mlp.experts
        runner._forward_entry = lambda *given: runner._forward_impl(*given[:4])  # vLLM's operator wants a GPU
        with set_forward_context(None, config):
            answers = [answer(model)]
    (line,) = log()
    oracle = Oracle(tmp_path, scenario.options)
    assert scenario.accepts(oracle.distance(answers))
    with oracle.negated_expert():
        assert not scenario.accepts(oracle.distance(answers))
    assert "; 1 layers of experts run" in line
    assert "experts go to" not in line
    assert all(fact in line for fact in scenario.logged)


def test_gpt_oss_fills_quarks_experts_itself(tmp_path):
    """Its code goes by the method's `weight_dtype`, and copies straight into the parameters."""
    config, tensors = checkpoints.read(write_tiny(tmp_path / "plain", FAMILIES["GptOssForCausalLM"]))
    plain = {name: tensors.pop(name) for name in list(tensors) if ".experts." in name}
    for name in (name for name in plain if name.endswith("_proj")):
        holder, _, part = name.rpartition(".")
        for expert, (matrix, bias) in enumerate(zip(plain[name].mT, plain[f"{name}_bias"], strict=True)):
            weight = reference.quantize(matrix, FP8_BLOCK, tuple(matrix.shape))
            stored = {"weight": weight.codes, "weight_scale": weight.scales.reshape(()), "bias": bias.clone()}
            stored["input_scale"] = torch.tensor(1.0)
            tensors |= {f"{holder}.{expert}.{part}.{leaf}": tensor for leaf, tensor in stored.items()}
    by_tensor = {"dtype": "fp8_e4m3", "qscheme": "per_tensor", "is_dynamic": False}
    config["quantization_config"] = {
        "quant_method": "quark",
        "global_quant_config": {"weight": by_tensor, "input_tensors": by_tensor},
        "layer_quant_config": {},
        "layer_type_quant_config": {},
        "exclude": ["lm_head", "*self_attn*", "*router*"],
        "export": {"kv_cache_group": [], "pack_method": "reorder"},
    }
    loaded = whole.load(checkpoints.write(tmp_path / "quark", config, tensors))
    assert any(name.endswith("w13_weight") for name in loaded.ours)
    assert not whole.differences(loaded, whole.load(tmp_path / "plain", flag=None), tolerance=0.05)
