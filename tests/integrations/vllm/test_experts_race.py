"""On a GPU that our kernels were never timed on, they race vLLM's method before a layer is built."""

from types import SimpleNamespace

import pytest
import torch
from vllm.model_executor.layers.fused_moe import UnquantizedFusedMoEMethod
from vllm.model_executor.layers.quantization.fp8 import Fp8MoEMethod
from vllm.model_executor.layers.quantization.online.requantization import skip_checkpoint_backend_selection
from vllm.v1.worker import workspace

from fp8linear.integrations.vllm.experts import ExpertsMethod, race
from fp8linear.paths import self_check
from fp8linear.paths.reference import ReferencePath
from fp8linear.paths.self_check import race as timing

from ...paths.conftest import offer  # noqa: F401
from ..engines.checkpoints import FP8, INT8
from .expert_layers import PREFIX, OneExperts
from .harness import dialect_config

pytestmark = pytest.mark.usefixtures("experts_workspace")


class Untimed(ReferencePath):
    name = "untimed"


@pytest.fixture
def rival(offer, monkeypatch):  # noqa: F811
    """vLLM's methods need a GPU, so their calls take `microseconds` by decree, and ours 1000."""
    offer(Untimed())
    monkeypatch.setattr(race, "capability_of", lambda _: (10, 0))
    monkeypatch.setattr(self_check, "verdict_on", lambda *_: None)
    rival = SimpleNamespace(microseconds=0, layers=set())

    def apply(method, layer, **_):
        workspace.current_workspace_manager().get_simultaneous(((2**24,), torch.uint8))
        rival.layers.add((type(method), tuple(layer.w13_weight.shape), bool(layer.w13_weight.view(torch.uint8).any())))
        return rival.microseconds

    for method in (Fp8MoEMethod, UnquantizedFusedMoEMethod):
        monkeypatch.setattr(method, "process_weights_after_loading", lambda *_: None)
        monkeypatch.setattr(method, "get_fused_moe_quant_config", lambda *_: None)
        monkeypatch.setattr(method, "is_monolithic", False)
        monkeypatch.setattr(method, "apply", apply)
    monkeypatch.setattr(timing, "_ROUNDS", 0)
    monkeypatch.setattr(timing, "_time", lambda call, x, ids, weights: call(x, ids[0], weights[0]) or 1000)
    with skip_checkpoint_backend_selection():
        yield rival


@pytest.mark.parametrize(("microseconds", "is_ours"), [(500, False), (2000, True)])
def test_the_faster_serves_and_the_verdict_is_kept(rival, microseconds, is_ours, log):
    rival.microseconds, config = microseconds, dialect_config(FP8)
    assert isinstance(OneExperts(config=config).layer.quant_method, ExpertsMethod if is_ours else Fp8MoEMethod)
    assert rival.layers == {(Fp8MoEMethod, (4, 256, 256), True)}
    assert any("slower on this GPU: 1000, 1000, 1000 µs" in line for line in log()) != is_ours

    registry, scratch = config.compilation_config, workspace.current_workspace_manager()._current_workspaces[0]
    assert list(registry.static_forward_context) == registry.static_all_moe_layers == [PREFIX]
    assert scratch is None or len(scratch) < 2**24

    rival.layers.clear()
    self_check._verdicts.clear()  # as in another process
    assert isinstance(OneExperts(config=config).layer.quant_method, ExpertsMethod) == is_ours
    assert not rival.layers


def test_16_bits_are_the_rival_only_for_a_16_bit_checkpoint(rival, log):
    rival.microseconds = 500
    assert isinstance(OneExperts(config=dialect_config(INT8)).layer.quant_method, ExpertsMethod)
    assert not rival.layers
    layer = OneExperts(config=dialect_config(None, {"scheme": "int8-block"})).layer
    assert isinstance(layer.quant_method, UnquantizedFusedMoEMethod)
    assert "experts are served in 16 bits, because our kernels are slower" in log()[0]


def test_a_rival_that_cannot_run_loses(rival, monkeypatch):
    monkeypatch.setattr(Fp8MoEMethod, "apply", lambda *_, **__: 1 / 0)
    assert isinstance(OneExperts().layer.quant_method, ExpertsMethod)


def test_a_gpu_without_kernels_of_ours_leaves_the_experts_to_vllm(rival, offer, log):  # noqa: F811
    offer()
    assert isinstance(OneExperts().layer.quant_method, Fp8MoEMethod)
    assert "this GPU has no kernels of ours for fp8-block experts" in log()[0]
