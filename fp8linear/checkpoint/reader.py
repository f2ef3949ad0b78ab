"""A checkpoint as its headers describe it: the config, the tensors, and which of them form 8-bit weights."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

from pydantic import BaseModel, Field

from ..errors import Error, about
from . import files
from .configs import validate
from .dialects import Dialect, find_dialect
from .dialects.torchao import usual_name
from .shards import StoredTensor, read_header
from .weights import Pairing, StoredWeight

_CURE = "download or convert the model again"


class _Index(BaseModel):
    weight_map: dict[str, str] = Field(min_length=1)


@dataclass
class Checkpoint:
    folder: Path
    config: dict[str, Any] = field(default_factory=dict)
    dialect: Dialect | None = None
    tensors: dict[str, StoredTensor] = field(default_factory=dict)
    weights: dict[str, StoredWeight] = field(default_factory=dict)  # by the name of the codes
    companions: set[str] = field(default_factory=set)  # the names of those weights' scales, used or not
    faults: list[str] = field(default_factory=list)

    @property
    def shards(self) -> list[Path]:
        return list(dict.fromkeys(tensor.file for tensor in self.tensors.values()))

    @contextmanager
    def noting_faults(self) -> Iterator[None]:
        try:
            yield
        except Error as error:
            self.faults.append(str(error))


def open_checkpoint(source: files.Source) -> Checkpoint:
    """A sound checkpoint from a folder or a Hub id, or an `Error` that names its first fault."""
    checkpoint = survey(files.locate(source))
    if checkpoint.faults:
        more = len(checkpoint.faults) - 1
        raise Error(checkpoint.faults[0] + (f" (`fp8linear inspect` lists {more} more)" if more else ""))
    return checkpoint


def survey(folder: Path, read: Callable[[Path], dict[str, StoredTensor]] | None = None) -> Checkpoint:
    """All that can be learnt from the headers, with every fault noted and none raised. `read` fetches headers."""
    checkpoint = Checkpoint(folder)
    with checkpoint.noting_faults():
        checkpoint.config = files.read_json(folder / files.CONFIG)
        modelopt = folder / files.MODELOPT_CONFIG
        modelopt_config = files.read_json(modelopt) if modelopt.exists() else None
        with about(str(folder / files.CONFIG)):
            checkpoint.dialect = find_dialect(checkpoint.config, modelopt_config)
    with checkpoint.noting_faults():
        shards = _list_shards(folder) if read is None or (folder / files.INDEX).exists() else {files.SINGLE_SHARD: []}
        for shard, promised in shards.items():
            with checkpoint.noting_faults():
                _add_shard(checkpoint, folder / shard, (read or read_header)(folder / shard), promised)
    if not checkpoint.faults:  # with a shard or the config unread, every scale would seem to be missing too
        _pair_weights(checkpoint)
    return checkpoint


def _list_shards(folder: Path) -> dict[str, list[str]]:
    """Each shard, with the tensors that the index places in it."""
    index = folder / files.INDEX
    single = folder / files.SINGLE_SHARD
    if single.exists():  # as in transformers, it wins over an index left by an earlier save
        return {files.SINGLE_SHARD: []}
    if index.exists():
        data = files.read_json(index)
        shards: dict[str, list[str]] = {}
        with about(str(index)):
            for name, shard in validate(_Index, data, _CURE).weight_map.items():
                shards.setdefault(shard, []).append(name)
            for shard in shards:
                path = PureWindowsPath(shard)  # which splits at either kind of slash
                if path.anchor or ".." in path.parts or "\0" in shard:
                    raise Error(f"it points outside its folder, at {shard!r}; use a copy of the model that you trust")
                if PurePosixPath(shard).suffix != ".safetensors":
                    raise Error(f"it names {shard!r}, which is no safetensors file; {_CURE}")
        return dict(sorted(shards.items()))
    with files.file_errors(folder):
        present = sorted(path.name for path in folder.iterdir())
    found = [name for name in present if name.endswith(".safetensors") and not name.startswith(".")]
    if len(found) == 1 and "-of-" not in found[0].replace("00001-of-00001", ""):
        return {found[0]: []}
    if found:
        raise Error(f"{index}: the file is missing, and {found[0]} needs it; {_CURE}")
    if pickles := [name for name in present if name.endswith((".bin", ".pt", ".pth", ".ckpt"))]:
        raise Error(
            f"{folder / pickles[0]}: these weights are a pickle, which can run code and is never opened; "
            "save the model as safetensors, with transformers' save_pretrained"
        )
    raise Error(f"{folder}: no .safetensors weights here; pass a model that is saved as safetensors")


def _add_shard(checkpoint: Checkpoint, shard: Path, tensors: dict[str, StoredTensor], promised: list[str]) -> None:
    for name in promised:
        if name not in tensors:
            raise Error(f"{shard}: the index places {name} here, but it is missing; {_CURE}")
    for name in tensors.keys() & checkpoint.tensors.keys():
        raise Error(f"{shard}: {name} is also in {checkpoint.tensors[name].file.name}; {_CURE}")
    checkpoint.tensors.update(tensors)


def _pair_weights(checkpoint: Checkpoint) -> None:
    dialect = checkpoint.dialect
    if dialect is not None and dialect.method == "torchao":
        renamed = (replace(tensor, name=usual_name(name)) for name, tensor in checkpoint.tensors.items())
        checkpoint.tensors = {tensor.name: tensor for tensor in renamed}
    pairing = Pairing(checkpoint.tensors, dialect, checkpoint.config)
    for name, tensor in checkpoint.tensors.items():
        try:
            if weight := pairing.weight(tensor):
                checkpoint.weights[name] = weight
                checkpoint.companions.update(pairing.companions(weight))
        except Error as error:
            checkpoint.faults.append(f"{name}: {error}")
    if not checkpoint.faults and not checkpoint.tensors:
        checkpoint.faults.append(f"{checkpoint.folder}: the weight files hold no tensor; {_CURE}")
    if not checkpoint.faults and dialect is not None and not checkpoint.weights:
        checkpoint.faults.append(
            f"{checkpoint.folder / files.CONFIG}: it says {dialect.method}, but no weight is stored in 8 bits; "
            "remove its quantization_config"
        )
