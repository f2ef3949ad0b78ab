"""Building a model's folder out of sight, so that a failure loses neither the finished shards nor what DEST held.

The work folder is `.DEST.partial`, beside DEST. It is `.fp8linear.partial`, inside DEST, if DEST is a mount point or
its parent is read-only, and while files are moved into a DEST that exists. It holds:

    lock        held by the one process that writes here
    new/        the model being built, which one rename turns into DEST, or publishing.py moves in file by file
    receipts/   one file for each finished shard, written after the shard is on disk
"""

import errno
import logging
import os
import shutil
import stat
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from ...errors import Error
from . import files
from .model_files import RECORD, configs_for, weights_in
from .publishing import JOURNAL, Changes, Publisher, can_move, spare_name, sync
from .shards import read_header, total_size

_WORK_INSIDE = ".fp8linear.partial"

_log = logging.getLogger("fp8linear")


class Staging:
    def __init__(self, dest: Path, force: bool, job: str | None) -> None:
        self.dest, self.force, self.job = dest, force, job
        self.root = dest.parent / f".{dest.name}.partial"
        self.changes = Changes()
        self.done = False
        """Whether DEST already holds the result of this job. If so there is nothing to write or publish."""

    @property
    def new(self) -> Path:
        return self.root / "new"

    @property
    def receipts(self) -> Path:
        return self.root / "receipts"

    def keep_only(self, shards: Iterable[str]) -> None:
        """Delete all that an earlier run left, but for these shards and their receipts."""
        kept = set(shards)
        for path in (*self.receipts.iterdir(), *self.new.iterdir()):
            if path.name not in kept:
                _delete(path)

    def check_room(self, needed: int) -> None:
        if needed > (free := shutil.disk_usage(self.root).free):
            raise Error(f"{self.dest}: {needed:,} more bytes are needed and {free:,} are free; make room and run again")

    def publish(self, *, keep_tokenizer: bool = False) -> None:
        """Make `new` the model of DEST, and note in `changes` what became of the files there."""
        self._check_vacant()
        self._add_index()
        if self.job is not None:
            sizes = {path.name: path.stat().st_size for path in sorted(self.new.iterdir()) if path.is_file()}
            (self.new / RECORD).write_bytes(files.json_bytes({"version": 1, "job": self.job, "files": sizes}))
        for path in (*self.new.rglob("*"), self.new):
            sync(path)
        if self.dest.exists():
            self.root = self.root.rename(self.dest / _WORK_INSIDE)  # so that the journal stays with DEST
            Publisher(self.root, self.dest, self.changes).publish(keep_tokenizer=keep_tokenizer)
        else:
            self.new.rename(self.dest)
            sync(self.dest.parent)
        self._finish()

    def _open(self) -> None:
        resumed = Publisher(self.root, self.dest, self.changes).resume()
        self.done = (resumed or not self.force) and self._holds_result()
        if self.done:
            self._finish()
            return
        self._check_vacant()
        self.new.mkdir(exist_ok=True)
        self.receipts.mkdir(exist_ok=True)

    def _finish(self) -> None:
        _delete(self.receipts)
        if (self.dest / "adapter_config.json").exists():
            self.changes.warnings.append(
                f"{self.dest} holds an adapter, which transformers will apply to the new model; "
                "if you do not want that, move adapter_config.json and its weights to another folder."
            )

    def _close(self) -> None:
        """Delete the work folder, unless it holds something for the next run."""
        with suppress(OSError):
            has_shards = any((self.new / receipt.name).exists() for receipt in self.receipts.glob("*"))
            if not has_shards and not (self.root / JOURNAL).exists():
                _delete(self.root)

    def _check_vacant(self) -> None:
        present = {path.name for path in self.dest.iterdir()} if self.dest.exists() else set()
        if present - {_WORK_INSIDE, RECORD, "lost+found"} and not self.force:  # a new volume has a lost+found
            raise Error(f"{self.dest}: the folder is not empty; choose another, or replace its model with --force")

    def _holds_result(self) -> bool:
        """Whether this job wrote the record in DEST, and no file that it lists has changed since."""
        with suppress(Error, OSError, KeyError, AttributeError):
            record, written = files.read_json(self.dest / RECORD), (self.dest / RECORD).stat().st_ctime_ns
            found = ((size, (self.dest / name).stat()) for name, size in record["files"].items())
            whole = all(status.st_size == size and status.st_ctime_ns <= written for size, status in found)
            return whole and self.job is not None and record["job"] == self.job
        return False

    def _add_index(self) -> None:
        """Without an index, vLLM loads every *.safetensors file of a folder as a part of the model."""
        single, index = self.new / files.SINGLE_SHARD, self.new / files.INDEX
        others = {path.name for path in self.new.glob("*.safetensors")}
        if self.dest.exists():
            others |= {path.name for path in self.dest.glob("*.safetensors")} - weights_in(self.dest)
        if single.exists() and not index.exists() and others != {single.name}:
            tensors = read_header(single)
            metadata = {"total_size": total_size(tensors.values())}
            index.write_bytes(
                files.json_bytes({"metadata": metadata, "weight_map": dict.fromkeys(tensors, single.name)})
            )

    def _choose_root(self) -> None:
        beside, inside = self.root, self.dest / _WORK_INSIDE
        if inside.exists() or (self.dest.exists() and not can_move(self.dest.parent, self.dest)):
            self.root = inside
        if beside.exists():
            with FileLock(beside / "lock", timeout=0):
                if (beside / "old").exists():
                    self._restore(beside / "old")
                if self.root != beside:
                    _delete(beside)

    def _restore(self, old: Path) -> None:
        """Version 0.1 swapped folders whole. If it was killed then, `old` is what DEST was, with the user's files."""
        if self.dest != Path.cwd():
            with suppress(OSError):
                old.rename(self.dest)  # which succeeds if DEST is absent or empty
                return
        weights = weights_in(old)
        model = weights | configs_for(weights) | set(files.TOKENIZER_FILES)  # these must not mix with DEST's model
        for path in list(old.iterdir()):
            if path.name not in model and not os.path.lexists(self.dest / path.name):
                with suppress(OSError):
                    path.rename(self.dest / path.name)
        try:
            kept = old.rename(spare_name(self.dest / "earlier"))
        except OSError:  # DEST is on another volume
            kept = old.rename(spare_name(self.dest))
        self.changes.warnings.append(
            f"A killed run had set aside what {self.dest} held. What is left of it is in {kept}."
        )


