"""Families of models, against stock SGLang on the same values in 16 bits."""

import importlib

import pytest

from ..engines import checkpoints as c
from ..vllm.sweep import families as sweep
from ..vllm.sweep.tiny import write_tiny
from . import models

pytestmark = pytest.mark.sglang

FAMILIES = [name for name in models.CONFIGS if not name.startswith(("cut", "large", "routed"))]
NEED_A_GPU = [  # for their linear attention or their towers
    *(f"{name}ForCausalLM" for name in ("Qwen3_5", "Qwen3_5Moe")),
    *(f"{name}ForConditionalGeneration" for name in ("Qwen3_5", "Qwen3_5Moe", "Qwen3VL", "Qwen2_5_VL")),
]
OTHERS = [
    *(f"{name}ForCausalLM" for name in ("Cohere2Moe", "Ernie4_5_Moe", "FalconH1", "Glm4", "Lfm2", "MiniMaxM2")),
    *("OlmoeForCausalLM", "Starcoder2ForCausalLM", "GPT2LMHeadModel", "WhisperForConditionalGeneration"),
]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_loads_and_computes_as_stock_does(sglang, stored, family):
    folder, plain = stored(family, "fp8-block")
    ours, stock = sglang.load(folder, strict=True), sglang.load(plain, flag=None)
    served = {name: kind for name, kind in sglang.methods(ours).items() if not name.endswith(("gate", "kv_b_proj"))}
    assert set(served.values()) - {"ExpertsMethod"} == {"PackedMethod"}
    models.assert_same_values(sglang.values(ours), sglang.values(stock))
    assert 0 < models.distance(sglang.hidden_states(ours), sglang.hidden_states(stock)) < 0.08


@pytest.mark.parametrize("form", ["fp8-block", "int8-rotated", "bf16"])
@pytest.mark.parametrize("architecture", NEED_A_GPU)
def test_a_family_that_needs_a_gpu_to_run_loads_as_in_stock(sglang, tmp_path, architecture, form):
    folder = plain = write_tiny(tmp_path / "source", sweep.FAMILIES[architecture])
    config, tensors = c.read(folder)
    config.get("text_config", config)["full_attention_interval"] = 2  # which published configs have
    c.write(folder, config, tensors)
    if form != "bf16":
        folder = models.convert(folder, tmp_path / "stored", form, **models.QUICKLY).dest
        plain = models.convert(folder, tmp_path / "plain", "bf16", **models.QUICKLY).dest
    with sglang.as_rank(1, 2):
        ours, stock = sglang.load(folder, strict=True), sglang.load(plain, flag=None)
    names = [
        name for name in sglang.methods(ours) if name.endswith(("qkvz", "o_proj", "experts")) and "visual" not in name
    ]
    assert {sglang.methods(ours)[name] for name in names} - {"ExpertsMethod"} == {"PackedMethod"}
    found, expected = sglang.values(ours), sglang.values(stock)
    if form == "bf16":
        assert 0 < max(models.distance(found[name], each) for name, each in expected.items()) < 0.04
    else:
        models.assert_same_values(found, expected)


@pytest.mark.parametrize("architecture", OTHERS)
def test_a_family_that_no_table_names_is_served(sglang, tmp_path, architecture):
    source = write_tiny(tmp_path / "source", sweep.FAMILIES[architecture])
    folder = models.convert(source, tmp_path / "stored", "fp8-block", **models.QUICKLY).dest
    plain = models.convert(folder, tmp_path / "plain", "bf16", **models.QUICKLY).dest
    ours = sglang.load(folder, ignore=["in_proj"])  # Mamba's, which SGLang's own method would hold
    assert "PackedMethod" in sglang.methods(ours).values()
    models.assert_same_values(sglang.values(ours), sglang.values(sglang.load(plain, flag=None)))


def test_the_layers_whose_weights_a_model_reads_go_to_sglang(sglang, tmp_path, log):
    source = write_tiny(tmp_path / "source", sweep.FAMILIES["AfmoeForCausalLM"])
    methods = sglang.methods(sglang.load(models.convert(source, tmp_path / "stored", **models.QUICKLY).dest))
    assert methods["model.layers.0.mlp.down_proj"] == "Fp8LinearMethod"
    assert methods["model.layers.0.self_attn.o_proj"] == "PackedMethod"
    assert "the model's code reads their weights" in log()


@pytest.mark.parametrize(
    ("code", "obstacle", "read"),
    [
        ("x @ self.attn.o_proj.weight if x else None", "", {"o_proj"}),
        ("getattr(self.mlp.experts, 'w13_weight', None)", "", {"experts"}),
        ("self.weight * norm.weight", "", set()),
        ("[each.weight for each in self.layers]", "each.weight", set()),
        ("self.o_proj(quantize_fp8(x))", "quantize_fp8", set()),
        ("name.endswith('weight_scale_inv')", "weight_scale_inv", set()),
    ],
)
def test_any_mention_of_a_weight_counts(sglang, tmp_path, monkeypatch, code, obstacle, read):
    from fp8linear.integrations.sglang.sources import study

    (tmp_path / f"{tmp_path.name}.py").write_text(f"class Model:\n    def forward(self, x):\n        return {code}\n")
    monkeypatch.syspath_prepend(tmp_path)
    findings = study(importlib.import_module(tmp_path.name).Model)
    assert (findings.obstacle.rpartition("uses ")[2], findings.read) == (obstacle, read)
