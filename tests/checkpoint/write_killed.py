"""Record what a released version leaves on disk when it is killed before each of its steps, and when it finishes.

    PYTHONPATH=CHECKOUT python tests/checkpoint/write_killed.py tests/checkpoint/stored/killed-COMMIT.json.xz

For each job the record has one tree for each step. A tree gives each file's time in nanoseconds, which a journal
depends on and git does not keep, and its bytes as Latin-1. A folder is null.
"""

import json
import lzma
import shutil
import sys
import tempfile
from pathlib import Path

import torch
from safetensors.torch import save_file

import fp8linear as fl
from fp8linear.checkpoint.convert import convert

USERS = {"README.md": b"mine", "optimizer.pt": b"state", "runs/log": b"1"}


def network(seed):
    torch.manual_seed(seed)
    return torch.nn.Sequential(torch.nn.Linear(16, 16), torch.nn.Linear(16, 16)).bfloat16()


def write_source(folder, seed):
    folder.mkdir()
    save_file(network(seed).state_dict(), folder / "model.safetensors")
    for name, text in {"config.json": "{}", "tokenizer.json": str(seed), "README.md": "theirs"}.items():
        (folder / name).write_text(text)
    return folder


def jobs(source):
    options = {"device": "cpu", "search": False, "shard_bytes": 300}
    return {
        "new folder": lambda dest: convert(source, dest, **options),
        "empty folder": lambda dest: convert(source, dest, **options),
        "convert over a model": lambda dest: convert(source, dest, force=True, **options),
        "save over a model": lambda dest: fl.save_model(fl.quantize_model(network(1)), dest),
    }


def tree(folder):
    return {
        path.relative_to(folder).as_posix(): None
        if path.is_dir()
        else (path.stat().st_mtime_ns, path.read_bytes().decode("latin-1"))
        for path in sorted(folder.rglob("*"))
    }


def record(root):
    from kills import kill_at_each_step

    earlier = convert(write_source(root / "old", 0), root / "earlier", device="cpu", shard_bytes=300).dest
    for name, data in USERS.items():
        (earlier / name).parent.mkdir(exist_ok=True)
        (earlier / name).write_bytes(data)
    for name, job in jobs(write_source(root / "source", 1)).items():
        (start := root / name / "start").mkdir(parents=True)
        if name == "empty folder":
            (start / "dest").mkdir()
        elif name != "new folder":
            shutil.copytree(earlier, start / "dest")
        yield name, [tree(copy) for copy in kill_at_each_step(root / name, job)]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        Path(sys.argv[1]).write_bytes(lzma.compress(json.dumps(dict(record(Path(scratch)))).encode()))
