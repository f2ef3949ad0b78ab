"""A picture of a report: every case under the card's roofline, and the speed-up by number of tokens."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ..errors import Error
from .cases import Measurements

_OURS, _RIVAL, _BF16 = "#0b6bcb", "#e0782f", "#9aa0a6"
_FORMATS = (".png", ".svg", ".pdf")


def check_can_plot(file: Path) -> None:
    """Fail before the measurement, not after it."""
    if find_spec("matplotlib") is None:
        raise Error("plotting needs matplotlib; run `pip install matplotlib`")
    if file.suffix.lower() not in _FORMATS or not file.parent.is_dir():
        raise Error(f"cannot write a plot to {file}; name a {', '.join(_FORMATS)} file in a folder that exists")


def save_plot(report: Measurements, file: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 4.2), dpi=110, layout="constrained")
    left, right = figure.subplots(1, 2)
    _roofline(left, report)
    _speedups(right, report)
    for axes in (left, right):
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(f"{report.scheme} on {report.device}: whole layers, BF16 in and out, weights from DRAM")
    try:
        figure.savefig(file)
    except OSError as error:
        raise Error(f"cannot write the plot to {file} ({error.strerror}); choose another place") from None


def _roofline(axes: Any, report: Measurements) -> None:
    cases = report.cases
    intensities = [1e3 * case.tflops / case.gbps for case in cases]
    knee = 1e3 * report.peak_tflops / report.peak_gbps
    span = (min(*intensities, knee) / 1.5, knee, max(*intensities, knee) * 1.5)
    label = f"roofline: {report.peak_gbps / 1e3:.1f} TB/s copy, {report.peak_tflops:.0f} TFLOPS cuBLAS"
    axes.plot(span, [min(report.peak_tflops, x * report.peak_gbps / 1e3) for x in span], "k-", lw=1, label=label)
    for name, label, colour, marker in (("bf16", "BF16 cuBLAS", _BF16, "."), ("best", "best rival", _RIVAL, "x")):
        points = [(x, case.tflops / s) for x, case in zip(intensities, cases, strict=True) if (s := case.speedup(name))]
        if points:
            axes.scatter(*zip(*points, strict=True), s=22, c=colour, marker=marker, linewidths=1, label=label)
    axes.scatter(intensities, [case.tflops for case in cases], s=14, c=_OURS, label="fp8linear")
    axes.set(xscale="log", yscale="log", xlabel="operations a byte of the 8-bit layer", ylabel="TFLOPS")
    axes.legend(frameon=False, loc="lower right")


def _speedups(axes: Any, report: Measurements) -> None:
    over, whose = ("best", "the best rival's") if report.mean_speedups("best") else ("bf16", "BF16 cuBLAS's")
    means = dict(sorted(report.mean_speedups(over).items()))
    places = {m: place for place, m in enumerate(means)}
    points = [(places[case.m], ratio) for case in report.cases if (ratio := case.speedup(over))]
    axes.axhline(1, c=_RIVAL if over == "best" else _BF16, lw=1)
    axes.scatter([x for x, _ in points], [y for _, y in points], s=14, c=_OURS, alpha=0.4, label="one shape")
    axes.plot(list(places.values()), list(means.values()), "o-", c=_OURS, label="geometric mean")
    axes.set_xticks(list(places.values()), [f"{m}\n{mean:.2f}×" for m, mean in means.items()], fontsize="x-small")
    axes.set(xlabel="tokens, and the mean", ylabel=f"{whose} time over ours")
    axes.legend(frameon=False)
