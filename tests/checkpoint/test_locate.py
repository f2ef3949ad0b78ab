"""Finding a model on disk, and downloading no more of one than is needed, from a small Hub on the loopback."""

import errno
import hashlib
import json
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import huggingface_hub.constants
import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

import fp8linear as fl
from fp8linear.checkpoint.convert import convert
from fp8linear.checkpoint.folder.files import INDEX
from fp8linear.checkpoint.folder.sources import locate
from fp8linear.checkpoint.read.inspection import inspect_checkpoint

from .folders import content, put
from .models import read_config, read_tensors

MODEL = "someone/model"


def digest(data):
    return hashlib.sha1(data).hexdigest()


class Hub(BaseHTTPRequestHandler):
    """Serves `server.branches`, the files of each branch of MODEL, to whoever has `server.token`."""

    def do_GET(self):
        route, revision, *name = unquote(urlsplit(self.path).path).partition(f"{MODEL}/")[2].split("/", 2)
        commits = {digest(branch.encode()): files for branch, files in self.server.branches.items()}
        commit = revision if revision in commits else digest(revision.encode())
        if self.server.is_down:
            return self.reply(403, b"", {})
        if self.server.token and self.headers["Authorization"] != f"Bearer {self.server.token}":
            return self.reply(401, b"", {"X-Error-Code": "GatedRepo"})
        if commit not in commits:
            return self.reply(404, b"", {"X-Error-Code": "RevisionNotFound"})
        files = commits[commit]
        if route == "resolve":
            return self.reply(200, files[name[0]], {"X-Repo-Commit": commit, "ETag": digest(files[name[0]])})
        tree = [{"type": "file", "path": path, "size": len(data), "oid": digest(data)} for path, data in files.items()]
        return self.reply(200, json.dumps(tree if route == "tree" else {"id": MODEL, "sha": commit}).encode(), {})

    do_HEAD = do_GET

    def reply(self, status, body, headers):
        self.send_response(status)
        for key, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.branches, server.token, server.is_down = {}, None, False
        endpoint = f"http://127.0.0.1:{server.server_port}"
        settings = {
            "ENDPOINT": endpoint,
            "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def named(*names):
    return {name: json.dumps({"name": name}).encode() for name in names}


def index_of(*shards):
    return json.dumps({"weight_map": dict(enumerate(shards))}).encode()


CLUTTER = named(
    *("optimizer.pt", "training_args.bin", "rng_state_0.pth", "checkpoint-500/model.safetensors"),
    *("checkpoint-500/config.json", "runs/may/events.out.tfevents.1", "pytorch_model.bin", "model.fp16.safetensors"),
    *("model-00001-of-00009.safetensors", "onnx/model.onnx", "original/consolidated.00.pth", "model.Q4.gguf"),
)
EXTRAS = named("README.md", "modeling.py", "consolidated_results.csv", "2_Dense/model.safetensors")
MISTRAL = named("consolidated.safetensors")


@pytest.mark.parametrize(
    ("weights", "copies"),
    [
        (named("model.safetensors"), MISTRAL),
        (
            named("model-a.safetensors", "b[1].safetensors")
            | {INDEX: index_of("model-a.safetensors", "b[1].safetensors")},
            MISTRAL,
        ),
        (named("diffusion_pytorch_model.safetensors"), named("diffusion_pytorch_model.fp16.safetensors")),
        (MISTRAL | named("params.json"), {}),
        (
            {"config.json": b'{"transformers_weights": "a.safetensors"}'} | named("a.safetensors"),
            named("model.safetensors"),
        ),
        (
            {"config.json": b'{"transformers_weights": "a.safetensors.index.json"}'}
            | {"a.safetensors.index.json": index_of("model-a.safetensors")}
            | named("model-a.safetensors"),
            named("model.safetensors"),
        ),
    ],
)
def test_only_what_is_needed_is_downloaded(hub, weights, copies):
    config, tokenizer = named("config.json"), named("tokenizer.json", "generation_config.json")
    hub.branches["main"] = config | tokenizer | weights | copies | EXTRAS | CLUTTER
    described = {name: data for name, data in weights.items() if name.endswith(".json")}
    assert content(locate(MODEL, weights=False)) == config | described
    assert content(locate(MODEL, extras=False)) == config | tokenizer | weights
    assert content(locate(MODEL)) == config | tokenizer | weights | EXTRAS


def test_an_index_that_omits_a_shard_is_refused_before_the_download(hub):
    shards = [f"model-0000{number}-of-00002.safetensors" for number in (1, 2)]
    hub.branches["main"] = named("config.json", *shards) | {INDEX: index_of(shards[0])}
    with pytest.raises(fl.Error, match=f"omits {shards[1]}"):
        locate(MODEL)


def test_weights_of_an_unusual_name_are_downloaded(hub):
    hub.branches["main"] = named("config.json", "model_v2.safetensors", "checkpoint-500/model_v2.safetensors")
    assert content(locate(MODEL, extras=False)) == named("config.json", "model_v2.safetensors")


def test_a_revision_and_a_subfolder_choose_the_files(hub):
    part = named("config.json", "diffusion_pytorch_model.safetensors")
    pipeline = {
        "model_index.json": b'{"_class_name": "Flux", "unet": ["diffusers", "UNet"]}',
        "flux.safetensors": b"all",
    }
    hub.branches["v2"] = pipeline | {f"{sub}/{name}": part[name] for name in part for sub in ("unet", "vae")}
    with pytest.raises(fl.Error, match=r"pipeline.*subfolder: unet"):
        locate(MODEL, revision="v2")
    folder = locate(MODEL, revision="v2", subfolder="unet/")
    assert content(folder) == part
    assert {path.name for path in folder.parent.iterdir()} == {"model_index.json", "unet"}
    assert locate(folder.parent, subfolder="unet") == folder
    with pytest.raises(fl.Error, match="no model was found in unte"):
        locate(MODEL, revision="v2", subfolder="unte")
    with pytest.raises(fl.Error, match="no such revision"):
        locate(MODEL, revision="v3")


def test_convert_and_inspect_take_a_revision_and_a_subfolder(hub, original, tmp_path):
    hub.branches["main"] = content(original("llama"))
    hub.branches["v2"] = {f"text/{name}": data for name, data in content(original("qwen3")).items()}
    where = {"revision": "v2", "subfolder": "text"}
    inspection = inspect_checkpoint(MODEL, **where)
    assert (inspection.model_type, inspection.unquantized_linear_layers, inspection.faults) == ("qwen3", 14, [])
    assert not list((tmp_path / "cache").rglob("*.safetensors"))
    convert(MODEL, tmp_path / "out", device="cpu", **where)
    assert inspect_checkpoint(tmp_path / "out").model_type == "qwen3"
    assert (tmp_path / "out" / "generation_config.json").read_bytes() == hub.branches["v2"][
        "text/generation_config.json"
    ]


def test_the_hubs_own_arguments_arrive(hub, tmp_path):
    hub.branches["main"], hub.token = named("config.json", "model.safetensors"), "made-up"
    with pytest.raises(fl.Error, match="hf auth login"):
        locate(MODEL)
    folder = locate(MODEL, token="made-up", cache_dir=tmp_path / "other")
    assert folder.is_relative_to(tmp_path / "other")
    hub.branches.clear()
    assert locate(MODEL, local_files_only=True, cache_dir=tmp_path / "other") == folder


def test_a_model_that_is_cached_without_its_readme_opens_offline(hub, original, monkeypatch):
    hub.branches["main"] = content(original("llama")) | named("README.md")
    folder = locate(MODEL, extras=False)
    hub.branches.clear()
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert locate(MODEL) == folder
    inspection = inspect_checkpoint(MODEL)
    assert (inspection.faults, inspection.bytes) == ([], inspect_checkpoint(original("llama")).bytes)
    with pytest.raises(fl.Error, match="outgoing traffic has been disabled"):
        locate("someone/else")


def test_a_cached_model_opens_when_the_hub_is_out_of_reach(hub):
    hub.branches["main"] = named("config.json", "model.safetensors")
    folder = locate(MODEL)
    hub.is_down = True
    assert locate(MODEL) == folder


@pytest.mark.parametrize(
    "error",
    [OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)), RuntimeError("IO Error: No space left on device (os error 28)")],
)
def test_a_full_disk_is_named(monkeypatch, error):
    def download(*_, **__):
        raise error

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    with pytest.raises(fl.Error, match=r"not downloaded.*No space left.*HF_HOME"):
        locate(MODEL)


