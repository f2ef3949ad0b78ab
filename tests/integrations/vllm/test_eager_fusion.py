"""Fusion without the compiler: vLLM's own modules on the simulator's Hopper kernels, against the same ones unfused."""

import importlib
from contextlib import nullcontext
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch.nn.functional import rms_norm
from torch.utils._python_dispatch import TorchDispatchMode
from vllm.config import CompilationMode, set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers import linear
from vllm.model_executor.layers.activation import GeluAndMul
from vllm.model_executor.layers.fused_moe.router.base_router import BaseRouter
from vllm.model_executor.model_loader.reload import record_metadata_for_reloading
from vllm.model_executor.models import qwen3_next
from vllm.model_executor.models.deepseek_v2 import DeepseekV2MLP
from vllm.model_executor.models.qwen3_moe import Qwen3MoeMLP
from vllm.model_executor.models.registry import ModelRegistry
from vllm.utils.torch_utils import set_default_torch_dtype

import fp8linear as fl
from fp8linear.integrations.vllm import eager
from fp8linear.integrations.vllm.eager import mlp as fused_mlp
from fp8linear.integrations.vllm.eager import norms
from fp8linear.integrations.vllm.finished import Finished
from fp8linear.integrations.vllm.small import SmallLayer
from fp8linear.kernels.small import SmallGemm
from fp8linear.serving.formula import formula_of
from fp8linear.serving.options import Options

from ...support.chips import use_path
from ...support.simulator import needs_simulator
from ..engines import checkpoints
from .harness import RELEASE, OneLayer, fp8_config, stored
from .models import CPU_ONLY, load
from .pieces import as_rank, random_weight, reload
from .whole import no_kernels

pytestmark = [CPU_ONLY, needs_simulator]
WIDTH = 256
CODES_SINCE_0_36 = "linear_quantized" if RELEASE >= (0, 36) else "linear"


@pytest.fixture(autouse=True)
def _hopper(monkeypatch):
    use_path(monkeypatch, "cpu", "hopper")
    with torch.no_grad():
        yield


class Calls(TorchDispatchMode):
    """Our operators that run meanwhile, in order."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "fp8linear":
            self.names.append(func.overloadpacket.__name__)
        return func(*args, **kwargs or {})


def run(module, *inputs):
    with Calls() as calls:
        return module(*(each.clone() for each in inputs)), calls.names


def assert_alike(found, expected):
    """A step in FP32 moves a few values to the next FP8 code. Any mistake in a formula moves all of them."""
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    assert ((found.float() - expected.float()).norm(dim=-1) <= 0.08 * expected.float().norm(dim=-1)).all()


def tokens(count):
    return torch.randn(count, WIDTH).bfloat16()


def mlp_weights(seed=0):
    names = ("gate_proj", "up_proj", "down_proj")
    return stored(**{name: random_weight(WIDTH, WIDTH, seed + index) for index, name in enumerate(names)})


def mlp_of(kind, **settings):
    """A loaded MLP of vLLM's, which can be reloaded."""

    class Model(kind):
        load, load_weights, config, device = OneLayer.load, OneLayer.load_weights, fp8_config(), torch.device("cpu")

    with set_current_vllm_config(Model.config), set_default_torch_dtype(torch.bfloat16):
        model = Model(WIDTH, WIDTH, "silu", Model.config.quant_config, **settings)
        record_metadata_for_reloading(model)
    return model.load(mlp_weights())


class Gate(torch.nn.Linear):
    return_bias = True

    def forward(self, x):
        return super().forward(x), None


@pytest.mark.parametrize(("kind", "is_gated"), [(DeepseekV2MLP, False), (Qwen3MoeMLP, False), (Qwen3MoeMLP, True)])
def test_an_mlp_is_one_operator(kind, is_gated):
    model, x = mlp_of(kind), tokens(3)
    if is_gated:
        model.expert_gate = Gate(WIDTH, 1, dtype=torch.bfloat16)
    expected = model(x)
    assert fused_mlp.fuse_mlp(model)
    out, calls = run(model, x)
    assert calls == ["mlp"]
    assert_alike(out, expected)


def test_a_fused_mlp_sees_a_reload():
    model, x = mlp_of(DeepseekV2MLP), tokens(3)
    assert fused_mlp.fuse_mlp(model)
    before = model(x)
    reload(model, mlp_weights(3))
    out, calls = run(model, x)
    assert calls == ["mlp"]
    assert_alike(out, DeepseekV2MLP.forward(model, x))
    assert not torch.allclose(out, before)


