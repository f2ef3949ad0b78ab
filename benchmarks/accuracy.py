"""KL divergence from a language model of each scheme, and of each thing that a path does to FP8 weights.

The layers run on the reference path, which rounds weights and activations exactly as the kernels do, so no GPU is
needed. Everything else is FP32.

    python benchmarks/accuracy.py [--model HUB_ID_OR_FOLDER] [--text FILE] [--device cuda] [--only NAME]...
"""

import argparse
import copy
from collections.abc import Callable
from pathlib import Path

import torch
from torch import nn
from transformers import AutoTokenizer

import fp8linear as fl
from fp8linear.integrations.transformers.comparison import causal_windows, compare_models, read_text
from fp8linear.nn.choice import choose_layers
from fp8linear.nn.linear import layer_class
from fp8linear.policy import Policy
from fp8linear.quant import folding, reencoding
from fp8linear.quant.schemes import Block

Variant = Callable[[nn.Linear], nn.Module]
Change = Callable[[fl.Quantized], fl.Quantized]


def quantized(scheme: str, block: Block | str | None = None, change: Change = lambda weight: weight) -> Variant:
    def make(linear: nn.Linear) -> nn.Module:
        weight = change(fl.quantize(linear.weight, scheme, block=block))
        return layer_class(weight.scheme)(weight, linear.bias, path="reference")

    return make


def weight_only(linear: nn.Linear) -> nn.Module:
    linear.weight.data = fl.quantize(linear.weight, "fp8-block").dequantize()
    return linear


VARIANTS = {
    "fp8-block": quantized("fp8-block"),
    "fp8-block on ampere": quantized("fp8-block", change=reencoding.as_int8),
    "fp8-block on ampere, rotated": quantized("fp8-block", change=reencoding.as_rotated),
    "int8-rotated": quantized("int8-rotated"),
    "fp8-block on weight-only": weight_only,
    "int8-block": quantized("int8-block"),
    "int8-block 1x128": quantized("int8-block", (1, 128)),
    "mxfp8": quantized("mxfp8"),
    "mxfp8 on hopper": quantized("mxfp8", change=lambda weight: folding.as_blockwise(folding.fold(weight))),
}
for name in ("fp8-block", "int8-block", "int8-rotated"):
    VARIANTS[f"{name} by row"] = quantized(name, "channel")
    # Inputs in 1×128 blocks, as in a call with few tokens.
    VARIANTS[f"{name} by row, decode"] = quantized(name, "channel", fl.Quantized.per_k_block)

HEADS = {
    "head alone": (None, VARIANTS["int8-rotated by row"]),
    "head alone, decode": (None, VARIANTS["int8-rotated by row, decode"]),
    "head alone, fp8-block": (None, VARIANTS["fp8-block"]),
    "fp8-block and head": (VARIANTS["fp8-block"], VARIANTS["int8-rotated by row"]),
    "int8-rotated by row and head": (VARIANTS["int8-rotated by row"], VARIANTS["int8-rotated by row"]),
}
MODELS: dict[str, tuple[Variant | None, Variant | None]] = {name: (each, None) for name, each in VARIANTS.items()}
MODELS |= HEADS
"""What becomes of the layers, and of the output head."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", type=Path, help="by default the sample that `fp8linear compare` uses")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--only", action="append", choices=list(MODELS), help="besides fp8-block, the yardstick")
    arguments = parser.parse_args()

    original = fl.load_model(arguments.model, device=arguments.device, dtype=torch.float32)
    tokens = AutoTokenizer.from_pretrained(arguments.model)(read_text(arguments.text), verbose=False).input_ids
    print(f"{arguments.model}, {len(tokens) - 1} predictions\n{'':30}{'KL':>9}{'ratio':>8}{'top-1':>8}")
    yardstick = None
    for name in dict.fromkeys(["fp8-block", *(arguments.only or MODELS)]):
        model, (body, head) = copy.deepcopy(original), MODELS[name]
        with reencoding.logged_once():
            for choice in choose_layers(model, policy=Policy(include="lm_head" if head else ())):
                if variant := head if choice.is_head else body:
                    model.set_submodule(choice.names[0], variant(model.get_submodule(choice.names[0])))
        (result,) = compare_models(original, [model], causal_windows([original], tokens))
        yardstick = yardstick or result.loss
        print(f"{name:30}{result.kl:9.5f}{result.loss / yardstick:8.3f}{result.top1_agreement:8.1%}", flush=True)


if __name__ == "__main__":
    main()
