"""Small checkpoints for vLLM to load.

`python -m tests.integrations.engines.checkpoints FOLDER` writes the cut of SmolLM2, for a GPU host that is offline.
"""

import json
import sys
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import fp8linear as fl
from fp8linear.checkpoint.convert import convert

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"

FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
INT8 = {"quant_method": "blockwise_int8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
ROTATED = {"quant_method": "fp8linear_int8_rotated", "version": 1}
ROTATED_BY_ROW = ROTATED | {"version": 2}


def compressed_tensors(storage="float-quantized", **weights):
    eight_bits = {"num_bits": 8, "type": "float", "symmetric": True}
    group = {
        "targets": ["Linear"],
        "weights": eight_bits | {"dynamic": False} | weights,
        "input_activations": eight_bits | {"dynamic": True, "strategy": "group", "group_size": 128},
    }
    return {
        "quant_method": "compressed-tensors",
        "format": storage,
        "config_groups": {"group_0": group},
        "ignore": ["lm_head"],
    }


FP8_BLOCK = compressed_tensors(strategy="block", block_structure=[128, 128])


def by_rows(*ignore, kind="float", rounds_inputs=True, **more):
    """llm-compressor's FP8_DYNAMIC, its W8A8 if `kind` is "int", or its W8A16."""
    dialect = compressed_tensors(f"{kind}-quantized", strategy="channel", type=kind)
    inputs = {"strategy": "token", "group_size": None, "type": kind}
    group = dialect["config_groups"]["group_0"]
    group["input_activations"] = group["input_activations"] | inputs if rounds_inputs else None
    return dialect | {"ignore": ["lm_head", *ignore]} | more


MX = compressed_tensors("mxfp8-quantized", strategy="group", group_size=32, scale_dtype="torch.uint8")

LLAMA = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 256,
    "intermediate_size": 384,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "vocab_size": 256,
    "max_position_embeddings": 256,
    "rms_norm_eps": 1e-6,
    "hidden_act": "silu",
    "tie_word_embeddings": False,
    "dtype": "bfloat16",
}
RAGGED_LLAMA = LLAMA | {  # no dimension is a multiple of 128, and there are biases
    "hidden_size": 320,
    "intermediate_size": 432,
    "num_attention_heads": 5,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "attention_bias": True,
}
CUT_LLAMA = LLAMA | {  # over 2 ranks and over 4, shards cut blocks of 128 along N and along K
    "hidden_size": 384,
    "intermediate_size": 432,
    "num_attention_heads": 12,
    "num_key_value_heads": 2,
    "head_dim": 64,
}
CUT_QWEN3 = CUT_LLAMA | {"architectures": ["Qwen3ForCausalLM"], "model_type": "qwen3"}
SMALL_QWEN3 = CUT_QWEN3 | {"num_hidden_layers": 1, "vocab_size": 300}  # which vLLM pads to 320
QWEN3_5 = LLAMA | {  # a layer of gated DeltaNet, then one of attention
    "architectures": ["Qwen3_5ForCausalLM"],
    "model_type": "qwen3_5_text",
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e4,
        "partial_rotary_factor": 0.25,
        "mrope_section": [6, 5, 5],
        "mrope_interleaved": True,
    },
}
# Every token goes to every expert, so that rounding cannot change the routing.
QWEN3_MOE = LLAMA | {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "moe_intermediate_size": 128,
    "num_experts": 4,
    "num_experts_per_tok": 4,
    "norm_topk_prob": True,
    "decoder_sparse_step": 1,
    "mlp_only_layers": [0],
}
CUT_QWEN3_MOE = QWEN3_MOE | {"moe_intermediate_size": 384}  # over 2 ranks, each expert's shards meet inside a block
QWEN2_MOE = QWEN3_MOE | {
    "architectures": ["Qwen2MoeForCausalLM"],
    "model_type": "qwen2_moe",
    "shared_expert_intermediate_size": 128,
}
QWEN3_5_MOE = {key: value for key, value in QWEN3_5.items() if key != "intermediate_size"} | {
    "architectures": ["Qwen3_5MoeForCausalLM"],
    "model_type": "qwen3_5_moe_text",
    "linear_num_key_heads": 2,
    "moe_intermediate_size": 384,
    "shared_expert_intermediate_size": 256,
    "num_experts": 4,
    "num_experts_per_tok": 4,
}
QWEN3_NEXT = QWEN3_5_MOE | {
    "architectures": ["Qwen3NextForCausalLM"],
    "model_type": "qwen3_next",
    "intermediate_size": 384,
    "mlp_only_layers": [0],
    "linear_num_value_heads": 4,  # with as many as key heads, vLLM passes its decode kernel a view that it refuses
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25},
}
DEEPSEEK_V3 = {key: value for key, value in LLAMA.items() if key != "head_dim"} | {
    "architectures": ["DeepseekV3ForCausalLM"],
    "model_type": "deepseek_v3",
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "q_lora_rank": 256,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 128,
    "n_routed_experts": 4,
    "num_experts_per_tok": 4,
    "n_shared_experts": 1,
    "n_group": 1,
    "topk_group": 1,
    "norm_topk_prob": True,
    "routed_scaling_factor": 1.0,
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
}
GLM4_MOE = LLAMA | {
    "architectures": ["Glm4MoeForCausalLM"],
    "model_type": "glm4_moe",
    **{key: DEEPSEEK_V3[key] for key in DEEPSEEK_V3 if "expert" in key or "group" in key or "moe" in key},
    "first_k_dense_replace": 1,
    "norm_topk_prob": True,
    "routed_scaling_factor": 1.0,
    "use_qk_norm": False,
}


