"""Microseconds to quantize a BF16 square to MXFP8, beside a plain cast to FP8.

python benchmarks/mxfp8_quantization.py
"""

from functools import partial

import torch

import fp8linear as fl
from fp8linear.bench.timing import copies_needed, microseconds

CONTENDERS = {
    "cast": lambda x: x.to(torch.float8_e4m3fn),
    "rows": fl.quantize_mxfp8,
    "columns": partial(fl.quantize_mxfp8, rows=False, columns=True),
    "both": partial(fl.quantize_mxfp8, columns=True),
}


def main() -> None:
    print("side", *CONTENDERS)
    for side in (256, 512, 1024, 2048, 4096, 8192):
        count = min(200, copies_needed(2 * side**2))
        inputs = [torch.randn(side, side, device="cuda", dtype=torch.bfloat16) for _ in range(count)]
        times = [microseconds([lambda _, x=x, f=f: f(x) for x in inputs], inputs[0]) for f in CONTENDERS.values()]
        print(side, *(f"{time:.1f} ({time / times[0]:.2f}×)" for time in times))


if __name__ == "__main__":
    main()
