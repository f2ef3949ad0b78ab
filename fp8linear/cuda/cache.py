"""The cache on disk of compiled kernels and self-check verdicts, which any number of processes share.

It needs no lock. An entry appears by one rename and carries its own digest, so a reader gets all of it or a miss, even
while another process evicts it. Its modification time is its last use, because many mounts do not record access times.
"""

import hashlib
import logging
import os
import re
import tempfile
import time
import uuid
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ..errors import Error

DEFAULT_LIMIT_MB = 512

_log = logging.getLogger("fp8linear")
_DIGEST_BYTES = 32
_ABANDONED_SECONDS = 3600  # a live writer holds its draft for milliseconds; the rest allows for other hosts' clocks

# The folder is the user's choice and may hold their files too, so only names of these exact forms are ever deleted.
_ENTRY = re.compile(r".+-[0-9a-f]{32}\.bin")
_DRAFT = re.compile(r".+-[0-9a-f]{32}\.[0-9a-f]{32}\.part")


def cache_folder() -> Path:
    chosen = os.environ.get("FP8LINEAR_CACHE_DIR")
    try:
        return Path(chosen or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "fp8linear")).expanduser()
    except RuntimeError:
        if chosen:
            raise Error(f"FP8LINEAR_CACHE_DIR is {chosen!r}, but that user has no home; give the full path") from None
        return Path(os.devnull)  # an account with no home, as in some containers, does without a cache


def read_entry(entry: Path) -> bytes | None:
    """What `write_entry` stored, if it is there and whole."""
    if (content := _content(entry)) is not None:
        with suppress(OSError):  # a read-only cache still serves
            os.utime(entry)
    return content


def write_entry(entry: Path, content: bytes) -> None:
    """Store `content`, and bring the entry's folder back under the limit. A cache that cannot be written is skipped."""
    limit = _limit_bytes()
    draft = entry.with_suffix(f".{uuid.uuid4().hex}.part")
    try:
        entry.parent.mkdir(parents=True, exist_ok=True)
        draft.write_bytes(hashlib.sha256(content).digest() + content)
        draft.replace(entry)
    except OSError as error:
        _log.debug("not caching %s: %s", entry, error)
        with suppress(OSError):
            draft.unlink()
    with suppress(OSError):
        _evict(entry.parent, limit)


class Survey(NamedTuple):
    folder: Path
    kernels: set[str]  # the names of the whole entries
    bytes: int
    unusable: int  # entries that are damaged, or that this user may not read
    is_writable: bool


def survey() -> Survey:
    """What the cache holds. Looking is no use of an entry, so it keeps none from eviction."""
    _limit_bytes()  # which refuses a bad setting
    folder, entries, is_writable = cache_folder(), {}, False
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
        is_writable = True
    with suppress(OSError):
        entries = {path.name: len(_content(path) or b"") for path in folder.iterdir() if _ENTRY.fullmatch(path.name)}
    kernels = {name for name, size in entries.items() if size}
    return Survey(folder, kernels, sum(entries.values()), len(entries) - len(kernels), is_writable)


def _content(entry: Path) -> bytes | None:
    try:
        stored = entry.read_bytes()
    except OSError:
        return None
    digest, content = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
    return content if hashlib.sha256(content).digest() == digest else None


def _limit_bytes() -> int:
    text = os.environ.get("FP8LINEAR_CACHE_MB", "").strip() or str(DEFAULT_LIMIT_MB)
    if not text.isdecimal():
        raise Error(f"FP8LINEAR_CACHE_MB is {text!r}; give a whole number of megabytes, such as {DEFAULT_LIMIT_MB}")
    return int(text) * 1_000_000


def _evict(folder: Path, limit: int) -> None:
    """Delete the drafts of killed writers, and the least recently used entries beyond `limit` bytes."""
    entries = []
    for path in folder.iterdir():
        with suppress(OSError):  # another process was faster, or the file is another user's
            status = path.stat()
            if _ENTRY.fullmatch(path.name):
                entries.append((status.st_mtime_ns, status.st_size, path))
            elif _DRAFT.fullmatch(path.name) and time.time() - status.st_mtime > _ABANDONED_SECONDS:
                path.unlink()
    total = 0
    for _, size, path in sorted(entries, reverse=True):
        total += size
        if total > limit:
            with suppress(OSError):
                path.unlink()
