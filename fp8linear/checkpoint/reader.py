"""A checkpoint as its headers describe it: the config, the tensors, and which of them form 8-bit weights."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

import torch
from pydantic import BaseModel, Field

from .. import policy
from ..errors import Error, about
from ..quant.quantized import Quantized
from . import files
from .configs import validate
from .dialects import ACTIVATION_SCALE_NAMES, SCALE_NAMES, Dialect, Encoding, find_dialect
from .shards import StoredTensor, read_header

_CODE_DTYPES = (torch.float8_e4m3fn, torch.float8_e5m2, torch.int8)
_UNUSED = (*ACTIVATION_SCALE_NAMES, "weight_zero_point", "input_zero_point")
_CURE = "download or convert the model again"


class _Index(BaseModel):
    weight_map: dict[str, str] = Field(min_length=1)


def layer_name(weight: str) -> str:
    return weight.removesuffix(".weight")


def companion_name(weight: str, suffix: str) -> str:
    """What a weight's scales are called. Fused experts have no `.weight`: `down_proj` has `down_proj_scale_inv`."""
    if weight.endswith(".weight"):
        return f"{layer_name(weight)}.{suffix}"
    return f"{weight}_{suffix.removeprefix('weight_')}"


@dataclass(frozen=True)
class StoredWeight:
    """An 8-bit matrix, or a stack of them with one for each expert."""

    codes: StoredTensor
    scales: StoredTensor
    encoding: Encoding
    transposed: bool = False  # a stack of K×N matrices, as far as the shape of the scales tells

    def read(self, expert: int | None = None) -> Quantized:
        """The matrix, or one expert's, in the orientation in which it is stored."""
        codes = self.codes.read(expert)
        scales = self.scales.read(expert if self._scales_are_stacked else None)
        with about(self.codes.name):
            weight = (
                self.encoding.decode(codes.T, scales.T).T if self.transposed else self.encoding.decode(codes, scales)
            )
            weight.check_finite()
        return weight

    def check(self) -> None:
        shape, scale_shape = self.codes.shape, self.scales.shape
        if len(shape) == 3:
            shape, scale_shape = shape[1:], scale_shape[self._scales_are_stacked :]
        if self.transposed:
            shape, scale_shape = shape[::-1], scale_shape[::-1]
        self.encoding.check(self.codes.dtype, shape, self.scales.dtype, scale_shape)

    @property
    def _scales_are_stacked(self) -> bool:
        return len(self.codes.shape) == 3 and self.scales.shape[:1] == self.codes.shape[:1]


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
    tensors, dialect = checkpoint.tensors, checkpoint.dialect
    if dialect is not None:
        # An entry that is the full name of an unquantized layer means that layer, not others that end alike.
        plain = {layer_name(name) for name, tensor in tensors.items() if tensor.dtype not in _CODE_DTYPES}
        dialect = replace(dialect, ignore=tuple(pattern for pattern in dialect.ignore if pattern not in plain))
    for name, tensor in tensors.items():
        with checkpoint.noting_faults(), about(name):
            scales = next((tensors[key] for key in _companions(name, SCALE_NAMES) if key in tensors), None)
            is_matrix = len(tensor.shape) in (2, 3)
            is_weight = name.endswith(".weight") or tensor.dtype != torch.int8 or scales is not None
            if is_matrix and tensor.dtype in _CODE_DTYPES and is_weight:
                checkpoint.weights[name] = _pair(tensor, scales, dialect, tensors)
                checkpoint.companions |= tensors.keys() & _companions(name, SCALE_NAMES + _UNUSED)
            elif is_matrix and scales is not None and dialect is not None:
                raise Error(f"it has scales but is stored as {tensor.dtype}, not as 8-bit codes; {_CURE}")
    if not checkpoint.faults and not tensors:
        checkpoint.faults.append(f"{checkpoint.folder}: the weight files hold no tensor; {_CURE}")
    if not checkpoint.faults and dialect is not None and not checkpoint.weights:
        checkpoint.faults.append(
            f"{checkpoint.folder / files.CONFIG}: it says {dialect.method}, but no weight is stored in 8 bits; "
            "remove its quantization_config"
        )


def _companions(weight: str, suffixes: tuple[str, ...]) -> list[str]:
    return [companion_name(weight, suffix) for suffix in suffixes]


def _pair(
    codes: StoredTensor, scales: StoredTensor | None, dialect: Dialect | None, tensors: dict[str, StoredTensor]
) -> StoredWeight:
    layer = layer_name(codes.name)
    if dialect is None:
        raise Error(f"it is stored as {codes.dtype}, but {files.CONFIG} has no quantization_config; {_CURE}")
    for pattern in dialect.ignore:
        if policy.matches(pattern, layer):
            raise Error(f"it is stored in 8 bits, but the config ignores {pattern!r}; correct the ignore list")
    if scales is None:
        if f"{layer}.scale" in tensors:
            raise Error("fp8linear cannot read DeepSeek-V4's layout (`.scale` tensors); use the model's own loader")
        raise Error(f"its scales, {companion_name(codes.name, dialect.encoding.scale_name)}, are missing; {_CURE}")
    dialect.encoding.check_scale_name(scales.name)
    # Targets may be class names, which headers do not show, so any group's encoding that fits the tensors will do.
    expected = StoredWeight(codes, scales, dialect.encoding_of(layer) or dialect.encoding)
    choices = [expected, *(replace(expected, encoding=group.encoding) for group in dialect.groups)]
    if len(codes.shape) == len(scales.shape) == 3:
        choices += [replace(choice, transposed=True) for choice in choices]
    for choice in choices:
        with suppress(Error):
            choice.check()
            return choice
    with about(scales.name):
        expected.check()
    return expected
