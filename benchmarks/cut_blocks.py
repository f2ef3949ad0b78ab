"""The time of an FP8 shard that starts inside a 128×128 block, over that of one that starts on a block's first row.

python benchmarks/cut_blocks.py
"""

from functools import partial
from statistics import geometric_mean

import torch

import fp8linear as fl
from fp8linear import ops
from fp8linear.bench import timing
from fp8linear.bench.shapes import SHAPES, TOKENS

FIRST_ROWS = (64, 32, 16)


def times(weight: fl.Quantized) -> list[float]:
    codes, scales, layout = ops.pack(weight)
    layers = [
        partial(ops.run_linear, codes=codes.clone(), scales=scales.clone(), bias=None, key=layout.key)
        for _ in range(timing.copies_needed(len(codes)))
    ]
    return [timing.microseconds(layers, torch.randn(m, layout.k, device="cuda").bfloat16()) for m in TOKENS]


def main() -> None:
    ratios: dict[int, list[list[float]]] = {first: [] for first in FIRST_ROWS}
    for n, k, _ in (shape for shape in SHAPES if "qkv" in shape.layer):
        whole = fl.quantize(torch.randn(n + 128, k, device="cuda"), "fp8-block")
        aligned = times(whole.rows(0, n))
        for first in FIRST_ROWS:
            cut = times(whole.rows(first, first + n))
            ratios[first].append([own / other for own, other in zip(cut, aligned, strict=True)])
    print(f"{torch.cuda.get_device_name()}\nfirst row", *(f"{f'M={m}':>7}" for m in TOKENS))
    for first, shapes in ratios.items():
        print(f"{first:9}", *(f"{geometric_mean(each):7.3f}" for each in zip(*shapes, strict=True)))


if __name__ == "__main__":
    main()
