"""The kinds of model folder that we read, and which of their files hold the config and the weights."""

import re
from collections.abc import Container, Iterable
from enum import Enum
from pathlib import Path, PurePosixPath

from ...errors import Error, about
from ..architecture import families
from . import files

NAMED_WEIGHTS = "transformers_weights"
"""The key by which a config.json names its weights file or their index."""

_NUMBER = re.compile(r"-\d+(?=-of-\d+\.)")
_USUAL, _DIFFUSERS, _MISTRAL = files.WEIGHT_NAMES
_DOWNLOAD = "download or save the model again"


class FolderKind(Enum):
    TRANSFORMERS = "transformers"
    MISTRAL = "Mistral"  # params.json and consolidated.safetensors
    DIFFUSERS = "diffusers"
    MODULE = "module"  # the state of any other nn.Module

    @property
    def has_engines(self) -> bool:
        """Whether anything but `load_weights` reads such a model once we have quantized it."""
        return self in (FolderKind.TRANSFORMERS, FolderKind.MISTRAL)

    @property
    def config_name(self) -> str:
        return files.MISTRAL_CONFIG if self is FolderKind.MISTRAL else files.CONFIG

    def weights_name(self, *, quantized: bool = False) -> str:
        """The name of unsharded weights. Under its own name, diffusers would take our codes for weights."""
        if self is FolderKind.DIFFUSERS and not quantized:
            return _DIFFUSERS
        return _MISTRAL if self is FolderKind.MISTRAL else _USUAL


def index_name(weights: str) -> str:
    return f"{weights}.index.json"


def is_index(name: str) -> bool:
    return name.endswith(".index.json")


def config_file(folder: Path) -> Path:
    """Of a model that is published in both transformers' format and Mistral's, we read the former."""

    def holds(weights: str) -> bool:
        return (folder / weights).exists() or (folder / index_name(weights)).exists()

    usual, mistral = folder / files.CONFIG, folder / files.MISTRAL_CONFIG
    with files.file_errors(folder):
        return mistral if mistral.exists() and not holds(_USUAL) and (holds(_MISTRAL) or not usual.exists()) else usual


def kind_of(file: Path, config: families.Config) -> FolderKind:
    if file.name == files.MISTRAL_CONFIG:
        return FolderKind.MISTRAL
    if "_diffusers_version" in config or "_class_name" in config:
        return FolderKind.DIFFUSERS
    return FolderKind.TRANSFORMERS if "model_type" in config or "architectures" in config else FolderKind.MODULE


def named_weights(config: families.Config) -> str | None:
    """The file that the config names. transformers reads that one, whatever else is in the folder."""
    name = config.get(NAMED_WEIGHTS)
    if name is not None:
        with about(f"{files.CONFIG}: {NAMED_WEIGHTS}"):
            _check_shard_name(name.removesuffix(".index.json") if isinstance(name, str) else name)
    return name


def usual_weights(present: Container[str]) -> str | None:
    """The weights file or the index to read. As in transformers, a file wins over an index left by an earlier save."""
    return next((name for whole in files.WEIGHT_NAMES for name in (whole, index_name(whole)) if name in present), None)


def list_shards(folder: Path, kind: FolderKind, *, remote: bool) -> dict[str, list[str]]:
    """Each shard, with the tensors that the index places in it. In a `remote` folder only the index is downloaded."""
    with files.file_errors(folder):
        present = sorted(path.name for path in folder.iterdir())
    named = named_weights(files.read_json(folder / files.CONFIG)) if kind is FolderKind.TRANSFORMERS else None
    if entry := named or usual_weights(present):
        return read_index(folder / entry, present) if is_index(entry) else {entry: []}
    expected = kind.weights_name()
    if remote:
        return {expected: []}
    found = [name for name in present if name.endswith(".safetensors") and not name.startswith(".")]
    if parts := [name for name in found if "-of-" in name.replace("00001-of-00001", "")]:
        if variants := [name for name in present if ".safetensors.index." in name]:  # such as diffusers' fp16
            return read_index(folder / variants[0], present)
        raise Error(f"{folder / index_name(expected)}: the file is missing, and {parts[0]} needs it; {_DOWNLOAD}")
    if found[1:]:
        raise Error(f"{folder}: no index says which of {', '.join(found[:3])} is the model; name that one {expected}")
    if found:
        return {found[0]: []}
    if pickles := [name for name in present if name.endswith((".bin", ".pt", ".pth", ".ckpt"))]:
        raise Error(
            f"{folder / pickles[0]}: these weights are a pickle, which can run code and is never opened; "
            "save the model as safetensors, with transformers' save_pretrained"
        )
    raise Error(f"{folder}: no .safetensors weights here; pass a model that is saved as safetensors")


def read_index(index: Path, present: Iterable[str]) -> dict[str, list[str]]:
    """The tensors of each shard. `present` names the files of the model's folder."""
    places = files.read_json(index).get("weight_map")
    shards: dict[str, list[str]] = {}
    with about(str(index)):
        if not places or not isinstance(places, dict) or not all(isinstance(shard, str) for shard in places.values()):
            raise Error(f"weight_map does not give the name of a file for each tensor; {_DOWNLOAD}")
        for name, shard in places.items():
            shards.setdefault(shard, []).append(name)
        for shard in shards:
            _check_shard_name(shard)
        listed = {series(shard) for shard in shards}
        if omitted := sorted(name for name in present if name not in shards and series(name) in listed):
            raise Error(f"it omits {omitted[0]}, one of the model's shards; {_DOWNLOAD}, or move that file elsewhere")
    return dict(sorted(shards.items()))


def series(shard: str) -> str:
    """What the names of one save's shards have in common: all but the shard's own number."""
    return _NUMBER.sub("", shard)


def _check_shard_name(name: object) -> None:
    if not isinstance(name, str) or PurePosixPath(name).suffix != ".safetensors":
        raise Error(f"it names {name!r:.60}, which is no safetensors file; {_DOWNLOAD}")
    if not files.stays_inside(name):
        raise Error(f"it points outside its folder, at {name!r}; use a copy of the model that you trust")
