"""Regret: the time of the config that a cost model chooses, over that of the fastest one that was timed."""

from collections.abc import Iterable
from statistics import geometric_mean
from typing import Any

from .problems import HELD_OUT
from .timings import Timed

BANDS = {"1-16": range(1, 17), "17-64": range(17, 65), "65-512": range(65, 513), "513+": range(513, 2**31)}
"""Of tokens."""


def split(rows: Iterable[Timed]) -> tuple[list[Timed], list[Timed]]:
    """The problems to fit, and those held out.

    Hopper emulates Ada's FP8 instruction. Such timings would mislead the model about a real Ada, so neither has them.
    """
    native = [row for row in rows if not _is_emulated(row)]
    held_out = [row for row in native if (row.problem.n, row.problem.k) in HELD_OUT]
    return [row for row in native if (row.problem.n, row.problem.k) not in HELD_OUT], held_out


def _is_emulated(row: Timed) -> bool:
    return row.problem.kind == "ada fp8" and row.model.description["chip"]["target"] == "sm_90"


def regret(row: Timed, constants: Any) -> float:
    """A choice that was not timed counts as the slowest one that was."""
    chosen = row.times.get(row.model.choice(row.problem, constants), max(row.times.values()))
    return chosen / min(row.times.values())


def by_band(rows: Iterable[Timed], constants: Any) -> dict[str, float]:
    """The geometric mean of the regret in each band of tokens that has timings."""
    regrets = [(row.problem.m, regret(row, constants)) for row in rows]
    bands = {name: [value for m, value in regrets if m in tokens] for name, tokens in BANDS.items()}
    return {name: geometric_mean(values) for name, values in bands.items() if values}


def table(rows: list[Timed], candidates: dict[str, Any]) -> str:
    """Markdown, with a line for each set of constants on the fitted shapes, the held-out ones, and each kind."""
    subsets = dict(zip(("Fitted shapes", "Held-out shapes"), split(rows), strict=True))
    for row in rows:
        subsets.setdefault(row.problem.kind, []).append(row)
    lines = [["Problems", "Count", "Constants", *BANDS, "Worst"], ["---"] * (len(BANDS) + 4)]
    for title, subset in subsets.items():
        for name, constants in candidates.items() if subset else ():
            means, worst = by_band(subset, constants), max(regret(row, constants) for row in subset)
            cells = [f"{means[band]:.3f}" if band in means else "" for band in BANDS]
            lines.append([title, str(len(subset)), name, *cells, f"{worst:.2f}"])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
