"""What `fp8linear bench` prints as it times linear layers or experts."""

import sys
from collections.abc import Iterable, Mapping
from typing import Any

from ..bench.cases import BY_ROW, Case, Report
from ..bench.experts import ExpertsCase
from ..bench.shapes import FLASHINFER_TOKENS
from ..quant.schemes import CHANNEL
from .output import print_json, progress_bar

_WIDTH = 11
_STOCK = f"FlashInfer below {FLASHINFER_TOKENS} tokens and DeepGEMM from there, as in stock vLLM on Hopper"
_EXPERTS_MEANS = {
    "bf16": "BF16 on PyTorch's grouped GEMM",
    "triton": "Triton, as in stock vLLM on Hopper",
    "best": "the best rival",
}


def print_results(report: Report[Any], cases: Iterable[Any], total: int, experts: bool, json: bool) -> None:
    """Taking `cases` times them, and fills `report`."""
    with progress_bar("Timing") as advance:
        if not json:
            print(_heading(report, experts))
        for done, case in enumerate(cases, 1):
            advance(done, total)
            if not json:
                own = _experts_cells(case) if experts else _linear_cells(case)
                others = "".join(_ratio(case.speedup(name)).rjust(_width_of(name)) for name in ("bf16", *report.rivals))
                print(f"{own}{others}  {case.layer}".rstrip(), flush=True)
    if json:
        print_json(report)
    else:
        _print_means(report, _EXPERTS_MEANS if experts else _linear_means(report))
    _print_refusals(report)


def _heading(report: Report[Any], experts: bool) -> str:
    sizes = f"{'E':>6}{'top-k':>7}{'H':>7}{'I':>7}" if experts else f"{'N':>6}{'K':>7}"
    columns = ("us", *(("floor us",) if experts else ("TFLOPS", "GB/s")), "error", "bf16", *report.rivals)
    scales = "with a scale for each row" if report.block == CHANNEL else "in {}×{} blocks".format(*report.block)
    return (
        f"{report.scheme} {scales}, path {report.path}, on {report.device}\n"
        "Under each other kernel's name is its time over ours.\n"
        f"{sizes}{'M':>7}{''.join(column.rjust(_width_of(column)) for column in columns)}"
    )


def _width_of(column: str) -> int:
    return max(_WIDTH, len(column) + 1)


def _ratio(value: float | None) -> str:
    return f"{value:.2f}×" if value else "-"


def _linear_cells(case: Case) -> str:
    own = f"{case.microseconds:>11.1f}{case.tflops:>11.1f}{case.gbps:>11.0f}{case.error:>11.2%}"
    return f"{case.n:>6}{case.k:>7}{case.m:>7}{own}"


def _experts_cells(case: ExpertsCase) -> str:
    own = f"{case.microseconds:>11.1f}{case.floor:>11.1f}{case.error:>11.2%}"
    return f"{case.experts:>6}{case.top_k:>7}{case.hidden:>7}{case.inner:>7}{case.m:>7}{own}"


def _linear_means(report: Report[Any]) -> dict[str, str]:
    if report.block != CHANNEL:
        rivals = {"stock": _STOCK, "best": "the best rival"}
    elif stock := BY_ROW.get(report.scheme):
        rivals = {stock: f"{stock}, as in stock vLLM"}
    else:
        rivals = {"blockwise": "the best blockwise-FP8 rival", **{name: name for name in BY_ROW.values()}}
    return {"bf16": "BF16 cuBLAS", **rivals}


def _print_means(report: Report[Any], labels: Mapping[str, str]) -> None:
    for over, label in labels.items():
        if means := report.mean_speedups(over):
            print(f"Geometric mean over {label}:", ", ".join(f"{mean:.2f}× at M={m}" for m, mean in means.items()))


def _print_refusals(report: Report[Any]) -> None:
    for name in ("bf16", *report.rivals):
        if reasons := [case.refusals[name] for case in report.cases if name in case.refusals]:
            count = f"{len(reasons)} of {len(report.cases)} cases"
            print(f"{name} refused {count}, which the means count without it: {reasons[0]}", file=sys.stderr)
