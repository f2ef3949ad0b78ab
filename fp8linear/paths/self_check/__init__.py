"""Before a path serves on a GPU, it proves itself there."""

import logging
import os
from collections.abc import Callable

import torch

from ...errors import Error
from ...quant.schemes import Scheme
from ..base import Path
from . import child, store, trial
from .trial import Trial
from .verdict import Verdict

__all__ = ["Verdict", "forget", "verdict_on"]

_MODES = ("full", "untimed", "off")

_log = logging.getLogger("fp8linear")
_verdicts: dict[tuple[str, str, torch.device, str], Verdict] = {}


def verdict_on(path: Path, scheme: Scheme, device: torch.device, rival: Callable[[], Path | None]) -> Verdict | None:
    """None if checks are switched off. `rival` gives the path that an untried one must keep up with."""
    mode = os.environ.get("FP8LINEAR_SELF_CHECK") or "full"
    if mode not in _MODES:
        raise Error(f"FP8LINEAR_SELF_CHECK is {mode!r}; unset it, or choose one of {', '.join(_MODES)}")
    if mode == "off":
        return None
    scheme = path.held_scheme(scheme)
    key = path.name, scheme.name, device, mode
    if key not in _verdicts:
        other = rival() if path.untried and mode == "full" else None
        _verdicts[key] = store.recall_or_run(Trial(path, scheme, device, other, trial.SHAPES, trial.RACE), _run)
    return _verdicts[key]


def forget() -> None:
    """Have every path checked again."""
    _verdicts.clear()
    try:
        store.clear()
    except OSError as error:
        raise Error(
            f"the stored verdicts cannot be deleted ({error}); set FP8LINEAR_CACHE_DIR to a new folder"
        ) from error


def _run(trial: Trial) -> Verdict:
    _log.info("fp8linear: checking %s on the path %s, once for this GPU", trial.scheme.name, trial.path.name)
    capturing = trial.device.type == "cuda" and torch.cuda.is_current_stream_capturing()
    if not (trial.path.untried or capturing):
        try:
            return trial.run()
        except torch.OutOfMemoryError:
            raise
        except (Error, RuntimeError) as error:
            # An earlier kernel may be to blame, and a verdict is kept. Only a fresh context can tell.
            _log.debug("the self-check of %s failed in this process: %s", trial.path.name, error)
    return child.run(trial)
