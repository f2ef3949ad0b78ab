"""In a folder that exists, only the earlier model's files are replaced."""

import errno
import itertools
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch

import fp8linear as fl
from fp8linear.checkpoint.convert import convert
from fp8linear.checkpoint.folder.files import INDEX
from fp8linear.checkpoint.folder.staging import saving

from .folders import content, put, visible
from .models import build, write_checkpoint

USERS = {
    name: name.encode()
    for name in (
        *("optimizer.pt", "training_args.bin", "consolidated_results.csv", "tokenizer_notes.md", "params.json"),
        *("model_ema.safetensors", "pytorch_model_notes.txt", "model.Q4.gguf", "vocab.py", "recipe.yaml", ".git/HEAD"),
        *("checkpoint-500/model.safetensors", "checkpoint-500/config.json", "runs/first/result.json"),
    )
}


@pytest.fixture
def source(tmp_path):
    return write_checkpoint(tmp_path / "source", {"model.layers.0.mlp.up_proj.weight": torch.randn(128, 128)})


@pytest.fixture
def dest(source, tmp_path):
    """A folder with an earlier model."""
    return convert(source, tmp_path / "dest", "mxfp8", device="cpu").dest


def replace(source, dest):
    return convert(source, dest, force=True, device="cpu")


def identities(folder, names):
    paths = {folder, *(folder / name for name in names), *((folder / name).parent for name in names)}
    return {path: (status.st_ino, status.st_uid, status.st_mode) for path in paths for status in [path.lstat()]}


def test_the_earlier_model_goes_and_all_else_stays_as_it_is(source, dest, tmp_path):
    earlier = ["hf_quant_config.json", "model-00001-of-00002.safetensors", "tokenizer.model", "chat_template.jinja"]
    put(dest, USERS | dict.fromkeys(earlier, b""))
    before = identities(dest, USERS)
    result = replace(source, dest)
    assert result.removed_files == sorted([*earlier, "README.md", "config.json", "model.safetensors"])
    assert (result.renamed_files, result.warnings) == ({}, [])
    assert identities(dest, USERS) == before
    found, fresh = content(dest), content(replace(source, tmp_path / "fresh").dest)
    assert found.keys() == {*USERS, *fresh, INDEX}
    assert found.items() >= (USERS | {name: fresh[name] for name in ("config.json", "model.safetensors")}).items()
    assert set(json.loads(found[INDEX])["weight_map"].values()) == {"model.safetensors"}


def test_files_in_the_way_are_kept_under_another_name(source, dest, tmp_path):
    put(source, dict.fromkeys(["README.md", "NOTICE", *(f"{n}_Part/config.json" for n in (1, 2, 3))], b"new"))
    put(source, {"LICENSE": b"same"})
    mine = {"README.md": b"1", "README.md.kept": b"2", "NOTICE/a": b"3", "1_Part": b"4", "2_Part/config.json": b"5"}
    put(dest, mine | {"LICENSE": b"same", "2_Part/other": b"6", "old/consolidated_ema.safetensors": b"7"})
    (dest / "3_Part").symlink_to(put(tmp_path / "elsewhere", {"config.json": b"8"}))
    result = replace(source, dest)
    renamed = ("1_Part", "NOTICE", "3_Part", "2_Part/config.json", "old/consolidated_ema.safetensors")
    assert result.renamed_files == {name: f"{name}.kept" for name in renamed} | {"README.md": "README.md.kept-2"}
    kept = ("README.md.kept-2", "README.md.kept", "NOTICE.kept/a", "1_Part.kept", "2_Part/config.json.kept")
    kept += ("2_Part/other", "old/consolidated_ema.safetensors.kept", "3_Part.kept/config.json")
    assert b"".join((dest / name).read_bytes() for name in kept) == b"12345678"
    assert all(b"new" in (dest / name).read_bytes() for name, data in content(source).items() if data == b"new")


def test_a_name_that_is_not_utf_8_is_ordinary(source, dest):
    name = os.fsdecode(b"LICENSE-caf\xe9")
    put(source, {name: b"new"}), put(dest, {name: b"mine"})
    assert replace(source, dest).renamed_files == {name: f"{name}.kept"}
    assert (dest / name).read_bytes() == b"new"


