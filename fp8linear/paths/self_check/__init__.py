"""Before a path serves on a GPU, it solves problems there whose answers are known. Nothing is timed."""

import logging
import os
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from ...errors import Error, SlowPathWarning
from ...quant.schemes import BLOCK_K, Block, Scheme
from ..base import Path
from . import child, store
from .problems import Problem
from .trial import Trial
from .verdict import Verdict

__all__ = ["Verdict", "check", "checked_blocks", "forget", "is_on", "passes", "stored"]

_log = logging.getLogger("fp8linear")
_verdicts: dict[Trial, Verdict] = {}

stored = store.recall_all


def is_on() -> bool:
    chosen = os.environ.get("FP8LINEAR_SELF_CHECK") or "full"
    if chosen not in ("full", "untimed", "off"):
        raise Error(f"FP8LINEAR_SELF_CHECK is {chosen!r}; unset it, or choose full or off")
    return chosen != "off"


def checked_blocks(scheme: Scheme) -> tuple[Block, ...]:
    """The blocks that have kernels of their own. A shard that cuts through the scheme's blocks leaves shorter ones."""
    return (*scheme.blocks, *((rows, BLOCK_K) for rows in (64, 32, 16) if rows < scheme.block[0]))


def check(
    path: Path, scheme: Scheme, device: torch.device, block: Block | None, experts: bool, every_config: bool
) -> Verdict:
    """Whether `path` is right for `scheme`; and given a `block`, for dense layers or `experts` with such scales.

    Experts too must pass the dense problems first, which test the shared main loops more sharply.
    """
    verdict = _verdict_of(Trial(path, path.held_scheme(scheme), device, every_config=path.untried))
    if block is None or not verdict.passed:
        return verdict
    scheme, block = path.held(scheme, block)
    whole = Trial(path, scheme, device, block, experts)
    if experts or every_config:
        return _verdict_of(whole)
    sample = replace(whole, every_config=False)
    if whole not in _verdicts and sample not in _verdicts and (recalled := store.recall(whole)):
        _verdicts[whole] = recalled  # `matmul` asks on every call, so the store is read only once
    return _verdicts.get(whole) or _verdict_of(sample)


def passes(pose: Callable[[], Problem], kernels: Any) -> bool:
    """For kernels that an engine can do without: whether they solve a problem. If not, a warning says so."""
    if not is_on():
        return True
    problem = pose()
    if (mistake := problem.failure_of(kernels)) is None:
        return True
    message = f"{problem.name} stays with the engine: our kernels failed their self-check ({mistake}); report this"
    warnings.warn(message, SlowPathWarning, stacklevel=1)
    return False


def forget() -> None:
    """Have every path checked again."""
    _verdicts.clear()
    store.clear()


def _verdict_of(trial: Trial) -> Verdict:
    if trial not in _verdicts:
        _verdicts[trial] = store.recall_or_run(trial, _run)
    return _verdicts[trial]


def _run(trial: Trial) -> Verdict:
    what = f"{trial.scheme.name} experts" if trial.experts else trial.scheme.name
    _log.info("fp8linear: checking %s on the path %s, once for this GPU", what, trial.path.name)
    is_capturing = trial.device.type == "cuda" and torch.cuda.is_current_stream_capturing()
    if not (trial.path.untried or is_capturing):
        try:
            return trial.run()
        except torch.OutOfMemoryError:
            raise
        except (Error, RuntimeError) as error:
            # An earlier kernel may be to blame, and a verdict is kept. Only a fresh context can tell.
            _log.debug("the self-check of %s failed in this process: %s", trial.path.name, error)
    return child.run(trial)
