"""The INT8 GEMM of two square matrices on one path, beside `torch._int_mm`, which has no scales to apply.

python benchmarks/int8_gemm.py [--path ampere]
"""

import argparse
from functools import partial

import torch

import fp8linear as fl
from fp8linear import ops
from fp8linear.bench import timing


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--path", default="ampere")
    path = parser.parse_args().path

    def gemm(packed: ops.Packed, scales: torch.Tensor, codes: torch.Tensor) -> torch.Tensor:
        weight = (packed.codes, packed.scales, None, packed.layout.key)
        return torch.ops.fp8linear.linear_quantized(codes, scales, *weight, torch.bfloat16)

    print(torch.cuda.get_device_name())
    for side in (1024, 4096):
        x, w = torch.randn(2, side, side, device="cuda", dtype=torch.bfloat16)
        copies, blocks = timing.copies_needed(side * side, side), ((128, 128), (1, 128), "channel")
        a, b = ({block: fl.quantize(matrix, "int8-block", block=block) for block in blocks} for matrix in (x, w))
        plain = [partial(torch._int_mm, mat2=b["channel"].codes.clone().T) for _ in range(copies)]
        times = {"torch._int_mm": timing.microseconds(plain, a["channel"].codes)}
        for weight_block in blocks:
            weights = [ops.pack(b[weight_block], path=path) for _ in range(copies)]
            for block in blocks[1:] if weight_block == "channel" else blocks[1:2]:
                layers = [partial(gemm, weight, a[block].scales) for weight in weights]
                times[f"weights {weight_block}, tokens {block}"] = timing.microseconds(layers, a[block].codes)
        for name, microseconds in times.items():
            print(f"{side}³  {name:40}{microseconds:8.1f} µs{2e-6 * side**3 / microseconds:6.0f} TOPS")


if __name__ == "__main__":
    main()
