import os
import re
import shlex
import statistics
from typing import Annotated

import typer

from ..checkpoint.architecture.defaults import UNKNOWN
from ..checkpoint.architecture.roles import layer_name
from ..checkpoint.convert import DEQUANTIZE, Conversion
from ..checkpoint.convert import convert as convert_checkpoint
from ..checkpoint.convert.advice import some
from ..quant.schemes import SCHEMES
from .output import (
    BlockText,
    Device,
    Revision,
    Subfolder,
    listed,
    parse_block,
    print_rows,
    printable,
    progress_bar,
    scheme_label,
    size,
    warn,
)

_OUTLIER = 1.25


def convert(
    source: Annotated[str, typer.Argument(help="A model's folder, safetensors file or Hub id, in 32, 16 or 8 bits.")],
    dest: Annotated[str, typer.Argument(help="The folder to write.")],
    scheme: Annotated[str, typer.Option(help=f"{', '.join(SCHEMES)}, or {DEQUANTIZE} to dequantize.")] = "fp8-block",
    adapter: Annotated[
        str | None, typer.Option(metavar="DIR", help="Merge this LoRA or DoRA, a folder or Hub id, before rounding.")
    ] = None,
    block: BlockText = None,
    ignore: Annotated[
        list[str] | None, typer.Option(metavar="PATTERN", help="Leave these layers unquantized. Can be repeated.")
    ] = None,
    include: Annotated[
        list[str] | None,
        typer.Option(metavar="PATTERN", help="Quantize these layers, which are left by default. Can be repeated."),
    ] = None,
    aligned_only: Annotated[
        bool, typer.Option("--aligned-only", help="Leave out the layers whose shape stock engines cannot load.")
    ] = False,
    force: Annotated[bool, typer.Option("--force", help="Replace the model in DEST.")] = False,
    search: Annotated[bool, typer.Option(help="Search each FP8 block's scale for the least error.")] = True,
    device: Device = "auto",
    workers: Annotated[int | None, typer.Option(help="The number of threads. The default is one a core.")] = None,
    revision: Revision = None,
    subfolder: Subfolder = None,
) -> None:
    """Write a model in another 8-bit scheme, or back in 16 bits."""
    with progress_bar("Converting") as progress:
        result = convert_checkpoint(
            source,
            dest,
            scheme,
            adapter=adapter,
            block=parse_block(block),
            ignore=ignore,
            include=include,
            aligned_only=aligned_only,
            force=force,
            search=search,
            device=device,
            workers=workers,
            revision=revision,
            subfolder=subfolder,
            progress=progress,
        )
    for warning in result.warnings:
        warn(warning)
    print_rows(_summary(result))


def _summary(result: Conversion) -> list[tuple[str, str]]:
    share = result.converted_bytes / result.source_bytes
    scheme = scheme_label(result.scheme, result.block)
    left = (
        f"{size(g.bytes)}, {g.reason}: {_kinds(g.names) if g.reason == UNKNOWN else some(g.names)}" for g in result.left
    )
    return [
        ("Done", f"{result.dest} already holds this conversion to {scheme}")
        if result.already_done
        else ("Wrote", f"{result.dest} as {scheme}, on {result.device}"),
        *([("Resumed", f"{result.resumed_shards} finished shards")] if result.resumed_shards else []),
        ("Size", f"{size(result.source_bytes)} before, {size(result.dest_bytes)} after"),
        *([("Merged", f"the adapter, into {result.merged_tensors} tensors")] if result.merged_tensors else []),
        ("Converted", f"{result.converted_tensors} tensors, {share:.1%} of the source's bytes"),
        *listed("Unquantized", left),
        *listed("Weight error", _errors(result.errors)),
        *([("Unused scales", f"dropped: {_kinds(result.dropped_scales)}")] if result.dropped_scales else []),
        *listed("Copied", result.copied_files),
        *listed("Not copied", result.skipped_files),
        *listed("Removed", result.removed_files),
        *listed("Renamed", (f"{name} to {kept}" for name, kept in result.renamed_files.items())),
        *listed("Serve", [_pasteable(result.serve_command, str(result.dest))] if result.serve_command else []),
        *listed("Load", result.load_code),
    ]


def _pasteable(command: str, dest: str) -> str:
    """A name that cannot be printed as it is gets the shell's own escapes, so that the command still names it."""
    if printable(dest) == dest:
        return command
    escaped = os.fsencode(dest).decode("latin-1").encode("unicode_escape").decode().replace("'", r"\'")
    return command.replace(shlex.quote(dest), f"$'{escaped}'")


def _errors(errors: dict[str, float]) -> list[str]:
    """Rounding costs nearly every layer the same share of its norm, so only the layers that stand out are named."""
    if not errors:
        return []
    median = statistics.median(errors.values())
    outliers = [f"{error:.2%} in {name}" for name, error in errors.items() if error > _OUTLIER * median]
    return [f"{median:.2%} in the median layer", *outliers[:5]]


def _kinds(names: list[str]) -> str:
    """Every kind of name, with a star for the numbers of layers, so that each can be given as a pattern."""
    return ", ".join(dict.fromkeys(re.sub(r"(?<=\.)\d+(?=\.|$)", "*", layer_name(name)) for name in names))
