"""Verdicts on disk, which all processes that share the kernel cache share too."""

import hashlib
import json
import pathlib
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import astuple
from functools import cache

import torch
from filelock import FileLock

from ...cuda import compiler
from ...cuda.cache import cache_folder, read_entry, write_entry
from ...cuda.device import identify
from ...errors import Error
from .trial import Trial
from .verdict import Verdict

_LOCK_SECONDS = 400  # longer than a child process may take


def recall_or_run(trial: Trial, run: Callable[[Trial], Verdict]) -> Verdict:
    """Of several ranks, one runs the trial while the others wait. A cache that cannot be written is done without."""
    entry = _entry(trial)
    if verdict := _read(entry):
        return verdict
    with ExitStack() as stack:
        with suppress(OSError, NotImplementedError):  # a timeout is an OSError, and some file systems have no locks
            entry.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(entry.with_suffix(".lock"), timeout=_LOCK_SECONDS))
        if verdict := _read(entry):
            return verdict
        verdict = run(trial)
        if verdict.outcome != "unfinished":
            write_entry(entry, json.dumps(astuple(verdict)).encode())
        return verdict


def recall(trial: Trial) -> Verdict | None:
    return _read(_entry(trial))


def recall_all(device: torch.device) -> list[Verdict]:
    """Those that hold for this GPU and this software."""
    return list(filter(None, map(_read, _folder().glob(f"*-{_setup_digest(device)}*.bin"))))


def clear() -> None:
    try:
        for entry in _folder().glob("*.bin"):
            entry.unlink(missing_ok=True)
    except OSError as error:
        raise Error(
            f"the stored verdicts cannot be deleted ({error}); set FP8LINEAR_CACHE_DIR to a new folder"
        ) from error


def _entry(trial: Trial) -> pathlib.Path:
    return _folder() / f"{trial.path.name}-{_setup_digest(trial.device)}{_digest(trial.subject)}.bin"


def _setup_digest(device: torch.device) -> str:
    return _digest((identify(device), compiler.version(), str(torch.__version__), _source_digest()))


def _digest(facts: tuple[object, ...]) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]


def _folder() -> pathlib.Path:
    return cache_folder() / "verdicts"


def _read(entry: pathlib.Path) -> Verdict | None:
    stored = read_entry(entry)
    return Verdict(*json.loads(stored)) if stored else None


@cache
def _source_digest() -> str:
    """Of the kernels, and of the code that plans and launches them."""
    package = pathlib.Path(__file__).resolve().parents[2]
    modules = sorted(file for part in ("quant", "cuda", "kernels", "paths") for file in (package / part).rglob("*.py"))
    texts = [compiler.files_digest().encode(), *(file.read_bytes() for file in modules)]
    return hashlib.sha256(b"".join(texts)).hexdigest()
