"""vLLM's own compiler with our pass in it, on the simulator's Hopper kernels."""

import operator

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.functional import gelu, silu
from vllm.compilation.passes.inductor_pass import CallableInductorPass
from vllm.compilation.passes.utility.fix_functionalization import FixFunctionalizationPass
from vllm.config import set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor.model_loader import get_model

import fp8linear as fl
from fp8linear import ops
from fp8linear.integrations.vllm.fusion import FusionPass
from fp8linear.ops.fused import unflatten

from ...support.chips import use_path
from ...support.simulator import needs_simulator
from ..engines.oracle import Oracle
from ..engines.scenarios import SCENARIOS
from .harness import OneLayer, column, dialect_config, engine_config, not_on_0_34
from .models import CPU_ONLY, answer

add_norm = torch.ops.vllm_ir.fused_add_rms_norm


@CPU_ONLY
@needs_simulator
@pytest.mark.usefixtures("attention_without_a_gpu")
@pytest.mark.parametrize(
    ("name", "back_end"),
    [
        ("ragged", "vllm"),
        pytest.param("mxfp8", "transformers", marks=not_on_0_34("changes transformers' classes for good")),
    ],
)
def test_a_compiled_model_is_fused_and_within_its_bound(tmp_path, monkeypatch, log, name, back_end):
    scenario = SCENARIOS[name]
    folder = scenario.build(tmp_path / "model")
    oracle = Oracle(folder, path="hopper")
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path / "cache"))
    monkeypatch.setattr(FixFunctionalizationPass, "__call__", lambda *_: None)  # it names vLLM's CUDA operators
    config = engine_config(folder, compiled=True, model_impl=back_end)
    with monkeypatch.context() as patch, set_current_vllm_config(config), set_forward_context(None, config):
        use_path(patch, "cpu", "hopper")
        answers = [answer(get_model(vllm_config=config))]
    assert log()[-1] == (
        "fp8linear: fused into the layers of one graph: 3 norms, 2 gates, 2 whole MLPs; "
        "3 of the norms also have the layer before them"
    )
    assert scenario.accepts(oracle.distance(answers))
    with oracle.doubled_scale("model.layers.0.mlp.down_proj"):
        assert not scenario.accepts(oracle.distance(answers))


def targets_after_the_pass(monkeypatch, function, *inputs, undescribed=None):
    """`function` takes a layer of 128 inputs and the tensors."""
    use_path(monkeypatch, "cpu", "hopper")
    codes, scales, layout = ops.pack(fl.quantize(torch.randn(16, 128), "fp8-block"))

    def model(codes, scales, *tensors):
        return function(lambda x: torch.ops.fp8linear.linear(x, codes, scales, None, layout.key), *tensors)

    graph = make_fx(model, tracing_mode="fake")(codes, scales, *inputs).graph
    for node in graph.nodes:
        if node.target == undescribed:
            node.meta.clear()
    FusionPass()(graph)
    return our_operators(graph)


def our_operators(graph):
    """A chain is named by its layers' steps."""
    return [
        " ".join(str(layer.step) for layer in unflatten(*node.args[2:]))
        if node.target is torch.ops.fp8linear.chain.default
        else str(node.target).split(".")[1]
        for node in graph.nodes
        if str(node.target).startswith("fp8linear")
    ]


@needs_simulator
@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda layer, x, y: layer(silu(x[:, :128]) * x[:, 128:]), "gate_linear"),
        (lambda layer, x, y: layer(silu(x[:, 128:]) * x[:, :128]), "linear"),
        (lambda layer, x, y: layer(silu(x[:, :128]) * y[:, 128:]), "linear"),
        (lambda layer, x, y: layer(silu(x[:, :128]) * x[:, 64:192]), "linear"),
        (lambda layer, x, y: layer(torch.ops.aten.reshape(silu(x[:, :128]) * x[:, 128:], [2, 2, -1])), "gate_linear"),
        (lambda layer, x, y: layer(gelu(x[:, :128]) * x[:, 128:]), "linear"),
        (lambda layer, x, y: layer(silu(x[:, :128]) * (x[:, 128:] + 1)), "linear"),
        (lambda layer, x, y: layer(silu(x[:, :128].char().bfloat16()) * x[:, 128:]), "linear"),
        (lambda layer, x, y: (layer(gated := silu(x[:, :128]) * x[:, 128:]), gated), "linear"),
    ],
)
def test_only_a_silu_of_the_first_half_is_a_gate(monkeypatch, function, expected):
    assert targets_after_the_pass(monkeypatch, function, *torch.randn(2, 4, 256).bfloat16()) == [expected]


