"""Time and peak private memory of a conversion on the CPU, for several numbers of workers. Linux only.

    python benchmarks/convert_cost.py [--workers 1 16] [--gigabytes 0.25] [--model ID] [--scratch DIR]

Without --model, the source is one file of 32 MiB BF16 matrices, with --gigabytes for each worker, so that every run
takes about as long. Each run has a process of its own. Its time is that of `convert`, from reading the headers to
syncing and publishing the result, and leaves out starting Python. Private memory is RssAnon, sampled every 10 ms.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

from fp8linear.checkpoint.files import locate
from fp8linear.checkpoint.shards import ShardWriter, Spec

MATRIX = Spec(torch.bfloat16, (4096, 4096))

CHILD = """
import pathlib, re, sys, time
from fp8linear.checkpoint.convert import convert
idle = re.search(r"RssAnon:\\s+(\\d+)", pathlib.Path("/proc/self/status").read_text())
wall, cpu = time.perf_counter(), time.process_time()
result = convert(sys.argv[1], sys.argv[2], device="cpu", workers=int(sys.argv[3]))
print(result.source_bytes, time.perf_counter() - wall, time.process_time() - cpu, int(idle[1]) * 1024 if idle else 0)
"""


def write_synthetic(folder: Path, gigabytes: float) -> Path:
    names = [f"model.layers.{layer}.mlp.up_proj.weight" for layer in range(round(gigabytes * 1e9 / MATRIX.size))]
    values = torch.randn(MATRIX.shape, generator=torch.Generator().manual_seed(0)).to(MATRIX.dtype)
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps({"model_type": "llama"}))
    with (folder / "model.safetensors").open("wb") as file:
        writer = ShardWriter(file, dict.fromkeys(names, MATRIX))
        for name in names:
            writer.append(name, values)
        writer.finish()
    return folder


def measure(source: Path, dest: Path, workers: int) -> tuple[float, ...]:
    """The source's bytes, the wall and CPU seconds, and the private bytes before converting and at the peak."""
    peak = 0
    with subprocess.Popen([sys.executable, "-c", CHILD, source, dest, str(workers)], stdout=subprocess.PIPE) as child:
        while child.poll() is None:
            for kibibytes in re.findall(r"RssAnon:\s+(\d+)", Path(f"/proc/{child.pid}/status").read_text()):
                peak = max(peak, int(kibibytes) * 1024)
            time.sleep(0.01)
        if child.returncode:
            sys.exit(child.returncode)
        return (*map(float, child.communicate()[0].split()), peak)


def main() -> None:
    cores = len(os.sched_getaffinity(0))
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--workers", type=int, nargs="+", default=[1, cores])
    parser.add_argument("--gigabytes", type=float, default=0.25, help="of the synthetic source, for each worker")
    parser.add_argument("--model", help="a folder or Hub id to convert in place of the synthetic source")
    parser.add_argument("--scratch", type=Path, help="the folder for the source and the result")
    options = parser.parse_args()

    print(f"{cores} cores, torch {torch.__version__}, load {os.getloadavg()[0]:.1f}")
    first_rate = None
    for workers in options.workers:
        with tempfile.TemporaryDirectory(dir=options.scratch) as scratch:
            if options.model:
                source = locate(options.model)
            else:
                source = write_synthetic(Path(scratch, "source"), options.gigabytes * workers)
            size, wall, cpu, idle, peak = measure(source, Path(scratch, "dest"), workers)
        first_rate = first_rate or size / wall
        print(
            f"{workers:3} workers {size / 1e9:5.2f} GB {wall:6.1f} s wall {cpu:6.1f} s CPU "
            f"{size / wall / 1e6:6.0f} MB/s {size / wall / first_rate:5.1f}× "
            f"{peak / 1e6:5.0f} MB private, {(peak - idle) / workers / 1e6:.0f} MB a worker",
            flush=True,
        )


if __name__ == "__main__":
    main()