@pytest.mark.parametrize("reduce_results", [False, True])
def test_a_rank_reduces_its_part_only_if_the_layer_would(monkeypatch, reduce_results):
    for module in (linear, fused_mlp):
        monkeypatch.setattr(module, "tensor_model_parallel_all_reduce", lambda part: 2 * part)
    with as_rank(1, 2):
        model, x = mlp_of(DeepseekV2MLP, reduce_results=reduce_results), tokens(3)
    expected = model(x)
    assert fused_mlp.fuse_mlp(model)
    assert_alike(model(x), expected)


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.gate_up_proj.register_forward_pre_hook(lambda _, inputs: -inputs[0]),
        lambda model: model.act_fn.register_forward_hook(lambda _, inputs, out: -out),
        lambda model: torch.nn.modules.module.register_module_forward_hook(lambda *_: None),
        lambda model: setattr(model.act_fn, "forward", lambda x: x[:, :WIDTH]),
        lambda model: setattr(model, "act_fn", GeluAndMul()),
        lambda model: setattr(model, "expert_gate", Gate(WIDTH, 1, dtype=torch.bfloat16)),
        lambda model: setattr(model.down_proj, "skip_bias_add", True),
    ],
)
def test_an_mlp_that_is_hooked_or_changed_later_runs_its_own_code(change):
    model, x = mlp_of(Qwen3MoeMLP), tokens(3)
    assert fused_mlp.fuse_mlp(model)
    with set_current_vllm_config(model.config), change(model) or nullcontext():
        out, calls = run(model, x)
        assert calls == ["linear", "linear"]
        assert torch.equal(out, Qwen3MoeMLP.forward(model, x))


def _stores(self, x):
    self.last = x
    return self.b(self.a(x))


def _calls_in_vain(self, x):
    self.b(x)
    return self.b(self.a(x))


@pytest.mark.parametrize(
    ("forward", "expected"),
    [
        (lambda self, x: self.b(self.a(x)), "b(a(x))"),
        (lambda self, x: self.a(x) if self.flag else self.b(x), "b(x)"),
        (lambda self, x: torch.sigmoid(self.a(x)) * x, "sigmoid(a(x)) * x"),
        (lambda self, x: self.b(self.a(x) * 2), ""),
        (lambda self, x: self.b(self.a(x)) + x, ""),
        (lambda self, x: self.a(x) if x.shape[0] > 8 else self.b(x), ""),
        (lambda self, x: self.a(x) if isinstance(x, tuple) else self.b(x), ""),
        (lambda self, x: self.a(x) if torch.is_grad_enabled() else self.b(x), ""),
        (lambda self, x: self.a(x) if self.seen else self.b(x), ""),
        (lambda self, x: self.a(x) if WIDTH else self.b(x), ""),
        (lambda self, x, scale=None: self.a(x), ""),
        (_stores, ""),
        (_calls_in_vain, ""),
    ],
)
def test_a_formula_is_known_only_if_it_holds_for_every_call(forward, expected):
    module = type("Module", (torch.nn.Module,), {"forward": forward, "flag": False, "seen": []})()
    module.a, module.b = torch.nn.ReLU(), torch.nn.ReLU()
    assert formula_of(module).text == expected
    assert not hasattr(module, "last")


@pytest.mark.parametrize(
    ("place", "engine", "options", "expected"),
    [
        ("Plain", {}, {}, True),
        ("Plain", {}, {"fuse_steps": False}, False),
        ("Plain", {"lora_config": object()}, {}, False),
        ("Plain", {"compilation_config": SimpleNamespace(mode=CompilationMode.STOCK_TORCH_COMPILE)}, {}, False),
        ("Compiled", {}, {}, False),
        ("Compiled.SharedExperts", {}, {}, True),
    ],
)
def test_only_what_no_compiler_and_no_adapter_sees_is_fused(place, engine, options, expected):
    model = mlp = mlp_of(DeepseekV2MLP)
    for name in reversed(place.split(".")):
        model = type(name, (torch.nn.Sequential,), {})(model)
        model.do_not_compile = name != "Compiled"
    defaults = {"lora_config": None, "compilation_config": SimpleNamespace(mode=CompilationMode.VLLM_COMPILE)}
    eager.fuse(model, SimpleNamespace(**defaults | engine), Options(**options))
    assert ("forward" in vars(mlp)) == expected


