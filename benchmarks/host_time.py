"""Microseconds that the CPU spends on one eager call of a layer, beside nn.Linear's.

python benchmarks/host_time.py
"""

import statistics
import time

import torch

import fp8linear as fl

CALLS = 100  # few enough that the launch queue never fills, so the CPU never waits for the GPU


def host_microseconds(layer: torch.nn.Module, x: torch.Tensor) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(CALLS):
        layer(x)
    return (time.perf_counter() - start) / CALLS * 1e6


@torch.no_grad()
def main() -> None:
    print("N K bias M nn.Linear fp8linear ratio")
    for n, k, bias in ((4096, 4096, False), (4096, 4096, True), (1536, 576, False)):
        plain = torch.nn.Linear(k, n, bias, device="cuda", dtype=torch.bfloat16)
        ours = fl.BlockFP8Linear.from_linear(plain)
        for m in (1, 16, 256, 1000):
            x = torch.randn(1, m, k, device="cuda", dtype=torch.bfloat16)
            rounds = [(host_microseconds(plain, x), host_microseconds(ours, x)) for _ in range(21)]
            theirs, own = map(statistics.median, zip(*rounds, strict=True))
            print(n, k, bias, m, f"{theirs:.1f} {own:.1f} {own / theirs:.2f}")


if __name__ == "__main__":
    main()
