import json as json_format
import shlex
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ..api import quantize_model
from ..checkpoint.folder.sources import locate
from ..checkpoint.read.reader import open_checkpoint
from ..errors import Error
from ..nn.state import is_quantized
from ..policy import Policy
from ..quant.blocks import weight_block
from ..quant.schemes import CHANNEL, INT8_ROTATED, SCHEMES, Block, block_name, get_scheme
from .output import (
    BlockText,
    Device,
    Json,
    Revision,
    Subfolder,
    parse_block,
    print_rows,
    progress_bar,
    scheme_label,
    size,
)

if TYPE_CHECKING:
    from ..integrations.transformers.comparison import Window

_LAYERS_SHOWN = 10
_RECOMMENDED = INT8_ROTATED.name, CHANNEL
_MEASURES = {"kl": ("KL", ".5f"), "top1_agreement": ("Top-1", ".2%"), "output_error": ("Output error", ".2%")}

Results = dict[str, Any]


def compare(
    original: Annotated[str, typer.Argument(help="The original model's folder or Hub id.")],
    quantized: Annotated[
        str | None,
        typer.Argument(help="A quantized model's folder or Hub id. Without it, schemes are tried in memory."),
    ] = None,
    scheme: Annotated[
        list[str] | None,
        typer.Option(
            help=f"A scheme to try; may be repeated. By default {', '.join(SCHEMES)}, and int8-rotated per channel."
        ),
    ] = None,
    block: BlockText = None,
    layers: Annotated[bool, typer.Option("--layers", help="Rank the layers by the error that each adds.")] = False,
    ignore: Annotated[list[str] | None, typer.Option(metavar="PATTERN", help="Layers to leave unquantized.")] = None,
    include: Annotated[
        list[str] | None, typer.Option(metavar="PATTERN", help="Layers to quantize that are left by default.")
    ] = None,
    text: Annotated[Path | None, typer.Option(metavar="FILE", help="A text to use in place of the built-in.")] = None,
    json: Json = False,
    device: Device = "auto",
    revision: Revision = None,
    subfolder: Subfolder = None,
    quantized_revision: Annotated[str | None, typer.Option(help="As --revision, for the quantized model.")] = None,
    quantized_subfolder: Annotated[str | None, typer.Option(help="As --subfolder, for the quantized model.")] = None,
) -> None:
    """Measure how far quantizing moves a model's outputs, for a stored model or for schemes tried in memory."""
    from ..integrations.transformers.comparison import load_for_comparison, read_text, stored_size, text_windows
    from ..integrations.transformers.loading import stored_dtype
    from ..integrations.transformers.text import load_tokenizer, quiet

    quiet()
    if quantized is not None and (scheme or block or ignore or include):
        options = "--block, --scheme, --ignore and --include"
        raise Error(f"{options} quantize in memory; leave out either them or the second model")
    if quantized is None and (quantized_revision or quantized_subfolder):
        raise Error("--quantized-revision and --quantized-subfolder need a second model; name one, or leave them out")
    wanted = parse_block(block)
    possible = [name for name, each in SCHEMES.items() if wanted in each.blocks]
    schemes = [(name, weight_block(get_scheme(name), wanted)) for name in dict.fromkeys(scheme or possible or SCHEMES)]
    schemes += [] if scheme or block else [_RECOMMENDED]
    policy, content = Policy(ignore, include), read_text(text)
    folders = [locate(original, extras=False, revision=revision, subfolder=subfolder)]
    if quantized is not None:
        folders.append(locate(quantized, extras=False, revision=quantized_revision, subfolder=quantized_subfolder))
    models = [load_for_comparison(folder, device) for folder in folders]
    if quantized is None and is_quantized(models[0]):
        raise Error(f"{original}: already quantized; pass the original model first, and this one after it")
    dtype = stored_dtype(open_checkpoint(folders[0]))
    trial = _Trial(models[0], text_windows(models, load_tokenizer(folders[0]), content), policy, dtype)

    if quantized is not None:
        report = trial.measure(models[1], "Comparing") | (trial.rank(models[1]) if layers else {})
    else:
        report = {
            "original_bytes": stored_size(models[0], dtype),
            "schemes": [trial.scheme(name, own, layers) for name, own in schemes],
        }
        given: dict[str, Iterable[str | None]] = {
            "--ignore": policy.ignore,
            "--include": policy.include,
            "--revision": [revision],
            "--subfolder": [subfolder],
        }
        shared = [word for option, values in given.items() for each in filter(None, values) for word in (option, each)]
        for entry in report["schemes"]:
            entry["command"] = _command(entry, original, shared)
        report["best"] = _label(min(report["schemes"], key=lambda entry: entry.get("kl", entry.get("output_error"))))
    if json:
        print(json_format.dumps(report, indent=2))
    elif quantized is not None:
        _print_pair(report, text)
    else:
        _print_schemes(report, text)


