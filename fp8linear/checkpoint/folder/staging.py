"""Building a model's folder out of sight, so that a failure loses neither the finished shards nor what DEST held.

The work folder is `DEST/.fp8linear.partial`. While there is no DEST it is `.DEST.partial`, beside it. It holds:

    lock        held by the one process that writes here, and deleted last
    new/        the model being built, which one rename turns into DEST, or publishing.py moves in file by file
    receipts/   one file for each finished shard, written after the shard is on disk
"""

import errno
import logging
import os
import shutil
import stat
import warnings
from collections.abc import Container, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout
from safetensors import SafetensorError

from ...errors import Error
from . import files, journal
from .model_files import RECORD, weights_in
from .publishing import WORK_INSIDE, Changes, Destination
from .shards import read_header, total_size

_LOCK = "lock"

_log = logging.getLogger("fp8linear")


class Staging:
    """Without `force`, DEST must be vacant, or with `over_quantized` hold no weights but quantized ones."""

    def __init__(self, dest: Path, job: str | None, force: bool, over_quantized: bool, locks: ExitStack) -> None:
        self.dest, self._job, self._force, self._over_quantized = dest, job, force, over_quantized
        self._locks, self._held = locks, set[Path]()
        self.changes = Changes()
        self._root = _beside(dest)
        self._claim_root()
        self.done = not force and self._holds_result()
        """Whether DEST already holds the result of this job. If so there is nothing to write or publish."""
        if self.done:
            _empty(self._root, keep=[_LOCK])
        else:
            self._check_dest()
            self.new.mkdir(exist_ok=True)
            self.receipts.mkdir(exist_ok=True)

    @property
    def new(self) -> Path:
        return self._root / "new"

    @property
    def receipts(self) -> Path:
        return self._root / "receipts"

    def keep_only(self, shards: Iterable[str]) -> None:
        """Delete all that an earlier run built, but for these shards and their receipts."""
        kept = set(shards)
        _empty(self.receipts, kept)
        _empty(self.new, kept)

    def check_room(self, needed: int) -> None:
        if needed > (free := shutil.disk_usage(self._root).free):
            raise Error(f"{self.dest}: {needed:,} more bytes are needed and {free:,} are free; make room and run again")

    def publish(self, *, keep_tokenizer: bool = False) -> None:
        """Make `new` the model of DEST, and note in `changes` what became of the files there."""
        built_in = self.new
        self._claim_root()  # DEST may have appeared since
        if built_in != self.new and built_in.exists():
            raise Error(f"{self.dest}: another program made it while this one was working; run again")
        self._add_index()
        if self._job is not None:
            sizes = {path.name: path.stat().st_size for path in sorted(self.new.iterdir()) if path.is_file()}
            (self.new / RECORD).write_bytes(files.json_bytes({"version": 1, "job": self._job, "files": sizes}))
        for path in (*self.new.rglob("*"), self.new):
            files.sync(path)
        if destination := self._check_dest():
            self.changes = destination.receive(keep_tokenizer=keep_tokenizer)
        else:
            self.new.rename(self.dest)
            files.sync(self.dest.parent)
        _empty(self.receipts)

    def _claim_root(self) -> None:
        """Lock the work folder. Once DEST exists that is the one inside, which takes over from any beside it."""
        beside, inside, exists = _beside(self.dest), self.dest / WORK_INSIDE, self.dest.exists()
        if os.path.lexists(beside / "old"):
            raise Error(
                f"{beside / 'old'}: a killed run of fp8linear 0.1 left here what {self.dest} held; "
                "move what you need out of that folder, delete it, and run again"
            )
        if not exists or os.path.lexists(beside):
            self._claim(beside)
        if exists:
            self._claim(inside)
            self._root = inside
        if exists and beside in self._held and not (inside / "new").exists():
            with suppress(OSError):  # DEST may be another volume
                for part in ("new", "receipts"):
                    (beside / part).rename(inside / part)

    def _claim(self, work: Path) -> None:
        if work in self._held:
            return
        for path in (work, *(work / part for part in (_LOCK, "new", "receipts"))):
            if path.is_symlink():
                raise Error(f"{path}: this is a link, where fp8linear keeps its work; delete the link and run again")
        work.mkdir(parents=True, exist_ok=True)
        self._locks.enter_context(FileLock(work / _LOCK, timeout=0))
        self._locks.callback(self._clear, work)
        self._held.add(work)

    def _clear(self, work: Path) -> None:
        """Delete a work folder, unless it holds something for the next run."""
        with suppress(OSError):
            has_shards = any((work / "new" / receipt.name).exists() for receipt in work.glob("receipts/*"))
            if work != self._root or not (has_shards or (work / journal.NAME).exists()):
                _empty(work, keep=[_LOCK])
                (work / _LOCK).unlink()  # from here on the next writer may be in, and then the folder is not empty
                work.rmdir()

    def _check_dest(self) -> Destination | None:
        if self._root.parent != self.dest:
            return None
        destination = Destination(self.dest)
        if self._force or destination.is_vacant():
            return destination
        if not self._over_quantized:
            raise Error(f"{self.dest}: the folder is not empty; choose another, or replace its model with --force")
        if name := destination.unquantized_weights():
            raise Error(
                f"{self.dest / name}: these weights may be the unquantized original; "
                "choose another folder, or replace its model with force=True"
            )
        return destination

    def _holds_result(self) -> bool:
        """Whether this job wrote the record in DEST, and no file that it lists has changed since."""
        with suppress(Error, OSError, KeyError, AttributeError, ValueError):
            record, written = files.read_json(self.dest / RECORD), (self.dest / RECORD).stat().st_ctime_ns
            found = ((size, (self.dest / name).stat()) for name, size in record["files"].items())
            whole = all(status.st_size == size and status.st_ctime_ns <= written for size, status in found)
            return whole and self._job is not None and record["job"] == self._job
        return False

    def _add_index(self) -> None:
        """Without an index, vLLM loads every *.safetensors file of a folder as a part of the model."""
        single, index = self.new / files.SINGLE_SHARD, self.new / files.INDEX
        others = {path.name for path in self.new.glob("*.safetensors")}
        if self.dest.exists():
            others |= {path.name for path in self.dest.glob("*.safetensors")} - weights_in(self.dest).keys()
        if single.exists() and not index.exists() and others != {single.name}:
            tensors = read_header(single)
            metadata = {"total_size": total_size(tensors.values())}
            index.write_bytes(
                files.json_bytes({"metadata": metadata, "weight_map": dict.fromkeys(tensors, single.name)})
            )


