"""Moving a finished model into a folder that exists, and touching nothing there but the earlier model's files.

The move is a list of renames, each onto a free name. It deletes nothing: the earlier model goes to the work folder, and
a file of the user's that is in the way gets another name. If a rename fails, those before it are undone.

Many files cannot change in one step. So the files that loaders open first, the gates, are replaced by placeholders that
no loader can parse, and get their real contents last.

A killed move is never continued. The next run builds what its work folder lacks, and plans afresh from what it then
finds. All that it takes from the journal is which of those files the killed run had brought, or was about to remove.
"""

import errno
import filecmp
import itertools
import os
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from ...errors import Error
from . import files, journal, kinds
from .journal import Journal, stamp
from .model_files import (
    CARD,
    RECORD,
    configs_for,
    file_format,
    has_unedited_card,
    is_own_file,
    is_quantized,
    weights_in,
)

WORK_INSIDE = ".fp8linear.partial"

_ADAPTER = (files.ADAPTER_CONFIG, files.ADAPTER_WEIGHTS, "adapter_model.bin")
_WEIGHT_GATES = (files.SINGLE_SHARD, files.INDEX)


@dataclass
class Changes:
    """What a run did to the files that were in its destination, by relative path."""

    removed: list[str] = field(default_factory=list)  # the earlier model's, whether or not a new file took the name
    renamed: dict[str, str] = field(default_factory=dict)  # the user's, each with its new name


