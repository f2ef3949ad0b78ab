"""Kernels beside yardsticks that `fp8linear bench` lacks, timed by its method.

python benchmarks/layer_kinds.py cut-blocks | few-tokens | int8-gemm [--help]
"""

from collections.abc import Sequence
from functools import partial
from statistics import geometric_mean
from typing import Annotated

import torch
import triton
import triton.language as tl
import typer

import fp8linear as fl
from fp8linear import ops
from fp8linear.bench import timing
from fp8linear.bench.shapes import SHAPES, TOKENS
from fp8linear.cli.tables import print_table
from fp8linear.quant.schemes import Block

app = typer.Typer(help=__doc__, add_completion=False)

_WORDS = 4096  # that one block reads


def copies_of(weight: fl.Quantized, path: str = "auto", tokens: int = 1) -> list[tuple]:
    """The operators' arguments for enough packed copies to keep the weight cold."""
    codes, scales, layout = ops.pack(weight, path=path)
    return [(codes.clone(), scales.clone(), None, layout.key) for _ in range(timing.copies_needed(len(codes), tokens))]


def layer_times(copies: list[tuple], k: int, tokens: Sequence[int]) -> list[float]:
    layers = [partial(lambda weight, x: ops.run_linear(x, *weight), weight) for weight in copies]
    return [timing.microseconds(layers, torch.randn(m, k, device="cuda", dtype=torch.bfloat16)) for m in tokens]


def mean_ratios(rows: Sequence[Sequence[float]]) -> list[str]:
    return [f"{geometric_mean(column):.3f}" for column in zip(*rows, strict=True)]


@app.command()
def cut_blocks() -> None:
    """The time of an FP8 shard that starts inside a 128×128 block, over that of one that starts on a block's edge."""
    ratios: dict[int, list[list[float]]] = {64: [], 32: [], 16: []}
    for n, k, _ in (shape for shape in SHAPES if "qkv" in shape.layer):
        whole = fl.quantize(torch.randn(n + 128, k, device="cuda"), "fp8-block")
        aligned = layer_times(copies_of(whole.rows(0, n)), k, TOKENS)
        for first in ratios:
            cut = layer_times(copies_of(whole.rows(first, first + n)), k, TOKENS)
            ratios[first].append([own / other for own, other in zip(cut, aligned, strict=True)])
    rows = ((first, *mean_ratios(shapes)) for first, shapes in ratios.items())
    print_table(("First row", *(f"M={m}" for m in TOKENS)), rows, words=0)


@triton.jit
def _add_up(words: tl.tensor, sums: tl.tensor, count: int, size: tl.constexpr) -> None:
    places = tl.program_id(0) * size + tl.arange(0, size)
    loaded = tl.load(words + places, mask=places < count, other=0, eviction_policy="evict_first")
    tl.store(sums + tl.program_id(0), tl.sum(loaded))


def _read(words: torch.Tensor, sums: torch.Tensor) -> None:
    _add_up[(len(sums),)](words, sums, len(words), _WORDS)


@app.command()
def few_tokens(
    path: str = "ampere",
    scheme: str = "int8-rotated",
    block: Annotated[str | None, typer.Option(help="channel; by default the scheme's own")] = None,
    shape: Annotated[list[str] | None, typer.Option(help="NxK. May repeat.")] = None,
) -> None:
    """Whole layers on few tokens, over the time of a kernel that only reads a byte for each weight."""
    rows, ratios = [], []
    for n, k in [map(int, each.split("x")) for each in shape] if shape else [each[:2] for each in SHAPES]:
        copies = copies_of(fl.quantize(torch.randn(n, k, device="cuda"), scheme, block=block), path)
        words = [codes.view(torch.int32) for codes, *_ in copies]
        sums = words[0].new_empty(triton.cdiv(len(words[0]), _WORDS))
        floor, times = (
            timing.microseconds([partial(_read, each) for each in words], sums),
            layer_times(copies, k, (1, 16)),
        )
        rows.append([f"{n}×{k}", *(f"{time:.2f}" for time in (floor, *times))])
        ratios.append([time / floor for time in times])
    print_table(("µs", "Read", "M=1", "M=16"), [*rows, ["Mean over reading", "", *mean_ratios(ratios)]], words=1)


@app.command()
def int8_gemm(path: str = "ampere") -> None:
    """The INT8 GEMM of two square matrices, beside `torch._int_mm`, which has no scales to apply."""

    def gemm(weight: tuple, scales: torch.Tensor, codes: torch.Tensor) -> torch.Tensor:
        return torch.ops.fp8linear.linear_quantized(codes, scales, *weight, torch.bfloat16)

    times = {}
    blocks: list[Block | str] = [(128, 128), (1, 128), "channel"]
    for side in (1024, 4096):
        values = torch.randn(2, side, side, device="cuda", dtype=torch.bfloat16)
        x, w = ({block: fl.quantize(matrix, "int8-block", block=block) for block in blocks} for matrix in values)
        plain = [w["channel"].codes.clone().T for _ in range(timing.copies_needed(side * side, side))]
        calls = [partial(torch._int_mm, mat2=each) for each in plain]
        times["torch._int_mm", "", side] = timing.microseconds(calls, x["channel"].codes)
        for weight_block, block in (*((each, blocks[1]) for each in blocks), (blocks[2], blocks[2])):
            calls = [partial(gemm, weight, x[block].scales) for weight in copies_of(w[weight_block], path, side)]
            times[str(weight_block), str(block), side] = timing.microseconds(calls, x[block].codes)
    rows = ((*case, f"{time:.1f}", f"{2e-6 * case[2] ** 3 / time:.0f}") for case, time in times.items())
    print_table(("Weight scales", "Token scales", "Side", "µs", "TOPS"), rows, words=2)


if __name__ == "__main__":
    app()