def test_where_there_are_no_weights_nothing_is_a_models(source, tmp_path, monkeypatch):
    mine = {"config.json": b"my program's", "vocab.txt": b"my words"}
    monkeypatch.chdir(put(tmp_path / "project", mine))
    result = replace(source, ".")
    assert result.removed_files == []
    assert content(Path()).items() >= {f"{name}.kept": data for name, data in mine.items()}.items()
    assert Path("model.safetensors").exists()


def test_an_index_identifies_only_weights_inside_the_folder(source, dest, tmp_path):
    outside = put(tmp_path / "outside", {"a.safetensors": b"mine"})
    (dest / "link").symlink_to(outside)
    shards = ["odd.safetensors", "tensors/odd.safetensors"]
    others = ["../outside/a.safetensors", "link/a.safetensors", str(outside / "a.safetensors"), "notes.txt"]
    index = json.dumps({"weight_map": dict(enumerate(shards + others))}).encode()
    put(dest, dict.fromkeys([*shards, "notes.txt"], b"data") | {INDEX: index})
    assert replace(source, dest).removed_files == ["README.md", "config.json", "model.safetensors", INDEX, *shards]
    assert (outside / "a.safetensors").exists()
    assert (dest / "notes.txt").exists()


@pytest.mark.parametrize(
    "earlier",
    [
        ["consolidated.safetensors", "params.json", "tekken.json"],
        ["pytorch_model-00001-of-00001.bin", "pytorch_model.bin.index.json", "config.json"],
        ["diffusion_pytorch_model.safetensors", "config.json"],
        ["adapter_config.json", "adapter_model.safetensors"],
    ],
    ids=lambda names: names[0],
)
def test_weights_in_another_format_are_renamed_with_their_config_and_never_deleted(source, tmp_path, earlier):
    dest = put(tmp_path / "dest", dict.fromkeys(earlier, b"old"))
    result = replace(source, dest)
    assert (result.removed_files, result.renamed_files) == ([], {name: f"{name}.kept" for name in earlier})
    assert {name for name, data in content(dest).items() if data == b"old"} == set(result.renamed_files.values())


def save(source, dest, force=False):
    with saving(dest, force) as new:
        put(new, content(source))


@pytest.mark.parametrize("original", ["model.safetensors", "model-00001-of-00001.safetensors", "pytorch_model.bin"])
@pytest.mark.parametrize("beside_a_quantized_model", [False, True])
def test_a_save_replaces_unquantized_weights_only_when_asked(
    source, dest, tmp_path, original, beside_a_quantized_model
):
    folder = put(tmp_path / "folder", content(dest) if beside_a_quantized_model else {})
    before = content(put(folder, {original: (source / "model.safetensors").read_bytes()}))
    with pytest.raises(fl.Error, match=rf"{original}: .*unquantized.*force=True"):
        fl.save_model(fl.quantize_model(torch.nn.Sequential(torch.nn.Linear(128, 128))), folder)
    assert content(folder) == before
    with pytest.warns(UserWarning, match="in the way") if original.endswith(".bin") else nullcontext():
        save(dest, folder, force=True)
    assert content(folder).items() >= content(dest).items()
    assert (before[original] in content(folder).values()) == original.endswith(".bin")


@pytest.mark.parametrize("error", [OSError(errno.EBUSY, "busy"), KeyboardInterrupt()])
def test_a_rename_that_fails_undoes_those_before_it(source, dest, monkeypatch, error):
    put(source, {"README.md": b"new", "1_Part/config.json": b"new"})
    before, rename = content(put(dest, USERS | {"README.md": b"mine"})), os.rename
    for failing in itertools.count():
        steps = itertools.count()

        def fail(*paths, steps=steps, failing=failing):
            if next(steps) == failing:
                raise error
            rename(*paths)

        monkeypatch.setattr(os, "rename", fail)
        try:
            result = replace(source, dest)
            break
        except (fl.Error, KeyboardInterrupt):
            assert {name: data for name, data in content(dest).items() if ".partial/" not in name} == before
            assert not (dest / "1_Part").exists()
    assert failing > 8
    assert (result.resumed_shards, result.renamed_files) == (1, {"README.md": "README.md.kept"})


