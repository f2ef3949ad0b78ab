"""A tiny random checkpoint of any family that transformers knows, with the tensor names of its published ones."""

import copy
import re

import torch
import transformers
from transformers.initialization import no_init_weights

from ...engines.checkpoints import read, write

_SIZES = {  # a config takes each of these keys that it has
    256: "vocab_size hidden_size n_embd d_model word_embed_proj_dim max_position_embeddings n_positions "
    "vocab_size_per_layer_input out_hidden_size projection_dim text_hidden_size",
    384: "intermediate_size ffn_dim ffn_hidden_size n_inner intermediate_size_mlp encoder_ffn_dim decoder_ffn_dim "
    "prefix_dense_intermediate_size dense_intermediate_size",
    128: "head_dim moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size q_lora_rank "
    "moe_shared_expert_intermediate_size expert_ffn_hidden_size hidden_size_per_layer_input kv_lora_rank",
    2: "num_hidden_layers n_layer num_layers encoder_layers decoder_layers num_attention_heads n_head num_heads "
    "num_key_value_heads encoder_attention_heads decoder_attention_heads num_experts num_local_experts "
    "n_routed_experts moe_num_experts num_experts_per_tok num_experts_per_token moe_k moe_topk eos_token_id "
    "linear_num_value_heads linear_num_key_heads index_n_heads",
    1: "depth n_group topk_group first_k_dense_replace num_dense_layers bos_token_id",
    0: "pad_token_id num_nextn_predict_layers",
}
SMALL = {key: size for size, keys in _SIZES.items() for key in keys.split()}
_MOST_PARAMETERS = 30e6


def small_settings(config_class, changes):
    """Arguments for a config. `changes` may hold a dictionary for each of its parts, such as `text_config`."""
    parts = getattr(config_class, "sub_configs", {})
    defaults = config_class(
        **{key: value for key, value in copy.deepcopy(changes).items() if key in parts and not value}
    )
    known = defaults.to_dict()
    settings = {key: size for key, size in SMALL.items() if key in known}
    for key in parts:
        if (part := getattr(defaults, key, None)) is not None and "hidden" in str(list(part.to_dict())) + str(key):
            settings[key] = small_settings(type(part), changes.get(key, {})) | {"model_type": part.model_type}
    return settings | {
        key: copy.deepcopy(value) for key, value in changes.items() if key not in settings or key not in parts
    }


def tiny_model(architecture, changes):
    """A config and BF16 tensors."""
    model_class = getattr(transformers, architecture)
    config = model_class.config_class(**small_settings(model_class.config_class, changes))
    with torch.device("meta"):
        count = model_class(config).num_parameters()
    assert count < _MOST_PARAMETERS, f"{architecture} still has {count} parameters"
    with no_init_weights():
        model = model_class(config).to(torch.bfloat16)
    model.tie_weights()
    return model


def randomize(tensors):
    """Rows differ in size, and so do blocks of 128 along either side, so that a scale in the wrong place shows."""
    generator = torch.Generator().manual_seed(0)

    def sizes(count, run):
        return (2 ** (1.5 * torch.rand(-(-count // run), generator=generator))).repeat_interleave(run)[:count]

    for name, tensor in sorted(tensors.items()):
        if tensor.is_floating_point():
            values = torch.randn(tensor.shape, generator=generator) / 64
            if tensor.dim() > 1:
                n, k = tensor.shape[-2:]
                values *= (sizes(n, 1) * sizes(n, 128))[:, None] * sizes(k, 128).sqrt()
            tensors[name] = values.to(tensor.dtype)
    return tensors


def add_qwen_draft(config, tensors):
    """A copy of the last layer for multi-token prediction, under Qwen's names."""
    text = config.get("text_config", config)
    last = re.compile(rf"model\.(language_model\.)?layers\.{text['num_hidden_layers'] - 1}\.")
    tensors |= {last.sub("mtp.layers.0.", name): tensor for name, tensor in tensors.items() if last.match(name)}
    norm = torch.empty(text["hidden_size"], dtype=torch.bfloat16)
    tensors |= {f"mtp.{name}.weight": norm for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")}
    tensors["mtp.fc.weight"] = norm.new_empty(len(norm), 2 * len(norm))
    text |= {"mtp_num_hidden_layers": 1, "num_nextn_predict_layers": 1}


def write_tiny(folder, family):
    tiny_model(family.architecture, family.changes).save_pretrained(folder)
    config, tensors = read(folder)
    config |= family.published
    for old, new in family.renames.items():
        tensors = {re.sub(old, new, name): tensor for name, tensor in tensors.items()}
    tensors = {name: tensor for name, tensor in tensors.items() if not name.startswith(family.without)}
    if family.transposed:
        tensors |= {name: tensor.mT for name, tensor in tensors.items() if re.search(family.transposed, name)}
    if family.draft is not None:
        family.draft(config, tensors)
    return write(folder, config, randomize(tensors))
