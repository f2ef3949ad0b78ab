"""Loading, on any rank and in any format, against stock SGLang."""

import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fp8linear as fl

from ..engines import checkpoints as c
from . import models

pytestmark = pytest.mark.sglang

QKV, DOWN = "model.layers.0.self_attn.qkv_proj", "model.layers.0.mlp.down_proj"


def edited(folder, dest, change):
    config, tensors = c.read(folder)
    change(tensors)
    return c.write(dest, config, tensors)


@pytest.mark.parametrize("form", models.FORMATS)
@pytest.mark.parametrize("model", ["cut_qwen3", "cut_qwen3_moe"])
def test_a_shard_that_cuts_blocks_has_the_stored_values(sglang, stored, model, form):
    folder, plain = stored(model, form)
    with sglang.as_rank(1, 2):
        ours, stock = sglang.load(folder), sglang.load(plain, flag=None)
    assert sglang.methods(ours)[QKV] == "PackedMethod"
    assert sglang.methods(ours).get("model.layers.0.mlp.experts", "ExpertsMethod") == "ExpertsMethod"
    models.assert_same_values(sglang.values(ours), sglang.values(stock))


@pytest.mark.parametrize("form", ["fp8-native", "fp8-channel", "fp8-tensor", "int8-rotated", "mxfp8"])
def test_mla_has_the_stored_values(sglang, stored, form):
    folder, plain = stored("deepseek_v3", form)
    with sglang.as_rank(1, 2):
        ours, stock = sglang.load(folder), sglang.load(plain, flag=None)
    joined = sglang.methods(ours)["model.layers.0.self_attn.fused_qkv_a_proj_with_mqa"]
    assert joined == ("UnquantizedLinearMethod" if form == "fp8-tensor" else "PackedMethod")
    assert "model.layers.1.self_attn.w_kc" in sglang.values(ours)
    models.assert_same_values(sglang.values(ours), sglang.values(stock))


@settings(max_examples=25)
@given(data=st.data())
def test_generated_loads_and_updates_end_as_stocks_do(sglang, stored, data):
    model = data.draw(st.sampled_from(["cut_qwen3", "cut_qwen3_moe"]))
    form, ranks = (
        data.draw(st.sampled_from(models.FORMATS)),
        data.draw(st.sampled_from([1, 2, 4][: 3 - ("moe" in model)])),
    )
    rank = data.draw(st.integers(0, ranks - 1))
    expert_ranks = data.draw(st.sampled_from([1, ranks])) if "moe" in model else 1
    dice = random.Random(data.draw(st.integers(0, 999)))
    folder, plain = stored(model, form)
    new, new_plain = (c.read(each)[1] for each in stored(model, form, 1))
    with sglang.as_rank(rank, ranks, expert_ranks):
        ours, stock = sglang.load(folder), sglang.load(plain, flag=None)
        models.assert_same_values(sglang.values(ours), sglang.values(stock))

        layers = {name.rpartition(".")[0] for name in sorted(new_plain) if dice.random() < 0.6}
        part, plain_part = (
            [each for each in all_.items() if each[0].rpartition(".")[0] in layers] for all_ in (new, new_plain)
        )
        part.append(("model.layers.0.self_attn.rotary_emb.inv_freq", torch.ones(4)))
        dice.shuffle(part)
        cut = dice.randrange(len(part))
        sglang.update(ours, dict(part[:cut]), dict(part[cut:]))
        sglang.update(stock, dict(plain_part))
    models.assert_same_values(sglang.values(ours), sglang.values(stock))


@pytest.mark.parametrize("model", ["qwen3", "qwen3_moe", "deepseek_v3"])
def test_the_codes_are_those_of_stocks_own_fp8_methods(sglang, stored, model):
    folder, _ = stored(model, "fp8-native")
    ours, stock = sglang.load(folder), dict(sglang.load(folder, flag=None).named_modules())
    served = {
        name: layer.fp8linear_weight for name, layer in ours.named_modules() if hasattr(layer, "fp8linear_weight")
    }
    assert len(served) > 5
    for name, weight in served.items():
        assert type(stock[name].quant_method).__name__.startswith("Fp8")
        for leaf, tensor in weight.held.items():
            assert torch.equal(tensor.flatten(), getattr(stock[name], leaf).data.view(tensor.dtype).flatten())


@pytest.mark.parametrize("options", [{}, {"scheme": "int8-rotated"}, {"scheme": "mxfp8"}, {"block": "channel"}])
@pytest.mark.parametrize("model", ["qwen3_moe", "deepseek_v3"])
def test_16_bit_weights_are_quantized_as_they_load(sglang, stored, model, options, log):
    folder, _ = stored(model, "bf16")
    with sglang.as_rank(1, 2, 2):
        ours, stock = (
            sglang.values(sglang.load(folder, strict=True, **options)),
            sglang.values(sglang.load(folder, None)),
        )
    distances = {name: models.distance(ours[name], stock[name]) for name in stock}
    assert max(distances.values()) < 0.04
    assert distances["model.layers.1.mlp.experts.w2_weight"] > 0 < distances["model.layers.1.self_attn.o_proj.weight"]
    assert f"layers of experts run {options.get('scheme', 'fp8-block')}" in log()