def test_a_name_too_long_to_be_kept_is_named_and_the_model_stays(source, dest):
    name = "LICENSE".ljust(255, "y")
    put(source, {name: b"new"})
    before = visible(content(put(dest, {name: b"mine"})))
    with pytest.raises(fl.Error, match=f"{name}: cannot be replaced.*left as it was"):
        replace(source, dest)
    assert visible(content(dest)) == before


def test_replacing_a_link_leaves_what_it_points_at(source, dest, tmp_path):
    before = content(dest)
    (tmp_path / "links").mkdir()
    for path in dest.iterdir():
        (tmp_path / "links" / path.name).symlink_to(path)
    replace(source, tmp_path / "links")
    assert content(dest) == before


def test_another_program_can_go_on_writing_in_dest(source, dest, monkeypatch):
    (dest / "runs").mkdir()
    written, rename = {}, os.replace

    def write_and_rename(*paths):
        written[str(len(written))] = b"entry"
        put(dest / "runs", {str(len(written) - 1): b"entry"})
        rename(*paths)

    monkeypatch.setattr(os, "replace", write_and_rename)
    replace(source, dest)
    assert content(dest / "runs") == written != {}


def test_save_model_keeps_the_tokenizer_and_warns_of_renames(dest):
    mine = USERS | {"tokenizer.json": b"{}"}
    put(dest, mine | {"adapter_config.json": b"{}"})
    with pytest.warns(UserWarning, match="adapter_config.json was in the way, and is now adapter_config.json.kept"):
        fl.save_model(fl.quantize_model(build("llama")), dest)
    assert content(dest).items() >= (mine | {"adapter_config.json.kept": b"{}"}).items()
    assert (dest / INDEX).exists()


def test_a_read_only_folder_stops_a_save_only_if_the_model_has_files_for_it(source):
    user = os.geteuid()
    with tempfile.TemporaryDirectory() as name:  # since another user cannot reach pytest's folders
        root = Path(name)
        plain, with_data = put(root / "a", content(source)), put(root / "b", content(source) | {"data/new": b"new"})
        save(plain, root / "first")  # which imports what is needed, from where only this user may read
        root.chmod(0o777)
        os.seteuid(user or 65534)  # root could write anywhere
        try:
            dest = put(root / "parent" / "dest", {"data/mine": b"mine"})
            for folder in (dest / "data", dest.parent):
                folder.chmod(0o555)
            save(plain, dest)
            with pytest.raises(fl.Error, match="data/new: cannot be replaced"):
                save(with_data, dest, force=True)
        finally:
            os.seteuid(user)
        assert content(dest) == content(source) | {"data/mine": b"mine"}


_MOUNTED = """
mount --bind "$1/volume" "$1/dest"
mount --bind "$1/template" "$1/dest/chat_template.jinja"
exec "$0" -c "$2" "$1"
"""
_CONVERT_TWICE = """
import os, subprocess, sys
import fp8linear as fl
from fp8linear.checkpoint.convert import convert
os.chdir(sys.argv[1])
try:
    convert("source", "dest", force=True, device="cpu")
except fl.Error as error:
    print(error, open("dest/model.safetensors").read())
subprocess.run(["umount", "dest/chat_template.jinja"], check=True)
print(convert("source", "dest", force=True, device="cpu").resumed_shards)
"""


def test_dest_may_be_a_mount_point_and_a_mounted_file_in_the_way_is_named(source, tmp_path):
    isolated = ["unshare", "--mount", "--map-root-user"]
    if not shutil.which("unshare") or subprocess.run([*isolated, "true"], check=False).returncode:
        pytest.skip("this system allows no mount namespace")
    put(tmp_path, {"dest/hidden": b"", "template": b"mine"})
    put(tmp_path / "volume", {"model.safetensors": b"old", "chat_template.jinja": b""})
    command = [*isolated, "sh", "-ec", _MOUNTED, sys.executable, tmp_path, _CONVERT_TWICE]
    assert re.search(r"chat_template.jinja: cannot be replaced.* old\n1\n", subprocess.check_output(command, text=True))
    assert visible(content(tmp_path / "volume")) == visible(content(replace(source, tmp_path / "fresh").dest))