@needs_simulator
@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda layer, x, gains: layer(add_norm(x, x, gains, 1e-6)[0]), "norm_linear"),
        (lambda layer, x, gains: layer(torch.ops.vllm_ir.rms_norm(x + x, gains, 1e-6)), "norm_linear"),
        (lambda layer, x, gains: layer(torch.ops.vllm_ir.rms_norm(x.add(x, alpha=2), gains, 1e-6)), "linear"),
        (lambda layer, x, gains: layer(torch.ops.vllm_ir.rms_norm(x + 1, gains, 1e-6)), "linear"),
        (lambda layer, x, gains: layer(add_norm(x, x, gains, 1e-6)[1]), "linear"),
        (lambda layer, x, gains: layer(add_norm(x, x, gains, 1e-6, 64)[0]), "linear"),
        (lambda layer, x, gains: layer(add_norm(x, x, None, 1e-6)[0]), "linear"),
        (lambda layer, x, gains: layer(add_norm(x, x, gains.float(), 1e-6)[0]), "linear"),
        (lambda layer, x, gains: layer(add_norm(x, x.float(), gains, 1e-6)[0]), "linear"),
        (lambda layer, x, gains: layer(add_norm(x, x[:1], gains, 1e-6)[0]), "linear"),
        (lambda layer, x, gains: (layer(normed := add_norm(x, x, gains, 1e-6)[0]), normed), "linear"),
    ],
)
def test_only_a_whole_16_bit_norm_with_one_reader_is_fused(monkeypatch, function, expected):
    x = torch.randn(4, 128).bfloat16()
    assert targets_after_the_pass(monkeypatch, function, x, x[0].clone()) == [expected]


@needs_simulator
@pytest.mark.parametrize("target", [torch.ops.aten.neg.default, operator.getitem])
def test_a_node_that_another_pass_left_bare_is_passed_over(monkeypatch, target):
    def function(layer, x, gains):
        return layer(add_norm(-x, x, gains, 1e-6)[0])

    x = torch.randn(4, 128).bfloat16()
    assert targets_after_the_pass(monkeypatch, function, x, x[0].clone(), undescribed=target) == ["linear"]


def swiglu(x):
    return silu(x[..., :128]) * x[..., 128:]


def widened(gains):
    return torch.ops.prims.convert_element_type(gains, torch.float32)


def normed_mlp(up, down, x, gains):
    normed, total = add_norm(x, x, gains, 1e-6)
    return down(swiglu(up(normed))), total


@needs_simulator
@pytest.mark.parametrize(
    ("scheme", "block", "function", "expected"),
    [
        ("fp8-block", None, lambda up, down, x, gains: [down(swiglu(up(x)))], ["None gate"]),
        ("fp8-block", None, normed_mlp, ["norm gate"]),
        ("fp8-block", "channel", normed_mlp, ["norm gate"]),
        ("int8-rotated", "channel", normed_mlp, ["norm gate"]),
        ("fp8-block", None, lambda up, down, x, gains: normed_mlp(up, down, x, widened(gains) + 1.0), ["norm gate"]),
        ("fp8-block", None, lambda up, down, x, gains: normed_mlp(up, down, x, widened(gains) * 2.0), ["None gate"]),
        (
            "fp8-block",
            None,
            lambda up, down, x, gains: [up(add_norm(x, x, widened(gains) + 1, 1e-6)[0])],
            ["norm_linear"],
        ),
        (
            "fp8-block",
            None,
            lambda up, down, x, gains: [down(swiglu(torch.ops.aten.reshape(up(x), [2, 2, 256])))],
            ["None gate"],
        ),
        ("fp8-block", None, lambda up, down, x, gains: [down(swiglu(both := up(x))), both], ["linear", "gate_linear"]),
        ("fp8-block", None, lambda up, down, x, gains: [down(swiglu(-up(x)))], ["linear", "gate_linear"]),
    ],
)
def test_an_mlp_becomes_one_operator_with_the_same_results(monkeypatch, scheme, block, function, expected):
    use_path(monkeypatch, "cpu", "hopper")
    up, down = (ops.pack(fl.quantize(torch.randn(n, 128) / 11, scheme, block=block)) for n in (256, 16))

    def model(up_codes, up_scales, codes, scales, *tensors):
        return function(
            lambda x: torch.ops.fp8linear.linear(x, up_codes, up_scales, None, up.layout.key),
            lambda x: torch.ops.fp8linear.linear(x, codes, scales, None, down.layout.key),
            *tensors,
        )

    inputs = *up[:2], *down[:2], torch.randn(4, 128).bfloat16(), torch.randn(128).bfloat16()
    assert_same_after_the_pass(model, inputs, expected)


