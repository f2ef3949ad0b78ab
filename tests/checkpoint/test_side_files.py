"""A conversion copies what belongs to the model, and lists both that and the rest."""

import json
import os

import pytest
import torch

import fp8linear as fl
from fp8linear.checkpoint.convert import convert
from fp8linear.checkpoint.folder.files import INDEX

from .folders import content, put, visible
from .models import write_checkpoint

WEIGHTS = {"model.layers.0.mlp.up_proj.weight": torch.ones(8, 8)}


def copies(source, dest):
    result = convert(source, dest, device="cpu")
    found = visible(content(dest))
    assert found.keys() - {"config.json", "model.safetensors", INDEX} == {*result.copied_files, "README.md"}
    assert all(found[name] == (source / name).read_bytes() for name in set(result.copied_files) - {"README.md"})
    assert (b"source's own card" in found["README.md"]) == ("README.md" in result.copied_files)
    return result


def test_files_of_standard_names_are_copied_and_no_others(tmp_path):
    own = ["LICENSE.txt", "README.md", "tokenizer.json", "qwen.tiktoken", "1_Pooling/config.json", "mtp.safetensors"]
    own += ["2_Dense/model.safetensors", "additional_chat_templates/tools.jinja", "modeling_llama.py"]
    files = [".env", "secrets.json", "train.py", "data.jsonl", "id_rsa", "optimizer.pt", "1_Pooling/.env"]
    files += ["1_Pooling/notes.txt", "1_Pooling/consolidated.safetensors", "trainer_state.json"]
    folders = {"wandb/": "config.json", "checkpoint-5/": "tokenizer.json", ".git/": "config", "backup/": "README.md"}
    names = [*own, *files, *map("".join, folders.items())]
    result = copies(put(write_checkpoint(tmp_path / "in", WEIGHTS), dict.fromkeys(names, b"{}")), tmp_path / "out")
    assert result.copied_files == sorted(own)
    assert sorted(result.skipped_files) == sorted([*files, *folders])
    assert (result.dest / INDEX).exists()  # or vLLM would load mtp.safetensors too


def test_what_the_configs_and_the_code_name_is_copied(tmp_path):
    config = {"model_type": "own", "auto_map": {"AutoModel": "net.Net"}, "key": ".env", "up": "../secret.txt"}
    own = {
        "net.py": b"from .layers import Block\nfrom . import (\n  extra,\n)\nfrom .ops.fused import run\n",
        "layers.py": b"from .net import Net\nFONT = 'font.ttf'",
        "modules.json": json.dumps([{"path": ""}, {"path": "pooling", "type": "wrapper.Pool"}]).encode(),
        "tokenizer_config.json": b'{"vocab_file": "./words.bpe", "log": "runs"}',
    }
    own |= dict.fromkeys(
        ["extra.py", "ops/fused.py", "font.ttf", "pooling/config.json", "wrapper.py", "words.bpe"], b""
    )
    source = put(write_checkpoint(tmp_path / "in", WEIGHTS, config=config), own)
    put(source, dict.fromkeys([".env", "../secret.txt", "train.py", "runs/config.json"], b"mine"))
    assert copies(source, tmp_path / "out").copied_files == sorted(own)


def test_links_are_followed_only_inside_the_model(tmp_path):
    source = put(write_checkpoint(tmp_path / "in", WEIGHTS), {"legal/terms": b"1", ".env": b"secret"})
    put(source, {".git/annex/objects/a": b"2", "../outside/config.json": b"secret"})
    followed = {"LICENSE": "legal/terms", "tokenizer.json": ".git/annex/objects/a"}
    outward = {"README.md": ".env", "vocab.json": "../outside/config.json", "1_Pooling": "../outside"}
    for name, target in (
        followed | outward | {"2_Loop": ".", "merges.txt": "absent", "vocab.txt": "vocab.txt"}
    ).items():
        (source / name).symlink_to(target)
    os.mkfifo(source / "tokenizer.model")
    result = copies(source, tmp_path / "out")
    assert result.copied_files == sorted(followed)
    assert {name for name in outward for warning in result.warnings if f"{name} is a link" in warning} == set(outward)
    assert set(result.skipped_files) >= {"README.md", "1_Pooling/", "2_Loop/", "merges.txt", "tokenizer.model"}


def test_a_config_that_is_a_link_to_any_other_json_is_refused(tmp_path):
    source = write_checkpoint(tmp_path / "in", WEIGHTS)
    (source / "config.json").rename(tmp_path / "settings.json")
    (source / "config.json").symlink_to(tmp_path / "settings.json")
    copies(source, tmp_path / "out")
    put(tmp_path, {"settings.json": b'{"password": "made-up"}'})
    with pytest.raises(fl.Error, match="leads out of the model"):
        convert(source, tmp_path / "leak", device="cpu")


@pytest.mark.parametrize("store", ["models--a--b/blobs", "blobs/3f"])
def test_links_into_a_hub_cache_are_followed_wherever_it_lies(tmp_path, store):
    source = write_checkpoint(tmp_path / "hub/models--a--b/snapshots/1", WEIGHTS)
    (source / "tokenizer.json").symlink_to(put(tmp_path / "hub" / store, {"3f": b"{}"}) / "3f")
    (source / "README.md").symlink_to(put(tmp_path, {"token": b"secret"}) / "token")
    assert copies(source, tmp_path / "out").copied_files == ["tokenizer.json"]


def test_a_folder_that_is_no_part_of_the_model_is_never_opened(tmp_path, monkeypatch):
    source, iterdir = write_checkpoint(tmp_path / "in", WEIGHTS), type(tmp_path).iterdir
    (source / "lost+found").mkdir(0o700)

    def as_another_user(path):
        if path.name == "lost+found":
            raise PermissionError(13, "Permission denied")
        return iterdir(path)

    monkeypatch.setattr(type(tmp_path), "iterdir", as_another_user)
    assert copies(source, tmp_path / "out").skipped_files == ["lost+found/"]