@contextmanager
def staged(
    destination: files.Source,
    *,
    force: bool,
    over_quantized: bool = False,
    sources: Iterable[Path] = (),
    job: str | None = None,
) -> Iterator[Staging]:
    """A place to build `destination` in. After a failure its finished shards stay for the next run.

    `sources` are the files and folders that must not change. `job` is a digest of all that the result depends on. With
    it, a second run finds `done` set, and is not refused.
    """
    if not isinstance(destination, str | os.PathLike) or not os.fspath(destination):
        raise Error(f"the destination is {destination!r:.60}; pass the path of a folder")
    try:
        dest = Path(os.path.realpath(files.expand(destination)))
        _check_place(dest, sources)
        with ExitStack() as locks:
            yield Staging(dest, job, force, over_quantized, locks)
    except Timeout:
        raise Error(f"{destination}: another process is writing it; wait for that one, or choose another") from None
    except OSError as error:
        cure = "check the free space and the permissions, then run again: finished shards are kept"
        if error.errno in (errno.ENAMETOOLONG, errno.ENOTDIR, errno.ELOOP):
            cure = "choose another path"
        culprit = f": {error.filename2}" if error.filename2 else ""
        raise Error(f"{destination}: cannot be written ({error.strerror or error}{culprit}); {cure}") from None


@contextmanager
def saving(destination: files.Source, force: bool = False) -> Iterator[Path]:
    """An empty folder to save a model in, which then replaces the model of `destination` and leaves its tokenizer.

    Unquantized weights are replaced only with `force`.
    """
    with staged(destination, force=force, over_quantized=True) as staging:
        staging.keep_only(())
        try:
            yield staging.new
        except SafetensorError as error:  # how that library reports a full disk
            raise OSError(files.first_line(error)) from None
        ordinary = stat.S_IMODE(staging.new.stat().st_mode) & 0o666  # safetensors can leave its files private
        for shard in staging.new.glob("*.safetensors"):
            shard.chmod(ordinary)
        staging.publish(keep_tokenizer=True)
    if staging.changes.removed:
        _log.info("%s: replaced or removed the earlier model's %s", staging.dest, ", ".join(staging.changes.removed))
    for name, kept in staging.changes.renamed.items():
        warnings.warn(f"{staging.dest / name} was in the way, and is now {kept}.", stacklevel=3)


def _beside(dest: Path) -> Path:
    return dest.parent / f".{dest.name}.partial"


def _check_place(dest: Path, sources: Iterable[Path]) -> None:
    for source in (place for path in sources for place in _link_chain(path)):
        if dest.is_relative_to(source):
            raise Error(f"{dest}: this is the source or lies inside it; choose a folder outside {source}")
        for written in (dest, _beside(dest)):
            if source.is_relative_to(written):
                raise Error(f"{written}: it holds the source, {source}; choose a folder of its own")
    if dest.exists() and not dest.is_dir():
        raise Error(f"{dest}: this is a file; choose a folder")


def _link_chain(path: Path) -> list[Path]:
    """Where `path` leads, and every link on the way there. Replacing any of them would change what it reads."""
    chain, waiting = [Path(os.path.realpath(path))], [path.absolute()]
    while waiting:
        step = waiting.pop()
        for part in (step, *step.parents):
            if part.is_symlink() and (link := Path(os.path.realpath(part.parent), part.name)) not in chain:
                chain.append(link)
                waiting.append(link.parent / link.readlink())
    return chain


def _empty(folder: Path, keep: Container[str] = ()) -> None:
    for path in list(folder.iterdir()):
        if path.name in keep:
            continue
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink()
