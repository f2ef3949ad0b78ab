"""What depends on the path: fused MLPs, and updates of part of a packed layer. The kernels run on the simulator."""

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
        served, fresh = (sglang.load(each, experts="fp8linear") for each in (old, new))
        sglang.update(served, first)
        sglang.update(served, {name: t for name, t in tensors.items() if name not in first})
    assert served.model.layers[0].mlp.experts.quant_method.packed.layout.path == path
    for (name, found), expected in zip(served.named_parameters(), fresh.parameters(), strict=True):
        assert "input_scale" in name or torch.equal(found, expected), name
