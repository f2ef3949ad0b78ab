"""vLLM's routers: which of them our kernels stand in for, and that they then choose the same experts."""

from unittest import mock

import pytest
import torch
from vllm.forward_context import get_forward_context, set_forward_context
from vllm.model_executor.layers.fused_moe.router import grouped_topk_router

from ...support.experts import assert_layer
from ...support.simulator import Simulator, needs_simulator
from ..engines.checkpoints import FP8
from .expert_layers import EXPERTS, SILU, TOP_K, OneExperts, stored_experts
from .harness import dialect_config

pytestmark = [needs_simulator, pytest.mark.usefixtures("experts_workspace")]

CORRECTION = {"e_score_correction_bias": torch.tensor([0.3, -0.2, 0.0, 0.1])}
GROUPS = {"use_grouped_topk": True, "num_expert_group": 2, "topk_group": 1}
ROUTERS = {
    "softmax": {"renormalize": True},
    "softmax over all": {"renormalize": False},
    "sigmoid": {"scoring_func": "sigmoid"},
    "corrected": {"scoring_func": "sigmoid", "routed_scaling_factor": 2.5, **CORRECTION},
    "corrected softmax": {"renormalize": False, **CORRECTION},
    "grouped": {"renormalize": False, "routed_scaling_factor": 1.5, **GROUPS},
    "grouped and corrected": {"scoring_func": "sigmoid", "routed_scaling_factor": 2.5, **GROUPS, **CORRECTION},
}


@pytest.fixture
def gpu(monkeypatch):
    return Simulator(monkeypatch, (9, 0))


def by_vllm(settings, x, logits):
    """The ids and weights of vLLM's own plain PyTorch, which covers every rule."""
    weights, ids = grouped_topk_router.grouped_topk.__wrapped__(
        x,
        logits.float(),
        TOP_K,
        settings.get("renormalize", True),
        settings.get("num_expert_group", 1),
        settings.get("topk_group", 1),
        settings.get("scoring_func", "softmax"),
        settings.get("routed_scaling_factor", 1.0),
        settings.get("e_score_correction_bias"),
    )
    return ids, weights


def loaded(m=9, **settings):
    model = OneExperts(**settings).load(stored_experts()[0])
    return model, model.inputs(m)[0], (torch.rand(m, 64).argsort(1)[:, :EXPERTS] / 16 - 2).bfloat16()


@pytest.mark.parametrize("m", [1, 9])
@pytest.mark.parametrize("settings", ROUTERS.values(), ids=ROUTERS)
def test_our_kernels_choose_as_vllm_does(gpu, settings, m):
    model, x, logits = loaded(m, **settings)
    _, result = model.runner._apply_quant_method(x, logits, None)
    assert "LOGITS" in dict(gpu.launched[0].defines)
    assert_layer(result, x, *by_vllm(settings, x, logits), model.packed, SILU)


def test_rows_that_only_fill_a_graph_take_no_expert(gpu):
    model, x, logits = loaded()
    with set_forward_context(None, model.config):
        get_forward_context().is_padding = torch.arange(12) >= 7
        _, result = model.runner._apply_quant_method(x, logits, None)
    assert result.any(1).tolist() == [True] * 7 + [False] * 2


@pytest.mark.parametrize(
    "settings",
    [
        {"scoring_func": "sqrtsoftplus", **CORRECTION},
        {"custom_routing_function": mock.Mock()},
        {"top_k": 1, "apply_router_weight_on_input": True},
        GROUPS | {"num_expert_group": 4, "topk_group": 2},
    ],
)
def test_other_routers_stay_vllms(gpu, settings):
    assert not loaded(**settings)[0].layer.quant_method.is_monolithic


def test_the_option_and_an_untimed_gpu_leave_the_router_to_vllm(monkeypatch):
    for capability, options in (((9, 0), {"fuse_steps": False}), ((8, 9), {"experts": "fp8linear"})):
        Simulator(monkeypatch, capability)
        assert not loaded(config=dialect_config(FP8, options))[0].layer.quant_method.is_monolithic


@pytest.mark.parametrize(
    "change", [{"capture_fn": mock.Mock()}, {"renormalize": False}, {"e_score_correction_bias": torch.zeros(4).half()}]
)
def test_a_router_that_has_changed_since_the_load_runs_itself(gpu, change):
    model, x, logits = loaded(**CORRECTION)
    vars(model.runner.router).update(change)
    ids, weights = model.inputs()[1:]
    with mock.patch.object(type(model.runner.router), "_compute_routing", return_value=(weights, ids)):
        _, result = model.runner._apply_quant_method(x, logits, None)
    assert_layer(result, x, ids, weights, model.packed, SILU)
