"""What depends on the path: fused steps, and updates of part of a packed layer. The kernels run on the simulator."""

from functools import partial
from unittest.mock import MagicMock

import pytest
import torch

from ...support import chips
from ...support.simulator import CHIPS, Simulator
from ..engines import checkpoints as c
from . import models

pytestmark = pytest.mark.sglang


@pytest.fixture
def on_path(monkeypatch):
    def choose(path):
        Simulator(monkeypatch, CHIPS[path])
        chips.prefer_path(monkeypatch, path)
        capability = torch.cuda.get_device_capability(0)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: capability)  # SGLang names no device

    return choose


@pytest.mark.parametrize("family", ["qwen3", "llama", "qwen2_moe", "glm4_moe", "deepseek_v3"])
def test_a_fused_mlp_computes_what_its_layers_do(sglang, stored, on_path, family, monkeypatch):
    on_path("hopper")
    monkeypatch.setattr("fp8linear.integrations.sglang.experts.prepare_experts", lambda *_: None)  # which do not run
    monkeypatch.setattr("fp8linear.integrations.sglang.fusion.fuse_routing", lambda _: False)
    folder, in_16_bits = stored(family, "fp8-native")
    fused, plain, exact = (
        next(each for each in model.modules() if type(each).__name__.endswith("MLP"))
        for model in (sglang.load(folder), sglang.load(folder, fuse_steps=False), sglang.load(in_16_bits, None))
    )
    assert (type(fused.forward).__name__, "forward" in vars(plain)) == ("FusedMlp", False)
    x, calls = torch.randn(3, 256, dtype=torch.bfloat16), []
    monkeypatch.setattr(type(fused.act_fn), "forward", lambda self, x: calls.append(self) or self.forward_native(x))
    expected = exact(x)
    assert models.distance(fused(x), expected) < 1.2 * models.distance(plain(x), expected) < 0.08
    assert calls == [exact.act_fn, plain.act_fn]
    with fused.gate_up_proj.register_forward_hook(lambda *_: None):
        assert torch.equal(fused(x), plain(x))


def _unpinned(make, *given, pin_memory=False, **named):
    return make(*given, **named)


def count_calls(monkeypatch, owner, name):
    calls, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *given, **named: calls.append(given[0]) or original(*given, **named))
    return calls


@pytest.mark.parametrize(("family", "norms"), [("qwen3", 4), ("qwen2", 4), ("llama", 4), ("qwen3_moe", 2)])
def test_fused_norms_compute_what_sglangs_do(sglang, stored, on_path, monkeypatch, log, family, norms):
    on_path("hopper")
    folder, in_16_bits = stored(family, "fp8-native")
    fused, plain = (sglang.load(folder, fuse_steps=fuses, ignore=["experts"]) for fuses in (True, False))
    expected = sglang.hidden_states(sglang.load(in_16_bits, None), 3)
    calls = count_calls(monkeypatch, type(fused.model.norm), "forward")
    unfused, unfused_calls = sglang.hidden_states(plain, 3), len(calls)
    assert models.distance(sglang.hidden_states(fused, 3), expected) < 1.2 * models.distance(unfused, expected) < 0.1
    assert f"{norms} norms" in log()
    assert 2 * unfused_calls - len(calls) == norms - 1  # the first has no residual


@pytest.mark.parametrize("cause", ["LoRA", "a move between ranks"])
def test_a_norm_is_not_fused_while_its_output_is_needed(sglang, stored, on_path, monkeypatch, cause):
    from sglang.srt.lora.layers import get_lora_layer

    on_path("hopper")
    model = sglang.load(stored("qwen3", "fp8-native")[0])
    layer = model.model.layers[1]
    if cause == "LoRA":
        monkeypatch.setattr(torch, "tensor", partial(_unpinned, torch.tensor))
        for block, name in ((layer.self_attn, "qkv_proj"), (layer.mlp, "gate_up_proj")):
            setattr(block, name, get_lora_layer(getattr(block, name), MagicMock()))
    else:
        monkeypatch.setattr(type(layer.attn_boundary), "reads_quantized", lambda *_: False)
    calls = count_calls(monkeypatch, type(model.model.norm), "forward")
    assert sglang.hidden_states(model, 1).isfinite().all()
    assert {layer.input_layernorm, layer.post_attention_layernorm} <= set(calls)


def test_our_kernels_run_the_router_and_choose_the_experts(sglang, stored, on_path, monkeypatch, log):
    from sglang.srt.layers.moe import topk

    on_path("hopper")
    folder, in_16_bits = stored("routed_qwen3_moe", "fp8-native")
    fused, plain = (sglang.load(folder, fuse_steps=fuses, experts="fp8linear") for fuses in (True, False))
    assert "1 routers and 2 norms" in log()
    expected = sglang.hidden_states(sglang.load(in_16_bits, None), 3)
    block, plain_block = (model.model.layers[0].mlp for model in (fused, plain))
    block.topk.forward = block.topk.forward_cuda  # which alone passes logits on
    native = topk.fused_topk_torch_native
    monkeypatch.setattr(topk, "fused_topk", lambda **given: native(*list(given.values())[:4]))
    unfused = models.distance(sglang.hidden_states(plain, 3), expected)
    routers, choices = (
        count_calls(monkeypatch, type(block.gate), "forward"),
        count_calls(monkeypatch, topk.BypassedTopKOutput, "to_standard"),
    )
    assert models.distance(sglang.hidden_states(fused, 3), expected) < 1.2 * unfused < 0.1
    assert (routers, choices) == ([], [])

    x = torch.randn(2, 256, dtype=torch.bfloat16)
    assert models.distance(block(x), plain_block(x)) < 0.005
    padded = block.topk(x, block.gate(x)[0], num_token_non_padded=torch.tensor(2))
    assert models.distance(block.experts(x, padded), plain_block(x)) < 0.005
    assert len(choices) == 1
    with sglang.get_exec().features.override(enable_return_routed_experts=True):
        watched = sglang.load(folder, experts="fp8linear").model.layers[0].mlp
    assert watched.topk.topk_config.output_format == topk.TopKOutputFormat.STANDARD


@pytest.mark.parametrize(
    ("path", "form"),
    [
        ("hopper", "fp8-native"),
        ("hopper", "mxfp8"),
        ("hopper", "int8-rotated"),
        ("hopper", "fp8-tensor"),
        ("ampere", "fp8-native"),
    ],
)
def test_part_of_a_packed_layer_is_updated(sglang, stored, on_path, monkeypatch, path, form):
    on_path(path)
    for preparing in ("fp8linear.integrations.sglang.experts.prepare_experts", "fp8linear.ops.prepare"):
        monkeypatch.setattr(preparing, lambda *_: None)  # nothing runs
    (old, _), (new, _) = stored("cut_qwen3_moe", form), stored("cut_qwen3_moe", form, 1)
    tensors = c.read(new)[1]
    first = {name: t for name, t in tensors.items() if any(part in name for part in ("k_proj", "up_proj", "experts.1"))}
    with sglang.as_rank(1, 2):
        served, fresh = (sglang.load(each, experts="fp8linear", fuse_steps=False) for each in (old, new))
        sglang.update(served, first)
        sglang.update(served, {name: t for name, t in tensors.items() if name not in first})
    assert served.model.layers[0].mlp.experts.quant_method.packed.layout.path == path
    for (name, found), expected in zip(served.named_parameters(), fresh.parameters(), strict=True):
        assert "input_scale" in name or torch.equal(found, expected), name