@pytest.fixture
def qwen3_5(tmp_path, monkeypatch, attention_without_a_gpu):
    """Loads the model that vLLM runs on NVIDIA GPUs, with PyTorch in place of its Triton kernels."""
    if RELEASE < (0, 35):
        pytest.skip("vLLM 0.34 compiles Qwen3.5")
    code = importlib.import_module(norms._MODEL)

    def add_norm(x, residual, weight, epsilon):
        total = x.float() if residual is None else x.float() + residual
        if residual is not None:
            residual.copy_(total)
        return rms_norm(total, weight.shape, weight.float() + 1, epsilon).to(x.dtype)

    def add_norm_quantize(x, residual, weight, epsilon, scale, key, write_y):
        normed = add_norm(x, residual, weight, epsilon)
        scheme, width = "int8-block" if key.dtype == torch.int8 else "fp8-block", key.scale.group_shape.col
        quantized = fl.quantize(normed, scheme, block=(1, 128) if width == 128 else "channel")
        return quantized.codes, quantized.scales.T.contiguous().T, normed if write_y else None

    def gate_output(x, gate):
        return (x * gate.sigmoid(), None) if RELEASE >= (0, 36) else x * gate.sigmoid()

    def delta_net(qkv, b, a, out, layer_name):
        out.copy_(qkv[:, -out[0].numel() :].view_as(out) * (a - b)[..., None])

    monkeypatch.setattr(code, "gemma_add_rms_norm", add_norm)
    monkeypatch.setattr(code, "gemma_add_rms_norm_quant", add_norm_quantize)
    monkeypatch.setattr(code, "fused_gdn_gated_rms_norm", lambda x, z, out, **_: out.copy_(x * z.sigmoid()))
    monkeypatch.setattr(code, "fused_allreduce_gemma_rms_norm", lambda x, residual, norm: norm(2 * x, residual))
    monkeypatch.setattr(code, "fused_allreduce_gemma_rms_norm_quant", lambda *_: None)
    monkeypatch.setattr(code, "tensor_model_parallel_all_reduce", lambda part: 2 * part)
    monkeypatch.setattr(qwen3_next, "fused_sigmoid_gate_mul", gate_output)
    monkeypatch.setattr(torch.ops.vllm, "qwen_gdn_attention_core", delta_net)
    monkeypatch.setattr(norms, "_MOST_TOKENS_OVERLAPPED", 36)
    monkeypatch.setattr(ModelRegistry, "models", dict(ModelRegistry.models))
    for name in ("Qwen3_5ForCausalLM", "Qwen3_5MoeForCausalLM"):
        ModelRegistry.register_model(name, getattr(code, name))

    def load_layers(options=(), config=checkpoints.QWEN3_5, **settings):
        options = {"ignore": ["in_proj_a", "in_proj_b"], **dict(options)}  # as in published checkpoints
        folder = tmp_path / "model"
        if not folder.exists():
            checkpoints.random_model(folder, config)
        with no_kernels():
            return load(folder, options, **settings).model.layers

    return load_layers


def assert_layers_alike(fused, plain, count, expected_calls):
    x, residual = tokens(count), tokens(count)
    found, calls = run(fused, x, residual, torch.arange(count))
    assert calls == expected_calls
    for one, other in zip(found, run(plain, x, residual, torch.arange(count))[0], strict=True):
        assert_alike(one, other)


@pytest.mark.parametrize("options", [{}, {"scheme": "int8-rotated", "block": "channel"}])
def test_the_norms_of_qwen3_5_join_the_layers_that_read_them(qwen3_5, log, options):
    """A norm with its layer shows as no operator. Layer 0 is DeltaNet, whose first norm has a second reader."""
    plain, fused = qwen3_5(options | {"fuse_steps": False}), qwen3_5(options)
    assert log()[-1] == "fp8linear: fused without the compiler: 4 norms, 2 MLPs"
    assert_layers_alike(fused[1], plain[1], 3, ["linear", "norm_mlp"])
    assert_layers_alike(fused[0], plain[0], 3, ["linear", "norm_mlp"])
    assert_layers_alike(fused[0], plain[0], 40, ["linear", "norm_mlp"])


def small_launches(monkeypatch):
    """A list that gains, for each call of a small layer's kernels, whether it had a norm."""
    calls, call = [], SmallGemm.__call__
    monkeypatch.setattr(SmallGemm, "__call__", lambda *given: calls.append(given[2] is not None) or call(*given))
    return calls


def test_delta_nets_small_layer_does_its_own_norm_unless_someone_watches(qwen3_5, monkeypatch):
    plain, fused, calls = qwen3_5({"fuse_steps": False})[0], qwen3_5()[0], small_launches(monkeypatch)
    assert_layers_alike(fused, plain, 3, ["linear", "norm_mlp"])
    assert calls == [True]
    with mock.patch.object(SmallLayer, "is_faster", return_value=False):
        assert_layers_alike(fused, plain, 3, ["linear", "linear", "norm_mlp"])
        assert_layers_alike(fused, plain, 40, ["linear", "norm_mlp"])
    with fused.linear_attn.in_proj_ba.register_forward_pre_hook(lambda *_: None):
        assert_layers_alike(fused, plain, 3, ["linear", "linear", "norm_mlp"])
    fused.input_layernorm.reduce_inputs = plain.input_layernorm.reduce_inputs = True
    assert_layers_alike(fused, plain, 3, ["linear", "linear", "norm_mlp"])
    assert calls == [True, False, False]


