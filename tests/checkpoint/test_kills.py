"""A kill at any step leaves the old model, the new one, or a folder that no loader accepts and a rerun completes."""

import json
import lzma
import os
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
import transformers
from safetensors import SafetensorError
from safetensors.torch import load_file

import fp8linear as fl
from fp8linear.checkpoint.convert import convert
from fp8linear.checkpoint.folder.files import PLACEHOLDER
from fp8linear.checkpoint.read.reader import open_checkpoint

from . import write_killed
from .folders import content, put, visible
from .kills import write
from .models import same_bits

USERS = {"README.md": b"mine", "optimizer.pt": b"state", "model_ema.safetensors": b"average", "runs/log": b"1"}
SHARDED = {"shard_bytes": 150_000}


class Case(NamedTuple):
    options: dict
    before: dict  # the files of DEST
    after: dict
    killed: list[Path]


@pytest.fixture(scope="module")
def config():
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 1}
    return transformers.LlamaConfig(vocab_size=8, architectures=["LlamaForCausalLM"], **sizes)


@pytest.fixture(scope="module")
def cases(tmp_path_factory, config):
    root = tmp_path_factory.mktemp("kills")
    for seed, name in enumerate(("old", "new")):
        torch.manual_seed(seed)
        transformers.LlamaForCausalLM(config).bfloat16().save_pretrained(root / f"{name}-16")
        put(root / f"{name}-16", {"tokenizer.json": name.encode()})
        convert(root / f"{name}-16", root / name, device="cpu", search=False)
    put(root / "new", {"README.md": b"theirs", "1_Pooling/config.json": b"{}"})
    write(root / "new-shards", root / "new", **SHARDED)

    new = {"source": str(root / "new")}
    setups = {  # how the earlier model was written, and how the new one is
        "new folder": (None, new),
        "empty folder": (None, new),
        "shards by one file": (SHARDED, new | {"force": True}),
        "one file by shards": ({}, new | SHARDED | {"force": True}),
        "shards by shards, with no config": (
            SHARDED,
            {"source": str(root / "new-shards"), "save": True, "force": True},
        ),
    }
    for name, (earlier, _) in setups.items():
        dest = root / name / "start" / "dest"
        (dest if name == "empty folder" else dest.parent).mkdir(parents=True)
        if earlier is not None:
            write(dest, root / "old", **earlier)
            put(dest, USERS)
    jobs = [[str(root / name), options] for name, (_, options) in setups.items()]
    command = [sys.executable, "-W", "ignore", "-m", "tests.checkpoint.kills", json.dumps(jobs)]
    subprocess.run(command, check=True, cwd=Path(__file__).parents[2], env=os.environ | {"OMP_NUM_THREADS": "1"})

    found = {}
    for name, (_, options) in setups.items():
        *killed, whole = sorted((root / name).glob("[0-9]*"), key=lambda path: int(path.name))
        assert len(killed) > 10
        before, after = content(root / name / "start" / "dest"), content(whole / "dest")
        found[name] = Case(options, before, after, [folder / "dest" for folder in killed])
    return found


@pytest.fixture(scope="module")
def states(cases, tmp_path_factory):
    """A copy of each distinct folder that a kill left, with whether it is exactly the old model or the new one."""
    copies = {}
    for case in cases.values():
        for dest in case.killed:
            if (seen := visible(content(dest))) and (key := frozenset(seen.items())) not in copies:
                is_whole = seen in (visible(case.before), visible(case.after))
                copies[key] = shutil.copytree(dest, tmp_path_factory.mktemp("state") / "dest"), is_whole
    return list(copies.values())


def ours(folder, config):
    return {name: tensor.read() for name, tensor in open_checkpoint(folder).tensors.items()}


def stock_transformers(folder, config):
    options = {"config": config, "generation_config": transformers.GenerationConfig(), "dtype": torch.bfloat16}
    return transformers.LlamaForCausalLM.from_pretrained(folder, **options).state_dict()


def stock_vllm(folder, config):
    pytest.importorskip("vllm")
    from vllm.config import LoadConfig
    from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

    shards = DefaultModelLoader(LoadConfig())._prepare_weights(str(folder), None, None, True, None)[1]
    return {name: tensor for shard in shards for name, tensor in load_file(shard).items()}


@pytest.mark.parametrize("load", [ours, stock_transformers, stock_vllm])
def test_no_loader_gets_a_mix_of_weights_even_with_a_config_from_elsewhere(cases, states, config, load):
    root = cases["new folder"].killed[0].parents[2]
    write(root / "old-plain", root / "old")
    models = [ours(root / name, config) for name in ("old-plain", "new-shards")]
    loaded = []
    for folder, _ in states:
        with suppress(fl.Error, OSError, ValueError, RuntimeError, SafetensorError):
            tensors = load(folder, config)
            loaded.append([m.keys() == tensors.keys() and all(m[k].equal(tensors[k]) for k in m) for m in models])
    assert {tuple(matches) for matches in loaded} == {(True, False), (False, True)}


