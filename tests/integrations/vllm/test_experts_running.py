"""Routed experts through vLLM's modular kernel, and the layers that we leave to vLLM."""

import math
from unittest import mock

import pytest
import torch
from vllm.config import LoRAConfig, set_current_vllm_config
from vllm.model_executor.layers.fused_moe import RoutedExperts, all2all_utils, eep_reconfigure, modular_kernel
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.expert_map_manager import ExpertMapManager
from vllm.model_executor.layers.fused_moe.prepare_finalize import naive_dp_ep

from fp8linear.integrations.vllm.experts import ExpertsMethod, choice
from fp8linear.ops import packed_experts
from fp8linear.paths.selection import Selection
from fp8linear.serving import decision

from ...support.experts import assert_layer
from ..engines.checkpoints import FP8, INT8
from .expert_layers import (
    ACTIVATIONS,
    SILU,
    OneExperts,
    Sizes,
    as_checkpoint,
    expert_parallel,
    plain_experts,
    random_biases,
    stored_experts,
    tensor_parallel,
)
from .harness import RELEASE, dialect_config, not_on_0_34
from .whole import no_kernels

pytestmark = pytest.mark.usefixtures("experts_workspace")


def test_every_activation_of_vllm_is_listed():
    assert {name.partition(",")[0] for name in ACTIVATIONS} == {kind.value for kind in MoEActivation}


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_an_activation_with_biases(name, monkeypatch):
    (settings, function), kind = ACTIVATIONS[name], name.partition(",")[0]
    unfused = []

    def without_a_gpu(given, output, values, activation_config, **_):
        unfused.append((given.value, activation_config.clamp_limit, activation_config.activation_situ_beta))
        output.copy_(function(*values.chunk(2, -1)))

    monkeypatch.setattr(modular_kernel, "apply_moe_activation", without_a_gpu)
    sizes = Sizes(gated=not kind.endswith("_no_mul"))
    tensors, biases = random_biases(sizes)
    model = OneExperts(sizes, activation=kind, has_bias=True, **settings).load(stored_experts(sizes)[0] | tensors)
    model.assert_runs(function, biases)
    assert model.packed.layout.interleaved == (kind == "swigluoai")
    assert unfused == {"situ": [("situ", None, 0.5)], "swiglustep": [("swiglustep", 0.5, None)]}.get(name, [])


@pytest.mark.parametrize("split", [tensor_parallel, expert_parallel])
def test_the_ranks_results_add_up_to_the_whole_layers(split):
    sizes = Sizes(inner=256)
    biases = random_biases(sizes)[0]
    whole, *ranks = (
        OneExperts(sizes, parallel=parallel, has_bias=True).load(stored_experts(sizes)[0] | biases)
        for parallel in ({}, split(0, 2), split(1, 2))
    )
    inputs = whole.inputs()
    expected, parts = whole(*inputs).float(), torch.stack([rank(*inputs).float() for rank in ranks])
    assert ((parts.sum(0) - expected).norm(dim=1) <= 2**-7 * expected.norm(dim=1)).all()


def test_data_parallel_ranks_exchange_16_bit_tokens(monkeypatch):
    """vLLM's all-gather and reduce-scatter, with this process playing one rank after the other."""
    group = mock.Mock(**{"allocate_combine_input.return_value": None})
    for module in (naive_dp_ep, all2all_utils):
        monkeypatch.setattr(module, "get_ep_group", lambda: group)
    whole, parts = OneExperts().load(stored_experts()[0]), []
    x, ids, weights = whole.inputs(10)
    for rank, own in enumerate((slice(0, 4), slice(4, 10))):
        model = OneExperts(parallel=expert_parallel(rank, 2) | {"dp_size": 2, "dp_rank": rank})
        group.dispatch.return_value = x, weights, ids
        group.combine.side_effect = group.combine_into_output.side_effect = lambda result, *_, own=own, **__: (
            parts.append(result.float()) or result[own]
        )
        model.load(stored_experts()[0])(x[own], ids[own], weights[own])
        assert torch.equal(group.dispatch.call_args.args[0], x[own])
    expected = whole(x, ids, weights).float()
    assert ((sum(parts) - expected).norm(dim=1) <= 2**-7 * expected.norm(dim=1)).all()


