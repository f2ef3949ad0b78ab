"""A quantized mixture-of-experts model in transformers, beside the same model in BF16: tokens a second, and memory.

python benchmarks/experts_model.py [--layers 8] [--scheme fp8-block]

The model has Qwen3-30B-A3B's layers, with random weights. Both run eagerly, as `generate` runs them by default. BF16 is
timed with each of transformers' two grouped implementations of experts, and the faster one counts.
"""

import argparse
import copy
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import transformers

import fp8linear as fl

QWEN3_30B = {
    "hidden_size": 2048,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "vocab_size": 151936,
    "norm_topk_prob": True,
}
PROMPT, STEPS, PREFILL, ROUNDS = 64, 16, 2048, 5


def seconds(call: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    call()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def decode_speed(model: Any, tokens: torch.Tensor, experts: str | None) -> float:
    """The prompt is not timed. `batched_mm` copies an expert for each slot, so it never gets a prompt."""
    use_experts(model, experts and "grouped_mm")
    cache = model(tokens[:, :PROMPT], logits_to_keep=1).past_key_values
    use_experts(model, experts)
    steps = tokens[:, PROMPT:].split(1, 1)
    return len(tokens) * len(steps) / seconds(lambda: [model(step, past_key_values=cache) for step in steps])


def prefill_speed(model: Any, tokens: torch.Tensor, experts: str | None) -> float:
    use_experts(model, experts)
    return tokens.numel() / seconds(lambda: model(tokens, logits_to_keep=1))


def use_experts(model: Any, implementation: str | None) -> None:
    if implementation:
        model.set_experts_implementation(implementation)


def gigabytes(model: torch.nn.Module) -> float:
    return sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers())) / 1e9


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=8)
    parser.add_argument("--scheme", default="fp8-block")
    parser.add_argument("--device", default="cuda")
    options = parser.parse_args()
    torch.manual_seed(0)
    config = transformers.Qwen3MoeConfig(num_hidden_layers=options.layers, **QWEN3_30B)
    with torch.device(options.device):
        plain = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    for label in ("with self-checks and compiling", "again"):
        ours = copy.deepcopy(plain)
        print(f"quantize_model, {label}: {seconds(partial(fl.quantize_model, ours, options.scheme)):.2f} s")
    print(
        f"{options.scheme} on the path {ours.model.layers[0].mlp.experts.path}, transformers {transformers.__version__}"
    )
    print(f"weights: {gigabytes(ours):.2f} GB against {gigabytes(plain):.2f} GB")

    for name, speed, shape, implementations in (
        ("decode, batch 1", decode_speed, (1, PROMPT + STEPS), ("grouped_mm", "batched_mm")),
        ("decode, batch 8", decode_speed, (8, PROMPT + STEPS), ("grouped_mm", "batched_mm")),
        (f"prefill, {PREFILL} tokens", prefill_speed, (1, PREFILL), ("grouped_mm",)),
    ):
        tokens = torch.randint(config.vocab_size, shape, device=options.device)
        contenders = [(ours, None), *((plain, each) for each in implementations)]
        rounds = [[speed(model, tokens, experts) for model, experts in contenders] for _ in range(1 + ROUNDS)]
        own, *others = map(statistics.median, zip(*rounds[1:], strict=True))
        theirs = ", ".join(f"{other:.0f} with {each}" for other, each in zip(others, implementations, strict=True))
        print(f"{name}: {own:.0f} tokens/s, {own / max(others):.2f}× BF16 ({theirs})", flush=True)


if __name__ == "__main__":
    main()
