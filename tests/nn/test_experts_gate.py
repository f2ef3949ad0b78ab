"""Experts that replace a model's own compute what the model did, whether or not its gate can be fused."""

import copy
import pickle
import weakref
from importlib import import_module
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn import functional

import fp8linear as fl

from ..compatibility.common import distance, logits, qwen_moe
from ..support.experts import random_routing

COUNT, HIDDEN, INNER = 3, 48, 40
GPT_OSS = {"swiglu_limit": 7.0, "swiglu_alpha": 1.702}


def filled(module):
    """Large enough to reach the clamps."""
    for parameter in module.parameters():
        nn.init.normal_(parameter, std=0.7)
    return module.requires_grad_(False)


def real(family, name, **settings):
    """Every size has all the names that these families give it."""
    sizes = dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), COUNT)
    sizes |= {"hidden_size": HIDDEN, "intermediate_size": INNER, "moe_intermediate_size": INNER, "hidden_act": "silu"}
    config = SimpleNamespace(**sizes | settings, num_experts_per_tok=2, _experts_implementation="eager")
    return filled(getattr(import_module(f"transformers.models.{family}.modeling_{family}"), name)(config))


class Experts(nn.Module):
    """The interface that transformers' experts share."""

    def __init__(self):
        super().__init__()
        self.is_concatenated, self.limit, self._gain, self.act_fn = True, 2.0, 3.0, nn.SiLU()
        self.gate_up_proj = nn.Parameter(torch.empty(COUNT, 2 * INNER, HIDDEN))
        self.down_proj = nn.Parameter(torch.empty(COUNT, HIDDEN, INNER))

    def _apply_gate(self, values):
        gate, up = values.chunk(2, dim=-1)
        return self.combine(gate, up)

    def combine(self, gate, up):
        return self.act_fn(gate.clamp(max=self.limit)) * up.clamp(-self.limit, self.limit)

    def forward(self, x, ids, weights):
        served = ids < COUNT
        ids, weights = ids * served, weights * served
        inner = self._apply_gate(torch.einsum("mk,msnk->msn", x, self.gate_up_proj[ids]).flatten(0, 1))
        slots = torch.einsum("sk,snk->sn", inner, self.down_proj[ids.flatten()])
        slots = getattr(self, "post_expert_norm", nn.Identity())(slots)
        return (slots.unflatten(0, ids.shape) * weights[..., None]).sum(1)


class Derived(Experts):
    def _apply_gate(self, values):
        return super()._apply_gate(values) * self._gain


def quantized(module):
    return fl.quantize_model(nn.ModuleDict({"experts": copy.deepcopy(module)}), "int8-block").experts


def assert_same(experts, module, device="cpu"):
    given = torch.randn(12, HIDDEN, device=device), *random_routing(12, COUNT, 2, device, torch.int64)
    assert distance(experts(*given), module(*given)) < 0.04


@pytest.mark.parametrize(
    ("family", "name", "settings", "fused"),
    [
        ("qwen3_moe", "Qwen3MoeExperts", {}, fl.Activation()),
        ("qwen3_moe", "Qwen3MoeExperts", {"hidden_act": "gelu"}, fl.Activation("gelu")),
        ("qwen3_moe", "Qwen3MoeExperts", {"hidden_act": "gelu_pytorch_tanh"}, fl.Activation("gelu_tanh")),
        ("qwen3_moe", "Qwen3MoeExperts", {"hidden_act": "tanh"}, None),
        ("gpt_oss", "GptOssExperts", GPT_OSS, fl.Activation("silu", 7.0, 1.702, 1.0)),
        (
            "nemotron_h",
            "NemotronHExperts",
            {"mlp_hidden_act": "relu2", "moe_latent_size": None},
            fl.Activation("relu2"),
        ),
    ],
)
def test_transformers_families(device, family, name, settings, fused):
    module = real(family, name, **settings).to(device)
    experts = quantized(module)
    assert experts.fused_activation == fused
    assert_same(experts, module, device)
    assert_same(pickle.loads(pickle.dumps(experts)), module, device)


def test_llama_4_passes_no_routing(device):
    module, x = real("llama4", "Llama4TextExperts").to(device), torch.randn(COUNT * 5, HIDDEN, device=device)
    experts = quantized(module)
    assert experts.fused_activation == fl.Activation()
    assert distance(experts(x), module(x)) < 0.04
    assert torch.equal(torch.compile(experts, fullgraph=True, backend="eager")(x), experts(x))


def remembering(self, gate, up):
    self.last = gate
    return functional.silu(gate) * up


