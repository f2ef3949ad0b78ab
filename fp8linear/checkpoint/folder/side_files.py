"""The files that a converted model takes over from its source as they are: tokenizer, licence, code and so on.

People upload converted models, and a source folder may hold anything. So a file is copied only if it has a standard
name, or if a config or the code of the model names it.
"""

import os
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath

from ...errors import Error
from . import files
from .model_files import RECORD
from .shards import FileState

_STANDARD = (
    *files.TOKENIZER_FILES,
    *(files.GENERATION_CONFIG, files.ADAPTER_CONFIG, files.ADAPTER_WEIGHTS, "configuration.json"),
    *("readme", "readme.*", "readme_*.md", "licen[cs]e*", "*[_-]licen[cs]e*", "notice*", "copying*", "use_policy*"),
    *("tokenizer*.json", "tokenizer*.model*", "*_tokenizer_config.json", "*.tiktoken", "*.spm", "*.jinja", "bpe.codes"),
    *("vocab*.json", "vocab*.txt", "*_vocab.json", "*.tokenizer", "spiece*.model", "sentencepiece*.model"),
    *("system_prompt.txt", "modules.json", "config_sentence_transformers.json", "sentence_*_config.json"),
    *("modeling*.py", "configuration*.py", "tokenization*.py", "*processing*.py", "*_parser*.py"),
    # Further parts that transformers or vLLM loads by name.
    *("mtp.safetensors", "spk_dict.pt", "sparse_linear.pt", "colbert_linear.pt", "projector.safetensors"),
)
_INPUTS = (*files.TOKENIZER_FILES, files.GENERATION_CONFIG, "*.jinja")
_PART_FILES = ("config.json", "*_config.json", "model.safetensors", "pytorch_model.bin")
_PARTS = ("[0-9]_*", "additional_chat_templates", "*tokenizer", "*-lora")
"""Subfolders that hold a part of the model, as do those that a `modules.json` names."""

_NAMING = ("*config.json", "modules.json", files.MISTRAL_CONFIG, "*.py")
_QUOTED = re.compile(r"""["']/?([\w./-]{1,200})["']""")
_IMPORTED = re.compile(r"^ *(?:from|import) +\.([\w.]*)(?: +import +(\([^)]{0,2000}|.*))?", re.MULTILINE)


@dataclass
class SideFiles:
    copied: dict[str, tuple[Path, FileState]] = field(default_factory=dict)
    left: list[str] = field(default_factory=list)  # a folder's name ends in a slash
    linked: list[Path] = field(default_factory=list)  # every link to a file, copied or not
    outside: list[Path] = field(default_factory=list)  # the links that lead out of the model, and were left
    is_config_outside: bool = False

    def overlay(self, adapter: "SideFiles") -> None:
        """Prefer the tokenizer, the chat template and the generation settings with which an adapter was trained."""
        taken = {name: file for name, file in adapter.copied.items() if _matches(name, _INPUTS)}
        outdated = [files.ADAPTER_CONFIG, files.ADAPTER_WEIGHTS]  # or transformers would apply the adapter again
        if "tokenizer_config.json" in taken:  # these would override it
            outdated += ["special_tokens_map.json", "added_tokens.json", "chat_template.jinja"]
        self.left += [name for name in outdated if name in self.copied and name not in taken]
        self.copied = {name: file for name, file in self.copied.items() if name not in outdated} | taken
        self.linked += adapter.linked
        self.outside += adapter.outside

    def copy_to(self, target: Path) -> None:
        """Copy the contents alone, so that a read-only file or a link into the Hub's cache becomes an ordinary file."""
        for name, (path, _) in self.copied.items():
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            with files.file_errors(path):
                original = path.open("rb")
            with original, (target / name).open("wb") as copy:
                shutil.copyfileobj(original, copy)


def find_side_files(folder: Path, shards: Iterable[Path], rewritten: Iterable[str]) -> SideFiles:
    """Sort the files of `folder`, but for the `shards` and the configs that are `rewritten`."""
    return _Sorter(folder, list(shards), {*rewritten, RECORD}).found


