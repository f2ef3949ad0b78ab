import statistics
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from typing import Annotated

import typer

from ..bench.diagnosis import Device, Diagnosis, Timed, diagnose
from ..errors import Error
from ..paths import self_check
from ..quant.schemes import SCHEMES, get_scheme
from .output import Json, print_json, progress_bar
from .tables import literal, print_table, ratio


def doctor(
    json: Json = False,
    recheck: Annotated[bool, typer.Option("--recheck", help="Run every self-check again.")] = False,
    experts: Annotated[bool, typer.Option("--experts", help="Also check the kernels for routed experts.")] = False,
    full: Annotated[
        bool, typer.Option("--full", help="Check and time every kernel, for a report with no personal details.")
    ] = False,
    scheme: Annotated[list[str] | None, typer.Option(help="Only this scheme. May repeat.")] = None,
    rivals: Annotated[bool, typer.Option(help="With --full, time vLLM's kernels too, if it is installed.")] = True,
) -> None:
    """Check the driver, the engines, the kernel cache, and each scheme's path on each GPU. Status 1 after a fault."""
    schemes = [get_scheme(name) for name in dict.fromkeys(scheme or SCHEMES)]
    if full and not self_check.is_on():
        raise Error("FP8LINEAR_SELF_CHECK=off would skip the checks that --full reports; unset it")
    if recheck:
        self_check.forget()
    with progress_bar("Checking and timing") if full else nullcontext(lambda done, total: None) as advance:
        result = diagnose(schemes, experts, full, rivals, advance)
    print_json(result) if json else _print_markdown(result)
    if result.faults:
        raise Error(result.faults[0])


def _print_markdown(result: Diagnosis) -> None:
    facts = {name: version or "none" for name, version in result.versions.items()}
    cache = "; ".join(filter(None, (result.cache, result.cache_state)))
    serving = "; ".join(filter(None, (result.vllm, result.sglang)))
    print("## fp8linear doctor\n")
    for name, fact in (facts | {"Serving": serving, "Kernel cache": cache}).items():
        if fact:
            print(f"- {name}: {literal(fact)}")
    print("\n### Faults\n", *([f"- {literal(fault)}" for fault in result.faults] or ["None."]), "", sep="\n")
    for device in result.devices:
        print(f"### {device.name}: {device.description}")
        print_table(
            ("Weights", "Path", "Reason"), ((name, each.name, each.reason) for name, each in device.paths.items())
        )
        if device.verdicts:
            print("Self-checks so far:")
            rows = ((each.scheme + each.scope, each.path, each.outcome, each.detail) for each in device.verdicts)
            print_table(("Scheme", "Path", "Outcome", "Detail"), rows)
        if device.rates:
            print(
                "Rates:", ", ".join(f"{name}={value:.4g}" for name, value in device.rates.items() if value), end="\n\n"
            )
        if device.timings:
            _print_times(device)


def _print_times(device: Device) -> None:
    first = device.timings[0].report
    others = list(dict.fromkeys(name for each in device.timings for name in ("bf16", *each.report.rivals)))
    print(f"Measured ceilings: {first.peak_gbps:.0f} GB/s, and {first.peak_tflops:.0f} TFLOPS in 8 bits.")
    print("Times are geometric means over the shapes. Under each other kernel's name is its time over ours.")
    rows = (row for timed in device.timings for row in _time_rows(timed, others))
    print_table(("Weights", "Path", "M", "µs", "Error", *others), rows, words=2)
    refusals: dict[str, str] = {}
    for case in (case for timed in device.timings for case in timed.report.cases):
        refusals = case.refusals | refusals
    if refusals:
        print_table(("Kernel", "Its first refusal"), refusals.items())


def _time_rows(timed: Timed, others: Sequence[str]) -> Iterator[Sequence[object]]:
    report = timed.report
    means = [report.mean_speedups(name) for name in others]
    for m in dict.fromkeys(case.m for case in report.cases):
        cases = [case for case in report.cases if case.m == m]
        time, error = statistics.geometric_mean(case.microseconds for case in cases), max(case.error for case in cases)
        yield timed.weights, report.path, m, f"{time:.1f}", f"{error:.1%}", *(ratio(mean.get(m)) for mean in means)
