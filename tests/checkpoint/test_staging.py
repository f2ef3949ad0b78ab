"""DEST appears whole or not at all, and nothing that was there is lost."""

import os
import resource
import shutil
import signal
import stat
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import fp8linear as fl
from fp8linear.checkpoint.convert import convert
from fp8linear.checkpoint.staging import staged

from .models import build, write_checkpoint

OPTIONS = {"device": "cpu", "shard_bytes": 20_000}


@pytest.fixture
def source(tmp_path):
    sizes = (128, 128, 128, 512)
    return write_checkpoint(
        tmp_path / "source", {f"layers.{i}.weight": torch.randn(n, 128) for i, n in enumerate(sizes)}
    )


def content(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def interrupt(source, dest, **options):
    def progress(done, total):
        if done == total:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        convert(source, dest, progress=progress, **OPTIONS | options)


_KILLED = """
import os, signal, sys
from fp8linear.checkpoint.convert import convert
die = lambda done, total: done == total and os.kill(os.getpid(), signal.SIGKILL)
convert(*sys.argv[1:], device="cpu", shard_bytes=20_000, progress=die)
"""


def test_after_sigkill_there_is_no_dest_and_a_rerun_resumes(source, tmp_path):
    dest = tmp_path / "dest"
    assert subprocess.run([sys.executable, "-c", _KILLED, source, dest], check=False).returncode == -signal.SIGKILL
    assert not dest.exists()
    resumed, fresh = convert(source, dest, **OPTIONS), convert(source, tmp_path / "fresh", **OPTIONS)
    assert (resumed.resumed_shards, fresh.resumed_shards) == (3, 0)
    assert resumed.errors == fresh.errors
    assert content(dest) == content(tmp_path / "fresh")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["dest", "fresh", "source"]


def test_a_write_that_fails_keeps_the_old_dest_and_the_finished_shards(source, tmp_path):
    dest = tmp_path / "dest"
    convert(source, dest, "mxfp8", device="cpu")
    before, limits = content(dest), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, limits[1]))
    try:
        with pytest.raises(fl.Error, match=r"dest: cannot be written.*free space"):
            convert(source, dest, force=True, **OPTIONS)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert content(dest) == before
    assert convert(source, dest, force=True, **OPTIONS).resumed_shards == 3


def test_too_little_room_is_found_before_any_work(source, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    with pytest.raises(fl.Error, match="1,000 are free"):
        convert(source, tmp_path / "dest", **OPTIONS)
    assert [path.name for path in tmp_path.iterdir()] == ["source"]


@pytest.mark.parametrize("change", ["scheme", "search", "source", "shard"])
def test_shards_that_no_longer_fit_are_not_resumed(source, tmp_path, change):
    interrupt(source, tmp_path / "dest")
    options = OPTIONS | {"scheme": {"scheme": "int8-block"}, "search": {"search": False}}.get(change, {})
    if change == "source":
        write_checkpoint(
            source, {f"layers.{i}.weight": torch.randn(n, 128) for i, n in enumerate((128, 128, 128, 512))}
        )
    if change == "shard":
        os.truncate(min(tmp_path.glob(".dest.partial/new/*")), 100)
    assert convert(source, tmp_path / "dest", **options).resumed_shards == (2 if change == "shard" else 0)
    convert(source, tmp_path / "fresh", **options)
    assert content(tmp_path / "dest") == content(tmp_path / "fresh")


def test_force_replaces_the_model_and_keeps_the_users_files(source, tmp_path):
    dest = tmp_path / "dest"
    convert(source, dest, **OPTIONS)
    mine = {"notes.txt": b"mine", "runs/first/result.json": b"{}"}
    (dest / "runs/first").mkdir(parents=True)
    for name, data in (mine | {"pytorch_model.bin": b"", "hf_quant_config.json": b"", "tokenizer.json": b""}).items():
        (dest / name).write_bytes(data)
    before = content(dest)
    with pytest.raises(fl.Error, match=r"not empty.*--force"):
        convert(source, dest, "mxfp8", device="cpu")
    assert content(dest) == before
    convert(source, dest, "mxfp8", force=True, device="cpu")
    convert(source, tmp_path / "fresh", "mxfp8", device="cpu")
    assert content(dest) == content(tmp_path / "fresh") | mine


def test_a_swap_that_was_cut_short_is_undone(source, tmp_path):
    old = tmp_path / ".dest.partial" / "old"
    old.mkdir(parents=True)
    (old / "notes.txt").write_text("mine")
    convert(source, tmp_path / "dest", force=True, **OPTIONS)
    assert (tmp_path / "dest" / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize("place", ["source", "source/inner", "link", "link/inner", "source/../source", "."])
def test_dest_may_not_overlap_the_source(source, tmp_path, place):
    (tmp_path / "link").symlink_to(source)
    before = content(source)
    with pytest.raises(fl.Error, match="the source"):
        convert(source, tmp_path / place, force=True, **OPTIONS)
    assert content(source) == before


def test_dest_may_not_hold_the_files_that_the_source_links_to(source, tmp_path):
    (tmp_path / "links").mkdir()
    for path in source.iterdir():
        (tmp_path / "links" / path.name).symlink_to(path)
    with pytest.raises(fl.Error, match="holds the source"):
        convert(tmp_path / "links", source, force=True, **OPTIONS)


def test_two_writers_do_not_share_a_dest(source, tmp_path):
    with staged(tmp_path / "dest", force=False), pytest.raises(fl.Error, match="another process"):
        convert(source, tmp_path / "dest", **OPTIONS)


def test_files_get_ordinary_permissions(source, tmp_path):
    (source / "README.md").touch(0o400)
    previous = os.umask(0o022)
    try:
        convert(source, tmp_path / "converted", **OPTIONS)
        fl.save_model(fl.quantize_model(build("llama")), tmp_path / "saved")
    finally:
        os.umask(previous)
    for folder in (tmp_path / "converted", tmp_path / "saved"):
        assert stat.S_IMODE(folder.stat().st_mode) == 0o755
        assert {stat.S_IMODE(Path(file).stat().st_mode) for file in folder.iterdir()} == {0o644}
