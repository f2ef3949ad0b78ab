"""Seconds that fp8linear adds to the start of a Qwen3-8B-shaped model, with an empty kernel cache and a full one.

    python benchmarks/start_time.py

Each start is a fresh process that makes the calls of the vLLM plugin, without an engine: the self-check, then checking
and packing each weight, and compiling or loading its kernels, the fused ones too. Importing PyTorch is not counted.
"""

import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import torch

BLOCKS = 36
SHAPES = ((6144, 4096), (4096, 4096), (24576, 4096), (4096, 12288))


def start() -> tuple[float, int]:
    """The seconds, and how many kernels were compiled."""
    device, dtype = torch.zeros(1, device="cuda").device, torch.bfloat16
    started = time.perf_counter()
    import fp8linear as fl
    from fp8linear import ops
    from fp8linear.cuda import compiler
    from fp8linear.ops import fused, packed

    def load(n: int, k: int) -> str:
        codes = torch.zeros(n, k, device=device, dtype=torch.float8_e4m3fn)
        weight = fl.Quantized(codes, torch.ones(n // 128, k // 128, device=device), (128, 128))
        weight.check_finite()
        layout = ops.pack(weight).layout
        ops.prepare(layout, device, dtype)
        return layout.key

    for _ in range(BLOCKS):
        qkv, _, gate_up, down = (load(*shape) for shape in SHAPES)
        if fused.can_fuse_mlp(gate_up, down, dtype):
            packed.bind(qkv, device, dtype, dtype, None, False, fused="norm").prepare()
            fused.bind_mlp(gate_up, down, device, dtype, "norm", None, None)
    torch.cuda.synchronize()
    return time.perf_counter() - started, len(compiler.compiled)


def main() -> None:
    with tempfile.TemporaryDirectory() as cache:
        os.environ["FP8LINEAR_CACHE_DIR"] = cache
        for kind in ("cold", "warm"):
            with ProcessPoolExecutor(1, get_context("spawn")) as process:
                seconds, kernels = process.submit(start).result()
            print(f"{kind}: {seconds:.2f} s, {kernels} kernels compiled", flush=True)


if __name__ == "__main__":
    main()
