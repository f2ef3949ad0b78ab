"""`fp8linear doctor --full` as Markdown."""

import statistics
from collections.abc import Iterable, Iterator, Sequence

from ..bench.survey import Survey, Timed
from .output import printable


def markdown(survey: Survey) -> str:
    return "\n".join(map(printable, _lines(survey)))


def _lines(survey: Survey) -> Iterator[str]:
    yield from ("## fp8linear doctor --full", "", f"- GPU: {survey.gpu}")
    yield from (f"- {name}: {version or 'none'}" for name, version in survey.versions.items())
    if survey.rates:
        yield f"- Rates: {', '.join(f'{name}={value:.4g}' for name, value in survey.rates.items() if value)}"
    if survey.timings:
        report = survey.timings[0].report
        yield f"- Measured ceilings: {report.peak_gbps:.0f} GB/s, {report.peak_tflops:.0f} TFLOPS in 8 bits"
    yield from _section("Faults", [f"- {_literal(fault)}" for fault in survey.faults] or ["None."])
    yield from _section("Checks", _table(("Weights", "Path", "Outcome", "Detail"), _check_rows(survey)))

    others = list(dict.fromkeys(name for each in survey.timings for name in ("bf16", *each.report.rivals)))
    rows = (row for timed in survey.timings for row in _time_rows(timed, others))
    note = "Geometric means over the shapes. Under each other kernel's name is its time over ours."
    yield from _section("Times", [note, "", *_table(("Weights", "Path", "M", "µs", "Error", *others), rows)])
    refusals: dict[str, str] = {}
    for case in (case for timed in survey.timings for case in timed.report.cases):
        refusals = case.refusals | refusals
    if refusals:
        yield from _section("First refusals", [f"- {name}: {_literal(reason)}" for name, reason in refusals.items()])


def _check_rows(survey: Survey) -> Iterator[Sequence[str]]:
    for check in survey.checks:
        for verdict in check.verdicts:
            yield check.weights, verdict.path, verdict.summary, _literal(verdict.detail)
        if check.path not in [verdict.path for verdict in check.verdicts]:
            yield check.weights, check.path, "not checked", _literal(check.reason)


def _time_rows(timed: Timed, others: Sequence[str]) -> Iterator[Sequence[str]]:
    report = timed.report
    means = [report.mean_speedups(name) for name in others]
    for m in dict.fromkeys(case.m for case in report.cases):
        cases = [case for case in report.cases if case.m == m]
        time, error = statistics.geometric_mean(case.microseconds for case in cases), max(case.error for case in cases)
        ratios = (f"{mean[m]:.2f}×" if m in mean else "" for mean in means)
        yield timed.weights, report.path, str(m), f"{time:.1f}", f"{error:.1%}", *ratios


def _section(title: str, lines: Iterable[str]) -> list[str]:
    return ["", f"### {title}", "", *lines]


def _table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> list[str]:
    cells = (headings, ["---"] * len(headings), *rows)
    return ["| " + " | ".join(cell.replace("|", "\\|") for cell in row) + " |" for row in cells]


def _literal(text: str) -> str:
    """Markdown would hide `<path>` as a tag."""
    return text.replace("<", "\\<")