def assert_same_after_the_pass(model, inputs, expected):
    module = make_fx(model, tracing_mode="fake")(*inputs)
    FusionPass()(module.graph)
    module.graph.lint()
    module.recompile()
    assert our_operators(module.graph) == expected
    for found, wanted in zip(module(*inputs), model(*inputs), strict=True):
        assert found.shape == wanted.shape
        assert (found - wanted).norm() <= 0.05 * wanted.norm()


def two_norms(layer, x, gains, first=lambda h: h, residual=lambda total, x: total, add=add_norm, keeps=()):
    """`keeps` names values that have another reader."""
    hidden = layer(x)
    normed, total = add(first(hidden), -x, gains, 1e-6)
    inner = layer(normed)
    normed, last = add(inner, residual(total, x), gains, 1e-5)
    values = {"hidden": hidden, "total": total, "inner": inner}
    return layer(normed), last, *(values[name] for name in keeps)


@needs_simulator
@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, ["None norm norm"]),
        ({"add": lambda x, residual, *others: add_norm(residual, x, *others)}, ["None norm norm"]),
        ({"keeps": ["hidden"]}, ["linear", "norm norm"]),
        ({"keeps": ["total"]}, ["None norm", "norm_linear"]),
        ({"keeps": ["inner"]}, ["None norm", "norm_linear"]),
        ({"first": lambda h: 2 * h}, ["linear", "norm norm"]),
        ({"residual": lambda total, x: x}, ["None norm", "norm_linear"]),
        ({"residual": lambda total, x: 2 * total}, ["None norm", "norm_linear"]),
    ],
)
def test_layers_join_across_a_norm_only_if_nothing_else_reads_between_them(monkeypatch, changes, expected):
    use_path(monkeypatch, "cpu", "hopper")
    codes, scales, layout = ops.pack(fl.quantize(torch.randn(128, 128) / 11, "fp8-block"))

    def model(codes, scales, x, gains):
        return two_norms(lambda x: torch.ops.fp8linear.linear(x, codes, scales, None, layout.key), x, gains, **changes)

    assert_same_after_the_pass(
        model, (codes, scales, torch.randn(4, 128).bfloat16(), torch.randn(128).bfloat16()), expected
    )


@needs_simulator
def test_layers_join_across_reshapes(monkeypatch):
    """As on vLLM's Transformers back end, whose layers take matrices and whose norms a batch of one."""
    use_path(monkeypatch, "cpu", "hopper")
    codes, scales, layout = ops.pack(fl.quantize(torch.randn(128, 128) / 11, "fp8-block"))

    def model(codes, scales, x, gains):
        def layer(x):
            return torch.ops.fp8linear.linear(x.view(4, 128), codes, scales, None, layout.key).view(1, 4, 128)

        return two_norms(layer, x, gains)

    inputs = codes, scales, torch.randn(1, 4, 128).bfloat16(), torch.randn(128).bfloat16()
    assert_same_after_the_pass(model, inputs, ["None norm norm"])


def test_the_pass_can_be_declined_and_keeps_an_operators_own():
    own = CallableInductorPass(lambda graph: None, "own")
    for fuse_steps in (False, True):
        config = dialect_config(options={"fuse_steps": fuse_steps}, compiled=True)
        settings = config.compilation_config.inductor_compile_config
        settings["post_grad_custom_post_pass"] = own
        for _ in range(2):
            OneLayer(column(128, 128), config)
        installed = settings["post_grad_custom_post_pass"]
        assert (installed.earlier if fuse_steps else installed) is own
    assert installed.uuid() != FusionPass().uuid()
