"""A file of timings, in JSON Lines: a header, then `[kind, N, K, M, [microseconds of each config]]` for each problem.

The header describes the GPU, and each kind's operands and configs. A config that was not timed has a time of 0.
"""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from .models import MODELS, Model
from .problems import KINDS, Problem

COMMITTED = [Path(__file__).with_name(name) for name in ("h100.jsonl", "h100-mma.jsonl")]
"""Of Hopper's kernels, and of the `mma.sync` kernel."""


class Timed(NamedTuple):
    """One problem, its cost model, and the microseconds of each config that was timed on it."""

    problem: Problem
    model: Model
    times: dict[Any, float]


def write(file: Path, about: dict[str, Any], models: dict[str, Model], rows: list[Timed]) -> None:
    header = about | {"kinds": {kind: model.description for kind, model in models.items()}}
    lines = sorted([*problem, [times.get(config, 0) for config in model.configs]] for problem, model, times in rows)
    file.write_text("".join(json.dumps(line, separators=(",", ":")) + "\n" for line in (header, *lines)))


def read(file: Path | None = None) -> dict[str, list[Timed]]:
    """The timed problems, by the name of their cost model. Without a file, the committed ones."""
    rows: dict[str, list[Timed]] = {}
    for each in [file] if file else COMMITTED:
        for row in _rows(each):
            rows.setdefault(KINDS[row.problem.kind].model, []).append(row)
    return rows


def _rows(file: Path) -> Iterator[Timed]:
    header, *lines = map(json.loads, file.read_text().splitlines())
    models = {kind: MODELS[KINDS[kind].model](description) for kind, description in header["kinds"].items()}
    for kind, n, k, m, values in lines:
        times = {config: time for config, time in zip(models[kind].configs, values, strict=True) if time}
        yield Timed(Problem(kind, n, k, m), models[kind], times)
