"""Time and peak private memory of `fp8linear convert` on the CPU, as a whole process. Linux only.

    python benchmarks/convert_cost.py [--model ID] [--gigabytes 0.4 4] [--scratch DIR]

Synthetic checkpoints are one file of 16 MiB BF16 matrices. Private memory is RssAnon, sampled every 10 ms; the peak
resident size, which the kernel records exactly and which includes mapped libraries, bounds it from above.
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

MATRIX = Spec(torch.bfloat16, (2048, 4096))


def write_synthetic(folder: Path, gigabytes: float) -> None:
    names = [f"model.layers.{layer}.mlp.up_proj.weight" for layer in range(round(gigabytes * 1e9 / MATRIX.size))]
    values = torch.randn(MATRIX.shape, generator=torch.Generator().manual_seed(0)).to(MATRIX.dtype)
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps({"model_type": "llama"}))
    with (folder / "model.safetensors").open("wb") as file:
        writer = ShardWriter(file, dict.fromkeys(names, MATRIX))
        for name in names:
            writer.append(name, values)
        writer.finish()


def measure(label: str, *arguments: object) -> None:
    start, peaks = time.perf_counter(), {"RssAnon": 0, "VmHWM": 0}
    command = [sys.executable, "-m", "fp8linear.cli", *map(str, arguments)]
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(command, stdout=log, stderr=log)
        while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
            for key, kibibytes in re.findall(
                r"(RssAnon|VmHWM):\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text()
            ):
                peaks[key] = max(peaks[key], int(kibibytes) * 1024)
            time.sleep(0.01)
        if ended[1]:
            log.seek(0)
            sys.exit(log.read().decode())
    print(
        f"{label:40} {time.perf_counter() - start:6.1f} s wall {ended[2].ru_utime + ended[2].ru_stime:6.1f} s CPU "
        f"{peaks['RssAnon'] / 1e6:5.0f} MB private {peaks['VmHWM'] / 1e6:5.0f} MB resident "
        f"load {os.getloadavg()[0]:.1f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--gigabytes", type=float, nargs="*", default=[0.4, 4.0])
    parser.add_argument("--scratch", type=Path, help="a folder on a disk; one in memory would flatter the times")
    options = parser.parse_args()

    print(f"{torch.get_num_threads()} threads, torch {torch.__version__}")
    measure("start-up alone", "--version")
    for size in (None, *options.gigabytes):
        with tempfile.TemporaryDirectory(dir=options.scratch) as scratch:
            source = locate(options.model) if size is None else Path(scratch, "source")
            if size is not None:
                write_synthetic(source, size)
            label = options.model if size is None else f"synthetic, {size} GB"
            measure(label, "convert", source, Path(scratch, "dest"), "--device", "cpu")


if __name__ == "__main__":
    main()
