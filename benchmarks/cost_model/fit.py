"""Fits a cost model's constants to timings, and writes them into its source."""

import re
from pathlib import Path
from typing import Any

import numpy as np
from scipy.optimize import least_squares

from .regret import split
from .timings import Timed

_FOCUS = 4  # a config's weight is (the fastest time over its own) to this power, since only near-winners matter
_OUTLIER = 0.03  # errors in log time above this count linearly, not squared
_PULL = 0.5  # the residual for changing a constant e-fold, which holds those that the timings leave open
_REGRET = 10  # the weight of a problem's expected regret, beside its configs' errors
_TIE = 0.02  # in that expectation, a config is e times less likely to be chosen for each such step in its log estimate
_MOST_STEPS, _STEP = 100, 1e-6


def fit(rows: list[Timed], start: Any) -> Any:
    """Constants like `start` that best predict each config's time relative to the others on the same problem.

    An error that all of a problem's configs share changes no choice, so it is subtracted. Small errors can still change
    one, so a smooth form of the regret counts too. Held-out shapes are ignored.
    """
    rows, _ = split(rows)

    def residuals(logs: np.ndarray) -> np.ndarray:
        """A column of residuals for each column of log multipliers. The models' arithmetic works on arrays too."""
        values = np.array(start)[:, None] * np.exp(logs)
        constants = type(start)(*(values if logs.shape[1] > 1 else values[:, 0].tolist()))  # floats are faster
        parts = [_PULL * logs]
        for problem, model, times in rows:
            measured = np.array(list(times.values()))[:, None]
            estimates = np.array([model.estimate(config, problem, constants) for config in times])
            estimates = estimates.reshape(len(times), -1)
            errors = np.log(estimates / measured)
            weights = (measured.min() / measured) ** _FOCUS
            parts.append(np.sqrt(weights) * (errors - (weights * errors).sum(0) / weights.sum()))
            odds = (estimates.min(0) / estimates) ** (1 / _TIE)
            parts.append(_REGRET * np.log(measured / measured.min()).T @ odds / odds.sum(0))
        return np.concatenate(parts)

    def jacobian(logs: np.ndarray) -> np.ndarray:
        columns = residuals(logs[:, None] + _STEP * np.eye(len(logs), len(logs) + 1))
        return (columns[:, :-1] - columns[:, -1:]) / _STEP

    result = least_squares(
        lambda logs: residuals(logs[:, None])[:, 0],
        np.zeros(len(start)),
        jacobian,
        loss="soft_l1",
        f_scale=_OUTLIER,
        ftol=1e-5,
        max_nfev=_MOST_STEPS,
    )
    return type(start)(*(float(f"{value:.4g}") for value in np.array(start) * np.exp(result.x)))


def write(constants: Any, source: Path) -> None:
    """Makes these the defaults of the class `Constants` in `source`."""
    text = source.read_text(encoding="utf-8")
    for name, value in constants._asdict().items():
        text, count = re.subn(rf"(?m)^(    {name}: float = )\S+", rf"\g<1>{value:g}", text)
        if count != 1:
            raise ValueError(f"{source} must have one line `{name}: float = ...`, and has {count}")
    source.write_text(text, encoding="utf-8")
