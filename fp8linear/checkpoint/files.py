"""Finding a model's folder, telling its files apart, and reading its JSON."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from ..errors import Error

CONFIG = "config.json"
MODELOPT_CONFIG = "hf_quant_config.json"
INDEX = "model.safetensors.index.json"
SINGLE_SHARD = "model.safetensors"

JSON_LIMIT = 100_000_000
"""The most bytes of a config, an index or a safetensors header that we read."""

OTHER_FORMATS = (
    "pytorch_model*",
    "tf_model*",
    "flax_model*",
    "rust_model*",
    "consolidated*",
    "*.gguf",
    "*.onnx",
    "*.onnx_data",
    "*.tflite",
    "onnx/*",
    "openvino/*",
    "coreml/*",
    "original/*",
)
"""Further copies of a model's weights, which are neither downloaded nor carried into a converted model."""

_LFS_POINTER = b"version https://git-lfs"
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")

Source = str | os.PathLike[str]


def is_hub_id(source: Source) -> bool:
    """Whether `source` can only mean a model on the Hugging Face Hub."""
    return isinstance(source, str) and bool(_HUB_ID.fullmatch(source)) and not Path(source).exists()


def locate(source: Source, *, weights: bool = True) -> Path:
    """The folder that `source` names; a Hub id is downloaded to the Hub's cache, with or without its weights."""
    if not isinstance(source, str | os.PathLike) or not os.fspath(source):
        raise Error(f"the model is {source!r:.60}; pass a folder or a Hub id")
    if is_hub_id(source):
        from huggingface_hub import snapshot_download

        wanted = None if weights else [CONFIG, MODELOPT_CONFIG, INDEX]
        with hub_errors(str(source)):
            return Path(snapshot_download(str(source), allow_patterns=wanted, ignore_patterns=list(OTHER_FORMATS)))
    folder = Path(source).expanduser()
    with file_errors(folder):
        if folder.is_file():
            raise Error(f"{folder}: this is a file; pass the folder that holds {CONFIG} and the weights")
        if not folder.is_dir():
            raise Error(f"{folder}: no such folder; check the path, or pass a Hub id such as Qwen/Qwen3-8B")
    return folder


@contextmanager
def hub_errors(model: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the Hub's client raises its HTTP library's errors too, and those vary by version
        raise Error(
            f"{model}: no such folder, and the Hub did not serve it ({first_line(error)}); "
            "check the spelling and the network, and run `hf auth login` for a private or gated model"
        ) from None


@contextmanager
def file_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise Error(f"{path}: the file is missing; check the folder, or download the model again") from None
    except OSError as error:
        raise Error(f"{path}: cannot be read ({error.strerror}); check its permissions and its disk") from None


def first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)[:200]


def refuse_lfs_pointer(path: Path, start: bytes) -> None:
    if start.startswith(_LFS_POINTER):
        raise Error(f"{path}: this is a Git LFS pointer, not the file itself; run `git lfs pull` in {path.parent}")


def read_json(path: Path) -> dict[str, Any]:
    with file_errors(path), path.open("rb") as file:
        if (size := os.fstat(file.fileno()).st_size) > JSON_LIMIT:
            raise Error(f"{path}: {size:,} bytes is past the limit of {JSON_LIMIT:,} for JSON; restore the real file")
        data = file.read(size)
    refuse_lfs_pointer(path, data)
    return parse_json(data, str(path))


def parse_json(data: bytes, subject: str) -> dict[str, Any]:
    """A JSON object in UTF-8, UTF-16 or UTF-32, with or without a byte-order mark."""
    try:
        value = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise Error(f"{subject}: not valid JSON ({first_line(error)}); correct it, or download it again") from None
    if not isinstance(value, dict):
        raise Error(f"{subject}: holds a {type(value).__name__}, not a JSON object; correct it, or download it again")
    return value


def json_bytes(value: object) -> bytes:
    return (json.dumps(value, indent=2) + "\n").encode()


def list_files(folder: Path) -> list[str]:
    """Every file under `folder` by its relative path, but for those in hidden folders such as .git."""
    found = []
    for parent, folders, files in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith(".")]
        paths = (Path(parent, name) for name in files)
        found += [path.relative_to(folder).as_posix() for path in paths if path.is_file()]
    return sorted(found)


def is_other_format(file: str) -> bool:
    return any(fnmatchcase(file, pattern) for pattern in OTHER_FORMATS)
