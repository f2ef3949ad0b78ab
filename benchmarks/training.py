"""Time a LoRA step on an 8-bit model beside the same model in BF16.

    python -m benchmarks.training [--models dense moe] [--tokens 512 4096] [--scheme S] [--profile]

The models have four layers of Qwen3-8B or of Qwen3-30B-A3B, with random weights. A step is the forward and the backward
pass, on sequences of 512 tokens. `host` is the time to queue a step; if it is near `step`, the host is the limit.
"""

import argparse
import copy
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import peft
import torch
from transformers import AutoModelForCausalLM, Qwen3Config, Qwen3MoeConfig

import fp8linear as fl
from fp8linear.quant.schemes import SCHEMES

from .gpu_time import Trace, print_kernels

LENGTH, VOCABULARY = 512, 4096
COMMON: dict[str, Any] = {"vocab_size": VOCABULARY, "num_attention_heads": 32, "head_dim": 128, "num_hidden_layers": 4}
CONFIGS = {
    "dense": Qwen3Config(hidden_size=4096, intermediate_size=12288, num_key_value_heads=8, **COMMON),
    "moe": Qwen3MoeConfig(
        hidden_size=2048, num_experts=128, moe_intermediate_size=768, num_key_value_heads=4, **COMMON
    ),
}
DEVICE, ROUNDS, STEPS = "cuda", 7, 5


def models(name: str, scheme: str) -> dict[str, Any]:
    with torch.device(DEVICE):
        base = AutoModelForCausalLM.from_config(CONFIGS[name], dtype=torch.bfloat16)
        plain = peft.get_peft_model(base, peft.LoraConfig(target_modules=["q_proj", "v_proj"]))
    quantized = copy.deepcopy(plain)
    fl.quantize_model(quantized, scheme)
    return {"bf16": plain, scheme: quantized}


def train(model: Any, ids: torch.Tensor) -> None:
    model(ids, labels=ids).loss.backward()


def milliseconds(step: Callable[[], None]) -> tuple[float, float]:
    """For a step among others, and for the host to queue one on an idle GPU."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    step()
    queued = time.perf_counter()
    for _ in range(STEPS - 1):
        step()
    torch.cuda.synchronize()
    return 1e3 * (time.perf_counter() - start) / STEPS, 1e3 * (queued - start)


def compare(name: str, options: argparse.Namespace) -> None:
    sides = models(name, options.scheme)
    for tokens in options.tokens:
        ids = torch.randint(VOCABULARY, (max(1, tokens // LENGTH), min(tokens, LENGTH)), device=DEVICE)
        steps = {side: partial(train, model, ids) for side, model in sides.items()}
        # The sides take turns, so a drifting clock slows both. The first round compiles and warms up.
        _, *rounds = ([milliseconds(step) for step in steps.values()] for _ in range(1 + ROUNDS))
        medians = [[statistics.median(each) for each in zip(*side, strict=True)] for side in zip(*rounds, strict=True)]
        times = (
            f"{side} step {step:.2f} ms, host {host:.2f}" for side, (step, host) in zip(steps, medians, strict=True)
        )
        print(f"{name}, {ids.numel()} tokens: {medians[0][0] / medians[1][0]:.2f} of BF16's speed ({'; '.join(times)})")
        for side, step in steps.items() if options.profile else ():
            trace = Trace()
            step()
            print_kernels(side, trace.stop())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=CONFIGS, default=list(CONFIGS))
    parser.add_argument("--tokens", nargs="+", type=int, default=[512, 4096])
    parser.add_argument("--scheme", choices=SCHEMES, default="fp8-block")
    parser.add_argument("--profile", action="store_true", help="also print each side's longest kernels")
    options = parser.parse_args()
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
    for name in options.models:
        compare(name, options)


if __name__ == "__main__":
    main()
