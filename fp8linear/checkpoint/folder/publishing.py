"""Moving a finished model into a folder that exists, and touching nothing there but the earlier model's files.

Many files cannot change in one step. So the files that loaders open first, the gates, are replaced by placeholders that
no loader can parse, and get their real contents last:

    1. Write a journal of what is to be done. From here on, the next run finishes the job.
    2. Close the gates: the config, then model.safetensors, then the index.
    3. Rename the user's files that are in the way, delete the earlier model's, and move the new ones in.
    4. Open the gates, in the opposite order.

A file is moved from the work folder only once, and is deleted only if its size and time are those in the journal.
That makes every step safe to repeat, and spares whatever the user put in the folder between two runs.
"""

import errno
import filecmp
import itertools
import os
import uuid
from contextlib import suppress
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, ValidationError

from . import files
from .model_files import RECORD, configs_for, weights_in

JOURNAL = "journal.json"

_State = tuple[int, int]  # size, and time of modification


@dataclass
class Changes:
    """What a run did to the files that were in its destination, by relative path."""

    removed: list[str] = field(default_factory=list)  # the earlier model's, whether or not a new file took the name
    renamed: dict[str, str] = field(default_factory=dict)  # the user's, each with its new name
    warnings: list[str] = field(default_factory=list)


def _inside(name: str) -> str:
    if not files.stays_inside(name):
        raise ValueError(f"{name!r} leaves the folder")
    return name


_Name = Annotated[str, AfterValidator(_inside)]


class _Journal(BaseModel):
    version: Literal[1] = 1
    gates: list[_Name]
    placed: dict[_Name, _State]
    removed: dict[_Name, _State]
    renamed: dict[_Name, tuple[_State, _Name]]
    warnings: list[str]


