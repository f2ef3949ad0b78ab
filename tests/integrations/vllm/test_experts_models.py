"""Whole mixtures of experts in vLLM on a CPU, against the oracle of the live engines."""

import pytest
from vllm.config import set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.fused_moe.router.base_router import BaseRouter
from vllm.model_executor.model_loader import get_model

from ..engines.oracle import Oracle
from ..engines.scenarios import SCENARIOS
from .harness import engine_config
from .models import CPU_ONLY, answer

pytestmark = [CPU_ONLY, pytest.mark.usefixtures("attention_without_a_gpu", "experts_workspace")]


@pytest.fixture(autouse=True)
def _routing_without_a_gpu(monkeypatch):
    def select_experts(self, hidden_states, router_logits, **_):
        return router_logits.float().softmax(-1).topk(self.top_k)

    monkeypatch.setattr(BaseRouter, "select_experts", select_experts)


@pytest.mark.parametrize("name", ["qwen3_moe", "qwen3_moe_on_load", "qwen3_moe_rotated_tp2"])
def test_a_model_answers_like_the_oracle(name, tmp_path, log):
    scenario = SCENARIOS[name]
    config = engine_config(scenario.build(tmp_path))
    with set_current_vllm_config(config):
        model = get_model(vllm_config=config)
        runner = model.model.layers[1].mlp.experts
        runner._forward_entry = lambda *given: runner._forward_impl(*given[:4])  # vLLM's operator wants a GPU
        with set_forward_context(None, config):
            answers = [answer(model)]
    oracle = Oracle(tmp_path)
    assert scenario.accepts(oracle.distance(answers))
    with oracle.negated_expert():
        assert not scenario.accepts(oracle.distance(answers))
    (line,) = log()
    assert "; 1 layers of experts run" in line
    assert "experts go to" not in line
