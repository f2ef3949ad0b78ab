import re
import sys
from pathlib import Path
from typing import Annotated

import typer

from ..bench.cases import FLASHINFER_TOKENS, Benchmark, Case, Report
from ..bench.plot import check_can_plot, save_plot
from ..bench.shapes import SHAPES, TOKENS, Shape
from ..errors import Error
from ..quant.schemes import SCHEMES
from .bench_quantization import bench_quantization
from .output import Json, print_json, progress_bar


def bench(
    context: typer.Context,
    shape: Annotated[list[str] | None, typer.Option(help="A weight's NxK, such as 4096x12288. May repeat.")] = None,
    model: Annotated[str | None, typer.Option(help="Take the shapes of this model: a folder or Hub id.")] = None,
    tokens: Annotated[str, typer.Option(help="The values of M.")] = ",".join(map(str, TOKENS)),
    scheme: Annotated[str, typer.Option(help=f"One of {', '.join(SCHEMES)}.")] = "fp8-block",
    block: Annotated[str | None, typer.Option(help="The weights that share a scale, such as 1x128.")] = None,
    path: Annotated[str, typer.Option(help="Force a path.")] = "auto",
    rivals: Annotated[bool, typer.Option(help="Time vLLM's FP8 kernels too, if it is installed.")] = True,
    plot: Annotated[Path | None, typer.Option(help="Draw the results against the roofline in this file.")] = None,
    quantization: Annotated[
        bool, typer.Option("--quantization", help="Time MXFP8 quantization beside a plain cast, in place of layers.")
    ] = False,
    json: Json = False,
) -> None:
    """Time whole layers on this GPU, beside BF16 cuBLAS and the rivals that are installed."""
    if quantization:
        _refuse_layer_options(context)
        bench_quantization(json)
        return
    shapes = [Shape(*_pair(text, "--shape")) for text in shape or ()]
    if not re.fullmatch(r"[1-9]\d*(, ?[1-9]\d*)*", tokens):
        raise Error(f"--tokens is {tokens!r}; give positive numbers with commas between, such as 1,16,256")
    counts = [int(count) for count in tokens.split(",")]
    scale_block = _pair(block, "--block") if block else None
    if plot:
        check_can_plot(plot)
    if model:
        from ..integrations.transformers.loading import layer_shapes

        shapes += [Shape(n, k) for n, k in layer_shapes(model)]
    shapes = shapes or list(SHAPES)

    with Benchmark(scheme, scale_block, path, rivals) as benchmark, progress_bar("Timing") as advance:
        report = benchmark.report
        if not json:
            print(_heading(report))
        for done, case in enumerate(benchmark.run(shapes, counts), 1):
            advance(done, len(shapes) * len(counts))
            if not json:
                print(_line(case, report), flush=True)
    if json:
        print_json(report)
    else:
        _print_means(report)
    _print_refusals(report)
    if plot:
        save_plot(report, plot)


def _refuse_layer_options(context: typer.Context) -> None:
    for option in context.command.params:
        source = context.get_parameter_source(option.name or "")
        if source is not None and source.name == "COMMANDLINE" and option.name not in ("quantization", "json"):
            flag = "/".join((*option.opts, *option.secondary_opts))
            raise Error(f"{flag} is for timing layers; drop it, or drop --quantization")


def _pair(text: str, option: str) -> tuple[int, int]:
    found = re.fullmatch(r"([1-9]\d*)[xX×]([1-9]\d*)", text)
    if not found:
        raise Error(f"{option} is {text!r}; give two positive numbers with an x between, such as 128x128")
    return int(found[1]), int(found[2])


def _heading(report: Report) -> str:
    columns = ("us", "TFLOPS", "GB/s", "error", "bf16", *report.rivals)
    return (
        f"{report.scheme} in {report.block[0]}×{report.block[1]} blocks, path {report.path}, on {report.device}\n"
        "Under each other kernel's name is its time over ours.\n"
        f"{'N':>6}{'K':>7}{'M':>7}{''.join(f'{column:>11}' for column in columns)}"
    )


def _ratio(value: float | None) -> str:
    return f"{value:>10.2f}×" if value else f"{'-':>11}"


def _line(case: Case, report: Report) -> str:
    own = f"{case.microseconds:>11.1f}{case.tflops:>11.1f}{case.gbps:>11.0f}{case.error:>11.2%}"
    others = "".join(_ratio(case.speedup(name)) for name in ("bf16", *report.rivals))
    return f"{case.n:>6}{case.k:>7}{case.m:>7}{own}{others}  {case.layer}".rstrip()


def _print_means(report: Report) -> None:
    stock = f"FlashInfer below {FLASHINFER_TOKENS} tokens and DeepGEMM from there, as in stock vLLM on Hopper"
    for over, label in (("bf16", "BF16 cuBLAS"), ("stock", stock), ("best", "the best rival")):
        if means := report.mean_speedups(over):
            print(f"Geometric mean over {label}:", ", ".join(f"{mean:.2f}× at M={m}" for m, mean in means.items()))


def _print_refusals(report: Report) -> None:
    for name in ("bf16", *report.rivals):
        if reasons := [case.refusals[name] for case in report.cases if name in case.refusals]:
            count = f"{len(reasons)} of {len(report.cases)} cases"
            print(f"{name} refused {count}, which the means count without it: {reasons[0]}", file=sys.stderr)
