"""The kinds of model folder that we read, and which of their files hold the config and the weights."""

from enum import Enum
from pathlib import Path, PurePosixPath

from pydantic import BaseModel, Field

from ...errors import Error, about
from .. import families
from . import files
from .configs import validate

_USUAL, _DIFFUSERS, _MISTRAL = files.WEIGHT_NAMES
_DOWNLOAD = "download or save the model again"


class Layout(Enum):
    TRANSFORMERS = "transformers"
    MISTRAL = "Mistral"  # params.json and consolidated.safetensors
    DIFFUSERS = "diffusers"
    MODULE = "module"  # the state of any other nn.Module

    @property
    def has_engines(self) -> bool:
        """Whether anything but `load_weights` reads such a model once we have quantized it."""
        return self in (Layout.TRANSFORMERS, Layout.MISTRAL)

    @property
    def config_name(self) -> str:
        return files.MISTRAL_CONFIG if self is Layout.MISTRAL else files.CONFIG

    def weights_name(self, *, quantized: bool = False) -> str:
        """The name of unsharded weights. Under its own name, diffusers would take our codes for weights."""
        if self is Layout.DIFFUSERS and not quantized:
            return _DIFFUSERS
        return _MISTRAL if self is Layout.MISTRAL else _USUAL


class _Index(BaseModel):
    weight_map: dict[str, str] = Field(min_length=1)


def index_name(weights: str) -> str:
    return f"{weights}.index.json"


def config_file(folder: Path) -> Path:
    """Of a model that is published in both transformers' format and Mistral's, we read the former."""

    def holds(weights: str) -> bool:
        return (folder / weights).exists() or (folder / index_name(weights)).exists()

    usual, mistral = folder / files.CONFIG, folder / files.MISTRAL_CONFIG
    with files.file_errors(folder):
        return mistral if mistral.exists() and not holds(_USUAL) and (holds(_MISTRAL) or not usual.exists()) else usual


def layout_of(file: Path, config: families.Config) -> Layout:
    if file.name == files.MISTRAL_CONFIG:
        return Layout.MISTRAL
    if "_diffusers_version" in config or "_class_name" in config:
        return Layout.DIFFUSERS
    return Layout.TRANSFORMERS if "model_type" in config or "architectures" in config else Layout.MODULE


def list_shards(folder: Path, layout: Layout, *, remote: bool) -> dict[str, list[str]]:
    """Each shard, with the tensors that the index places in it. In a `remote` folder only the index is downloaded."""
    for name in files.WEIGHT_NAMES:
        if (folder / name).exists():  # as in transformers, it wins over an index left by an earlier save
            return {name: []}
        if (folder / index_name(name)).exists():
            return _read_index(folder / index_name(name))
    expected = layout.weights_name()
    if remote:
        return {expected: []}
    with files.file_errors(folder):
        present = sorted(path.name for path in folder.iterdir())
    found = [name for name in present if name.endswith(".safetensors") and not name.startswith(".")]
    if parts := [name for name in found if "-of-" in name.replace("00001-of-00001", "")]:
        if variants := [name for name in present if ".safetensors.index." in name]:  # such as diffusers' fp16
            return _read_index(folder / variants[0])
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


def _read_index(index: Path) -> dict[str, list[str]]:
    data = files.read_json(index)
    shards: dict[str, list[str]] = {}
    with about(str(index)):
        for name, shard in validate(_Index, data, _DOWNLOAD).weight_map.items():
            shards.setdefault(shard, []).append(name)
        for shard in shards:
            if not files.stays_inside(shard):
                raise Error(f"it points outside its folder, at {shard!r}; use a copy of the model that you trust")
            if PurePosixPath(shard).suffix != ".safetensors":
                raise Error(f"it names {shard!r}, which is no safetensors file; {_DOWNLOAD}")
    return dict(sorted(shards.items()))
