"""The models that `serve.py` times. Each is a config alone, which vLLM fills with random weights."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import save_file

from fp8linear.bench.engines import BATCHES, Batch

from .gpu_time import Kernel, Trace


class Model(NamedTuple):
    config: dict[str, Any]
    weights: float  # billions
    cache_gib: int  # enough for the largest batch
    batches: dict[str, Batch] = BATCHES
    acceptance: tuple[float, ...] = ()  # of each draft token. Random weights would accept none, so it is dictated.
    adapter_rank: int = 0  # of a LoRA on every projection, which all requests use

    @property
    def vocabulary(self) -> range:
        return range(min(self.config["vocab_size"], 150_000))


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
# A third of DeepSeek-V3's layers, as one of eight tensor-parallel ranks holds them: an eighth of the heads, of each
# MLP's width and of the vocabulary, with the whole router. With far fewer layers the host would set the pace.
_DEEPSEEK_V3 = {key: value for key, value in _QWEN3.items() if key != "head_dim"} | {
    "architectures": ["DeepseekV3ForCausalLM"],
    "model_type": "deepseek_v3",
    "vocab_size": 129280 // 8,
    "hidden_size": 7168,
    "intermediate_size": 18432 // 8,
    "num_hidden_layers": 20,
    "first_k_dense_replace": 1,
    "num_attention_heads": 128 // 8,
    "num_key_value_heads": 128 // 8,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "moe_intermediate_size": 2048 // 8,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "n_group": 8,
    "topk_group": 4,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
}
# Each draft token has a recurrent state of its own, so larger batches would fill the card.
_FEW_REQUESTS = {name: batch for name, batch in BATCHES.items() if batch.requests <= 16}
# Triton has no prefill for latent attention, and vLLM's in plain PyTorch would take most of the time.
_NO_PREFILL = {name: batch._replace(prompt_tokens=1) for name, batch in BATCHES.items() if batch.new_tokens > 1}
MODELS = {
    "dense": Model(_QWEN3_8B, 8.2, 3),
    "hybrid": Model(_QWEN3_5_9B, 9.0, 18),
    "moe": Model(_QWEN3_30B_A3B, 30.5, 2),
    "mtp": Model(_QWEN3_5_9B | {"mtp_num_hidden_layers": 1}, 9.3, 6, _FEW_REQUESTS, acceptance=(1, 1, 0)),
    "deepseek": Model(_DEEPSEEK_V3, 28.0, 1, _NO_PREFILL),
    "lora": Model(_QWEN3_8B, 8.2, 3, adapter_rank=16),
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
        "ignored_layers": [
            "lm_head",
            "mtp.fc",
            *(f"model.layers.{n}.{name}" for n in range(_DEEPEST) for name in _IN_16_BITS),
        ],
    },
    "channel": {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "quantization_status": "compressed",
        "ignore": ["lm_head", "mtp.fc", *(f"re:.*{name}$" for name in _IN_16_BITS)],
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


def write_adapter(model: Model, folder: Path) -> None:
    """With random weights, in PEFT's format."""
    config, rank = model.config, model.adapter_rank
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    queries, keys = (config["head_dim"] * config[f"num_{kind}_heads"] for kind in ("attention", "key_value"))
    shapes = {
        "self_attn": {"q": (queries, hidden), "k": (keys, hidden), "v": (keys, hidden), "o": (hidden, queries)},
        "mlp": {"gate": (inner, hidden), "up": (inner, hidden), "down": (hidden, inner)},
    }
    tensors = {
        f"base_model.model.model.layers.{layer}.{block}.{name}_proj.lora_{half}.weight": 0.01 * torch.randn(shape)
        for layer in range(config["num_hidden_layers"])
        for block, projections in shapes.items()
        for name, (n, k) in projections.items()
        for half, shape in (("A", (rank, k)), ("B", (n, rank)))
    }
    targets = [f"{name}_proj" for projections in shapes.values() for name in projections]
    settings = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": targets, "bias": "none"}
    folder.mkdir(exist_ok=True)
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    save_file(tensors, folder / "adapter_model.safetensors")


def give_usual_sizes(model: Any) -> None:
    """vLLM's random norms, embeddings and routers are so small that every token would choose the same experts.

    The head stays as it is, since a refined one's work does not depend on the values.
    """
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
    speculative_config: Any

    def prepare_weights(self) -> float:
        """Returns their size in GiB."""
        give_usual_sizes(self.model_runner.get_model())
        if self.speculative_config:
            give_usual_sizes(self.model_runner.get_draft_model())
        return self.model_runner.model_memory_usage / 2**30

    def begin_trace(self) -> None:
        self.kernel_trace = Trace()

    def end_trace(self) -> list[Kernel]:
        return self.kernel_trace.stop()
