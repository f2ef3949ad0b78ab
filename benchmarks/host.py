"""Time that the CPU spends: on each eager call, and at the start of a model.

python benchmarks/host.py call | start
"""

import os
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import torch
import typer

app = typer.Typer(help=__doc__, add_completion=False)

CALLS = 100  # few enough that the launch queue never fills, so the CPU never waits for the GPU
BLOCKS, SHAPES = 36, ((6144, 4096), (4096, 4096), (24576, 4096), (4096, 12288))  # Qwen3-8B's


@torch.no_grad()
def host_microseconds(layer: torch.nn.Module, x: torch.Tensor) -> float:
    torch.cuda.synchronize()
    started = time.perf_counter()
    for _ in range(CALLS):
        layer(x)
    return (time.perf_counter() - started) / CALLS * 1e6


@app.command()
def call() -> None:
    """Microseconds for one eager call of a layer, beside nn.Linear's."""
    import fp8linear as fl
    from fp8linear.cli.tables import print_table

    rows = []
    for n, k, bias in ((4096, 4096, False), (4096, 4096, True), (1536, 576, False)):
        plain = torch.nn.Linear(k, n, bias, device="cuda", dtype=torch.bfloat16)
        ours = fl.BlockFP8Linear.from_linear(plain)
        for m in (1, 16, 256, 1000):
            x = torch.randn(1, m, k, device="cuda", dtype=torch.bfloat16)
            rounds = [(host_microseconds(plain, x), host_microseconds(ours, x)) for _ in range(21)]
            theirs, own = map(statistics.median, zip(*rounds, strict=True))
            rows.append((n, k, bias, m, f"{theirs:.1f}", f"{own:.1f}", f"{own / theirs:.2f}"))
    print_table(("N", "K", "Bias", "M", "nn.Linear", "fp8linear", "Ratio"), rows, words=0)


def load_model() -> tuple[float, int]:
    """The seconds, and how many kernels were compiled."""
    device, dtype = torch.zeros(1, device="cuda").device, torch.bfloat16
    started = time.perf_counter()
    import fp8linear as fl
    from fp8linear import ops
    from fp8linear.cuda import compiler
    from fp8linear.ops import chain, fused

    def load(n: int, k: int) -> str:
        codes = torch.zeros(n, k, device=device, dtype=torch.float8_e4m3fn)
        weight = fl.Quantized(codes, torch.ones(n // 128, k // 128, device=device), (128, 128))
        weight.check_finite()
        layout = ops.pack(weight).layout
        ops.prepare(layout, device, dtype)
        return layout.key

    for _ in range(BLOCKS):
        qkv, out, gate_up, down = (load(*shape) for shape in SHAPES)
        if fused.can_fuse_mlp(gate_up, down, dtype):
            steps = (out, None), (gate_up, "norm"), (down, "gate"), (qkv, "norm")
            chain.bind(tuple(chain.Kind(*step) for step in steps), device, dtype)
    torch.cuda.synchronize()
    return time.perf_counter() - started, len(compiler.compiled)


@app.command()
def start() -> None:
    """Seconds added to the start of a Qwen3-8B-shaped model, with an empty kernel cache and a full one.

    Each start is a fresh process that makes the calls of the vLLM plugin, without an engine: the self-check, then
    checking and packing each weight, and compiling or loading its kernels. Importing PyTorch is not counted.
    """
    with tempfile.TemporaryDirectory() as cache:
        os.environ["FP8LINEAR_CACHE_DIR"] = cache
        for kind in ("cold", "warm"):
            with ProcessPoolExecutor(1, get_context("spawn")) as process:
                seconds, kernels = process.submit(load_model).result()
            print(f"{kind}: {seconds:.2f} s, {kernels} kernels compiled", flush=True)


if __name__ == "__main__":
    app()