def test_a_folder_that_is_neither_model_has_no_config_that_loads(states):
    unfinished = [folder for folder, is_whole in states if not is_whole]
    assert unfinished
    for folder in unfinished:
        with pytest.raises((OSError, ValueError), match=r"not a valid JSON|model_type"):
            transformers.AutoConfig.from_pretrained(folder)
        with pytest.raises(fl.Error, match=r"not finished.*again|config.json: the file is missing"):
            open_checkpoint(folder)


def test_no_kill_takes_a_file_of_the_users_out_of_dest(cases):
    for case in cases.values():
        for dest in case.killed if case.before else ():
            assert set(USERS.values()) <= set(visible(content(dest)).values())


def test_the_same_command_completes_the_folder(cases, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    for case in cases.values():
        for killed in case.killed:
            dest = copy_of(killed, tmp_path)
            result = write(dest, **case.options)
            assert content(dest) == case.after
            assert list(dest.parent.iterdir()) == [dest]
            if result and case.before and visible(content(killed)) != visible(case.after):
                assert result.renamed_files == {"README.md": "README.md.kept"}
                assert "config.json" in result.removed_files


@pytest.mark.parametrize("meddling", ["deletes all", "saves a model", "restores a backup", "edits the README"])
def test_what_the_user_does_between_the_kill_and_the_rerun_is_respected(cases, tmp_path, meddling):
    case = cases["one file by shards"]
    unfinished = [dest for dest in case.killed if content(dest).get("config.json") == PLACEHOLDER]
    assert unfinished
    for killed in unfinished:
        dest = copy_of(killed, tmp_path)
        if meddling == "deletes all":
            for name in visible(content(dest)):
                (dest / name).unlink()
        elif meddling == "saves a model":
            put(dest, {name: b"other" for name in case.after if name.startswith(("model-", "config"))})
        elif meddling == "restores a backup":
            for name in ("config.json", "model.safetensors"):
                shutil.copy2(killed.parents[1] / "start" / "dest" / name, dest / name)
        else:
            put(dest, {"README.md": b"edited"})
        write(dest, **case.options)
        found = content(dest)
        assert all(found[name] == case.after[name] for name in case.after.keys() - {*USERS, "README.md.kept"})
        assert "model.safetensors" not in found
        assert meddling != "edits the README" or b"edited" in found.values()


@pytest.mark.parametrize("job", write_killed.jobs(None))
def test_every_folder_that_13a5203_left_is_completed_or_opens(tmp_path, monkeypatch, job):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    trees = json.loads(lzma.decompress((Path(__file__).parent / "stored/killed-13a5203.json.xz").read_bytes()))[job]
    run = write_killed.jobs(write_killed.write_source(tmp_path / "source", 1))[job]
    run(expected := unpack(trees[0], tmp_path / "expected"))
    finished = unpack(trees[-1], tmp_path / "finished")
    loaded, wanted = (fl.load_weights(write_killed.network(2), folder) for folder in (finished, expected))
    assert same_bits(loaded.state_dict(), wanted.state_dict())
    for step, tree in enumerate(trees):
        dest = unpack(tree, tmp_path / str(step))
        is_moving = any(name.endswith("journal.json") for name in tree)
        if job.endswith("folder") and not is_moving and visible(content(dest)) == visible(content(finished)):
            with pytest.raises(fl.Error, match="not empty"):  # a record holds only for the very files that were read
                run(dest)
            assert content(dest) == content(finished)
        else:
            run(dest)
            found = content(dest)
            assert found.pop("README.md.kept-2", b"theirs") == b"theirs"  # 13a5203 copied the source's card as it was
            assert found == content(expected), step
        assert list(dest.parent.iterdir()) == [dest]


def unpack(tree, folder):
    folder.mkdir()
    for name, file in tree.items():
        if file is None:
            (folder / name).mkdir()
        else:
            (folder / name).write_bytes(file[1].encode("latin-1"))
            os.utime(folder / name, ns=(file[0], file[0]))
    return folder / "dest"


def copy_of(dest, parent):
    """Copy `dest` and the work folder beside it. Files are copied in the order of their last changes, which matters."""
    copy = parent / "copy"
    shutil.rmtree(copy, ignore_errors=True)
    copy.mkdir()
    for path in sorted(dest.parent.rglob("*"), key=lambda path: (path.stat().st_ctime_ns, path.name.startswith("."))):
        target = copy / path.relative_to(dest.parent)
        (target if path.is_dir() else target.parent).mkdir(parents=True, exist_ok=True)
        if path.is_file():
            shutil.copy2(path, target)
    return copy / "dest"