def is_projection(name):
    return name.endswith(".weight") and "_proj" in name


def write(folder, config, tensors):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file({name: t.contiguous() for name, t in tensors.items()}, folder / "model.safetensors", {"format": "pt"})
    return folder


def read(folder):
    tensors = {name: t for file in sorted(folder.glob("*.safetensors")) for name, t in load_file(file).items()}
    return json.loads((folder / "config.json").read_text()), tensors


def random_model(folder, config, seed=0):
    """A 16-bit model whose blocks differ in size, so that a scale in the wrong place shows."""
    from transformers import AutoConfig, AutoModelForCausalLM

    settings = {key: value for key, value in config.items() if key != "model_type"}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(config["model_type"], **settings))
    model.save_pretrained(folder)  # which knows the names that published checkpoints give to experts
    generator = torch.Generator().manual_seed(seed)
    tensors = {}
    for name, tensor in sorted(read(folder)[1].items()):
        values = torch.randn(tensor.shape, generator=generator)
        if is_projection(name):
            sizes = 0.4 + 0.6 * torch.rand([-(-size // 128) for size in tensor.shape], generator=generator)
            values *= sizes.repeat_interleave(128, 0).repeat_interleave(128, 1)[: len(values), : values.shape[1]]
        if "norm" in name:
            is_added_to_one = config["model_type"].startswith(("qwen3_5", "qwen3_next")) and "linear_attn" not in name
            # Before a tied head, gains near 1 would make a token predict itself alone.
            feeds_tied_head = name == "model.norm.weight" and config["tie_word_embeddings"]
            values = values * len(values) ** -0.5 - 1 if feeds_tied_head else values / 10
            values += not is_added_to_one
        elif "embed" not in name:
            values *= tensor.shape[-1] ** -0.5
        tensors[name] = values.to(getattr(torch, config["dtype"]))
    (folder / "generation_config.json").unlink(missing_ok=True)
    return write(folder, config, tensors)


def quantized(config, tensors, dialect=FP8, scheme="fp8-block", block=None):
    """The config and tensors of the same model with its projections in 8 bits."""
    compressed = dialect["quant_method"] == "compressed-tensors"
    scale_name, ignore = ("weight_scale", "ignore") if compressed else ("weight_scale_inv", "modules_to_not_convert")
    if scheme == "int8-rotated":
        scale_name, ignore = "weight_scale_rotated", "ignored_layers"
    routers = [name.removesuffix(".weight") for name in tensors if name.endswith(".gate.weight")]
    stored = dict(tensors)
    for name in filter(is_projection, tensors):
        weight = fl.quantize(tensors[name], scheme, block=block)
        stored |= {name: weight.codes, name.removesuffix("weight") + scale_name: weight.scales}
    return config | {"quantization_config": dialect | {ignore: ["lm_head", *routers]}}, stored


def random_quantized_model(folder, config, dialect=FP8, scheme="fp8-block", seed=0, block=None):
    return write(folder, *quantized(*read(random_model(folder, config, seed)), dialect, scheme, block))


def model_with_grouped_router(folder):
    """DeepSeek-V3 with 3 of 16 experts. The corrections are so far apart that rounding cannot change the choice.

    The best expert is in a group that is dropped, and the last one is chosen.
    """
    routing = {"n_routed_experts": 16, "num_experts_per_tok": 3, "n_group": 4, "topk_group": 2}
    config, tensors = read(random_model(folder, DEEPSEEK_V3 | routing | {"routed_scaling_factor": 1.25}))
    correction = [20.0, 0, -2, -4, 14, 2, 12, 4, 6, 0, 2, 4, 0, 8, 2, 16]
    tensors["model.layers.1.mlp.gate.e_score_correction_bias"] = torch.tensor(correction)
    return write(folder, *quantized(config, tensors))


def hybrid_with_small_layers(folder):
    """Qwen3.5-MoE whose `in_proj_ba` keeps its 16 bits, as in published checkpoints, and follows a residual norm."""
    config, tensors = read(random_model(folder, QWEN3_5_MOE | {"layer_types": QWEN3_5["layer_types"][::-1]}))
    small = {name: tensors.pop(name) for name in list(tensors) if name.endswith(("_proj_a.weight", "_proj_b.weight"))}
    config, tensors = quantized(config, tensors)
    config["quantization_config"]["modules_to_not_convert"] += [name.removesuffix(".weight") for name in small]
    return write(folder, config, tensors | small)


def add_draft_layer(config, tensors):
    """A copy of the last layer as one more, with what DeepSeek's and GLM's multi-token prediction has around it."""
    count, table = config["num_hidden_layers"], tensors["model.embed_tokens.weight"]
    last, draft = f"model.layers.{count - 1}.", f"model.layers.{count}."
    own = {name.removeprefix(last): tensor for name, tensor in tensors.items() if name.startswith(last)}
    own |= {f"{name}.weight": tensors["model.norm.weight"] for name in ("enorm", "hnorm", "shared_head.norm")}
    own |= {"embed_tokens.weight": table, "shared_head.head.weight": tensors["lm_head.weight"]}
    own["eh_proj.weight"] = torch.eye(table.shape[1], dtype=table.dtype).repeat(1, 2)
    tensors |= {draft + name: tensor.clone() for name, tensor in own.items()}
    config["num_nextn_predict_layers"] = 1


def model_with_draft_layer(folder):
    """Its `eh_proj` is stored in 8 bits, as our first release wrote it, and vLLM builds that layer in 16."""
    config, tensors = read(random_model(folder, GLM4_MOE))
    add_draft_layer(config, tensors)
    return write(folder, *quantized(config, tensors))


def hybrid_with_draft_layer(folder):
    """Qwen3.5, with a copy of its layer of attention for multi-token prediction."""
    config, tensors = read(random_model(folder, QWEN3_5))
    last = {name.partition(".layers.1.")[2]: tensor for name, tensor in tensors.items() if ".layers.1." in name}
    own, width = {f"layers.0.{name}": tensor.clone() for name, tensor in last.items()}, config["hidden_size"]
    for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"):
        own[f"{name}.weight"] = torch.zeros(width, dtype=torch.bfloat16)
    own["fc.weight"] = torch.eye(width, dtype=torch.bfloat16).repeat(1, 2)
    tensors |= {f"mtp.{name}": tensor for name, tensor in own.items()}
    config, tensors = quantized(config | {"mtp_num_hidden_layers": 1}, tensors)
    config["quantization_config"]["modules_to_not_convert"].append("mtp.fc")
    return write(folder, config, tensors)


def model_with_cache_scales(folder):
    """Its values are far beyond E4M3's 448, so an 8-bit KV cache is right only with the stored scales."""
    config, tensors = read(random_quantized_model(folder, LLAMA))
    for layer in range(config["num_hidden_layers"]):
        attention = f"model.layers.{layer}.self_attn"
        tensors[f"{attention}.v_proj.weight_scale_inv"] *= 4096
        tensors[f"{attention}.o_proj.weight_scale_inv"] /= 4096
        tensors |= {f"{attention}.k_scale": torch.tensor(1 / 32), f"{attention}.v_scale": torch.tensor(4096 / 32)}
    return write(folder, config, tensors)


def model_with_8_bit_head(folder, config=CUT_QWEN3, **settings):
    """As our converter writes it. By default the rest is blockwise FP8, in the dialect for mixed schemes."""
    source = random_model(folder.with_name("source"), config)
    return convert(source, folder, include=["lm_head"], search=False, device="cpu", workers=1, **settings).dest


def smollm2_cut(folder, layers=2, vocabulary=512):
    """SmolLM2's first layers and first tokens as blockwise FP8. Its 576 and 192 are not multiples of 128."""
    from huggingface_hub import hf_hub_download

    config = json.loads(Path(hf_hub_download(SMOLLM2, "config.json")).read_text())
    config |= {"num_hidden_layers": layers, "vocab_size": vocabulary}
    with safe_open(hf_hub_download(SMOLLM2, "model.safetensors"), "pt") as file:
        names = file.keys()
        kept = [name for name in names if ".layers." not in name or int(name.split(".")[2]) < layers]
        tensors = {name: file.get_tensor(name) for name in kept}
    tensors["model.embed_tokens.weight"] = tensors["model.embed_tokens.weight"][:vocabulary]
    return write(folder, *quantized(config, tensors))


def random_adapter(folder, model_folder, rank=8):
    """A LoRA adapter in PEFT's format, for every projection, with a scaling of 1."""
    generator = torch.Generator().manual_seed(1)
    weights = {name.removesuffix(".weight"): t for name, t in read(model_folder)[1].items() if is_projection(name)}
    tensors = {}
    for layer, weight in weights.items():
        n, k = weight.shape
        down, up = torch.randn(rank, k, generator=generator), torch.randn(n, rank, generator=generator)
        tensors[f"base_model.model.{layer}.lora_A.weight"] = (down * k**-0.5).bfloat16()
        tensors[f"base_model.model.{layer}.lora_B.weight"] = (up * 0.3 * rank**-0.5).bfloat16()
    targets = sorted({layer.rpartition(".")[2] for layer in weights})
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": targets, "bias": "none"}
    folder.mkdir(parents=True)
    (folder / "adapter_config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "adapter_model.safetensors")
    return folder


if __name__ == "__main__":
    smollm2_cut(Path(sys.argv[1]))
