"""The files that a converted model takes over from its source as they are: tokenizer, licence, code and so on."""

import shutil
from collections.abc import Iterable
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path

from . import files
from .model_files import RECORD


@dataclass
class SideFiles:
    folder: Path
    copied: dict[str, tuple[int, int]] = field(default_factory=dict)  # each one's size and time of last change
    left: list[str] = field(default_factory=list)  # a folder's name ends in a slash

    def copy_to(self, target: Path) -> None:
        """Copy the contents alone, so that a read-only file or a link into the Hub's cache becomes an ordinary file."""
        for name in self.copied:
            with files.file_errors(self.folder / name):
                original = (self.folder / name).open("rb")
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            with original, (target / name).open("wb") as copy:
                shutil.copyfileobj(original, copy)


def find_side_files(folder: Path, rewritten: Iterable[str], dest: files.Source) -> SideFiles:
    """Sort the files of `folder`, but for those `rewritten` and those in hidden folders such as .git.

    Links are followed. One that is broken, that loops, or that leads to `dest` or a folder above it, is left.
    """
    found, passed, avoided = SideFiles(folder), {*rewritten, RECORD}, files.expand(dest).resolve()

    def visit(parent: Path, above: tuple[Path, ...]) -> None:
        with files.file_errors(parent):
            entries = [(path, path.is_dir(), path.is_file()) for path in sorted(parent.iterdir())]
        for path, is_folder, is_file in entries:
            name = path.relative_to(folder).as_posix() + "/" * is_folder
            if name in passed or (is_folder and path.name.startswith(".")):
                continue
            if any(fnmatchcase(name, pattern) for pattern in files.UNNEEDED):
                found.left.append(name)
            elif is_file:
                status = path.stat()
                found.copied[name] = status.st_size, status.st_ctime_ns
            elif is_folder and not any(place.is_relative_to(path.resolve()) for place in above):
                visit(path, (*above, path.resolve()))
            else:
                found.left.append(name)

    visit(folder, (avoided, folder.resolve()))
    return found