class _Sorter:
    def __init__(self, folder: Path, shards: list[Path], rewritten: set[str]) -> None:
        self.found = SideFiles()
        self._folder, self._real = folder, folder.resolve()
        self._passed = rewritten | {shard.relative_to(folder).as_posix() for shard in shards}
        self._twins = {shard.resolve().parent for shard in shards}
        self._seen: set[str] = set()
        for name in rewritten:
            self._follow(PurePosixPath(name))
        configs = (PurePosixPath(name) for name in rewritten & {files.CONFIG, files.MISTRAL_CONFIG})
        self.found.is_config_outside = any((folder / name).is_file() and not self._may_follow(name) for name in configs)
        self._take_standard(PurePosixPath())
        self.found.copied = dict(sorted(self.found.copied.items()))
        self._list_left(PurePosixPath())

    def _take_standard(self, part: PurePosixPath) -> None:
        patterns = (*_STANDARD, *_PART_FILES) if part.name else _STANDARD
        for name in self._entries(part):
            if _matches(name.name, _PARTS if _is_folder(self._folder / name) else patterns):
                self._take(name)

    def _take(self, name: PurePosixPath) -> None:
        path, key = self._folder / name, name.as_posix()
        if key in self._seen or key in self._passed or _is_hidden(name) or not os.path.exists(path):  # noqa: PTH110
            return
        self._seen.add(key)
        if _matches(key + "/" * path.is_dir(), files.UNNEEDED):
            return
        if not self._may_follow(name):
            self.found.outside.append(path)
        elif path.is_file():
            self.found.copied[key] = path.resolve(), FileState.of(path)
            self._follow(name)
        elif path.is_dir() and path.resolve() not in {(self._folder / above).resolve() for above in name.parents}:
            self._take_standard(name)

    def _follow(self, name: PurePosixPath) -> None:
        """Take the files that a config or a piece of code names."""
        if not _matches(name.name, _NAMING):
            return
        text = ""
        with suppress(Error), files.reading(self._folder / name) as file:
            text = file.read(files.CONFIG_LIMIT.bytes).decode(errors="replace")
        quoted = set(_QUOTED.findall(text))
        modules = {word.rpartition(".")[0] for word in quoted}  # `auto_map` names a class as module.Class
        for module, members in _IMPORTED.findall(text):
            modules.update(f"{module}.{member}".strip(".") for member in ("", "__init__", *re.findall(r"\w+", members)))
        present = {entry.name for entry in self._entries(name.parent)}
        for word in sorted({*quoted, *(f"{module.replace('.', '/')}.py" for module in modules)}):
            other = name.parent / word
            if word.removeprefix("./").partition("/")[0] not in present or not files.stays_inside(word):
                continue
            if name.name == "modules.json" or (other.suffix and not _is_folder(self._folder / other)):
                self._take(other)

    def _may_follow(self, name: PurePosixPath) -> bool:
        """Whether a file really lies in the source, in the Hub's cache, or under its own name beside the weights."""
        from huggingface_hub import constants

        real = (self._folder / name).resolve()
        if real.is_relative_to(self._real):
            inner = real.relative_to(self._real)
            return not _is_hidden(inner) or inner.is_relative_to(".git/annex/objects")
        caches = [above.parent for above in self._real.parents if above.name.startswith("models--")]
        in_cache = any(real.is_relative_to(cache) for cache in (*caches, Path(constants.HF_HUB_CACHE).resolve()))
        return (in_cache and "blobs" in real.parts) or any(real == twin / name for twin in self._twins)

    def _list_left(self, part: PurePosixPath) -> None:
        parents = {above for name in (*self.found.copied, *self._passed) for above in PurePosixPath(name).parents}
        for name in self._entries(part):
            path, key = self._folder / name, name.as_posix()
            is_folder = _is_folder(path)
            if path.is_symlink() and not is_folder:
                self.found.linked.append(path)
            if name in parents:
                self._list_left(name)
            elif key not in self.found.copied and key not in self._passed:
                self.found.left.append(key + "/" * is_folder)

    def _entries(self, part: PurePosixPath) -> Iterator[PurePosixPath]:
        with files.file_errors(self._folder / part):
            names = sorted(path.name for path in (self._folder / part).iterdir())
        return (part / name for name in names)


def _matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(name.lower(), pattern) for pattern in patterns)


def _is_folder(path: Path) -> bool:
    return os.path.isdir(path)  # noqa: PTH112  Path.is_dir raises for a link into a folder that we may not read


def _is_hidden(name: PurePosixPath | Path) -> bool:
    return any(part.startswith(".") for part in name.parts)
