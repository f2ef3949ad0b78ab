"""Tiny random models of several families, and ways to compare them."""

import json
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

import fp8linear as fl

_TEXT = {
    "vocab_size": 96,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
_QWEN_MOE = _TEXT | {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
_LOCAL_MOE = _TEXT | {"num_local_experts": 3, "num_experts_per_tok": 2, "head_dim": 64}
_DEEPSEEK = {
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "n_group": 1,
    "topk_group": 1,
    "moe_intermediate_size": 128,
    "first_k_dense_replace": 1,
    "q_lora_rank": 128,
    "kv_lora_rank": 128,
    "qk_rope_head_dim": 16,
    "qk_nope_head_dim": 48,
    "v_head_dim": 64,
}
_CLIP = {
    "model_type": "clip_vision_model",
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": 8,
    "patch_size": 4,
}
FAMILIES = {
    "llama": ("LlamaForCausalLM", _TEXT),
    "llama-ragged": ("LlamaForCausalLM", _TEXT | {"intermediate_size": 200, "num_key_value_heads": 1}),
    "llama-192": ("LlamaForCausalLM", _TEXT | {"hidden_size": 192, "intermediate_size": 384}),
    "qwen3": ("Qwen3ForCausalLM", _TEXT | {"head_dim": 64, "tie_word_embeddings": True}),
    "qwen3-moe": ("Qwen3MoeForCausalLM", _QWEN_MOE),
    "qwen2-moe-ragged": (
        "Qwen2MoeForCausalLM",
        _QWEN_MOE | {"moe_intermediate_size": 192, "shared_expert_intermediate_size": 128},
    ),
    "mixtral": ("MixtralForCausalLM", _LOCAL_MOE),
    "gpt-oss": ("GptOssForCausalLM", _LOCAL_MOE),
    "llama4": ("Llama4ForCausalLM", _LOCAL_MOE | {"intermediate_size_mlp": 128}),
    "deepseek-v3": ("DeepseekV3ForCausalLM", _TEXT | _DEEPSEEK),
    "gpt2": ("GPT2LMHeadModel", {"vocab_size": 96, "n_embd": 128, "n_layer": 2, "n_head": 2, "n_positions": 64}),
    "falcon": (
        "FalconForCausalLM",
        {"vocab_size": 96, "hidden_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2},
    ),
    "bert": ("BertForMaskedLM", _TEXT),
    "nomic-bert": ("NomicBertModel", _TEXT),
    "llava": (
        "LlavaForConditionalGeneration",
        {"text_config": _TEXT | {"model_type": "llama"}, "vision_config": _CLIP, "image_token_index": 95},
    ),
}


def build(family):
    name, settings = FAMILIES[family]
    model_class = getattr(transformers, name)
    torch.manual_seed(0)
    model = model_class(model_class.config_class(**json.loads(json.dumps(settings))))
    with torch.no_grad():
        for key, parameter in model.named_parameters():
            if key.endswith("bias"):  # they start as zeros, which would hide a lost one
                parameter.normal_(std=0.05)
            parameter.data = parameter.data.bfloat16()  # buffers stay FP32, as in a loaded model
    return model.eval()


@torch.no_grad()
def outputs(model):
    generator = torch.Generator().manual_seed(1)
    inputs = {"input_ids": torch.randint(3, 90, (2, 12), generator=generator)}
    if model.config.model_type == "llava":
        inputs["input_ids"][:, 1:5] = model.config.image_token_index
        inputs["pixel_values"] = torch.randn(2, 3, 8, 8, generator=generator).to(model.dtype)
    return model(**{key: value.to(model.device) for key, value in inputs.items()})[0].float().cpu()


def distance(actual, expected):
    return float((actual.float() - expected.float()).norm() / expected.float().norm())


def layers(model):
    return {name: module for name, module in model.named_modules() if isinstance(module, fl.QuantLinear)}


def read_tensors(folder):
    return {
        name: value for file in sorted(Path(folder).glob("*.safetensors")) for name, value in load_file(file).items()
    }


def read_config(folder):
    return json.loads((Path(folder) / "config.json").read_text())


def write_checkpoint(folder, tensors, quantization=None, config=None):
    folder.mkdir(parents=True, exist_ok=True)
    config = (config or {"model_type": "llama"}) | ({"quantization_config": quantization} if quantization else {})
    (folder / "config.json").write_text(json.dumps(config))
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, folder / "model.safetensors")
    return folder


def bytes_of(tensor):
    return tensor.cpu().flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy().tobytes()


def same_bits(first, second):
    """Whether two dictionaries of tensors agree in names, types, shapes and bytes."""

    def content(tensors):
        return {name: (tensor.dtype, tensor.shape, bytes_of(tensor)) for name, tensor in tensors.items()}

    return content(first) == content(second)
