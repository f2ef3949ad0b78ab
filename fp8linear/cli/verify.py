import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated

import typer

from ..bench.engines import BATCHES
from ..bench.verify.answers import read_prompts
from ..bench.verify.run import Figures, Verification, Verifier
from ..bench.verify.server import private_arguments
from ..checkpoint.folder.files import file_errors
from .output import Json, print_json, printable, size, warn
from .tables import print_table, ratio

ServedModel = Annotated[str, typer.Argument(help="The folder or Hub id that you would give to `vllm serve`.")]
EngineArguments = Annotated[
    list[str] | None, typer.Argument(metavar="[-- VLLM'S ARGUMENTS]", help="Those that you will deploy with.")
]
Logs = Annotated[
    Path | None,
    typer.Option(metavar="FOLDER", help="Keep the engines' logs here. By default they are kept only after a fault."),
]
Timeout = Annotated[int, typer.Option(min=1, help="The seconds that an engine may take to start, or to answer.")]

_STATUS = {"passed": 0, "failed": 1, "not compared": 3}


def verify(
    model: ServedModel,
    arguments: EngineArguments = None,
    prompts: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help='Your own prompts, one a line. In a .jsonl file: "prompt" or "messages".'),
    ] = None,
    original: Annotated[
        str | None, typer.Option(metavar="MODEL", help="The 16-bit source, for stock vLLM to serve in its place.")
    ] = None,
    json: Json = False,
    logs: Logs = None,
    timeout: Timeout = 3600,
) -> None:
    """Serve a model with the flag and in stock vLLM, and compare answers, speed and memory.

    The status is 0 if the answers agree, 1 if they do not or the flag fails, and 3 if they could not be compared.
    """
    request = private_arguments(arguments or []), read_prompts(prompts), original
    folder = log_folder(logs)
    result = Verifier(model, *request, folder, timeout, say).run()
    if logs is None and result.verdict == "passed":
        shutil.rmtree(folder)
    for warning in result.warnings:
        warn(warning)
    print_json(result) if json else _print(result)
    raise typer.Exit(_STATUS[result.verdict])


def log_folder(chosen: Path | None) -> Path:
    if chosen is None:
        return Path(tempfile.mkdtemp(prefix="fp8linear-logs-"))
    with file_errors(chosen):
        chosen.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=chosen).close()
    return chosen


def say(line: str) -> None:
    print(printable(line), file=sys.stderr, flush=True)


def _print(result: Verification) -> None:
    if result.flag:
        print_table(("", "Stock", "Flag", "Flag / stock"), _rows(result, result.flag, result.stock), words=3)
    if result.differences:
        print("Expected is how far stock vLLM moves from its own answers when FP8 rounding is added to its layers.")
    print(printable(f"{result.verdict.upper()}: {result.reason}."))
    if speedups := result.speedups:
        slower = "; ".join(_label(name).lower() for name, speedup in speedups.items() if speedup < 1)
        span = f"{ratio(min(speedups.values()))} to {ratio(max(speedups.values()))}"
        print(f"The flag runs at {span} stock's speed." + f" It is slower in: {slower}." * bool(slower))


def _rows(result: Verification, flag: Figures, stock: Figures | None) -> Iterator[Sequence[str]]:
    def row(label: str, theirs: float | None, ours: float, form: str) -> Sequence[str]:
        shown = [size(int(each)) if form == "bytes" else format(each, form) for each in (theirs or 0, ours)]
        return label, "-" if theirs is None else shown[0], shown[1], ratio(ours / theirs if theirs else None)

    if stock and stock.model != flag.model:
        yield "Model", stock.model, flag.model, ""
    sides = stock.layers if stock else {}, flag.layers
    for kind in sides[1] | sides[0]:
        served = (", ".join(f"{count} {name}" for name, count in side.get(kind, {}).items()) for side in sides)
        yield kind, *(each or "-" for each in served), ""
    for name, each in result.differences.items():
        label, expected, *rest = row(f"{_label(name)}: KL", each.expected_kl, each.kl, ".3g")
        yield label + " (too far)" * (not each.passed), f"{expected} expected", *rest
    for name, each in result.differences.items():
        shares = f"{each.expected_top1_agreement:.1%} expected", f"{each.top1_agreement:.1%}"
        yield f"{_label(name)}: same top-1", *shares, ""
    for name, speed in flag.tokens_a_second.items():
        yield row(f"{_label(name)}: tokens/s", stock.tokens_a_second[name] if stock else None, speed, ",.0f")
    yield row("Weights on a GPU", stock.weight_bytes if stock else None, flag.weight_bytes, "bytes")
    yield row("Start, s", stock.start_seconds if stock else None, flag.start_seconds, ".0f")


def _label(name: str) -> str:
    return f"Decoding {BATCHES[name].requests} at once" if BATCHES[name].new_tokens > 1 else "Prefill"
