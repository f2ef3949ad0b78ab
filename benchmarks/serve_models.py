"""The models that `serve.py` times. Each is a config alone, which vLLM fills with random weights."""

from typing import Any, NamedTuple


class Model(NamedTuple):
    config: dict[str, Any]
    weights: float  # billions
    cache_gib: int  # enough for the largest batch


_QWEN3 = {
    "dtype": "bfloat16",
    "vocab_size": 151936,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "hidden_act": "silu",
    "num_attention_heads": 32,
    "head_dim": 128,
    "max_position_embeddings": 4096,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": False,
}
_QWEN3_8B = _QWEN3 | {
    "architectures": ["Qwen3ForCausalLM"],
    "model_type": "qwen3",
    "num_hidden_layers": 36,
    "num_key_value_heads": 8,
}
_QWEN3_5_9B = _QWEN3 | {
    "architectures": ["Qwen3_5ForCausalLM"],
    "model_type": "qwen3_5_text",
    "vocab_size": 248320,
    "num_hidden_layers": 32,
    "full_attention_interval": 4,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}
_QWEN3_30B_A3B = _QWEN3 | {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 48,
    "num_key_value_heads": 4,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
    "decoder_sparse_step": 1,
}
MODELS = {
    "dense": Model(_QWEN3_8B, 8.2, 3),
    "hybrid": Model(_QWEN3_5_9B, 9.0, 18),
    "moe": Model(_QWEN3_30B_A3B, 30.5, 2),
}

_IN_16_BITS = ("mlp.gate", "linear_attn.in_proj_a", "linear_attn.in_proj_b", "linear_attn.conv1d")
_DEEPEST = max(model.config["num_hidden_layers"] for model in MODELS.values())
_FP8 = {"num_bits": 8, "type": "float", "symmetric": True}
CHECKPOINTS: dict[str, dict[str, Any] | None] = {
    "block": {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": [128, 128],
        "ignored_layers": ["lm_head", *(f"model.layers.{n}.{name}" for n in range(_DEEPEST) for name in _IN_16_BITS)],
    },
    "channel": {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "quantization_status": "compressed",
        "ignore": ["lm_head", *(f"re:.*{name}$" for name in _IN_16_BITS)],
        "config_groups": {
            "group_0": {
                "targets": ["Linear"],
                "weights": _FP8 | {"strategy": "channel", "dynamic": False},
                "input_activations": _FP8 | {"strategy": "token", "dynamic": True},
            }
        },
    },
    "bf16": None,
}


def config_of(model: str, checkpoint: str) -> dict[str, Any]:
    stored = CHECKPOINTS[checkpoint]
    return MODELS[model].config | ({} if stored is None else {"quantization_config": stored})


def give_usual_sizes(model: Any) -> None:
    """vLLM's random norms, embeddings and routers are so small that every token would choose the same experts."""
    for name, parameter in model.named_parameters():
        if name.endswith("norm.weight"):
            parameter.data.fill_(1)
        elif name.endswith("embed_tokens.weight"):
            parameter.data.normal_()
        elif name.endswith("mlp.gate.weight"):
            parameter.data.normal_(std=0.02)
        elif "scale" in name and parameter.is_floating_point():
            parameter.data.fill_(2.0**-15)


class WorkerExtension:
    """vLLM mixes this into its worker."""

    model_runner: Any

    def prepare_weights(self) -> float:
        """Returns their size in GiB."""
        give_usual_sizes(self.model_runner.get_model())
        return self.model_runner.model_memory_usage / 2**30