class _Trial:
    def __init__(self, original: Any, windows: Sequence["Window"], policy: Policy, dtype: Any) -> None:
        self.original, self.windows, self.policy, self.dtype = original, windows, policy, dtype

    def scheme(self, scheme: str, block: Block, layers: bool, more_ignored: Sequence[str] = ()) -> Results:
        """Only one quantized model exists at a time, beside the original."""
        from ..integrations.transformers.comparison import stored_size, twin

        ignore = [*self.policy.ignore, *more_ignored]
        model = quantize_model(twin(self.original), scheme, block=block, ignore=ignore, include=self.policy.include)
        report: Results = {"scheme": scheme, "block": block_name(block), "bytes": stored_size(model, self.dtype)}
        report |= self.measure(model, _label(report) + " with --ignore" * bool(more_ignored))
        if layers:
            report |= self.rank(model)
            del model
            if report["ignore"]:
                report["with_ignore"] = self.scheme(scheme, block, False, report["ignore"])
        return report

    def measure(self, model: Any, label: str) -> Results:
        from ..integrations.transformers.comparison import compare_models

        with progress_bar(label) as progress:
            (result,) = compare_models(self.original, [model], self.windows, progress)
        return {key: value for key, value in asdict(result).items() if value is not None}

    def rank(self, model: Any) -> Results:
        from ..integrations.transformers.sensitivity import pattern_for, rank_layers, worth_ignoring

        with progress_bar("Ranking layers") as progress:
            ranked = rank_layers(self.original, model, self.windows, progress)
        names = [layer.name for layer in ranked]
        ignore = [pattern_for(layer.name, self.original, names) for layer in worth_ignoring(ranked)]
        return {"layers": [asdict(layer) for layer in ranked], "ignore": ignore}


def _label(entry: Results) -> str:
    return scheme_label(entry["scheme"], parse_block(entry["block"]))


def _command(entry: Results, original: str, options: Sequence[str]) -> str:
    """The converter writes a scheme's own block or a scale a row. Other blocks exist only on load."""
    scheme, block = entry["scheme"], parse_block(entry["block"])
    if block not in (SCHEMES[scheme].block, CHANNEL):
        return f"fp8linear.load_model({original!r}, scheme={scheme!r}, block={block})"
    dest = f"{Path(original).resolve().name}-{scheme}" + "-channel" * (block == CHANNEL)
    words = ["fp8linear", "convert", original, dest, "--scheme", scheme, *["--block", "channel"] * (block == CHANNEL)]
    return shlex.join([*words, *options])


def _print_pair(report: Results, text: Path | None) -> None:
    rows = [("Tokens", f"{report['tokens']:,} of {text or 'the built-in text'}"), ("Path", report["path"])]
    if "kl" in report:
        rows.append(("KL divergence", f"{report['kl']:.5f} nats a token"))
        rows.append(("Top-1 agreement", f"{report['top1_agreement']:.2%}"))
    if "output_error" in report:
        rows.append(("Output error", f"{report['output_error']:.2%}"))
    else:
        before, after = report["original_perplexity"], report["quantized_perplexity"]
        rows.append(("Perplexity", f"{before:.3f} original, {after:.3f} quantized"))
    print_rows(rows)
    _print_layers(report, "Layers")


def _print_schemes(report: Results, text: Path | None) -> None:
    first = report["schemes"][0]
    print(
        f"{first['tokens']:,} tokens of {text or 'the built-in text'}; the original is {size(report['original_bytes'])}"
    )
    keys = [key for key in _MEASURES if key in first]
    table = [["Scheme", *(_MEASURES[key][0] for key in keys), "Size", "Path"]]
    for entry in report["schemes"]:
        for row, note in ((entry, ""), (entry.get("with_ignore"), ", --ignore as below")):
            if row is not None:
                figures = [format(row[key], _MEASURES[key][1]) for key in keys]
                table.append([_label(row) + note, *figures, size(row["bytes"]), row["path"]])
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    print()
    for name, *figures, path in table:
        print(name.ljust(widths[0]), *map(str.rjust, figures, widths[1:]), path, sep="  ")
    print()
    print_rows(_advice(report))
    for entry in report["schemes"]:
        _print_layers(entry, f"{_label(entry)}: layers")


def _advice(report: Results) -> Iterator[tuple[str, str]]:
    for entry in report["schemes"]:
        if _label(entry) == report["best"]:
            yield from (("Closest", report["best"]), ("", entry["command"]))
    for entry in report["schemes"]:
        if _label(entry) == scheme_label(*_RECOMMENDED) != report["best"]:
            yield from (("Recommended", f"{_label(entry)}, whose prefill is faster"), ("", entry["command"]))


def _print_layers(report: Results, title: str) -> None:
    if "layers" in report:
        print(f"\n{title} by their estimated share of the {'KL divergence' if 'kl' in report else 'squared error'}")
        for layer in report["layers"][:_LAYERS_SHOWN]:
            print(f"{layer['share']:7.1%}  {layer['name']}")
        if report["ignore"]:
            print("Helps most:", shlex.join(word for name in report["ignore"] for word in ("--ignore", name)))