class Destination:
    """A folder that exists, as it is when this object is made. The caller holds the lock of its work folder."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._work, self._new = folder, folder / WORK_INSIDE, folder / WORK_INSIDE / "new"
        gates = (files.CONFIG, files.MISTRAL_CONFIG, *_WEIGHT_GATES)
        self._placeholders = {gate for gate in gates if _is_placeholder(folder / gate)}
        self._killed = Journal.read(self._work)
        if (folder / files.CONFIG).exists() and files.CONFIG not in self._placeholders:  # perhaps the user restored it
            self._killed.removed = {}
        noted = (*self._killed.placed.items(), *self._killed.removed.items())
        self._leftovers = {name for name, was in noted if is_own_file(folder, name) and stamp(folder / name) == was}
        self._leftovers |= self._placeholders
        self._weights = {name: save for name, save in weights_in(folder).items() if name not in self._leftovers}

    def is_vacant(self) -> bool:
        return all(name == RECORD or name in self._leftovers for name in self._files())

    def unquantized_weights(self) -> str | None:
        """A weight file that is not known to belong to a quantized model, if there is one."""
        saves = defaultdict(list)
        for name, save in self._weights.items():
            if not kinds.is_index(name):
                saves[save].append(name)
        return next((names[0] for names in saves.values() if not is_quantized(self._folder / n for n in names)), None)

    def receive(self, *, keep_tokenizer: bool) -> Changes:
        """Make the files of the work folder's `new` the model of this folder."""
        folder, new_weights = self._folder, weights_in(self._new)
        configs = configs_for([*self._weights, *new_weights, *self._leftovers])
        tokenizer = set() if keep_tokenizer else set(files.TOKENIZER_FILES)
        # A gate is absent for a moment while it closes, so one that is absent anyway closes first.
        gates = [name for name in (files.CONFIG, files.MISTRAL_CONFIG) if name in configs | self._leftovers]
        gates += sorted(_WEIGHT_GATES, key=lambda name: os.path.lexists(folder / name))

        formats = set(map(file_format, new_weights.values()))
        earlier = {name for name, save in self._weights.items() if file_format(save) in formats}
        # Weights that are kept need their config. Where there are none, a config.json may be any program's.
        if earlier and earlier == self._weights.keys():
            earlier |= configs_for(earlier) | tokenizer | ({CARD} if has_unedited_card(folder) else set())
        earlier |= self._leftovers | {RECORD}

        # In the way are the files that a loader would take for the new model's, and those whose names it needs.
        in_the_way = {*earlier, *self._weights, *configs, *tokenizer, *gates, *_ADAPTER}
        if not any(map(_means_mistral, new_weights)):
            in_the_way.update(filter(_means_mistral, self._files()))
        placed = {}
        for name in sorted(files.walk(self._new)):
            if name not in {*gates, *new_weights, *earlier} and self._is_there_already(name):
                in_the_way.discard(name)
            else:
                placed[name] = stamp(self._new / name)
        arriving = sorted(set(map(self._first_new_part, placed)))
        leaving = sorted(name for name in {*in_the_way, *arriving} if os.path.lexists(folder / name))
        removed = {name: stamp(folder / name) for name in leaving if name in earlier and is_own_file(folder, name)}
        renamed = {name: (stamp(folder / name), self._spare_name(name)) for name in leaving if name not in removed}

        done = {name: entry for name, entry in self._killed.renamed.items() if os.path.lexists(folder / entry[1])}
        noted = Journal(placed, self._killed.removed | removed, done | renamed)
        noted.write(self._work)
        self._swap(gates, arriving, list(removed), {name: kept for name, (_, kept) in renamed.items()})
        (self._work / journal.NAME).unlink()
        gone = {*self._killed.removed, *(removed.keys() - self._leftovers)} - {RECORD}
        return Changes(sorted(gone), {name: kept for name, (_, kept) in noted.renamed.items()})

    def _swap(self, gates: list[str], arriving: list[str], removed: list[str], renamed: dict[str, str]) -> None:
        folder, aside = self._folder, Path(tempfile.mkdtemp(prefix="replaced-", dir=self._work))
        exits = {name: folder / kept for name, kept in renamed.items()}
        exits |= {name: aside / f"{name.replace('/', '%')}.old" for name in removed}
        moves = []
        for gate in gates:
            files.write_synced(placeholder := aside / f"{gate}.placeholder", files.PLACEHOLDER)
            moves += [(folder / gate, exits.pop(gate))] if gate in exits else []
            moves.append((placeholder, folder / gate))
        closing = len(moves)
        moves += [(folder / name, target) for name, target in exits.items()]
        moves += [(self._new / name, folder / name) for name in arriving if name not in (*gates, RECORD)]

        begun = []
        try:
            for step in (moves[:closing], moves[closing:]):
                for source, target in step:
                    if os.path.lexists(target):  # another program has just written it
                        raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST))
                    begun.append((source, target))
                    source.rename(target)
                for parent in {target.parent for _, target in step}:
                    files.sync(parent)
        except BaseException as error:
            culprit = source if target.is_relative_to(self._work) or not source.is_relative_to(self._work) else target
            for old, new in reversed(begun):
                if not os.path.lexists(old):
                    new.rename(old)
            if not self._placeholders:
                (self._work / journal.NAME).unlink()
            if not isinstance(error, OSError):
                raise
            raise Error(
                f"{culprit}: cannot be replaced ({error.strerror}), so {folder} is left as it was; "
                "move that file or make it writable and run again, or choose another folder"
            ) from None

        for gate in (*reversed(gates), RECORD):
            if gate in arriving:
                (self._new / gate).replace(folder / gate)
            elif gate != RECORD:
                (folder / gate).unlink()
        files.sync(folder)

    def _files(self) -> Iterator[str]:
        return (name for name in files.walk(self._folder) if not name.startswith(f"{WORK_INSIDE}/"))

    def _first_new_part(self, name: str) -> str:
        """The first part of the path `name` that is not a real folder here, or else all of it."""
        for parent in reversed(Path(name).parents[:-1]):
            if (self._folder / parent).is_symlink() or not (self._folder / parent).is_dir():
                return parent.as_posix()
        return name

    def _is_there_already(self, name: str) -> bool:
        with suppress(OSError):
            is_real = self._first_new_part(name) == name and not (self._folder / name).is_symlink()
            return is_real and filecmp.cmp(self._new / name, self._folder / name, shallow=False)
        return False

    def _spare_name(self, name: str) -> str:
        """`name` with an ending that no loader looks for, and that neither the folder nor the new model has."""
        spares = itertools.chain([f"{name}.kept"], (f"{name}.kept-{number}" for number in itertools.count(2)))
        return next(s for s in spares if not os.path.lexists(self._folder / s) and not os.path.lexists(self._new / s))


def _means_mistral(name: str) -> bool:
    """vLLM reads a folder in Mistral's format if it has such a file at any depth."""
    return PurePosixPath(name).match("consolidated*.safetensors")


def _is_placeholder(path: Path) -> bool:
    with suppress(OSError):
        return path.lstat().st_size == len(files.PLACEHOLDER) and path.read_bytes() == files.PLACEHOLDER
    return False