@contextmanager
def staged(
    destination: files.Source, *, force: bool, sources: Iterable[Path] = (), job: str | None = None
) -> Iterator[Staging]:
    """A place to build `destination` in. After a failure its finished shards stay for the next run.

    `job` is a digest of all that the result depends on. With it, a second run finds `done` set, and is not refused.
    """
    if not isinstance(destination, str | os.PathLike) or not os.fspath(destination):
        raise Error(f"the destination is {destination!r:.60}; pass the path of a folder")
    try:
        dest = Path(os.path.realpath(files.expand(destination)))
        _check_place(dest, sources)
        staging = Staging(dest, force, job)
        staging._choose_root()
        staging.root.mkdir(parents=True, exist_ok=True)
        with FileLock(staging.root / "lock", timeout=0):
            try:
                staging._open()
                yield staging
            finally:
                staging._close()
    except Timeout:
        raise Error(f"{destination}: another process is writing it; wait for that one, or choose another") from None
    except OSError as error:
        cure = "check the free space and the permissions, then run again: finished shards are kept"
        if error.errno in (errno.ENAMETOOLONG, errno.ENOTDIR, errno.ELOOP):
            cure = "choose another path"
        culprit = f": {error.filename2}" if error.filename2 else ""
        raise Error(f"{destination}: cannot be written ({error.strerror or error}{culprit}); {cure}") from None


@contextmanager
def saving(destination: files.Source) -> Iterator[Path]:
    """An empty folder to save a model in, which then replaces the model of `destination` and leaves its tokenizer."""
    with staged(destination, force=True) as staging:
        staging.keep_only(())
        yield staging.new
        ordinary = stat.S_IMODE(staging.new.stat().st_mode) & 0o666  # safetensors can leave its files private
        for shard in staging.new.glob("*.safetensors"):
            shard.chmod(ordinary)
        staging.publish(keep_tokenizer=True)
    changes = staging.changes
    if changes.removed:
        _log.info("%s: replaced or removed the earlier model's %s", staging.dest, ", ".join(changes.removed))
    renamed = (f"{staging.dest / name} was in the way, and is now {kept}." for name, kept in changes.renamed.items())
    for text in (*renamed, *changes.warnings):
        warnings.warn(text, stacklevel=3)


def _check_place(dest: Path, sources: Iterable[Path]) -> None:
    for source in (path.resolve() for path in sources):
        if dest.is_relative_to(source):
            raise Error(f"{dest}: this is the source or lies inside it; choose a folder outside {source}")
        if source.is_relative_to(dest):
            raise Error(f"{dest}: it holds the source, {source}; choose a folder of its own")
    if dest.exists() and not dest.is_dir():
        raise Error(f"{dest}: this is a file; choose a folder")


def _delete(path: Path) -> None:
    """Delete a part of the work folder, if it is there."""
    if path.is_dir() and not path.is_symlink():
        if not os.access(path, os.W_OK, effective_ids=True):  # version 0.1 copied the user's read-only folders here
            path.chmod(0o700)
        for child in list(path.iterdir()):
            _delete(child)
        path.rmdir()
    else:
        path.unlink(missing_ok=True)
