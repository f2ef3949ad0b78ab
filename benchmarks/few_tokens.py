"""Whole layers on few tokens, over the time of a kernel that only reads a byte for each weight.

python benchmarks/few_tokens.py [--path ampere] [--scheme int8-rotated] [--block channel] [--shapes NxK ...]
"""

import argparse
from functools import partial
from statistics import geometric_mean

import torch
import triton
import triton.language as tl

import fp8linear as fl
from fp8linear import ops
from fp8linear.bench import timing
from fp8linear.bench.shapes import SHAPES
from fp8linear.ops.linear import run_linear

TOKENS = (1, 16)
_WORDS = 4096  # that one block reads


@triton.jit
def _add_up(words: tl.tensor, sums: tl.tensor, count: int, size: tl.constexpr) -> None:
    places = tl.program_id(0) * size + tl.arange(0, size)
    loaded = tl.load(words + places, mask=places < count, other=0, eviction_policy="evict_first")
    tl.store(sums + tl.program_id(0), tl.sum(loaded))


def read(words: torch.Tensor, sums: torch.Tensor) -> None:
    _add_up[(len(sums),)](words, sums, len(words), _WORDS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--path", default="ampere")
    parser.add_argument("--scheme", default="int8-rotated")
    parser.add_argument("--block", choices=["channel"], help="by default the scheme's own")
    parser.add_argument("--shapes", nargs="+", default=[f"{shape.n}x{shape.k}" for shape in SHAPES])
    arguments = parser.parse_args()

    print(f"{torch.cuda.get_device_name()}, µs\n{'N':>6}{'K':>7}{'read':>8}", *(f"{f'M={m}':>7}" for m in TOKENS))
    ratios = []
    for n, k in (map(int, shape.split("x")) for shape in arguments.shapes):
        weight = fl.quantize(torch.randn(n, k, device="cuda"), arguments.scheme, block=arguments.block)
        codes, scales, layout = ops.pack(weight, path=arguments.path)
        copies = [(codes.clone(), scales.clone()) for _ in range(timing.copies_needed(n * k))]
        sums = codes.new_empty(triton.cdiv(len(codes), 4 * _WORDS), dtype=torch.int32)
        floor = timing.microseconds([partial(read, codes.view(torch.int32)) for codes, _ in copies], sums)
        layers = [partial(run_linear, codes=a, scales=b, bias=None, key=layout.key) for a, b in copies]
        times = [timing.microseconds(layers, torch.randn(m, k, device="cuda", dtype=torch.bfloat16)) for m in TOKENS]
        ratios.append([time / floor for time in times])
        print(f"{n:6}{k:7}{floor:8.2f}", *(f"{time:7.2f}" for time in times))
    print(f"{'Geometric mean ratio':21}", *(f"{geometric_mean(each):7.3f}" for each in zip(*ratios, strict=True)))


if __name__ == "__main__":
    main()
