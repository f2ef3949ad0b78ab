"""Finding a model's folder, telling its files apart, and reading its JSON."""

import errno
import glob
import json
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PureWindowsPath
from typing import Any

from ...errors import Error

CONFIG = "config.json"
MODELOPT_CONFIG = "hf_quant_config.json"
MISTRAL_CONFIG = "params.json"
GENERATION_CONFIG = "generation_config.json"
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

JSON_LIMIT = 100_000_000
"""The most bytes of a config, an index or a safetensors header that we read."""

PLACEHOLDER = b"fp8linear has not finished writing this folder. Run the same command again.\n"
"""What a folder's config and weights hold while its model is being replaced, so that every loader refuses it."""

_PIPELINE_INDEX = "model_index.json"
_NO_WEIGHTS = re.compile("scheduler|tokenizer|processor|feature_extractor")
_LFS_POINTER = b"version https://git-lfs"
_HUB_ID = re.compile(r"\w[\w.-]{0,95}(/\w[\w.-]{0,95})?")

Source = str | os.PathLike[str]


def is_hub_id(source: Source) -> bool:
    """Whether `source` can only mean a model on the Hugging Face Hub."""
    if not isinstance(source, str) or source.endswith(".safetensors"):
        return False
    return bool(_HUB_ID.fullmatch(source)) and not os.path.lexists(source)


def locate(
    source: Source,
    *,
    weights: bool = True,
    extras: bool = True,
    revision: str | None = None,
    subfolder: str | None = None,
    **hub: Any,
) -> Path:
    """The folder or the lone .safetensors file that `source` names. A Hub id is downloaded to the Hub's cache.

    Without `weights`, only the configs and the index are downloaded. Without `extras`, only those, the weights and the
    tokenizer are. `hub` holds arguments of `huggingface_hub.snapshot_download`, such as `token` and `cache_dir`.
    """
    if not isinstance(source, str | os.PathLike) or not os.fspath(source):
        raise Error(f"the model is {source!r:.60}; pass a folder or a Hub id")
    if not isinstance(revision, str | None):
        raise Error(f"the revision is {revision!r:.60}; pass the name of a branch or a tag, or a commit's hash")
    if not isinstance(subfolder, str | None) or not stays_inside(subfolder or ""):
        raise Error(f"the subfolder is {subfolder!r:.60}; pass a path inside the model's folder, such as transformer")
    if is_hub_id(source):
        with hub_errors(str(source)):
            path = _download(str(source), Path(subfolder or ""), weights, extras, revision or None, hub)
        if not path.is_dir():
            raise Error(f"{source}: no model was found in {subfolder or 'its top folder'}; check the subfolder")
    elif revision and revision != "main":
        raise Error(f"{source}: a revision applies only to a Hub id, and this is a local path; leave it out")
    else:
        path = expand(source) / (subfolder or "")
    with file_errors(path):
        if path.is_file():
            if path.suffix != ".safetensors":
                raise Error(f"{path}: this is a file; pass the folder that holds {CONFIG} and the weights")
            if re.search(r"-\d+-of-(?!0*1\.)\d+\.", path.name):
                raise Error(f"{path}: this is a file with one shard of the weights; pass the folder that holds it")
        elif not path.is_dir():
            kind = "file" if path.suffix == ".safetensors" else "folder"
            raise Error(f"{path}: no such {kind}; check the path, or pass a Hub id such as Qwen/Qwen3-8B")
        elif _is_pipeline(path):
            listed = read_json(path / _PIPELINE_INDEX).items()
            parts = [
                name for name, part in listed if isinstance(part, list) and all(part) and not _NO_WEIGHTS.search(name)
            ]
            raise Error(f"{source}: this is a diffusers pipeline; give one part as the subfolder: {', '.join(parts)}")
    return path


def _download(
    model: str, subfolder: Path, weights: bool, extras: bool, revision: str | None, hub: dict[str, Any]
) -> Path:
    import huggingface_hub
    from huggingface_hub import constants  # no attribute of the package until something has imported it

    def patterns(names: Iterable[str]) -> list[str]:
        return [(Path(glob.escape(str(subfolder))) / name).as_posix() for name in names]

    def fetch(wanted: Iterable[str], unwanted: Iterable[str] = ()) -> Path:
        filters: dict[str, Any] = {"allow_patterns": patterns(wanted), "ignore_patterns": patterns(unwanted)}
        return Path(huggingface_hub.snapshot_download(model, revision=revision, **filters, **hub))

    if hub.get("local_files_only") or constants.HF_HUB_OFFLINE:
        hub = hub | {"local_files_only": True}
        return fetch([]) / subfolder  # whatever another library has cached will do, though it lacks the README

    indexes = [f"{name}.index.json" for name in WEIGHT_NAMES]
    snapshot = fetch([CONFIG, MODELOPT_CONFIG, MISTRAL_CONFIG, _PIPELINE_INDEX, *indexes])
    folder, revision = snapshot / subfolder, snapshot.name  # the commit, in case the branch moves meanwhile
    if not weights or _is_pipeline(folder):
        return folder
    # The Hub's client warns when nothing matches, so each request also names a config that is already here.
    config = [name for name in (CONFIG, MISTRAL_CONFIG) if (folder / name).exists()]
    for single, index in zip(WEIGHT_NAMES, indexes, strict=True):
        fetch([*config, single])
        if (folder / single).exists():
            break
        if (folder / index).exists():
            fetch(map(glob.escape, indexed_shards(folder / index)))
            break
    else:
        fetch([*config, "*.safetensors"], ["*/*"])
    fetch(["*"] if extras else [*config, GENERATION_CONFIG, *TOKENIZER_FILES], UNNEEDED)
    return folder


def _is_pipeline(folder: Path) -> bool:
    return (folder / _PIPELINE_INDEX).exists() and not (folder / CONFIG).exists()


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


def indexed_shards(index: Path) -> set[str]:
    """The weight files that an index lists inside its folder. A damaged index lists none."""
    suffix = Path(index.name.removesuffix(".index.json")).suffix
    with suppress(Error, KeyError, AttributeError, TypeError):
        names = set(read_json(index)["weight_map"].values())
        return {Path(name).as_posix() for name in names if name.endswith(suffix) and stays_inside(name)}
    return set()


@contextmanager
def hub_errors(model: str) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except errors.RevisionNotFoundError:
        raise Error(f"{model}: the Hub has no such revision of it; check the branch, tag or commit") from None
    except Exception as error:  # the Hub's client raises its HTTP library's errors too, and those vary by version
        if _is_disk_error(error):
            raise Error(
                f"{model}: the download cannot be stored ({first_line(error)}); "
                "make room in the Hub's cache and check its permissions, or set HF_HOME to another folder"
            ) from None
        raise Error(
            f"{model}: no such folder, and the Hub did not serve it ({first_line(error)}); check the spelling and the "
            "network, run `hf auth login` for a private or gated model, or set HF_HUB_OFFLINE=1 to use what is cached"
        ) from None


def _is_disk_error(error: Exception) -> bool:
    """Judged by the text, because the Hub's Xet client passes on the system's message without its number."""
    numbers = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES, errno.ENOTDIR)
    return any(os.strerror(number) in str(error) for number in numbers)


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
