"""Time and peak private memory of a conversion on the CPU, for several numbers of workers. Linux only.

    python benchmarks/convert_cost.py [--workers 1 16] [--gigabytes 0.25] [--model ID] [--scratch DIR] [--strips 20]

Without --model, the source is one file of 32 MiB BF16 matrices, with --gigabytes for each worker, so that every run
takes about as long. Each run has a process of its own. Its time is that of `convert`, from reading the headers to
syncing and publishing the result, and leaves out starting Python. Private memory is RssAnon, sampled every 10 ms, or
VmRSS on a kernel that does not report it. The speed-up is relative to the first run.
"""

import argparse
import json
import multiprocessing
import os
import re
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch

from fp8linear.checkpoint.convert import convert, transcode
from fp8linear.checkpoint.folder.shards import ShardWriter, Spec
from fp8linear.checkpoint.folder.sources import locate

MATRIX = Spec(torch.bfloat16, (4096, 4096))


class Cost(NamedTuple):
    source_bytes: int
    wall: float
    user: float
    system: float
    idle_bytes: int


def write_synthetic(folder: Path, gigabytes: float) -> Path:
    names = [f"model.layers.{layer}.mlp.up_proj.weight" for layer in range(round(gigabytes * 1e9 / MATRIX.size))]
    values = torch.randn(MATRIX.shape, generator=torch.Generator().manual_seed(0)).to(MATRIX.dtype)
    (folder / "config.json").write_text(json.dumps({"model_type": "llama"}))
    with (folder / "model.safetensors").open("wb") as file:
        writer = ShardWriter(file, dict.fromkeys(names, MATRIX))
        for name in names:
            writer.append(name, values)
        writer.finish()
    return folder


def private_bytes(process: int) -> int:
    sizes = dict(re.findall(r"(\w+):\s+(\d+) kB", Path(f"/proc/{process}/status").read_text()))
    return 1024 * int(sizes.get("RssAnon") or sizes["VmRSS"])


def run(source: Path, dest: Path, workers: int, strip: int | None) -> Cost:
    if strip is not None:
        transcode.strip_elements = lambda device, workers: 2**strip
    idle, before = private_bytes(os.getpid()), os.times()
    size = convert(source, dest, device="cpu", workers=workers).source_bytes
    after = os.times()
    return Cost(size, after.elapsed - before.elapsed, after.user - before.user, after.system - before.system, idle)


def measure(source: Path, scratch: Path | None, workers: int, strip: int | None) -> tuple[Cost, int]:
    """The cost of a run, and its peak of private bytes."""
    with (
        tempfile.TemporaryDirectory(dir=scratch) as folder,
        ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as child,
    ):
        process, peak = child.submit(os.getpid).result(), 0
        cost = child.submit(run, source, Path(folder, "dest"), workers, strip)
        while not cost.done():
            peak = max(peak, private_bytes(process))
            time.sleep(0.01)
        return cost.result(), peak


def main() -> None:
    cores = len(os.sched_getaffinity(0))
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--workers", type=int, nargs="+", default=[1, cores])
    parser.add_argument("--gigabytes", type=float, default=0.25, help="of the synthetic source, for each worker")
    parser.add_argument("--model", help="a folder or Hub id to convert in place of the synthetic source")
    parser.add_argument("--scratch", type=Path, help="the folder for the source and the result")
    parser.add_argument("--strips", type=int, nargs="+", default=[None], help="log2 of the weights in one task")
    options = parser.parse_args()

    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
    print(f"{cores} cores, torch {torch.__version__}, kernel {os.uname().release}, load {os.getloadavg()[0]:.1f}")
    first_rate = None
    for workers in options.workers:
        with tempfile.TemporaryDirectory(dir=options.scratch) as folder:
            if options.model:
                source = locate(options.model)
            else:
                source = write_synthetic(Path(folder), options.gigabytes * workers)
            for strip in options.strips:
                cost, peak = measure(source, options.scratch, workers, strip)
                rate = cost.source_bytes / cost.wall
                first_rate = first_rate or rate
                print(
                    f"{workers:3} workers{f', strips of 2^{strip}' if strip else ''}: {cost.source_bytes / 1e9:.2f} GB "
                    f"{cost.wall:5.1f} s wall {cost.user:5.1f} s user {cost.system:5.1f} s system "
                    f"{rate / 1e6:5.0f} MB/s {rate / first_rate:4.1f}× {peak / 1e6:5.0f} MB private, "
                    f"{(peak - cost.idle_bytes) / workers / 1e6:.0f} MB a worker",
                    flush=True,
                )


if __name__ == "__main__":
    main()