@pytest.mark.parametrize(
    ("combine", "fused"),
    [
        (Experts.combine, fl.Activation(limit=2.0)),
        (lambda self, g, u: (u.float() * torch.sigmoid(g.float()) * g).to(g.dtype), fl.Activation()),
        (lambda self, g, u: functional.silu(u) * g, None),
        (lambda self, g, u: functional.silu(g).clamp(max=2) * u.clamp(-2, 2), None),
        (lambda self, g, u: functional.silu(g.clamp(max=1e6)) * u, None),
        (lambda self, g, u: functional.silu(g) * u if g.max() < 1e6 else u, None),
        (lambda self, g, u: functional.silu(g) * u if g.dtype != torch.float32 else u, None),
        (lambda self, g, u: functional.silu(g) * u if getattr(g, "ndim", 0) == 0 else u, None),
        (lambda self, g, u: functional.silu(g.to(torch.bfloat16)) * u, None),
        (lambda self, g, u: functional.silu(g) * u * torch.tensor(1.0), None),
        (remembering, None),
    ],
)
def test_a_gate_is_fused_only_if_it_is_the_same_formula(combine, fused):
    module = filled(type("Own", (Experts,), {"combine": combine})())
    experts = quantized(module)
    assert experts.fused_activation == fused
    assert_same(experts, module)


def test_a_gate_may_use_super_and_private_settings_and_still_compiles():
    module = filled(Derived())
    experts = quantized(module)
    assert_same(experts, module)
    assert_same(torch.compile(experts, fullgraph=True, backend="eager"), module)


def test_experts_with_a_forward_beyond_the_common_one_stay_unquantized():
    module = real("qwen3_moe", "Qwen3MoeExperts")

    class Same(type(module)):
        pass

    class Doubled(Same):
        def forward(self, *routed):
            return 2 * super().forward(*routed)

    model = nn.ModuleDict({"experts": filled(Doubled(module.config)), "same": filled(Same(module.config))})
    with pytest.warns(fl.UnquantizedWarning, match="does not know how this module computes its experts"):
        fl.quantize_model(model)
    assert (type(model.experts), type(model.same)) == (Doubled, fl.QuantExperts)


def test_a_gate_on_the_instance_wins():
    module = filled(Experts())
    module._apply_gate = lambda values: values[:, :INNER].tanh()
    assert_same(quantized(module), module)


def test_later_settings_and_hooks_take_effect():
    module, calls = filled(Experts()), []
    experts = quantized(module)
    for name, value, fused in (
        ("limit", 4, fl.Activation(limit=4)),
        ("act_fn", nn.GELU(), fl.Activation("gelu", 4)),
    ):
        for each in (module, experts):
            setattr(each, name, copy.deepcopy(value))
        assert experts.fused_activation == fused
        assert_same(experts, module)
    experts.act_fn.register_forward_hook(lambda *arguments: calls.append(arguments[2].shape))
    assert_same(experts, module)
    assert calls == [(24, INNER)]


def test_a_norm_after_each_expert_skips_slots_that_have_none(device):
    module = Experts()
    module.has_post_expert_norm, module.post_expert_norm = True, nn.LayerNorm(HIDDEN)
    module = filled(module).to(device)
    x, (ids, weights) = torch.randn(12, HIDDEN, device=device), random_routing(12, COUNT, 2, device, torch.int64)
    ids[::2, 0] = COUNT
    assert distance(quantized(module)(x, ids, weights), module(x, ids, weights)) < 0.04


def test_a_setting_inside_the_config_or_the_activation_takes_effect():
    def combine(self, gate, up):
        return self.act_fn(gate) * (up + getattr(self.config, "shift", 0))

    for change in (
        lambda each: setattr(each.config, "shift", 3),
        lambda each: setattr(each.act_fn, "approximate", "tanh"),
    ):
        module = filled(type("Own", (Experts,), {"combine": combine})())
        module.config, module.act_fn = SimpleNamespace(), nn.GELU()
        experts = quantized(module)
        torch.compiler.reset()
        compiled = torch.compile(experts, fullgraph=True, backend="eager")
        assert experts.fused_activation == fl.Activation("gelu")
        assert_same(compiled, module)
        for each in (module, experts):
            change(each)
        assert experts.fused_activation is None
        assert_same(experts, module)
        assert_same(compiled, module)


@pytest.mark.parametrize(("family", "name"), [("ergo", "ErgoExperts"), ("muse_spark", "MuseSparkExperts")])
def test_transformers_families_with_a_norm_after_each_expert(family, name):
    pytest.importorskip("transformers", minversion="5.27")
    module = real(family, name, rms_norm_eps=1e-6, post_norm_eps=1e-6, moe_hidden_size=HIDDEN)
    experts = quantized(module)
    assert isinstance(experts, fl.QuantExperts)
    assert_same(experts, module)
    assert_same(torch.compile(experts, fullgraph=True, backend="eager"), module)


def test_dropping_the_experts_frees_their_weights_at_once():
    experts = quantized(filled(Experts()))
    codes = weakref.ref(experts.packed_up_codes)
    del experts
    assert codes() is None


@torch.no_grad()
def test_a_whole_model_compiles_as_one_graph(device):
    model = fl.quantize_model(qwen_moe().to(device))
    assert model.hf_quantizer.is_compileable
    assert torch.equal(logits(torch.compile(model, fullgraph=True, backend="eager")), logits(model))
