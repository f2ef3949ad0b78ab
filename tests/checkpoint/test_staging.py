"""The work folder: where it may be, who may write it, and what a second run takes from it."""

import os
import resource
import shutil
import signal
import stat
import time
from contextlib import ExitStack, nullcontext
from pathlib import Path

import pytest
import torch

import fp8linear as fl
from fp8linear.checkpoint.convert import convert
from fp8linear.checkpoint.folder.staging import staged

from ..support.forks import run_python
from .folders import content, put, visible
from .models import build, write_checkpoint

OPTIONS = {"device": "cpu", "shard_bytes": 20_000}


@pytest.fixture
def source(tmp_path):
    sizes = (128, 128, 128, 512)
    return write_checkpoint(
        tmp_path / "source", {f"layers.{i}.weight": torch.randn(n, 128) for i, n in enumerate(sizes)}
    )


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
    assert run_python(_KILLED, source, dest).returncode == -signal.SIGKILL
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
    assert visible(content(dest)) == visible(before)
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


@pytest.mark.parametrize("place", ["source", "source/inner", "link", "link/inner", "source/../source", "."])
def test_dest_may_not_overlap_the_source(source, tmp_path, place):
    (tmp_path / "link").symlink_to(source)
    before = content(source)
    with pytest.raises(fl.Error, match="the source"):
        convert(source, tmp_path / place, force=True, **OPTIONS)
    assert content(source) == before


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "tokenizer.json"])
@pytest.mark.parametrize("through", [False, True])
def test_dest_may_not_hold_a_file_or_a_link_that_the_source_depends_on(source, tmp_path, name, through):
    dest = put(tmp_path / "dest", content(put(source, {"tokenizer.json": b"{}"})))
    if through:
        (dest / name).rename(tmp_path / name)
        (dest / name).symlink_to(tmp_path / name)
    (source / name).unlink()
    (source / name).symlink_to(dest / name)
    with pytest.raises(fl.Error, match="holds the source"):
        convert(source, dest, force=True, **OPTIONS)


def test_the_source_may_not_lie_in_the_work_folder(source, tmp_path):
    inner = put(tmp_path / ".dest.partial" / "new", content(source))
    with pytest.raises(fl.Error, match="holds the source"):
        convert(inner, tmp_path / "dest", **OPTIONS)
    assert content(inner) == content(source)


@pytest.mark.parametrize("work", [".dest.partial", "dest/.fp8linear.partial"])
@pytest.mark.parametrize("part", ["", "new", "receipts", "lock"])
def test_a_link_in_place_of_the_work_folder_is_not_followed(source, tmp_path, work, part):
    mine = {"new/a": b"1", "receipts/a": b"2", "lock": b"3", "a": b"4"}
    link = tmp_path / work / part
    link.parent.mkdir(parents=True, exist_ok=True)
    link.symlink_to(put(tmp_path / "elsewhere", mine) / part)
    with pytest.raises(fl.Error, match="this is a link"):
        convert(source, tmp_path / "dest", force=True, **OPTIONS)
    assert content(tmp_path / "elsewhere") == mine


@pytest.mark.parametrize("made", ["never", "before", "between"])
def test_two_writers_do_not_share_a_dest(source, tmp_path, made):
    dest = tmp_path / "dest"
    if made == "before":
        dest.mkdir()
    with staged(dest, force=False):
        if made == "between":
            dest.mkdir()
        with pytest.raises(fl.Error, match="another process"):
            convert(source, dest, **OPTIONS)


def test_a_writer_that_is_cleaning_up_leaves_the_next_ones_work_alone(source, tmp_path, monkeypatch):
    dest, unlink, begun = put(tmp_path / "dest", {"notes": b""}), os.unlink, []
    with ExitStack() as second:

        def let_the_next_in(path, **options):
            unlink(path, **options)
            if Path(path).name == "lock" and not begun:
                begun.append(second.enter_context(staged(dest, force=True)))
                put(begun[0].new, content(source))

        monkeypatch.setattr(os, "unlink", let_the_next_in)
        convert(source, dest, force=True, **OPTIONS)
        begun[0].publish()
    assert content(dest) == content(source) | {"notes": b""}


@pytest.mark.parametrize("force", [False, True])
def test_a_dest_that_appears_during_the_run_is_treated_like_any_other(source, tmp_path, force):
    dest = tmp_path / "dest"
    with nullcontext() if force else pytest.raises(fl.Error, match="not empty"):
        convert(source, dest, force=force, progress=lambda *_: put(dest, {"log": b"1"}), **OPTIONS)
    assert (dest / "log").exists()
    assert (dest / "config.json").exists() == force
    assert not (tmp_path / ".dest.partial").exists()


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


@pytest.mark.parametrize("dest", ["~nouser/x", "x" * 300, "a\0b", "source.txt/inner", None], ids=lambda d: str(d)[:12])
def test_a_dest_that_cannot_exist_is_named(source, tmp_path, monkeypatch, dest):
    monkeypatch.chdir(put(tmp_path, {"source.txt": b""}))
    with pytest.raises(fl.Error, match=r"no such user|choose another path|pass the path of a folder"):
        convert(source, dest, **OPTIONS)
    assert {path.name for path in tmp_path.iterdir()} == {"source", "source.txt"}


def test_shards_are_resumed_after_dest_is_made(source, tmp_path):
    interrupt(source, tmp_path / "dest")
    (tmp_path / "dest").mkdir()
    assert convert(source, tmp_path / "dest", **OPTIONS).resumed_shards == 3


@pytest.mark.parametrize("change", [None, "scheme", "side file", "result"])
def test_the_same_command_again_is_done_unless_something_changed(source, tmp_path, change):
    dest = tmp_path / "dest"
    assert not convert(source, dest, **OPTIONS).already_done
    if change == "side file":
        put(source, {"tokenizer.json": b"{}"})
    if change == "result":
        time.sleep(0.02)  # past one tick of the file system's clock
        shard = min(dest.glob("*.safetensors"))
        shard.write_bytes(bytes(shard.stat().st_size))
    before = content(dest)
    if change is None:
        assert convert(source, dest, **OPTIONS).already_done
        assert not convert(source, dest, force=True, **OPTIONS).already_done
    else:
        with pytest.raises(fl.Error, match=r"not empty.*--force"):
            convert(source, dest, "mxfp8" if change == "scheme" else "fp8-block", **OPTIONS)
    assert content(dest) == before


def test_what_version_0_1_set_aside_is_named_and_left_alone(source, tmp_path):
    old = put(tmp_path / ".dest.partial" / "old", {"notes.txt": b"mine"})
    with pytest.raises(fl.Error, match=r"\.dest\.partial/old: .*move what you need"):
        convert(source, tmp_path / "dest", force=True, **OPTIONS)
    assert content(old) == {"notes.txt": b"mine"}