class Publisher:
    """Moves the files of `work/new` into `dest`, on the same file system, and notes the effect in `changes`."""

    def __init__(self, work: Path, dest: Path, changes: Changes) -> None:
        self.work, self.new, self.placeholders = work, work / "new", work / "placeholders"
        self.dest, self.changes = dest, changes

    def publish(self, *, keep_tokenizer: bool) -> None:
        journal = self._plan(keep_tokenizer)
        self.placeholders.mkdir(exist_ok=True)
        for gate in journal.gates:
            _write(self.placeholders / gate, files.PLACEHOLDER)
        sync(self.placeholders)
        _write(self.work / "draft", journal.model_dump_json().encode())
        (self.work / "draft").replace(self.work / JOURNAL)
        sync(self.work)
        self._carry_out(journal)

    def resume(self) -> bool:
        """Finish what a killed run began, unless some of its files have since been deleted or overwritten."""
        try:
            journal = _Journal.model_validate_json((self.work / JOURNAL).read_bytes())
        except FileNotFoundError:
            return False
        except ValidationError:
            journal = None
        if journal and all(
            state in (_state(self.new / name), _state(self.dest / name)) for name, state in journal.placed.items()
        ):
            self._carry_out(journal)
            return True
        (self.work / JOURNAL).unlink()
        return False

    def _plan(self, keep_tokenizer: bool) -> _Journal:
        weights, new_weights = weights_in(self.dest), weights_in(self.new)
        configs = configs_for(weights | new_weights)
        gates = [name for name in (files.CONFIG, files.MISTRAL_CONFIG) if name in configs]
        gates += [files.SINGLE_SHARD, files.INDEX]
        companions = set() if keep_tokenizer else set(files.TOKENIZER_FILES)
        # With no weights there is no earlier model, and a config.json may be any program's.
        own = weights | (configs_for(weights) | companions if weights else set()) | {RECORD}

        # In the way are the files that a loader would take for the new model's, and those whose names it needs.
        in_the_way = weights | configs | companions | {RECORD, *gates}
        in_the_way |= {name for name in os.listdir(self.dest) if fnmatchcase(name, "consolidated*.safetensors")}  # noqa: PTH208
        placed, warnings = [], []
        for name in sorted(path.relative_to(self.new).as_posix() for path in self.new.rglob("*") if path.is_file()):
            obstacle = self._obstacle(name)
            if obstacle == name and name not in {RECORD, *gates} | new_weights and self._is_there_already(name):
                in_the_way.discard(name)
            elif not self._can_change(obstacle):
                warnings.append(f"{name} was not copied, as its folder in {self.dest} is read-only or another volume.")
            else:
                placed.append(name)
                in_the_way.add(obstacle)

        journal = _Journal(gates=gates, placed={}, removed={}, renamed={}, warnings=warnings)
        journal.placed = {name: state for name in placed if (state := _state(self.new / name))}
        for name in sorted(in_the_way):
            path = self.dest / name
            if (state := _state(path)) and self._can_change(name):
                if not path.is_dir() and (name in own or _is_placeholder(path)):
                    journal.removed[name] = state
                else:
                    journal.renamed[name] = state, self._relative(spare_name(path, self.new / name))
        return journal

    def _obstacle(self, name: str) -> str:
        """The first part of the path `name` that is not a real folder in the destination, or else all of it."""
        for parent in reversed(Path(name).parents[:-1]):
            if (self.dest / parent).is_symlink() or not (self.dest / parent).is_dir():
                return parent.as_posix()
        return name

    def _is_there_already(self, name: str) -> bool:
        with suppress(OSError):
            return filecmp.cmp(self.new / name, self.dest / name, shallow=False)
        return False

    def _can_change(self, name: str) -> bool:
        return can_move(self.work, (self.dest / name).parent)

    def _carry_out(self, journal: _Journal) -> None:
        for gate in journal.gates:
            self._place(self.placeholders, gate, journal)
        sync(self.dest)

        for name, (state, _) in list(journal.renamed.items()):
            if _state(self.dest / name) == state and name not in journal.placed:
                self._move_aside(name, journal)
        # An index goes after its shards, so that no loader takes some of the shards for all of them.
        for name in sorted(journal.removed, key=lambda name: name.endswith(".index.json")):
            if _state(self.dest / name) == journal.removed[name] and name not in (*journal.placed, *journal.gates):
                (self.dest / name).unlink()
        for name in journal.placed:
            if name not in (RECORD, *journal.gates):
                self._place(self.new, name, journal)
        for folder in {(self.dest / name).parent for name in journal.placed}:
            sync(folder)

        for gate in reversed(journal.gates):
            if gate in journal.placed:
                self._place(self.new, gate, journal)
            elif _is_placeholder(self.dest / gate):
                (self.dest / gate).unlink()
        self._place(self.new, RECORD, journal)
        sync(self.dest)
        (self.work / JOURNAL).unlink()

        self.changes.removed = sorted({*self.changes.removed, *journal.removed} - {RECORD})
        self.changes.renamed |= {name: kept for name, (_, kept) in journal.renamed.items()}
        self.changes.warnings += journal.warnings

    def _place(self, folder: Path, name: str, journal: _Journal) -> None:
        if not (folder / name).exists():  # a killed run has moved it
            return
        obstacle = self._obstacle(name)
        state = _state(self.dest / obstacle)
        if state and state != journal.removed.get(obstacle) and not _is_placeholder(self.dest / obstacle):
            self._move_aside(obstacle, journal)
        elif state and obstacle != name:
            (self.dest / obstacle).unlink()
        (self.dest / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).replace(self.dest / name)

    def _move_aside(self, name: str, journal: _Journal) -> None:
        kept = spare_name(self.dest / name, self.new / name)
        (self.dest / name).rename(kept)
        journal.renamed[name] = (0, 0), self._relative(kept)

    def _relative(self, path: Path) -> str:
        return path.relative_to(self.dest).as_posix()


def can_move(source: Path, target: Path) -> bool:
    """Whether files can be renamed from one folder into the other."""
    # Linux refuses a rename across mounts before it looks for the file. Unlike st_dev, that shows bind mounts too.
    absent = uuid.uuid4().hex
    try:
        (source / absent).rename(target / absent)
    except OSError as error:
        if error.errno != errno.ENOENT:
            return False
    return all(os.access(folder, os.W_OK | os.X_OK, effective_ids=True) for folder in (source, target))


def spare_name(*paths: Path) -> Path:
    """The first path with an ending that no loader looks for, and that is free beside each of `paths`."""
    endings = itertools.chain([".kept"], (f".kept-{number}" for number in itertools.count(2)))
    ending = next(ending for ending in endings if not any(os.path.lexists(f"{path}{ending}") for path in paths))
    return Path(f"{paths[0]}{ending}")


def sync(path: Path) -> None:
    # Some systems cannot open or sync a folder. A file's failure is a failure to write.
    with suppress(*([OSError] if path.is_dir() else [])):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _write(path: Path, content: bytes) -> None:
    path.write_bytes(content)
    sync(path)


def _state(path: Path) -> _State | None:
    try:
        status = path.lstat()
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns


def _is_placeholder(path: Path) -> bool:
    with suppress(OSError):
        return path.stat().st_size == len(files.PLACEHOLDER) and path.read_bytes() == files.PLACEHOLDER
    return False
