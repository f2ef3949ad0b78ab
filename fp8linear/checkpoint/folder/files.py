"""The standard names of a model's files, and reading and writing such files."""

import errno
import io
import json
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

from ...errors import Error

CONFIG = "config.json"
MODELOPT_CONFIG = "hf_quant_config.json"
MISTRAL_CONFIG = "params.json"
GENERATION_CONFIG = "generation_config.json"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
INDEX = "model.safetensors.index.json"
SINGLE_SHARD = "model.safetensors"

WEIGHT_NAMES = (SINGLE_SHARD, "diffusion_pytorch_model.safetensors", "consolidated.safetensors")
"""What transformers, diffusers and Mistral call unsharded weights, the preferred first. An index adds `.index.json`."""

TOKENIZER_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("tokenizer.model", "spiece.model", "sentencepiece.bpe.model", "spm.model", "source.spm", "target.spm"),
    *("vocab.json", "vocab.txt", "merges.txt", "normalizer.json", "tekken.json", "tiktoken.model"),
    *("tokenizer.model.v1", "tokenizer.model.v2", "tokenizer.model.v3", "tokenizer.model.v7"),
    *("chat_template.jinja", "chat_template.json"),
    *("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json"),
)
"""The files that turn text, images and sound into a model's inputs."""

UNNEEDED = (
    # Further copies of the weights.
    *("model*.safetensors", "model*.index*.json", "pytorch_model*", "diffusion_pytorch_model*"),
    *("consolidated*.safetensors", "consolidated*.index.json", "consolidated*.pt", "consolidated*.pth"),
    *("tf_model*", "flax_model*", "rust_model*", "*.gguf", "*.onnx", "*.onnx_data", "*.tflite", "*.nemo"),
    *("onnx/*", "openvino/*", "coreml/*", "metal/*", "original/*"),
    # The state of a training run.
    *("optimizer*.pt", "optimizer*.bin", "scheduler.pt", "scheduler.bin", "scaler.pt", "rng_state*.pth"),
    *("training_args.bin", "checkpoint-*/*", "last-checkpoint/*", "global_step*/*", "*events.out.tfevents.*"),
)
"""What is neither downloaded nor carried into a converted model, unless it is the weights that are read."""

PLACEHOLDER = b"fp8linear has not finished writing this folder. Run the same command again.\n"
"""What a folder's config and weights hold while its model is being replaced, so that every loader refuses it."""

_LFS_POINTER = b"version https://git-lfs"

Source = str | os.PathLike[str]


class JsonLimit(NamedTuple):
    bytes: int
    values: int
    depth: int


CONFIG_LIMIT = JsonLimit(32_000_000, 500_000, 32)
"""Room for a config that names each of 100,000 layers several times."""

TENSOR_LIST_LIMIT = JsonLimit(100_000_000, 5_000_000, 32)
"""For an index or a safetensors header. The bytes are the safetensors library's own limit."""


def expand(path: Source) -> Path:
    """A path as the user gave it, with `~` expanded."""
    if not isinstance(path, str | os.PathLike) or "\0" in str(path):
        raise Error(f"{path!r:.60} is not a path; pass the path of a folder")
    try:
        return Path(path).expanduser()
    except RuntimeError:
        raise Error(f"{path}: there is no such user or home folder; give the full path") from None


def stays_inside(name: str) -> bool:
    """Whether the path `name` is relative and never climbs out of its folder."""
    path = PureWindowsPath(name)  # which splits at either kind of slash
    return not path.anchor and ".." not in path.parts and "\0" not in name


@contextmanager
def file_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise Error(f"{path}: the file is missing; check the folder, or download the model again") from None
    except OSError as error:
        cure = "check the path" if error.errno == errno.ENAMETOOLONG else "check its permissions and its disk"
        raise Error(f"{path}: cannot be read ({error.strerror}); {cure}") from None


def first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)[:200]


def refuse_lfs_pointer(path: Path, start: bytes) -> None:
    if start.startswith(_LFS_POINTER):
        raise Error(f"{path}: this is a Git LFS pointer, not the file itself; run `git lfs pull` in {path.parent}")
    if start.startswith(PLACEHOLDER[:24]):
        raise Error(f"{path.parent}: the writing of this model is not finished; run the same convert or save again")


@contextmanager
def reading(path: Path) -> Iterator[io.BufferedReader]:
    """A regular file. A pipe or a device could block for ever, or never end."""
    with file_errors(path):
        if not stat.S_ISREG(path.stat().st_mode):
            raise Error(f"{path}: this is a folder, a pipe or a device, not a regular file; restore the real file")
        with path.open("rb") as file:
            yield file


def read_json(path: Path) -> dict[str, Any]:
    limit = TENSOR_LIST_LIMIT if ".index." in path.name else CONFIG_LIMIT
    with reading(path) as file:
        data = file.read(min(os.fstat(file.fileno()).st_size, limit.bytes + 1))
    refuse_lfs_pointer(path, data)
    return parse_json(data, str(path), limit)


def parse_json(data: bytes, subject: str, limit: JsonLimit) -> dict[str, Any]:
    def past(amount: int, unit: str) -> Error:
        return Error(f"{subject}: it is past the limit of {amount:,} {unit}; restore the real file")

    if len(data) > limit.bytes:
        raise past(limit.bytes, "bytes")
    if sum(map(data.count, b",[{")) > limit.values:  # one of these comes before each value, so nothing is parsed yet
        raise past(limit.values, "values")
    try:
        value = json.loads(data)
    except RecursionError:
        raise past(limit.depth, "levels of nesting") from None
    except ValueError as error:
        raise Error(f"{subject}: not valid JSON ({first_line(error)}); correct it, or download it again") from None
    if not isinstance(value, dict):
        raise Error(f"{subject}: holds a {type(value).__name__}, not a JSON object; correct it, or download it again")
    level: list[Any] = [value]
    for _ in range(limit.depth):
        members = (member for holder in level for member in (holder.values() if isinstance(holder, dict) else holder))
        level = [member for member in members if isinstance(member, dict | list)]
    if level:
        raise past(limit.depth, "levels of nesting")
    return value


def json_bytes(value: object) -> bytes:
    return (json.dumps(value, indent=2) + "\n").encode()


def write_synced(path: Path, content: bytes) -> None:
    path.unlink(missing_ok=True)  # never write through a link
    path.write_bytes(content)
    sync(path)


def sync(path: Path) -> None:
    # Some systems cannot open or sync a folder. A file's failure is a failure to write.
    with suppress(*([OSError] if path.is_dir() else [])):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def walk(folder: Path) -> Iterator[str]:
    """The relative path of every file and link below `folder`. Links to folders are not followed."""
    for parent, folders, names in os.walk(folder):
        links = [name for name in folders if Path(parent, name).is_symlink()]
        yield from (Path(parent, name).relative_to(folder).as_posix() for name in (*names, *links))