@pytest.mark.parametrize("name", ["tuned.safetensors", "tuned.safetensors.index.json"])
def test_the_weights_that_the_config_names_are_read_as_in_transformers(original, tmp_path, name):
    source = put(tmp_path / "source", content(original("llama")))
    tuned = {key: -tensor for key, tensor in read_tensors(source).items()}
    save_file(tuned, source / "tuned.safetensors", {"format": "pt"})
    index = {"metadata": {}, "weight_map": dict.fromkeys(tuned, "tuned.safetensors")}
    (source / "tuned.safetensors.index.json").write_text(json.dumps(index))
    (source / "config.json").write_text(json.dumps(read_config(source) | {"transformers_weights": name}))
    result = convert(source, tmp_path / "out", device="cpu")
    assert "transformers_weights" not in read_config(result.dest)
    assert result.copied_files == ["generation_config.json"]
    for model in (AutoModelForCausalLM.from_pretrained(source), *map(fl.load_model, (source, result.dest))):
        assert torch.equal(model.lm_head.weight.cpu(), tuned["lm_head.weight"])


def test_a_lone_file_is_found_and_never_taken_for_a_hub_id(tmp_path, monkeypatch):
    monkeypatch.chdir(put(tmp_path, named("flux.safetensors")))
    assert locate("flux.safetensors").samefile("flux.safetensors")
    with pytest.raises(fl.Error, match="no such file"):
        locate("flax.safetensors")


@pytest.mark.parametrize(
    ("source", "options", "cause"),
    [
        ("~nouser/x", {}, "no such user"),
        ("x" * 300, {}, "too long.*check the path"),
        ("a\0b", {}, "not a path"),
        (".", {"revision": "v2"}, "only to a Hub id"),
        (".", {"revision": 2}, "the revision is 2"),
        (".", {"subfolder": "../other"}, "inside the model's folder"),
        (".", {"subfolder": "x" * 300}, "too long"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_argument_is_named(source, options, cause):
    with pytest.raises(fl.Error, match=cause):
        locate(source, **options)


def test_a_download_works_before_anything_else_has_used_the_hubs_library(hub, monkeypatch):
    hub.branches["main"] = named("config.json", "model.safetensors")
    monkeypatch.delattr(huggingface_hub, "constants")  # as in a new process, since the package is lazy
    assert (locate(MODEL) / "config.json").exists()
