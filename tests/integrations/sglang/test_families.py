"""Each family that the plugin serves, against stock SGLang on the same values in 16 bits."""

import pytest

from ..engines import checkpoints as c
from ..vllm.sweep import families as sweep
from ..vllm.sweep.tiny import write_tiny
from . import models

pytestmark = pytest.mark.sglang

FAMILIES = [name for name in models.CONFIGS if not name.startswith(("cut", "large"))]
NEED_A_GPU = [  # for their linear attention or their towers
    *(f"{name}ForCausalLM" for name in ("Qwen3_5", "Qwen3_5Moe")),
    *(f"{name}ForConditionalGeneration" for name in ("Qwen3_5", "Qwen3_5Moe", "Qwen3VL", "Qwen2_5_VL")),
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
