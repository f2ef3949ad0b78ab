from typing import Annotated

import typer

from ..checkpoint.convert import DEQUANTIZE, Conversion
from ..checkpoint.convert import convert as convert_checkpoint
from ..quant.schemes import SCHEMES
from .output import Device, listed, print_rows, progress_bar, size, warn


def convert(
    source: Annotated[str, typer.Argument(help="A model's folder or Hub id, in 32, 16 or 8 bits.")],
    dest: Annotated[str, typer.Argument(help="The folder to write.")],
    scheme: Annotated[str, typer.Option(help=f"{', '.join(SCHEMES)}, or {DEQUANTIZE} to dequantize.")] = "fp8-block",
    ignore: Annotated[
        list[str] | None, typer.Option(metavar="PATTERN", help="Leave these layers unquantized. Can be repeated.")
    ] = None,
    aligned_only: Annotated[
        bool, typer.Option("--aligned-only", help="Leave out the layers whose shape stock engines cannot load.")
    ] = False,
    force: Annotated[bool, typer.Option("--force", help="Replace the model in DEST.")] = False,
    search: Annotated[bool, typer.Option(help="Search each FP8 block's scale for the least error.")] = True,
    device: Device = "auto",
) -> None:
    """Write a model in another 8-bit scheme, or back in 16 bits."""
    with progress_bar("Converting") as progress:
        result = convert_checkpoint(
            source,
            dest,
            scheme,
            ignore=ignore or (),
            aligned_only=aligned_only,
            force=force,
            search=search,
            device=device,
            progress=progress,
        )
    for warning in result.warnings:
        warn(warning)
    print_rows(_summary(result))


def _summary(result: Conversion) -> list[tuple[str, str]]:
    share = result.converted_bytes / result.source_bytes
    left = (f"{size(g.bytes)}, {g.reason}: {_some(g.names)}" for g in result.left)
    worst = (f"{error:.2%} {name}" for name, error in list(result.errors.items())[:5])
    return [
        ("Done", f"{result.dest} already holds this conversion to {result.scheme}")
        if result.already_done
        else ("Wrote", f"{result.dest} as {result.scheme}, on {result.device}"),
        *([("Resumed", f"{result.resumed_shards} finished shards")] if result.resumed_shards else []),
        ("Size", f"{size(result.source_bytes)} before, {size(result.dest_bytes)} after"),
        ("Converted", f"{result.converted_tensors} tensors, {share:.1%} of the source's bytes"),
        *listed("Unquantized", left),
        *listed("Largest errors", worst),
        *listed("Not copied", result.skipped_files),
        *listed("Removed", result.removed_files),
        *listed("Renamed", (f"{name} to {kept}" for name, kept in result.renamed_files.items())),
        ("Serve", result.serve_command)
        if result.serve_command
        else ("Load", f"fp8linear.load_model({str(result.dest)!r})"),
    ]


def _some(names: list[str]) -> str:
    return names[0] + (f" and {len(names) - 1} more" if names[1:] else "")