def test_a_16_bit_model_never_holds_all_its_weights(sglang, stored, monkeypatch):
    from fp8linear.serving.staging import Staged

    finish, seen = Staged.finish, []

    def counting(weight):
        layers = (each.layer for each in weight.roster.weights)
        seen.append(sum(each.weight.itemsize == 2 and each.weight.untyped_storage().nbytes() > 2 for each in layers))
        finish(weight)

    monkeypatch.setattr(Staged, "finish", counting)
    sglang.load(stored("qwen3", "bf16")[0])
    assert max(seen) == 2  # of 8, since o_proj comes between the parts of qkv_proj


@pytest.mark.parametrize("form", ["bf16", "fp8-native", "int8-rotated"])
def test_dummy_weights_load_and_take_an_update(sglang, stored, form):
    folder, _ = stored("qwen3_moe", form)
    dummy = sglang.load(folder, load_format="dummy")
    sglang.update(dummy, c.read(folder)[1])
    assert torch.equal(sglang.hidden_states(dummy), sglang.hidden_states(sglang.load(folder)))


def test_a_draft_model_is_served_too(sglang, stored, tmp_path):
    config, tensors = c.read(stored("deepseek_v3", "bf16")[0])
    c.add_draft_layer(config, tensors)
    folder = c.write(tmp_path / "stored", *c.quantized(config, tensors))
    models.convert(folder, tmp_path / "plain", "bf16", device="cpu")
    ours, stock = sglang.load(folder, is_draft=True), sglang.load(tmp_path / "plain", None, is_draft=True)
    assert sglang.methods(ours)["model.decoder.mlp.experts"] == "ExpertsMethod"
    own = [
        {name: v for name, v in sglang.values(each).items() if "embed" not in name and "head.w" not in name}
        for each in (ours, stock)
    ]
    models.assert_same_values(*own)


@pytest.mark.parametrize(
    ("model", "form", "lost"),
    [
        ("qwen3", "fp8-native", "model.layers.1.self_attn.k_proj.weight_scale_inv"),
        ("qwen3", "fp8-native", "model.layers.1.mlp.down_proj.weight"),
        ("qwen3", "bf16", "model.layers.1.mlp.up_proj.weight"),
        ("qwen3", "bf16", "model.layers.0.self_attn.o_proj.weight"),
        ("qwen3", "fp8-native", "model.norm.weight"),
        ("qwen3", "fp8-native", "lm_head.weight"),
        ("qwen2", "fp8-native", "model.layers.0.self_attn.v_proj.bias"),
        ("qwen3_moe", "fp8-native", "model.layers.1.mlp.experts.2.up_proj.weight_scale_inv"),
        ("qwen3_moe", "fp8-native", "model.layers.1.mlp.gate.weight"),
        ("deepseek_v3", "fp8-native", "model.layers.1.self_attn.kv_b_proj.weight_scale_inv"),
        ("deepseek_v3", "fp8-native", "model.layers.1.self_attn.q_a_proj.weight_scale_inv"),
    ],
)
def test_a_missing_tensor_stops_the_start(sglang, stored, tmp_path, model, form, lost):
    folder = edited(stored(model, form)[0], tmp_path, lambda tensors: tensors.pop(lost))
    with pytest.raises(fl.Error, match=r"layers\.[01]|norm|lm_head") as caught:
        sglang.load(folder)
    assert "download or convert the model again" in str(caught.value) or "drops the scales" in str(caught.value)


def test_scales_that_a_model_drops_stop_the_start(sglang, stored, monkeypatch):
    from fp8linear.integrations.sglang.loader import study

    unaware = lambda kind: study(kind)._replace(knows_one_scale_name=False)  # noqa: E731
    monkeypatch.setattr("fp8linear.integrations.sglang.loader.study", unaware)
    with pytest.raises(fl.Error, match="drops the scales"):
        sglang.load(stored("llama", "fp8-native")[0])


def test_an_unknown_tensor_beside_a_weight_stops_the_start(sglang, stored, tmp_path):
    extra = {f"{DOWN}.pre_quant_scale": torch.ones(384)}
    with pytest.raises(fl.Error, match="pre_quant_scale"):
        sglang.load(edited(stored("qwen3", "fp8-native")[0], tmp_path, lambda tensors: tensors.update(extra)))


def test_a_layer_that_is_stored_in_16_bits_after_all_stays_so(sglang, stored, tmp_path, log):
    folder, plain = stored("qwen3", "fp8-native")

    def widen(tensors):
        tensors[f"{DOWN}.weight"] = c.read(plain)[1][f"{DOWN}.weight"]
        del tensors[f"{DOWN}.weight_scale_inv"]

    ours = sglang.load(edited(folder, tmp_path, widen))
    assert sglang.methods(ours)[DOWN] == "UnquantizedLinearMethod"
    assert f"these layers hold 16: {DOWN}" in log()
    models.assert_same_values(sglang.values(ours), sglang.values(sglang.load(plain, None)))
