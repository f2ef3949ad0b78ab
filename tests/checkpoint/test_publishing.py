"""In a folder that exists, only the earlier model's files are replaced."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import fp8linear as fl
from fp8linear.checkpoint.convert import convert
from fp8linear.checkpoint.folder.files import INDEX
from fp8linear.checkpoint.folder.staging import saving

from .folders import content, put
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
    earlier = ["hf_quant_config.json", "pytorch_model-00001-of-00002.bin", "tokenizer.model", "chat_template.jinja"]
    put(dest, USERS | dict.fromkeys(earlier, b""))
    before = identities(dest, USERS)
    result = replace(source, dest)
    assert result.removed_files == sorted([*earlier, "config.json", "model.safetensors"])
    assert (result.renamed_files, result.warnings) == ({}, [])
    assert identities(dest, USERS) == before
    found, fresh = content(dest), content(replace(source, tmp_path / "fresh").dest)
    assert found.keys() == {*USERS, *fresh, INDEX}
    assert found.items() >= (USERS | {name: fresh[name] for name in ("config.json", "model.safetensors")}).items()
    assert set(json.loads(found[INDEX])["weight_map"].values()) == {"model.safetensors"}


def test_files_in_the_way_are_kept_under_another_name(source, dest, tmp_path):
    put(source, {"README.md": b"new", "LICENSE": b"same", "notes": b"new", "art/a": b"new", "shared/a": b"new"})
    put(source, {"pooling/config.json": b"new"})
    mine = {"README.md": b"1", "README.md.kept": b"2", "notes/a": b"3", "art": b"4", "pooling/config.json": b"5"}
    put(dest, mine | {"LICENSE": b"same", "pooling/other": b"6", "consolidated_ema.safetensors": b"7"})
    (dest / "shared").symlink_to(put(tmp_path / "elsewhere", {"a": b"8"}))
    result = replace(source, dest)
    renamed = ("art", "notes", "shared", "pooling/config.json", "consolidated_ema.safetensors")
    assert result.renamed_files == {name: f"{name}.kept" for name in renamed} | {"README.md": "README.md.kept-2"}
    kept = ("README.md.kept-2", "README.md.kept", "notes.kept/a", "art.kept", "pooling/config.json.kept")
    kept += ("pooling/other", "consolidated_ema.safetensors.kept", "shared.kept/a")
    assert b"".join((dest / name).read_bytes() for name in kept) == b"12345678"
    assert content(dest).items() >= {name: data for name, data in content(source).items() if data == b"new"}.items()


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
    assert replace(source, dest).removed_files == ["config.json", "model.safetensors", INDEX, *shards]
    assert (outside / "a.safetensors").exists()
    assert (dest / "notes.txt").exists()


def test_an_earlier_model_in_mistrals_format_goes_with_its_config(source, tmp_path):
    earlier = ["consolidated.safetensors", "params.json", "tekken.json"]
    dest = put(tmp_path / "dest", dict.fromkeys(earlier, b"old"))
    assert replace(source, dest).removed_files == earlier
    assert not content(dest).keys() & earlier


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


def test_save_model_keeps_the_tokenizer_and_warns_of_an_adapter_and_of_renames(dest):
    mine = USERS | {"tokenizer.json": b"{}", "adapter_config.json": b"{}", "adapter_model.safetensors": b"lora"}
    put(dest, mine | {"consolidated_ema.safetensors": b""})
    with pytest.warns(UserWarning, match="adapter|in the way") as caught:
        fl.save_model(fl.quantize_model(build("llama")), dest)
    text = " ".join(str(warning.message) for warning in caught)
    assert "adapter_config.json" in text
    assert "consolidated_ema.safetensors.kept" in text
    assert content(dest).items() >= mine.items()
    assert (dest / INDEX).exists()


def test_linked_subfolders_are_copied_and_the_rest_is_listed(source, tmp_path):
    put(source, {"optimizer.pt": b"", "checkpoint-500/model.safetensors": b"", "mtp.safetensors": b"draft"})
    (source / "pooling").symlink_to(put(tmp_path / "shared", {"config.json": b"{}"}))
    (tmp_path / "out").mkdir()
    for name, target in {"loop": source, "pooling/loop": ".", "up": "..", "out": "../out", "broken": "no"}.items():
        (source / name).symlink_to(target)
    result = convert(source, tmp_path / "out" / "dest", device="cpu")
    left = ["broken", "checkpoint-500/", "loop/", "optimizer.pt", "out/", "pooling/loop/", "up/"]
    assert result.skipped_files == left
    assert content(result.dest).keys() >= {"pooling/config.json", "mtp.safetensors", INDEX}


def test_read_only_folders_in_and_around_dest_do_not_stop_a_save():
    def save(dest):
        with saving(dest) as new:
            save_file({"weight": torch.ones(1)}, put(new, {"data/new": b"new"}) / "model.safetensors")

    user = os.geteuid()
    with tempfile.TemporaryDirectory() as name:  # since another user cannot reach pytest's folders
        root = Path(name)
        save(root / "first")  # which imports what is needed, from where only this user may read
        root.chmod(0o777)
        os.seteuid(user or 65534)  # root could write anywhere
        try:
            dest = put(root / "parent" / "dest", {"data/mine": b"mine"})
            shutil.copytree(dest, root / ".jammed.partial" / "new")  # as version 0.1 left it
            for folder in (dest / "data", dest.parent, root / ".jammed.partial/new/data"):
                folder.chmod(0o555)
            save(root / "jammed")
            with pytest.warns(UserWarning, match="data/new was not copied"):
                save(dest)
        finally:
            os.seteuid(user)
        assert content(dest).keys() == {"data/mine", "model.safetensors"}


_MOUNTED = """
mount --bind "$1/volume" "$1/dest"
mount --bind "$1/data" "$1/dest/data"
"$0" -m fp8linear.cli convert "$1/source" "$1/dest" --force --device cpu
"""


def test_dest_may_be_a_mount_point_and_hold_another(source, tmp_path):
    isolated = ["unshare", "--mount", "--map-root-user"]
    if not shutil.which("unshare") or subprocess.run([*isolated, "true"], check=False).returncode:
        pytest.skip("this system allows no mount namespace")
    put(tmp_path, {"dest/hidden": b"", "data/mine": b"mine", "volume/data/hidden": b"", "volume/README.md": b"mine"})
    put(tmp_path / "volume", {"model.safetensors": b"old"})
    put(source, {"data/new": b"new", "README.md": b"new"})
    output = subprocess.check_output(
        [*isolated, "sh", "-ec", _MOUNTED, sys.executable, tmp_path], stderr=subprocess.STDOUT
    )
    summary = " ".join(output.decode().split())
    for words in ("data/new was not copied", "Removed model.safetensors", "Renamed README.md to README.md.kept"):
        assert words in summary
    assert content(tmp_path / "data") == {"mine": b"mine"}
    fresh = content(replace(source, tmp_path / "fresh").dest)
    assert content(tmp_path / "volume").keys() == fresh.keys() - {"data/new"} | {"data/hidden", "README.md.kept"}
