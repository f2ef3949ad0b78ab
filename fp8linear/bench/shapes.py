"""The default problems: layers of real models, as vLLM fuses them and as one tensor-parallel (TP) rank holds them."""

import random
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple


class Shape(NamedTuple):
    n: int
    k: int
    layer: str = ""


def _decoder(model: str, hidden: int, heads: int, kv_heads: int, intermediate: int, ranks: int = 1) -> list[Shape]:
    """The four linear layers of a Llama-like block, whose attention heads are 128 wide."""
    name = f"{model} TP{ranks}" if ranks > 1 else model
    queries, keys, width = 128 * heads // ranks, 128 * kv_heads // ranks, intermediate // ranks
    return [
        Shape(queries + 2 * keys, hidden, f"{name} qkv_proj"),
        Shape(hidden, queries, f"{name} o_proj"),
        Shape(2 * width, hidden, f"{name} gate_up_proj"),
        Shape(hidden, width, f"{name} down_proj"),
    ]


SHAPES = (
    *_decoder("Qwen3-8B", hidden=4096, heads=32, kv_heads=8, intermediate=12288),
    *_decoder("Qwen3-32B", hidden=5120, heads=64, kv_heads=8, intermediate=25600, ranks=2),
    *_decoder("Llama-3.1-70B", hidden=8192, heads=64, kv_heads=8, intermediate=28672, ranks=4),
    # A rank has 16 of the 128 heads, and 256 of the shared expert's 2,048 channels. Every rank holds the first layer.
    Shape(1536 + 512 + 64, 7168, "DeepSeek-V3 TP8 fused_qkv_a_proj"),
    Shape(16 * (128 + 64), 1536, "DeepSeek-V3 TP8 q_b_proj"),
    Shape(7168, 16 * 128, "DeepSeek-V3 TP8 o_proj"),
    Shape(2 * 256, 7168, "DeepSeek-V3 TP8 shared_experts.gate_up_proj"),
    Shape(7168, 256, "DeepSeek-V3 TP8 shared_experts.down_proj"),
)
TOKENS = (1, 16, 64, 128, 256, 1024, 4096)
BANDS = ((17, 256), (257, 1500), (129, 1100))
"""Ranges of tokens with a mean each: large decoding batches, chunks of a prefill, and a busy server's mix."""
FLASHINFER_TOKENS = 32
"""On Hopper, stock vLLM runs FlashInfer's GEMM below this many tokens, and DeepGEMM's from there on."""


class ExpertsShape(NamedTuple):
    experts: int
    top_k: int
    hidden: int
    inner: int
    layer: str = ""


EXPERTS_SHAPES = (
    ExpertsShape(128, 8, 2048, 768, "Qwen3-30B-A3B"),
    ExpertsShape(512, 10, 2048, 512, "Qwen3-Next-80B-A3B"),
    ExpertsShape(128, 8, 4096, 1536 // 4, "Qwen3-235B-A22B TP4"),
    ExpertsShape(256, 8, 7168, 2048 // 8, "DeepSeek-V3 TP8"),
    ExpertsShape(8, 2, 4096, 14336 // 2, "Mixtral-8x7B TP2"),
)
EXPERTS_TOKENS = (1, 8, 32, 128, 512, 2048, 8192)

# For `fp8linear doctor --full`. Their copies fit a card of 8 GB.
DOCTOR_SHAPES = tuple(_decoder("Qwen3-4B", hidden=2560, heads=32, kv_heads=8, intermediate=9728))
DOCTOR_TOKENS = (1, 16, 256, 4096)
DOCTOR_HEAD = (16_384, 1024)
DOCTOR_ROUTER = ExpertsShape(64, 4, 1024, 128)
DOCTOR_EXPERTS = (ExpertsShape(32, 4, 2048, 768),)


def with_drawn_counts(usual: Sequence[int], seed: int) -> list[int]:
    """Adds a number of tokens between each two usual ones. A real batch is seldom a power of two, which fills tiles."""
    chance, counts = random.Random(seed), list(usual)
    for low, high in pairwise(usual):
        others = [m for m in range(low + 1, high) if m.bit_count() > 1]
        counts += chance.choices(others, [1 / m for m in others])  # evenly on a logarithmic axis
    return sorted(counts)
