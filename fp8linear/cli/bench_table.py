"""What `fp8linear bench` prints."""

import sys
from collections.abc import Iterable
from typing import Any

from ..bench.cases import BY_ROW, Case, Measurements
from ..bench.experts import ExpertsCase
from ..bench.quantization import CONTENDERS, QuantizationMeasurements
from ..bench.shapes import FLASHINFER_TOKENS
from ..quant.schemes import CHANNEL
from .tables import print_table, ratio

_STOCK = f"FlashInfer below {FLASHINFER_TOKENS} tokens and DeepGEMM from there, as in stock vLLM on Hopper"


def print_layers(report: Measurements[Case]) -> None:
    rows = (
        (case.n, case.k, case.m, f"{case.microseconds:.1f}", f"{case.tflops:.1f}", f"{case.gbps:.0f}")
        for case in report.cases
    )
    _print_cases(report, ("N", "K", "M", "µs", "TFLOPS", "GB/s"), rows)
    _print_means(report, {"bf16": "BF16 cuBLAS", **_rivals_of_layers(report)})


def print_experts(report: Measurements[ExpertsCase]) -> None:
    rows = (
        (case.experts, case.top_k, case.hidden, case.inner, case.m, f"{case.microseconds:.1f}", f"{case.floor:.1f}")
        for case in report.cases
    )
    _print_cases(report, ("E", "top-k", "H", "I", "M", "µs", "Floor, µs"), rows)
    labels = {"bf16": "BF16 on PyTorch's grouped GEMM", "triton": "Triton, as in stock vLLM on Hopper"}
    _print_means(report, labels | {"best": "the best rival"})


def print_quantization(report: QuantizationMeasurements) -> None:
    print(f"Microseconds to quantize a BF16 square to MXFP8, on {report.device}")
    print("In brackets is the time over that of a plain cast to FP8.")
    rows = (
        (square.side, *(f"{time:.1f} ({ratio(square.over_cast(name))})" for name, time in square.microseconds.items()))
        for square in report.squares
    )
    print_table(("Side", *CONTENDERS), rows, words=0)


def print_refusals(report: Measurements[Any]) -> None:
    for name in ("bf16", *report.rivals):
        if reasons := [case.refusals[name] for case in report.cases if name in case.refusals]:
            count = f"{len(reasons)} of {len(report.cases)} cases"
            print(f"{name} refused {count}, which the means count without it: {reasons[0]}", file=sys.stderr)


def _print_cases(report: Measurements[Any], headings: Iterable[str], own_cells: Iterable[Iterable[object]]) -> None:
    scales = "with a scale for each row" if report.block == CHANNEL else "in {}×{} blocks".format(*report.block)
    print(f"{report.scheme} {scales}, path {report.path}, on {report.device}")
    print("Under each other kernel's name is its time over ours.")
    others = "bf16", *report.rivals
    rows = (
        (case.layer, *own, f"{case.error:.2%}", *(ratio(case.speedup(name)) for name in others))
        for case, own in zip(report.cases, own_cells, strict=True)
    )
    print_table(("Layer", *headings, "Error", *others), rows, words=1)


def _rivals_of_layers(report: Measurements[Case]) -> dict[str, str]:
    """Those whose means are printed, the one that stock vLLM would run first."""
    if report.scheme == "mxfp8" or report.path == "weight-only":
        return {"humming": "Humming, as stock vLLM runs 16-bit inputs on Hopper", "best": "the best rival"}
    if report.block != CHANNEL:
        return {"stock": _STOCK, "best": "the best rival"}
    if stock := BY_ROW.get(report.scheme):
        return {stock: f"{stock}, as in stock vLLM"}
    return {"blockwise": "the best blockwise-FP8 rival", **{name: name for name in BY_ROW.values()}}


def _print_means(report: Measurements[Any], labels: dict[str, str]) -> None:
    for over, label in labels.items():
        if means := report.mean_speedups(over):
            print(f"Geometric mean over {label}:", ", ".join(f"{ratio(mean)} at M={m}" for m, mean in means.items()))
