"""Routers and other small 16-bit layers in vLLM, with the norms before them, on the simulator's Hopper kernels."""

from types import SimpleNamespace

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.functional import linear
from vllm.compilation.passes.utility.fix_functionalization import FixFunctionalizationPass
from vllm.config import set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear
from vllm.model_executor.layers.linear import ReplicatedLinear
from vllm.model_executor.model_loader import get_model

from fp8linear.integrations.vllm import small
from fp8linear.integrations.vllm.fusion import FusionPass
from fp8linear.serving.options import Options

from ...support.simulator import Simulator, needs_simulator
from ..engines import checkpoints
from ..engines.oracle import Oracle
from ..engines.scenarios import SCENARIOS
from .harness import RELEASE, engine_config, fp8_config
from .models import CPU_ONLY, answer
from .test_fusion import add_norm, our_operators

pytestmark = [CPU_ONLY, needs_simulator]
BF16, WIDTH = torch.bfloat16, 64


@pytest.fixture
def gpu(monkeypatch):
    with torch.no_grad():
        yield Simulator(monkeypatch, (9, 0))


def launches(gpu):
    """Those of the small kernels since the last call."""
    launched, gpu.launched = gpu.launched, []
    return [each.name + " with norm" * (("NORMS", "1") in each.defines) for each in launched if "small" in each.name]


def layer_of(kind=GateLinear, rows=6, **settings):
    with set_current_vllm_config(fp8_config()):
        layer = kind(WIDTH, rows, **{"params_dtype": BF16} | settings)
    for parameter in layer.parameters():
        parameter.data.normal_()
    small.take_over(layer, layer)
    return layer


def tokens(count=3):
    return torch.randn(count, WIDTH).to(BF16)


def assert_product(result, x, layer):
    exact = linear(x.double(), layer.weight.double(), None if layer.bias is None else layer.bias.double())
    assert result.dtype == (getattr(layer, "out_dtype", None) or BF16)
    torch.testing.assert_close(result.double(), exact, rtol=2**-7, atol=0.1)


@pytest.mark.parametrize("settings", [{}, {"out_dtype": torch.float32}, {"kind": ReplicatedLinear, "bias": True}])
def test_a_small_layer_runs_on_our_kernel_in_its_own_precision(gpu, settings):
    layer, x = layer_of(**settings), tokens()
    for _ in range(2):
        layer.weight = torch.nn.Parameter(torch.randn_like(layer.weight))  # as after a reload
        result, bias = layer(x)
        assert_product(result, x, layer)
        assert (bias, launches(gpu)) == (None, ["small_linear"])


@pytest.mark.parametrize(
    "settings", [{"rows": 513}, {"params_dtype": torch.float32}, {"bias": True, "skip_bias_add": True}]
)
def test_other_layers_stay_vllms(gpu, settings):
    assert small.small_layer_of(layer_of(**settings)) is None


def test_many_tokens_and_other_shapes_run_as_vllm_wrote_it(gpu):
    layer = layer_of()
    for x in (tokens(4000), tokens()[None], tokens(0)):
        assert_product(layer(x)[0], x, layer)
    assert launches(gpu) == []


def test_a_product_waits_only_for_its_own_normed_values(gpu):
    layer, other = layer_of(), tokens()
    step = tokens(), tokens(), torch.ones(WIDTH, dtype=BF16), 1e-6, 0.0
    normed, _ = layer.forward.after_norm(*step)
    assert_product(layer(normed.view(-1, WIDTH))[0], normed, layer)
    assert launches(gpu) == ["small_linear with norm"]
    assert_product(layer(normed.neg_())[0], normed, layer)
    layer.forward.after_norm(*step)
    assert_product(layer(other)[0], other, layer)
    with layer.register_forward_pre_hook(lambda *_: None):
        assert not layer.forward.takes_norm(*step[:3])


