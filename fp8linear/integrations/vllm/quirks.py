"""Where vLLM's code for one family of models needs something of us that nothing else shows."""

from typing import NamedTuple


class Quirks(NamedTuple):
    fills_experts_itself: bool = False  # it copies straight into the parameters, which must therefore have memory
    drops_experts_block_scales: bool = False
    hooks_into_experts_kernels: bool = False  # and accepts only vLLM's own
    dots_stacked_scales: bool = False  # it knows `down_proj.weight_scale`, and not `down_proj_scale`
    knows_one_scale_name: bool = False  # `weight_scale`, whatever the format
    permutes_rows_by_name: bool = False  # before its mapper runs, and only in tensors with the names that it knows
    has_one_scale_a_table: bool = False  # in its FP8 embedding tables
    reads_head_type: bool = False  # to cast the hidden states
    logits_scale: str = ""  # a key of its config that makes it multiply by the head's weight itself
    has_own_logits: bool = False  # it reorders them after the head, or gathers them by a kernel for 16 bits
    own_decode: str = ""  # the module that decides, unasked, whether a specialized decode reads the weights
    guarded_readers: tuple[str, ...] = ()  # methods that read a weight, but run only for vLLM's own kernels
    fusing_norms: str = ""  # the module whose decoder layers tell each norm which layer reads it


FAMILIES = {  # by the start of the config's `model_type`
    "dory": Quirks(has_own_logits=True),
    "ergo": Quirks(hooks_into_experts_kernels=True),
    "glm5": Quirks(own_decode="vllm.models.glm5next.nvidia.specialized_decode.runtime", has_own_logits=True),
    "gpt_oss": Quirks(fills_experts_itself=True, drops_experts_block_scales=True),
    "granitemoehybrid": Quirks(knows_one_scale_name=True),
    "inkling": Quirks(fills_experts_itself=True, logits_scale="logits_mup_width_multiplier"),
    "llama4": Quirks(permutes_rows_by_name=True),
    "minimax_m3": Quirks(guarded_readers=("_qkv_proj_fused_epilogue",)),
    "muse_spark": Quirks(reads_head_type=True),
    "qwen3_5": Quirks(fusing_norms="vllm.models.qwen3_5.nvidia.model"),
    "qwen4_exp": Quirks(has_one_scale_a_table=True),
    "zaya": Quirks(dots_stacked_scales=True),
}

PLAIN_EXPERTS = ("RoutedExperts", "GptOssRoutedExperts", "TransformersRoutedExperts")
"""The classes that leave running the experts to their method."""

READS_16_BITS = ("_use_min_latency_gemm",)
"""A layer's flags that say: it held a BF16 weight when it was built, so multiply by that. DeepSeek's set one."""


def quirks_of(model_type: str) -> Quirks:
    return next((quirks for start, quirks in FAMILIES.items() if model_type.startswith(start)), Quirks())
