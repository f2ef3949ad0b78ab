"""Writing a model's folder so that it appears whole or not at all.

Work happens beside DEST, in `.DEST.partial`:

    lock        held by the one process that writes here
    new/        the folder being built, which one rename turns into DEST
    receipts/   one file for each finished shard, written after the shard is on disk
    old/        what DEST was, for the instant between two renames
"""

import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from pathlib import Path

from filelock import FileLock, Timeout

from ..errors import Error
from .files import INDEX, MODELOPT_CONFIG, OTHER_FORMATS, Source

OLD_WEIGHTS = ("model*.safetensors", INDEX, "pytorch_model*", MODELOPT_CONFIG)
"""What a loader could mistake for a part of the new model."""

OLD_MODEL = (
    *OLD_WEIGHTS,
    *OTHER_FORMATS,
    *("*.safetensors", "*.index.json", "*.bin", "*.pt", "*.pth", "*.ckpt"),
    *("quantize_config.json", "adapter_config.json", "generation_config.json", "recipe.yaml"),
    *("tokenizer*", "vocab.*", "merges.txt", "*tokens*.json", "chat_template.*"),
)
"""Every file of an earlier model."""


class Staging:
    def __init__(self, dest: Path, force: bool) -> None:
        self.dest, self.force = dest, force
        self.root = dest.with_name(f".{dest.name}.partial")
        self.new, self.receipts, self.old = (self.root / name for name in ("new", "receipts", "old"))

    def keep_only(self, shards: Iterable[str]) -> None:
        """Delete all that an earlier run left, but for these shards and their receipts."""
        kept = set(shards)
        for path in (*self.receipts.iterdir(), *self.new.iterdir()):
            if path.name not in kept:
                _delete(path)

    def check_vacant(self) -> None:
        if not self.force and self.dest.exists() and any(self.dest.iterdir()):
            raise Error(f"{self.dest}: the folder is not empty; choose another, or replace its model with --force")

    def check_room(self, needed: int) -> None:
        if needed > (free := shutil.disk_usage(self.root).free):
            raise Error(f"{self.dest}: {needed:,} more bytes are needed and {free:,} are free; make room and run again")

    def publish(self, stale: tuple[str, ...]) -> None:
        """Put the new folder in DEST's place. DEST's other files stay, but for top-level ones that match `stale`."""
        for path in self.new.rglob("*"):
            _sync(path)
        self.check_vacant()
        if self.dest.exists():
            self._adopt(stale)
            shutil.copymode(self.dest, self.new)
            self.dest.rename(self.old)
        _sync(self.new)
        self.new.rename(self.dest)
        _sync(self.dest.parent)
        _delete(self.receipts)

    def recover(self) -> None:
        """Finish or undo a swap that was cut short."""
        if self.old.exists() and not self.dest.exists():
            self.old.rename(self.dest)
        elif self.old.exists():
            _delete(self.old)

    def _adopt(self, stale: tuple[str, ...]) -> None:
        def skipped(parent: str, entries: list[str]) -> list[str]:
            relative = Path(parent).relative_to(self.dest)
            taken = [name for name in entries if (self.new / relative / name).is_file()]
            if relative.parts:
                return taken
            files = [name for name in entries if not Path(parent, name).is_dir()]
            return taken + [name for name in files if any(fnmatchcase(name, p) for p in stale)]

        shutil.copytree(self.dest, self.new, symlinks=True, ignore=skipped, copy_function=_link, dirs_exist_ok=True)


@contextmanager
def staged(destination: Source, *, force: bool, sources: Iterable[Path] = ()) -> Iterator[Staging]:
    """A place to build `destination` in. After a failure its finished shards stay for the next run."""
    if not isinstance(destination, str | os.PathLike) or not os.fspath(destination):
        raise Error(f"the destination is {destination!r:.60}; pass the path of a folder")
    try:
        dest = Path(os.path.realpath(Path(destination).expanduser()))
        _check_place(dest, sources)
        staging = Staging(dest, force)
        staging.root.mkdir(parents=True, exist_ok=True)
        with FileLock(staging.root / "lock", timeout=0):
            try:
                staging.recover()
                staging.check_vacant()
                staging.new.mkdir(exist_ok=True)
                staging.receipts.mkdir(exist_ok=True)
                yield staging
            finally:
                staging.recover()
                if not any(staging.receipts.glob("*")):
                    shutil.rmtree(staging.root, ignore_errors=True)
    except Timeout:
        raise Error(f"{destination}: another process is writing it; wait for that one, or choose another") from None
    except OSError as error:
        raise Error(
            f"{destination}: cannot be written ({error.strerror or error}); "
            "check the free space and the permissions, then run again: finished shards are kept"
        ) from None


def _check_place(dest: Path, sources: Iterable[Path]) -> None:
    for source in (path.resolve() for path in sources):
        if dest.is_relative_to(source):
            raise Error(f"{dest}: this is the source or lies inside it; choose a folder outside {source}")
        if source.is_relative_to(dest):
            raise Error(f"{dest}: it holds the source, {source}; choose a folder of its own")
    if dest.exists() and not dest.is_dir():
        raise Error(f"{dest}: this is a file; choose a folder")
    if os.path.ismount(dest) or Path.cwd().is_relative_to(dest):
        what = "a mount point" if os.path.ismount(dest) else "the current folder, or holds it,"
        raise Error(f"{dest}: it is {what} and cannot be swapped whole; choose a folder in it, like {dest / 'model'}")


def _link(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:  # the file system has no hard links
        shutil.copy2(source, target)


def _delete(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink()


def _sync(path: Path) -> None:
    # Some systems cannot open or sync a folder. A file's failure is a failure to write.
    with suppress(*([OSError] if path.is_dir() else [])):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
