"""Which of a folder's files belong to the model in it. Only these may ever be deleted, so no name here is a glob."""

import os
import re
from contextlib import suppress
from pathlib import Path

from . import files

RECORD = ".fp8linear.json"
"""Says which conversion wrote the folder, so that the same command can tell that it is done."""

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


def weights_in(folder: Path) -> set[str]:
    """The weight files of standard names, their indexes, and the shards that those list, by relative path."""
    found = set()
    for path in folder.iterdir():
        stem = path.name.removesuffix(".index.json")
        if _WEIGHTS.fullmatch(stem) and not path.is_dir():
            found.add(path.name)
            if stem != path.name:
                found.update(name for name in files.indexed_shards(path) if _is_own_file(folder, name))
    return found


def configs_for(weights: set[str]) -> set[str]:
    """The names of the files that tell a loader how to read `weights`."""
    names = {files.CONFIG, files.MODELOPT_CONFIG, files.GENERATION_CONFIG}
    names |= {"quantize_config.json", "quant_config.json", "quantization_config.json"}
    if any(name.startswith("consolidated") for name in weights):  # elsewhere, params.json is anyone's name
        names.add(files.MISTRAL_CONFIG)
    return names


def _is_own_file(folder: Path, name: str) -> bool:
    """Whether `name` exists, and is reached through no link to another folder."""
    path = folder / name
    with suppress(OSError, RuntimeError):
        return os.path.lexists(path) and not path.is_dir() and path.parent.resolve() == path.parent
    return False