def test_in_a_cuda_graph_the_small_layer_takes_vllms_second_stream(qwen3_5, monkeypatch):
    plain, fused = qwen3_5({"fuse_steps": False})[0], qwen3_5()[0]
    stream, streams = object(), []
    fused.linear_attn._ba_stream, fused.linear_attn._ba_events = stream, (mock.Mock(), mock.Mock())
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    monkeypatch.setattr(torch.cuda, "stream", lambda each: streams.append(each) or nullcontext())
    assert_layers_alike(fused, plain, 3, ["linear", "norm_mlp"])
    assert streams == [stream] * 2  # ours, and then vLLM's, which finds both products ready


@pytest.mark.usefixtures("experts_workspace")
def test_the_norm_before_qwen3_5s_router_joins_it(qwen3_5, monkeypatch, log):
    monkeypatch.setattr(
        BaseRouter,
        "select_experts",
        lambda _, hidden_states, router_logits, **others: router_logits.float().softmax(-1).topk(4),
    )
    plain, fused = (qwen3_5({"fuse_steps": each}, checkpoints.QWEN3_5_MOE)[1] for each in (False, True))
    assert log()[-2:] == [
        "fp8linear: 3 small layers, such as routers, run in 16 bits on our kernel",
        "fp8linear: fused without the compiler: 4 norms, 2 MLPs",
    ]
    for runner in (plain.mlp.experts, fused.mlp.experts):  # vLLM's operator wants a GPU
        runner._forward_entry = lambda *given, runner=runner: runner._forward_impl(*given[:4])
    calls = small_launches(monkeypatch)
    with set_forward_context(None, fp8_config()):
        assert_layers_alike(fused, plain, 3, ["linear", "mlp"])
        plain.post_attention_layernorm.reduce_inputs = fused.post_attention_layernorm.reduce_inputs = True
        assert_layers_alike(fused, plain, 3, ["linear", "mlp"])
    assert calls == [True, False]


@pytest.mark.parametrize(
    ("options", "count", "expected"),
    [
        ({}, 40, ["linear", "linear", "mlp"]),
        ({"block": "channel"}, 40, ["linear_quantized", "linear", "mlp"]),
        ({"block": "channel", "path": "reference"}, 3, ["linear"] * 4),
        ({"block": "channel", "path": "reference"}, 40, ["linear_quantized", "linear"] * 2),
        ({"block": "channel", "path": "reference", "scheme": "int8-rotated"}, 40, ["linear"] * 4),
        ({"block": "channel", "scheme": "int8-block"}, 40, [CODES_SINCE_0_36, "linear", "mlp"]),
    ],
)
def test_a_norm_that_also_reduces_stays_vllms_and_may_quantize_by_token(qwen3_5, options, count, expected):
    plain, fused = (qwen3_5(options | {"fuse_steps": each})[1] for each in (False, True))
    for layer in (plain, fused):
        layer.input_layernorm.reduce_inputs = layer.post_attention_layernorm.reduce_inputs = True
    assert_layers_alike(fused, plain, count, expected)


def test_a_layer_named_in_fuse_inputs_takes_the_blockwise_codes_of_vllms_norm(qwen3_5):
    plain, fused = (qwen3_5({"fuse_steps": False, "fuse_inputs": each})[1] for each in ([], ["qkv_proj"]))
    given = []
    fused.self_attn.qkv_proj.register_forward_pre_hook(lambda _, inputs: given.append(type(inputs[0]).__name__))
    assert_layers_alike(fused, plain, 40, ["linear_quantized", "linear", "linear", "linear"])
    assert given == ["QuantizedActivation" if RELEASE >= (0, 36) else "Tensor"]


def test_a_hook_sees_tensors(qwen3_5):
    layer, seen = qwen3_5({"block": "channel"})[1], []
    for name in ("input_layernorm", "self_attn", "self_attn.qkv_proj", "mlp", "mlp.gate_up_proj", "mlp.down_proj"):
        with layer.get_submodule(name).register_forward_pre_hook(
            lambda _, inputs, named: seen.append(type(named.get("hidden_states", *inputs[:1]))), with_kwargs=True
        ):
            layer(tokens(40), tokens(40), torch.arange(40))
    assert seen == [torch.Tensor] * 6


def test_random_weights_are_fused_as_real_ones_are(qwen3_5, log):
    qwen3_5(load_format="dummy")
    assert log()[-1] == "fp8linear: fused without the compiler: 4 norms, 2 MLPs"


def test_a_layer_refuses_an_output_that_was_made_for_another():
    model, x = mlp_of(DeepseekV2MLP), tokens(3)
    with pytest.raises(fl.Error, match='set the option "fuse_steps" to false'):
        model.down_proj(Finished(x, model.gate_up_proj, x))