def test_the_routers_weight_is_applied_once_if_it_goes_on_the_input():
    model = OneExperts(top_k=1, apply_router_weight_on_input=True).load(stored_experts()[0])
    x, ids, ones = model.inputs()
    weights = torch.rand_like(ones)
    assert_layer(model(x, ids, weights), x * weights.bfloat16(), ids, ones, model.packed, SILU)


def test_padding_rows_and_an_empty_batch():
    model = OneExperts(parallel=expert_parallel(0, 2)).load(stored_experts()[0])
    x, ids, weights = model.inputs()
    expected = model(x, ids, weights)
    x[5:], ids[5:], weights[5:] = math.nan, -1, math.nan
    result = model(x, ids, weights)
    torch.testing.assert_close(result[:5], expected[:5])
    assert not result[5:].any()
    assert model(x[:0], ids[:0], weights[:0]).shape == (0, 256)


def test_batch_invariance(monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    model = OneExperts().load(stored_experts()[0])
    assert model.packed.layout.batch_invariant
    inputs = model.inputs(40)
    assert torch.equal(model(*inputs)[:1], model(*(each[:1] for each in inputs)))


@pytest.mark.parametrize("settings", [{}, {"activation": "situ", "activation_situ_beta": 1.0}])
@pytest.mark.parametrize("parallel", [{}, expert_parallel(1, 2)])
def test_a_call_finds_its_kernels_ready(settings, parallel, monkeypatch):
    monkeypatch.setattr(modular_kernel, "apply_moe_activation", lambda _, output, *more, **others: output.zero_())
    packed_experts.bind.cache_clear()
    model = OneExperts(parallel=parallel, **settings).load(stored_experts()[0])
    bound_at_load = packed_experts.bind.cache_info().misses
    for m in (1, 50):
        model(*model.inputs(m))
    assert packed_experts.bind.cache_info().misses == bound_at_load > 0
    assert packed_experts.bind.cache_info().hits >= 2


@pytest.mark.parametrize("on_load", [False, True])
def test_the_load_balancer_can_move_experts_by_their_rows(on_load):
    sizes, config = Sizes(inner=192), dialect_config(None if on_load else FP8)
    biases = random_biases(sizes)[0]
    tensors = as_checkpoint(plain_experts(sizes)) if on_load else stored_experts(sizes)[0]
    model = OneExperts(sizes, config, has_bias=True).load(tensors | biases)
    assert model.layer.quant_method.supports_eplb
    x, ids, weights = model.inputs()
    expected, order = model(x, ids, weights), torch.tensor([2, 0, 3, 1])
    for rows in model.runner.get_expert_weights():
        rows.copy_(rows[order])
    assert torch.equal(model(x, order.argsort()[ids], weights), expected)
    assert not torch.equal(model(x, ids, weights), expected)


def test_elastic_expert_parallelism_can_rebuild_the_kernel():
    model = OneExperts().load(stored_experts()[0])
    with set_current_vllm_config(model.config):
        staged = eep_reconfigure.make_eep_staged_quant_method(
            model.runner, model.layer.moe_config, all2all_manager=None
        )
    model.runner._replace_quant_method(staged)
    model.assert_runs()


def test_packed_tensors_can_be_served_by_another_process():
    from vllm.model_executor.utils import weights_already_processed

    first, second = OneExperts().load(stored_experts()[0]), OneExperts()
    for name, parameter in first.layer.named_parameters():
        setattr(second.layer, name, parameter)
    second.layer.register_buffer("fp8linear_layout", first.layer.fp8linear_layout)
    with weights_already_processed():
        second.load({})
    inputs = first.inputs()
    assert torch.equal(second(*inputs), first(*inputs))


class OwnExperts(RoutedExperts):
    pass


def _with(config, name, value):
    holder, _, leaf = name.rpartition(".")
    setattr(getattr(config, holder) if holder else config, leaf, value)
    return config


@pytest.mark.parametrize(
    ("engine", "settings", "reason"),
    [
        (("kernel_config.moe_backend", "triton"), {}, "--moe-backend asks for triton"),
        (("lora_config", LoRAConfig()), {}, "our kernels take no LoRA on experts"),
        (("quant_config.model_type", "ergo"), {}, "accepts only vLLM's own kernels"),
        (("load_config.load_format", "sharded_state"), {}, "--load-format sharded_state"),
        (None, {"parallel": {"all2all_backend": "passthrough"}}, "--all2all-backend passthrough"),
        (
            None,
            {"parallel": expert_parallel(0, 2) | {"dp_size": 2, "all2all_backend": "alltoall_batched"}},
            "--all2all-backend alltoall_batched",
        ),
        (None, {"routed_experts_cls": OwnExperts}, "a class of its own, OwnExperts"),
        (None, {"n_shared_experts": 1, "fuse_shared_experts": True}, "shared experts among the routed ones"),
        pytest.param(
            None,
            {"intermediate_size_unpadded": 100},
            "the model pads its experts",
            marks=not_on_0_34("has no such setting"),
        ),
    ],
)
def test_what_we_lack_goes_to_vllm_and_the_log_says_why(engine, settings, reason, log, monkeypatch):
    monkeypatch.setattr(ExpertMapManager, "_init_aiter_shared_experts_topK_buffer", lambda _: None)  # needs a GPU
    config = _with(dialect_config(), *engine) if engine else dialect_config()
    with no_kernels():
        assert type(OneExperts(config=config, **settings).layer.quant_method).__name__ == "Fp8MoEMethod"
    (line,) = log()
    assert "experts go to vLLM's Fp8MoEMethod" in line
    assert reason in line


def test_experts_in_several_schemes_are_served_in_16_bits(log):
    rotated = {"scheme": "int8-rotated", "block": [1, 128], "layers": ["model.layers.0.mlp.experts.2.up_proj"]}
    groups = [rotated, {"scheme": "int8-block", "block": [1, 128]}]
    with no_kernels():
        config = dialect_config({"quant_method": "fp8linear_mixed", "version": 1, "groups": groups})
        assert OneExperts(config=config).layer.w13_weight.dtype == torch.bfloat16
        assert isinstance(
            OneExperts(config=config, prefix="model.layers.1.mlp.experts").layer.quant_method, ExpertsMethod
        )
    assert "several schemes" in log()[0]


def test_adapters_for_other_layers_leave_the_experts_to_us():
    config = _with(dialect_config(), "lora_config", LoRAConfig(target_modules=["o_proj"]))
    with no_kernels():
        assert isinstance(OneExperts(config=config).layer.quant_method, ExpertsMethod) == (RELEASE >= (0, 36))


@pytest.mark.parametrize(
    ("dialect", "options", "is_timed", "path", "reason"),
    [
        (FP8, {}, True, "hopper", ""),
        (FP8, {}, False, "ada", "ours have not been timed on this GPU"),
        (FP8, {"experts": "fp8linear"}, False, "ada", ""),
        (FP8, {"path": "ada"}, False, "ada", ""),
        (INT8, {}, False, "ada", ""),  # which vLLM has no method for
        (None, {"scheme": "int8-rotated"}, False, "ada", ""),
        (FP8, {"experts": "fp8linear"}, False, "reference", "this GPU has no kernels of ours for fp8-block experts"),
    ],
)
def test_on_an_untimed_gpu_vllm_keeps_what_it_has_a_method_for(
    dialect, options, is_timed, path, reason, log, monkeypatch
):
    monkeypatch.setattr(choice, "capability_of", lambda _: (8, 9))
    monkeypatch.setattr(decision, "is_timed", lambda _: is_timed)
    monkeypatch.setattr(decision, "select_path", lambda *_, **asked: Selection(path, None, "", asked["path"] != "auto"))
    with no_kernels():
        method = OneExperts(config=dialect_config(dialect, options)).layer.quant_method
    assert type(method).__name__ == "Fp8MoEMethod" if reason else isinstance(method, ExpertsMethod)
    assert [reason in line for line in log()] == [True] * bool(reason)


def test_a_layer_with_constants_in_place_of_some_experts_goes_to_vllm(log):
    model = OneExperts()
    model.layer.moe_config.require_partial_expert_execution = True
    with set_current_vllm_config(model.config), no_kernels():
        assert type(model.quant_config.get_quant_method(model.layer, model.layer.layer_name)).__name__ == "Fp8MoEMethod"
    assert "replaces some of its experts by constants" in log()[0]
