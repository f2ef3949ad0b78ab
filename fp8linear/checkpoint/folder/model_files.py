"""Which of a folder's files are a model's weights and configs. These may be deleted, so no name here is a glob."""

import hashlib
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import torch

from ...errors import Error
from . import files, kinds
from .shards import StoredTensor, read_header

RECORD = ".fp8linear.json"
"""Says which conversion wrote the folder, so that the same command can tell that it is done."""

CARD = "README.md"

_WEIGHTS = re.compile(
    r"""
      (model|diffusion_pytorch_model|consolidated) (-\d+-of-\d+)? \.safetensors
    | (pytorch_model|diffusion_pytorch_model) (-\d+-of-\d+)? \.bin
    | consolidated \.\d\d \.pth
    | tf_model (-\d+-of-\d+)? \.h5
    | flax_model (-\d+-of-\d+)? \.msgpack
    """,
    re.VERBOSE,
)
_CODES = (torch.float8_e4m3fn, torch.float8_e5m2, torch.int8)


def weights_in(folder: Path) -> dict[str, str]:
    """Weight files of standard names, their indexes and the shards that those list, each with a name for its save."""
    saves = {
        path.name: kinds.series(path.name)
        for path in sorted(folder.iterdir())
        if _WEIGHTS.fullmatch(path.name.removesuffix(".index.json")) and not path.is_dir()
    }
    for index in [name for name in saves if kinds.is_index(name)]:
        shards = (name for name in _indexed_shards(folder / index) if is_own_file(folder, name))
        saves = dict.fromkeys(shards, index) | saves
    return saves


def file_format(save: str) -> str:
    """What a save would be called if it were one file, which tells whose loader reads it."""
    return re.sub(r"-of-\d+", "", save.removesuffix(".index.json"))


def is_quantized(shards: Iterable[Path]) -> bool:
    """Whether these files are known to hold 8-bit matrices with scales."""
    tensors: list[StoredTensor] = []
    for shard in shards:
        with suppress(Error):
            tensors += read_header(shard).values()
    return any(t.dtype in _CODES and len(t.shape) > 1 for t in tensors) and any("scale" in t.name for t in tensors)


def configs_for(weights: Iterable[str]) -> set[str]:
    """The names of the files that tell a loader how to read `weights`."""
    names = {files.CONFIG, files.MODELOPT_CONFIG, files.GENERATION_CONFIG}
    names |= {"quantize_config.json", "quant_config.json", "quantization_config.json"}
    if any(name.startswith("consolidated") for name in weights):  # elsewhere, params.json is anyone's name
        names.add(files.MISTRAL_CONFIG)
    return names


def sealed(card: bytes) -> bytes:
    """A model card with a last line by which `has_unedited_card` knows it."""
    return card + f"\n<!-- fp8linear {hashlib.sha256(card).hexdigest()[:16]} -->\n".encode()


def has_unedited_card(folder: Path) -> bool:
    """Whether the folder's README is just as the converter wrote it, and so holds nobody's work."""
    with suppress(Error), files.reading(folder / CARD) as file:
        card = file.read(files.CONFIG_LIMIT.bytes)
        return not file.read(1) and card == sealed(card[: -len(sealed(b""))])
    return False


def is_own_file(folder: Path, name: str) -> bool:
    """Whether `name` exists inside `folder`, and is reached through no link to another folder."""
    path = folder / name
    with suppress(OSError, RuntimeError):
        inside = files.stays_inside(name) and os.path.lexists(path) and path.parent.resolve() == path.parent
        return inside and not path.is_dir()
    return False


def _indexed_shards(index: Path) -> set[str]:
    """The weight files that an index lists. A damaged index lists none."""
    suffix = Path(index.name.removesuffix(".index.json")).suffix
    with suppress(Error, KeyError, AttributeError, TypeError):
        names = set(files.read_json(index)["weight_map"].values())
        return {Path(name).as_posix() for name in names if name.endswith(suffix)}
    return set()
