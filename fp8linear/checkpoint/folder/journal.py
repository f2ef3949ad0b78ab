"""The list of files that a move brings into a folder and takes out of it, by which the next run knows them."""

from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

from ...errors import Error
from . import files

NAME = "journal.json"

Stamp = tuple[int, int]
"""A file's size and its time of modification, which a rename keeps."""


@dataclass
class Journal:
    placed: dict[str, Stamp] = field(default_factory=dict)
    removed: dict[str, Stamp] = field(default_factory=dict)
    renamed: dict[str, tuple[Stamp, str]] = field(default_factory=dict)  # each with its new name

    @classmethod
    def read(cls, work: Path) -> "Journal":
        """An absent or damaged journal is empty, so that every file counts as the user's."""
        with suppress(Error, KeyError, AttributeError, TypeError, ValueError):
            data = files.read_json(work / NAME)
            if data["version"] in (1, 2):  # version 1 has two more keys, which we do not need
                placed, removed = ({n: (a, b) for n, (a, b) in data[key].items()} for key in ("placed", "removed"))
                return cls(placed, removed, {n: ((a, b), str(kept)) for n, ((a, b), kept) in data["renamed"].items()})
        return cls()

    def write(self, work: Path) -> None:
        files.write_synced(work / "draft", files.json_bytes({"version": 2} | asdict(self)))
        (work / "draft").replace(work / NAME)
        files.sync(work)


def stamp(path: Path) -> Stamp:
    status = path.lstat()
    return status.st_size, status.st_mtime_ns
