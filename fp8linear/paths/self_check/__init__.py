"""Before a path serves on a GPU, it proves itself there."""

import logging
import os
from collections.abc import Callable, Iterable
from dataclasses import replace

import torch

from ...cuda.targets import Version
from ...errors import Error
from ...quant.experts import expert_blocks
from ...quant.schemes import BLOCK_K, Block, Scheme
from ..base import Path
from . import child, experts_trial, store, trial
from .experts_trial import ExpertsTrial
from .race import Race
from .trial import Check, ConfigsTrial, Trial
from .verdict import Verdict

__all__ = [
    "TIMED",
    "Verdict",
    "checked_blocks",
    "forget",
    "mode",
    "verdict_of_race",
    "verdict_on",
    "verdict_on_configs",
    "verdict_on_experts",
    "verdicts_on_configs_so_far",
    "verdicts_on_experts_so_far",
]

TIMED = {(9, 0)}
"""The compute capabilities that the kernels were tested and tuned on. On any other, they race BF16."""

_MODES = ("full", "untimed", "off")

_log = logging.getLogger("fp8linear")
_verdicts: dict[tuple[object, ...], Verdict] = {}


def mode() -> str:
    chosen = os.environ.get("FP8LINEAR_SELF_CHECK") or "full"
    if chosen not in _MODES:
        raise Error(f"FP8LINEAR_SELF_CHECK is {chosen!r}; unset it, or choose one of {', '.join(_MODES)}")
    return chosen


def checked_blocks(scheme: Scheme) -> tuple[Block, ...]:
    """The blocks that have kernels of their own. A shard that cuts through the scheme's blocks leaves shorter ones."""
    return (*scheme.blocks, *((rows, BLOCK_K) for rows in (64, 32, 16) if rows < scheme.block[0]))


def verdict_on(path: Path, scheme: Scheme, device: torch.device, rival: Callable[[], Path | None]) -> Verdict | None:
    """None if checks are switched off. `rival` gives the path that an untried one must keep up with."""
    if mode() == "off":
        return None
    scheme = path.held_scheme(scheme)
    key: tuple[object, ...] = path.name, scheme.name, device, mode()
    if key not in _verdicts:
        other = rival() if path.untried and mode() == "full" else None
        _verdicts[key] = store.recall_or_run(Trial(path, scheme, device, other, trial.SHAPES, trial.RACE), _run)
    return _verdicts[key]


def verdict_on_configs(
    path: Path, scheme: Scheme, block: Block, device: torch.device, capability: Version, every: bool = False
) -> Verdict | None:
    """Of the dense kernels for weights that are held in `scheme` and `block`. None if checks are switched off.

    The tests run every config on the `TIMED` chips, so there a sample will do, until someone has asked for `every` one.
    """
    if mode() == "off":
        return None
    whole, *sample = _configs_trials(path, scheme, block, device, capability)
    if every or not sample:
        return _remembered(whole, _run)
    return next(iter(_so_far([whole])), None) or _remembered(sample[0], _run)


def verdict_on_experts(path: Path, scheme: Scheme, block: Block, device: torch.device) -> Verdict | None:
    """Of the grouped kernels for weights with scales in `block`. None if checks are switched off."""
    return None if mode() == "off" else _remembered(_experts_trial(path, scheme, block, device), _run)


def verdict_of_race(race: Race) -> Verdict | None:
    """During a graph capture nothing can be timed, so there is only the stored verdict, if any."""
    return store.recall(race) if _is_capturing(race.device) else _remembered(race, lambda check: check.run())


def verdicts_on_configs_so_far(path: Path, scheme: Scheme, device: torch.device, capability: Version) -> list[Verdict]:
    kinds = (path.held(scheme, block) for block in checked_blocks(scheme))
    return _so_far(each for kind in kinds for each in _configs_trials(path, *kind, device, capability))


def verdicts_on_experts_so_far(path: Path, scheme: Scheme, device: torch.device) -> list[Verdict]:
    return _so_far(_experts_trial(path, scheme, block, device) for block in expert_blocks(scheme))


def forget() -> None:
    """Have every path checked again."""
    _verdicts.clear()
    try:
        store.clear()
    except OSError as error:
        raise Error(
            f"the stored verdicts cannot be deleted ({error}); set FP8LINEAR_CACHE_DIR to a new folder"
        ) from error


def _so_far(trials: Iterable[Check]) -> list[Verdict]:
    """Runs nothing."""
    found = (_verdicts.get((each.subject, each.device)) or store.recall(each) for each in dict.fromkeys(trials))
    return list(filter(None, found))


def _configs_trials(
    path: Path, scheme: Scheme, block: Block, device: torch.device, capability: Version
) -> list[ConfigsTrial]:
    """That of every config, and then the sample if one will do."""
    whole = ConfigsTrial(path, scheme, device, block, trial.CONFIG_SHAPES, None)
    if tuple(capability) in TIMED:
        return [whole, replace(whole, shapes=trial.SAMPLE_SHAPES, every=False)]
    return [replace(whole, race=trial.RACE) if mode() == "full" else whole]


def _experts_trial(path: Path, scheme: Scheme, block: Block, device: torch.device) -> ExpertsTrial:
    held = path.held_scheme(scheme)
    block = block if held == scheme else (1, BLOCK_K)  # as re-encoding leaves it
    return ExpertsTrial(path, held, device, block, experts_trial.SHAPE, experts_trial.TOKENS)


def _remembered(check: Check, run: Callable[[Check], Verdict]) -> Verdict:
    if (key := (check.subject, check.device)) not in _verdicts:
        _verdicts[key] = store.recall_or_run(check, run)
    return _verdicts[key]


def _is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def _run(trial: Check) -> Verdict:
    what = f"{trial.scheme.name} experts" if trial.for_experts else trial.scheme.name
    _log.info("fp8linear: checking %s on the path %s, once for this GPU", what, trial.path.name)
    if not (trial.path.untried or _is_capturing(trial.device)):
        try:
            return trial.run()
        except torch.OutOfMemoryError:
            raise
        except (Error, RuntimeError) as error:
            # An earlier kernel may be to blame, and a verdict is kept. Only a fresh context can tell.
            _log.debug("the self-check of %s failed in this process: %s", trial.path.name, error)
    return child.run(trial)