@pytest.mark.parametrize(
    ("capability", "options", "engine", "environment", "expected"),
    [
        ((9, 0), {}, {}, {}, True),
        ((8, 9), {}, {}, {}, False),
        ((9, 0), {"fuse_steps": False}, {}, {}, False),
        ((9, 0), {"path": "reference"}, {}, {}, False),
        ((9, 0), {}, {}, {"FP8LINEAR_PATH": "reference"}, False),
        ((9, 0), {}, {}, {"VLLM_BATCH_INVARIANT": "1"}, False),
        ((9, 0), {}, {"lora_config": object()}, {}, False),
    ],
)
def test_which_engines_take_part(monkeypatch, capability, options, engine, environment, expected):
    Simulator(monkeypatch, capability)
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    assert small.serves_small_layers(SimpleNamespace(**{"lora_config": None} | engine), Options(**options)) == expected


def product_of(normed, weight, bias=None):
    """As the compiler spells it."""
    transposed = weight.permute(1, 0)
    return torch.mm(normed, transposed) if bias is None else torch.addmm(bias, normed, transposed)


@pytest.mark.parametrize(
    ("function", "is_fused"),
    [
        (lambda normed, weight, bias: product_of(normed, weight), True),
        (lambda normed, weight, bias: product_of(normed, weight, bias) + normed[:, :6], True),
        (lambda normed, weight, bias: product_of(normed, -weight), False),
        (lambda normed, weight, bias: product_of(-normed, weight), False),
        (lambda normed, weight, bias: product_of(normed, weight, bias[None]), False),
        (lambda normed, weight, bias: torch.addmm(bias, normed, weight.permute(1, 0), alpha=2), False),
    ],
)
@pytest.mark.parametrize("shape", [(3, WIDTH), (1, 3, WIDTH)])
def test_the_pass_joins_a_norm_with_a_small_layer_of_the_graph(gpu, function, is_fused, shape):
    def model(x, residual, gains, *layer):
        normed, total = add_norm(x, residual, gains, 1e-6)
        return function(normed.view(-1, WIDTH), *layer), total

    inputs = tokens().view(shape), tokens().view(shape), tokens()[0], tokens(6), tokens()[0, :6].clone()
    module = make_fx(model, tracing_mode="fake")(*inputs)
    FusionPass(small=True)(module.graph)
    module.graph.lint()
    module.recompile()
    assert our_operators(module.graph) == ["norm_small_linear"] * is_fused
    torch.testing.assert_close(module(*inputs), model(*inputs), rtol=2**-6, atol=0.15)


@pytest.mark.usefixtures("attention_without_a_gpu", "experts_workspace")
@pytest.mark.parametrize("shared", [False, True])
def test_a_compiled_model_runs_norm_router_and_top_k_on_our_kernels(tmp_path, monkeypatch, log, shared):
    """Then a hook arrives, which sees what it would have seen in vLLM's own code."""
    scenario = SCENARIOS["qwen3_moe"]
    folder = checkpoints.random_quantized_model(
        tmp_path / "model", checkpoints.QWEN2_MOE if shared else checkpoints.QWEN3_MOE
    )
    oracle = Oracle(folder, path="hopper")
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path / "cache"))
    monkeypatch.setattr(FixFunctionalizationPass, "__call__", lambda *_: None)  # it names vLLM's CUDA operators
    config = engine_config(folder, compiled=True)
    with monkeypatch.context() as patch, set_current_vllm_config(config):
        gpu = Simulator(patch, (9, 0))
        model = get_model(vllm_config=config)
        with set_forward_context(None, config):
            answers = [answer(model, 24)]
        assert "moe_choose" in {each.name for each in gpu.launched}
        assert launches(gpu) == ["small_linear with norm"]
        seen = []
        model.model.layers[1].mlp.gate.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].shape))
        with set_forward_context(None, config):
            answers.append(answer(model, 24))
        if shared and RELEASE < (0, 35):  # that Qwen2-MoE calls its router in the compiled graph, which a hook misses
            assert (seen, launches(gpu)) == ([], ["small_linear with norm"])
        else:
            assert (seen, launches(gpu)) == ([(23, 256)], ["small_linear"])
    assert "fp8linear: fused into the small 16-bit layers of one graph: 1 norms" in log()
    for each in answers:
        assert scenario.accepts(oracle.distance([each]))
    with oracle.negated_expert():
        assert not scenario.accepts(oracle.distance(answers))
