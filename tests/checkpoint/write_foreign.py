"""Writes the checkpoints in foreign/ with torchao and Quark, which the tests do not install. It needs no GPU.

    python -m tests.checkpoint.write_foreign torchao|quark

Each folder holds a tiny Llama, and in `values.pt` the weights that its writer's own code makes of the stored ones.
The stored files came from torchao 0.18.0 and amd-quark 0.13.
"""

import sys
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file

FOREIGN = Path(__file__).with_name("foreign")


def llama():
    torch.manual_seed(0)
    sizes = {"vocab_size": 8, "hidden_size": 8, "intermediate_size": 12, "max_position_embeddings": 8}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=1, num_attention_heads=2)
    return transformers.LlamaForCausalLM(config).bfloat16().eval()


def write_torchao():
    """transformers quantizes activations only beside a GPU, so this takes its steps one by one."""
    from torchao import quantization as ao
    from torchao.prototype.safetensors.safetensors_support import flatten_tensor_state_dict

    dynamic = ao.Float8DynamicActivationFloat8WeightConfig
    by_name = {"_default": ao.Float8WeightOnlyConfig(), r"re:.*\.down_proj\.weight": dynamic(), "re:.*o_proj": None}
    recipes = {
        "torchao-row": (dynamic(granularity=ao.PerRow()), {}),
        "torchao-by-name": (ao.FqnToConfig(by_name), {"down_proj": ao.PerTensor(), "o_proj": None}),
    }
    for folder, (recipe, special) in recipes.items():
        model, values = llama(), {}
        state = model.state_dict()
        for name in [name for name in state if "_proj" in name]:
            if granularity := special.get(name.split(".")[-2], ao.PerRow()):
                state[name] = ao.Float8Tensor.from_hp(state[name], granularity=granularity)
                values[name] = state[name].dequantize(torch.float32)
        model.config.quantization_config = transformers.TorchAoConfig(recipe)
        model.config.save_pretrained(FOREIGN / folder)
        tensors, metadata = flatten_tensor_state_dict(state)
        save_file(tensors, FOREIGN / folder / "model.safetensors", metadata)
        torch.save(values, FOREIGN / folder / "values.pt")


def write_quark():
    from quark.torch import ModelQuantizer, export_safetensors
    from quark.torch.quantization.config import config as quark

    static = quark.FP8E4M3PerTensorSpec(is_dynamic=False).to_quantization_spec()
    by_row, by_token = (
        quark.FP8E4M3PerChannelSpec(is_dynamic=dynamic, ch_axis=axis).to_quantization_spec()
        for dynamic, axis in ((False, 0), (True, 1))
    )
    cache = dict.fromkeys(("*k_proj", "*v_proj"), quark.QLayerConfig(static, static, static))
    recipes = {
        "quark-tensor": quark.QConfig(
            quark.QLayerConfig(input_tensors=static, weight=static),
            layer_quant_config=cache,
            kv_cache_quant_config=cache,
            kv_cache_group=list(cache),
            exclude=["lm_head"],
        ),
        "quark-row": quark.QConfig(
            quark.QLayerConfig(input_tensors=by_token, weight=by_row), exclude=["lm_head", "*o_proj"]
        ),
    }
    for folder, recipe in recipes.items():
        quantizer = ModelQuantizer(recipe)
        model = quantizer.quantize_model(llama(), torch.utils.data.DataLoader([torch.arange(8)]))
        model = quantizer.freeze(model)  # which rounds the weights in place
        layers = [(name, layer) for name, layer in model.named_modules() if type(layer).__name__ == "QuantLinear"]
        values = {f"{name}.weight": layer.weight.detach().clone() for name, layer in layers}
        export_safetensors(model, FOREIGN / folder)
        (FOREIGN / folder / "generation_config.json").unlink(missing_ok=True)
        torch.save(values, FOREIGN / folder / "values.pt")


if __name__ == "__main__":
    {"torchao": write_torchao, "quark": write_quark}[sys.argv[1]]()
