"""The models whose code we have checked, and what each needs of us. Any other goes to SGLang's own methods.

SGLang's models read their layers' weights in many places, often by testing only their type, and skip tensors that they
do not know. So a class enters this table once its code has been read and it passes the tests of families.
"""

from typing import NamedTuple


class Quirks(NamedTuple):
    knows_one_scale_name: bool = False  # it renames `weight_scale_inv` to `weight_scale`
    absorbs_kv_b: bool = False  # MLA: it makes two 16-bit weights of `kv_b_proj`, and joins `q_a_proj` to another layer


_PLAIN, _LLAMA, _MLA = Quirks(), Quirks(knows_one_scale_name=True), Quirks(absorbs_kv_b=True)

FAMILIES = {  # by the name of SGLang's class
    "DeepseekV2ForCausalLM": _MLA,
    "DeepseekV3ForCausalLM": _MLA,
    "DeepseekV3ForCausalLMNextN": _MLA,
    "Gemma2ForCausalLM": _PLAIN,
    "Gemma3ForCausalLM": _PLAIN,
    "Glm4MoeForCausalLM": _PLAIN,
    "GraniteForCausalLM": _PLAIN,
    "LlamaForCausalLM": _LLAMA,
    "MistralForCausalLM": _LLAMA,
    "MixtralForCausalLM": _PLAIN,
    "Olmo2ForCausalLM": _PLAIN,
    "Phi3ForCausalLM": _LLAMA,
    "Qwen2ForCausalLM": _PLAIN,
    "Qwen2MoeForCausalLM": _PLAIN,
    "Qwen3ForCausalLM": _PLAIN,
    "Qwen3MoeForCausalLM": _PLAIN,
    "Qwen2_5_VLForConditionalGeneration": _PLAIN,
    "Qwen3VLForConditionalGeneration": _PLAIN,
    "Qwen3_5ForCausalLM": _PLAIN,
    "Qwen3_5ForConditionalGeneration": _PLAIN,
    "Qwen3_5MoeForCausalLM": _PLAIN,
    "Qwen3_5MoeForConditionalGeneration": _PLAIN,
}

FUSED = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
    "in_proj_qkvz": ("in_proj_qkv", "in_proj_z"),
    "in_proj_ba": ("in_proj_b", "in_proj_a"),
    "fused_qkv_a_proj_with_mqa": ("q_a_proj", "kv_a_proj_with_mqa"),
}
"""The checkpoint's layers in each of SGLang's. Many models do not say."""

PLAIN_MLPS = ("DeepseekV2MLP", "Glm4MoeMLP", "LlamaMLP", "Qwen2MLP", "Qwen2MoeMLP")
"""Around our layers, these compute `down_proj(act_fn(gate_up_proj(x)))` and nothing else."""

GUARDED_READERS = ("forward_cpu",)
"""Methods that read a layer's weight, but run only for SGLang's own kernels."""
