"""Tiny models, and ways to compare results, for the tests and for the script that wrote `stored/`."""

import hashlib
import statistics
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file

import fp8linear as fl

RELEASES = {commit: Path(__file__).parent / "stored" / commit for commit in ("8975370", "13a5203")}
STORED = RELEASES["8975370"]
CLASSES = {
    "fp8-block": fl.BlockFP8Linear,
    "int8-block": fl.BlockInt8Linear,
    "int8-rotated": fl.RotatedInt8Linear,
    "mxfp8": fl.MXFP8Linear,
}
SCALE_NAMES = {
    "fp8-block": "weight_scale_inv",
    "int8-block": "weight_scale_inv",
    "int8-rotated": "weight_scale_rotated",
    "mxfp8": "weight_scale",
}
TOKENS = torch.arange(3, 15).view(2, 6)

_SIZES = {
    "vocab_size": 32,
    "hidden_size": 128,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "max_position_embeddings": 64,
    "initializer_range": 0.1,  # large enough that every layer shows in the logits
}


def llama(seed=0):
    """Its MLP is a block and a quarter wide."""
    torch.manual_seed(seed)
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**_SIZES, intermediate_size=160)).bfloat16().eval()


def qwen_moe(seed=0):
    torch.manual_seed(seed)
    config = transformers.Qwen3MoeConfig(**_SIZES, num_experts=3, num_experts_per_tok=2, moe_intermediate_size=32)
    return transformers.Qwen3MoeForCausalLM(config).bfloat16().eval()


def gpt_oss(seed=0):
    """Its experts are stored K×N and have biases, and the rows of their gate and up projection alternate."""
    torch.manual_seed(seed)
    config = transformers.GptOssConfig(**_SIZES, num_local_experts=3, num_experts_per_tok=2, intermediate_size=32)
    model = transformers.GptOssForCausalLM(config)
    for name, parameter in model.named_parameters():
        if name.endswith("proj_bias"):
            torch.nn.init.normal_(parameter, std=0.1)
    return model.bfloat16().eval()


def sequential():
    return torch.nn.Sequential(torch.nn.Linear(160, 24), torch.nn.ReLU(), torch.nn.Linear(24, 8))


@torch.no_grad()
def logits(model):
    return model(TOKENS.to(model.device)).logits.float().cpu()


def ramp(rows, columns):
    """An input that does not depend on PyTorch's random numbers."""
    return ((torch.arange(rows * columns) * 37 % 101 - 50) / 32).view(rows, columns)


def routed():
    """The arguments of `qwen_moe`'s experts: tokens, each token's experts, and their weights."""
    choices = torch.tensor([[0, 1], [2, 0], [1, 2], [2, 1]])
    return ramp(4, 128).bfloat16(), choices, torch.tensor([[0.75, 0.25]] * 4).bfloat16()


def distance(actual, expected):
    actual, expected = actual.detach().float().cpu(), expected.detach().float().cpu()
    assert actual.shape == expected.shape
    return float((actual - expected).norm() / expected.norm())


def median_distance(actual, expected):
    """Over the tokens of two models' logits. A rounding can send a single token to another expert."""
    return statistics.median(map(distance, actual.flatten(0, 1), expected.flatten(0, 1)))


def digest(tensor):
    flat = tensor.detach().cpu().flatten().clone(memory_format=torch.contiguous_format)
    content = flat.view(torch.uint8).numpy().tobytes()
    return f"{tensor.dtype} {list(tensor.shape)} {hashlib.sha256(content).hexdigest()[:16]}"


def digests(tensors):
    return {name: digest(tensor) for name, tensor in tensors.items()}


def read_tensors(folder):
    return {name: value for file in Path(folder).glob("*.safetensors") for name, value in load_file(file).items()}


def describe_weight(weight):
    return {
        "codes": digest(weight.codes),
        "scales": digest(weight.scales),
        "block": list(weight.block),
        "offset": weight.offset,
        "rotated": weight.rotated,
        "margins": list(weight.margins),
    }


def describe_layer(layer):
    return describe_weight(layer.quantized()) | {
        "class": type(layer).__name__,
        "features": [layer.out_features, layer.in_features],
        "bias": None if layer.bias is None else digest(layer.bias),
        "dtype": str(layer.dtype),
        "batch_invariant": layer.batch_invariant,
        "reencoded_from": layer.reencoded_from and layer.reencoded_from.name,
    }


def describe_experts(experts):
    matrices = {
        name: [describe_weight(each.quantized()) for each in layers] for name, layers in experts.layers().items()
    }
    return matrices | {"parameters": digests(dict(experts.named_parameters())), "fused": repr(experts.fused_activation)}


def layers_of(model):
    return {name: module for name, module in model.named_modules() if isinstance(module, fl.QuantLinear)}
