"""A checkpoint as its headers describe it: the config, the tensors, and which of them form 8-bit weights."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ...errors import Error, about
from ..dialects import Dialect, find_dialect
from ..dialects.torchao import usual_name
from ..folder import files, kinds, sources
from ..folder.kinds import FolderKind
from ..folder.shards import Spec, StoredTensor, read_header
from .companions import Companion, Meaning
from .weights import Pairing, StoredWeight, check_companion

CONVERT_BASE = (
    "this is an adapter, which stays in 16 bits, so pass its base model and load the adapter onto that, "
    "or merge it with `fp8linear convert BASE DEST --adapter DIR`"
)
_OF_THE_WEIGHT = (Meaning.SCALES, Meaning.ZERO_POINT, Meaning.UNUSED)
_CURE = "the files come from different saves, so download or save the whole model again"


@dataclass
class Checkpoint:
    folder: Path
    config: dict[str, Any] = field(default_factory=dict)
    dialect: Dialect | None = None
    tensors: dict[str, StoredTensor] = field(default_factory=dict)
    weights: dict[str, StoredWeight] = field(default_factory=dict)  # by the name of the codes
    companions: set[str] = field(default_factory=set)  # the names of those weights' scales, used or not
    beside: dict[str, dict[str, Companion]] = field(default_factory=dict)  # each of those weights' tensors, by name
    faults: list[str] = field(default_factory=list)
    kind: FolderKind = FolderKind.MODULE
    lone_file: Path | None = None  # if the checkpoint is one file, and not all of `folder`

    @property
    def shards(self) -> list[Path]:
        return list(dict.fromkeys(tensor.file for tensor in self.tensors.values()))

    @property
    def specs(self) -> dict[str, Spec]:
        """The model's own tensors, without the scales."""
        return {name: tensor.spec for name, tensor in self.tensors.items() if name not in self.companions}

    @property
    def unknown(self) -> list[str]:
        """The tensors that a loader must refuse, unless the model has a place for them."""
        return [name for found in self.beside.values() for name in found if found[name].meaning is Meaning.UNKNOWN]

    @contextmanager
    def noting_faults(self) -> Iterator[None]:
        try:
            yield
        except Error as error:
            self.faults.append(str(error))


def open_checkpoint(source: files.Source, **where: Any) -> Checkpoint:
    """A sound checkpoint from a folder, a lone file or a Hub id, or an `Error` that names its first fault.

    `where` holds the arguments of `sources.locate`, such as `revision` and `subfolder`.
    """
    checkpoint = survey(sources.locate(source, **where))
    if checkpoint.faults:
        more = len(checkpoint.faults) - 1
        raise Error(checkpoint.faults[0] + (f" (`fp8linear inspect` lists {more} more)" if more else ""))
    for weight, companions in checkpoint.beside.items():
        for name, companion in companions.items():
            check_companion(checkpoint.weights[weight], checkpoint.tensors[name], companion.meaning)
    return checkpoint


def survey(place: Path, fetch: Callable[[Path], dict[str, StoredTensor]] | None = None) -> Checkpoint:
    """All that can be learnt from the headers, with every fault noted and none raised.

    `place` is a folder or a lone file. `fetch` reads the headers of a folder whose weights are not downloaded.
    """
    if place.is_file() and place.name in files.WEIGHT_NAMES and kinds.config_file(place.parent).exists():
        place = place.parent  # the file is a model's weights, which mean little without its config
    checkpoint = Checkpoint(place.parent, lone_file=place) if place.is_file() else Checkpoint(place)
    if not checkpoint.lone_file:
        with checkpoint.noting_faults():
            _read_config(checkpoint)
    with checkpoint.noting_faults():
        shards: dict[str, list[str]] = {place.name: []}
        if not checkpoint.lone_file:
            shards = kinds.list_shards(place, checkpoint.kind, remote=fetch is not None)
        for shard, promised in shards.items():
            with checkpoint.noting_faults():
                path = checkpoint.folder / shard
                _add_shard(checkpoint, path, (fetch or read_header)(path), promised)
    if not checkpoint.faults:  # with a shard or the config unread, every scale would seem to be missing too
        _pair_weights(checkpoint)
    return checkpoint


def _read_config(checkpoint: Checkpoint) -> None:
    file, modelopt = kinds.config_file(checkpoint.folder), checkpoint.folder / files.MODELOPT_CONFIG
    if not file.exists() and (checkpoint.folder / files.ADAPTER_CONFIG).exists():
        raise Error(f"{file}: the file is missing; {CONVERT_BASE}")
    checkpoint.config = files.read_json(file)
    checkpoint.kind = kinds.kind_of(file, checkpoint.config)
    modelopt_config = files.read_json(modelopt) if modelopt.exists() else None
    with about(str(file)):
        checkpoint.dialect = find_dialect(checkpoint.config, modelopt_config)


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
                checkpoint.weights[name], checkpoint.tensors[name] = weight, weight.codes
                beside = checkpoint.beside[name] = pairing.beside[name]
                checkpoint.companions.update(key for key in beside if beside[key].meaning in _OF_THE_WEIGHT)
        except Error as error:
            checkpoint.faults.append(f"{name}: {error}")
    if not checkpoint.faults and not checkpoint.tensors:
        checkpoint.faults.append(f"{checkpoint.folder}: the weight files hold no tensor; pass a model that has weights")
    if not checkpoint.faults and dialect is not None and not checkpoint.weights:
        checkpoint.faults.append(
            f"{kinds.config_file(checkpoint.folder)}: it says {dialect.method}, but no weight is stored in 8 bits; "
            "remove its quantization_config"
        )
