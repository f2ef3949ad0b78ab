"""Finding the model that a user names: a folder, a lone file, or a Hub id, of which only what is needed is fetched."""

import glob
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from ...errors import Error
from . import files, kinds

_PIPELINE_INDEX = "model_index.json"
_NO_WEIGHTS = re.compile("scheduler|tokenizer|processor|feature_extractor")
_HUB_ID = re.compile(r"\w[\w.-]{0,95}(/\w[\w.-]{0,95})?")


def is_hub_id(source: files.Source) -> bool:
    """Whether `source` can only mean a model on the Hugging Face Hub."""
    if not isinstance(source, str) or source.endswith(".safetensors"):
        return False
    return bool(_HUB_ID.fullmatch(source)) and not os.path.lexists(source)


def locate(
    source: files.Source,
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
    if not isinstance(subfolder, str | None) or not files.stays_inside(subfolder or ""):
        raise Error(f"the subfolder is {subfolder!r:.60}; pass a path inside the model's folder, such as transformer")
    if is_hub_id(source):
        with hub_errors(str(source)):
            path = _download(str(source), Path(subfolder or ""), weights, extras, revision or None, hub)
        if not path.is_dir():
            raise Error(f"{source}: no model was found in {subfolder or 'its top folder'}; check the subfolder")
    elif revision and revision != "main":
        raise Error(f"{source}: a revision applies only to a Hub id, and this is a local path; leave it out")
    else:
        path = files.expand(source) / (subfolder or "")
    with files.file_errors(path):
        if path.is_file():
            if path.suffix != ".safetensors":
                raise Error(f"{path}: this is a file; pass the folder that holds {files.CONFIG} and the weights")
            if re.search(r"-\d+-of-(?!0*1\.)\d+\.", path.name):
                raise Error(f"{path}: this is a file with one shard of the weights; pass the folder that holds it")
        elif not path.is_dir():
            kind = "file" if path.suffix == ".safetensors" else "folder"
            raise Error(f"{path}: no such {kind}; check the path, or pass a Hub id such as Qwen/Qwen3-8B")
        elif _is_pipeline(path):
            listed = files.read_json(path / _PIPELINE_INDEX).items()
            parts = [
                name for name, part in listed if isinstance(part, list) and all(part) and not _NO_WEIGHTS.search(name)
            ]
            raise Error(f"{source}: this is a diffusers pipeline; give one part as the subfolder: {', '.join(parts)}")
    return path


def _download(
    model: str, subfolder: Path, weights: bool, extras: bool, revision: str | None, hub: dict[str, Any]
) -> Path:
    """Fetch the configs and the indexes, which say where the weights are, and then all the rest at once."""
    import huggingface_hub
    from huggingface_hub import constants  # no attribute of the package until something has imported it

    def fetch(names: Iterable[str]) -> Path:
        patterns = [glob.escape((subfolder / name).as_posix()) for name in names]
        return Path(huggingface_hub.snapshot_download(model, revision=revision, allow_patterns=patterns, **hub))

    if hub.get("local_files_only") or constants.HF_HUB_OFFLINE:
        hub = hub | {"local_files_only": True}
        return fetch([]) / subfolder  # whatever another library has cached will do, though it lacks the README

    configs = [files.CONFIG, files.MODELOPT_CONFIG, files.MISTRAL_CONFIG, files.ADAPTER_CONFIG, _PIPELINE_INDEX]
    snapshot = fetch([*configs, *map(kinds.index_name, files.WEIGHT_NAMES)])
    folder, revision = snapshot / subfolder, snapshot.name  # the commit, in case the branch moves meanwhile
    named = kinds.named_weights(files.read_json(folder / files.CONFIG)) if (folder / files.CONFIG).exists() else None
    if named and kinds.is_index(named):
        fetch([named])
    if not weights or _is_pipeline(folder):
        return folder

    try:
        api = huggingface_hub.HfApi(endpoint=hub.get("endpoint"), token=hub.get("token"))
        listed = map(Path, api.list_repo_files(model, revision=revision))
    except Exception:  # with the Hub out of reach, `snapshot_download` has answered from the cache, and so do we
        if any(folder.glob("*.safetensors")):
            return folder
        raise
    names = {path.relative_to(subfolder).as_posix() for path in listed if path.is_relative_to(subfolder)}
    if (entry := named or kinds.usual_weights(names)) is None:
        wanted = {name for name in names if name.endswith(".safetensors") and "/" not in name}
    else:
        wanted = set(kinds.read_index(folder / entry, names)) if kinds.is_index(entry) else {entry}
    if extras:
        wanted |= {name for name in names if not any(fnmatchcase(name, pattern) for pattern in files.UNNEEDED)}
    if wanted := names & {*wanted, files.GENERATION_CONFIG, files.ADAPTER_WEIGHTS, *files.TOKENIZER_FILES}:
        fetch(wanted)
    return folder


def _is_pipeline(folder: Path) -> bool:
    return (folder / _PIPELINE_INDEX).exists() and not (folder / files.CONFIG).exists()


@contextmanager
def hub_errors(model: str) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except Error:
        raise
    except errors.RevisionNotFoundError:
        raise Error(f"{model}: the Hub has no such revision of it; check the branch, tag or commit") from None
    except Exception as error:  # the Hub's client passes on the errors of its HTTP library and of Xet as they come
        raise Error(
            f"{model}: no such folder, and it was not downloaded from the Hub ({files.first_line(error)}); check the "
            "spelling, the network and the room in HF_HOME, run `hf auth login` for a private or gated model, or set "
            "HF_HUB_OFFLINE=1 to use what is cached"
        ) from None
