import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Annotated, Any

import typer

from ..bench.cases import Benchmark, Measurements
from ..bench.experts import ExpertsBenchmark
from ..bench.plot import check_can_plot, save_plot
from ..bench.quantization import SIDES, QuantizationBenchmark
from ..bench.shapes import EXPERTS_SHAPES, EXPERTS_TOKENS, SHAPES, TOKENS, ExpertsShape, Shape, with_drawn_counts
from ..errors import Error
from ..quant.schemes import SCHEMES
from .bench_table import print_experts, print_layers, print_quantization, print_refusals
from .output import Json, parse_block, print_json, progress_bar


def bench(
    context: typer.Context,
    shape: Annotated[
        list[str] | None, typer.Option(help="A weight's NxK, such as 4096x12288; for experts, ExTOP_KxHxI. May repeat.")
    ] = None,
    model: Annotated[str | None, typer.Option(help="Take the shapes of this model: a folder or Hub id.")] = None,
    tokens: Annotated[str | None, typer.Option(help="The values of M, such as 1,16,256.")] = None,
    seed: Annotated[int, typer.Option(help="Without --tokens, draws the values of M that are no powers of two.")] = 0,
    scheme: Annotated[str, typer.Option(help=f"One of {', '.join(SCHEMES)}.")] = "fp8-block",
    block: Annotated[
        str | None, typer.Option(help="The weights that share a scale, such as 1x128, or channel for a row.")
    ] = None,
    path: Annotated[str, typer.Option(help="Force a path.")] = "auto",
    rivals: Annotated[bool, typer.Option(help="Time vLLM's 8-bit kernels too, if it is installed.")] = True,
    rival: Annotated[list[str] | None, typer.Option(help="Time only this rival, such as deepgemm. May repeat.")] = None,
    plot: Annotated[Path | None, typer.Option(help="Draw the results against the roofline in this file.")] = None,
    quantization: Annotated[
        bool, typer.Option("--quantization", help="Time MXFP8 quantization beside a plain cast, in place of layers.")
    ] = False,
    experts: Annotated[bool, typer.Option("--experts", help="Time whole layers of routed experts.")] = False,
    json: Json = False,
) -> None:
    """Time whole layers on this GPU, beside BF16 cuBLAS and the rivals that are installed."""
    if quantization:
        _refuse_layer_options(context)
        squares = QuantizationBenchmark()
        _measure(squares.run(SIDES), len(SIDES), squares.report, print_json if json else print_quantization)
        return
    if tokens is not None and not re.fullmatch(r"[1-9]\d*(, ?[1-9]\d*)*", tokens):
        raise Error(f"--tokens is {tokens!r}; give positive numbers with commas between, such as 1,16,256")
    usual = EXPERTS_TOKENS if experts else TOKENS
    counts = list(map(int, tokens.split(","))) if tokens else with_drawn_counts(usual, seed)
    if rival and not rivals:
        raise Error("--rival names a kernel that --no-rivals leaves out; drop one of the two")
    scale_block = parse_block(block or None)
    if experts:
        if model or plot:
            flag = "--model" if model else "--plot"
            raise Error(f"{flag} is for timing linear layers; drop it, or drop --experts")
        layers = [_experts_shape(text) for text in shape or ()] or EXPERTS_SHAPES
        with ExpertsBenchmark(scheme, scale_block, path, rival or rivals) as of_experts:
            cases, total = of_experts.run(layers, counts), len(layers) * len(counts)
            _measure(cases, total, of_experts.report, _print_with_means if json else print_experts)
        print_refusals(of_experts.report)
        return
    shapes = [_linear_shape(text) for text in shape or ()]
    if plot:
        check_can_plot(plot)
    if model:
        from ..integrations.transformers.loading import layer_shapes

        shapes += [Shape(n, k) for n, k in layer_shapes(model)]
    shapes = shapes or list(SHAPES)

    with Benchmark(scheme, scale_block, path, rival or rivals) as benchmark:
        total = len(shapes) * len(counts)
        _measure(benchmark.run(shapes, counts), total, benchmark.report, _print_with_means if json else print_layers)
    print_refusals(benchmark.report)
    if plot:
        save_plot(benchmark.report, plot)


def _measure(cases: Iterable[object], total: int, report: Any, show: Callable[[Any], None]) -> None:
    """Taking `cases` times them, and fills `report`. What was timed before an error is still shown."""
    try:
        with progress_bar("Timing") as advance:
            for done, _ in enumerate(cases, 1):
                advance(done, total)
    finally:
        show(report)


def _print_with_means(report: Measurements[Any]) -> None:
    print_json(report, means=report.means())


def _refuse_layer_options(context: typer.Context) -> None:
    for option in context.command.params:
        source = context.get_parameter_source(option.name or "")
        if source is not None and source.name == "COMMANDLINE" and option.name not in ("quantization", "json"):
            flag = "/".join((*option.opts, *option.secondary_opts))
            raise Error(f"{flag} is for timing layers; drop it, or drop --quantization")


def _linear_shape(text: str) -> Shape:
    found = re.fullmatch(r"([1-9]\d*)[xX×]([1-9]\d*)", text)
    if not found:
        raise Error(f"--shape is {text!r}; give two positive numbers with an x between, such as 4096x12288")
    return Shape(int(found[1]), int(found[2]))


def _experts_shape(text: str) -> ExpertsShape:
    found = re.fullmatch("[xX×]".join([r"([1-9]\d*)"] * 4), text)
    if not found or int(found[2]) > int(found[1]):
        raise Error(
            f"--shape is {text!r}; give the number of experts, a top-k no larger, the hidden size and the inner size, "
            "such as 128x8x2048x768"
        )
    return ExpertsShape(int(found[1]), int(found[2]), int(found[3]), int(found[4]))
