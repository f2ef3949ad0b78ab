"""Twenty of the sweep's families, chosen to differ. `python -m tests.integrations.vllm.sweep` runs them all."""

from dataclasses import replace

import pytest

from fp8linear.checkpoint.convert import convert

from ..engines.checkpoints import read, write
from .harness import RELEASE
from .models import CPU_ONLY
from .sweep.families import FAMILIES
from .sweep.run import TOLERANCE, sweep
from .sweep.tiny import write_tiny
from .whole import differences, load

pytestmark = CPU_ONLY

VARIED = """
    BertModel BloomForCausalLM DeepseekV32ForCausalLM FalconForCausalLM Gemma3nForCausalLM Glm4MoeForCausalLM
    GPT2LMHeadModel GPTNeoXForCausalLM GptOssForCausalLM GraniteMoeForCausalLM KimiLinearForCausalLM Lfm2ForCausalLM
    Llama4ForCausalLM Mamba2ForCausalLM MixtralForCausalLM Phi3ForCausalLM Qwen2ForCausalLM Qwen3_5ForCausalLM
    Qwen3VLForConditionalGeneration WhisperForConditionalGeneration
"""
NEED_A_GPU_TO_RUN = ("DeepseekV32ForCausalLM", "KimiLinearForCausalLM")


@pytest.mark.parametrize("name", VARIED.split())
def test_a_family_loads_the_right_weights_and_runs_on_them(name, tmp_path):
    outcome = sweep(FAMILIES[name], tmp_path, on_load_schemes=["fp8-block"], by_row=False)
    assert outcome.faults == []
    assert outcome.ours
    if RELEASE >= (0, 36):
        assert bool(outcome.cannot_run) == (name in NEED_A_GPU_TO_RUN), outcome.cannot_run


def test_the_comparison_sees_a_scale_in_the_wrong_place(tmp_path):

    source = write_tiny(tmp_path / "source", replace(FAMILIES["Qwen3ForCausalLM"], changes={"num_hidden_layers": 1}))
    config, tensors = read(convert(source, tmp_path / "fp8", search=False, workers=1).dest)
    name = "model.layers.0.mlp.down_proj.weight"
    tensors[f"{name}_scale_inv"] = tensors[f"{name}_scale_inv"].flip(0)
    (fault,) = differences(load(write(tmp_path / "wrong", config, tensors)), load(source, flag=None), TOLERANCE)
    assert fault.startswith(f"{name} is off by")
