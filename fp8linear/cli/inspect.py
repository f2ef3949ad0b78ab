from typing import Annotated

import typer

from ..checkpoint.read.inspection import Inspection, inspect_checkpoint
from ..errors import Error
from .output import Json, Revision, Subfolder, listed, print_json, print_rows, size


def inspect(
    model: Annotated[str, typer.Argument(help="A model's folder, safetensors file or Hub id.")],
    json: Json = False,
    revision: Revision = None,
    subfolder: Subfolder = None,
) -> None:
    """Show a checkpoint's dialect, sizes and faults, from its headers alone. The status is 1 if it has a fault."""
    result = inspect_checkpoint(model, revision=revision, subfolder=subfolder)
    if json:
        print_json(result)
    elif result.tensors:
        print_rows(_summary(result))
    elif result.faults[1:]:
        print_rows(listed("Faults", result.faults))
    if result.faults:
        raise Error(result.faults[0])


def _summary(result: Inspection) -> list[tuple[str, str]]:
    types = ", ".join(f"{size(count)} {dtype}" for dtype, count in result.bytes_by_dtype.items())
    rows = [
        ("Model", f"{result.model} ({result.model_type or 'no model_type'})"),
        ("Dialect", result.dialect or ("unknown" if result.faults else "none: the model is not quantized")),
        *listed("Scheme", (f"{encoding}: {count} weights" for encoding, count in result.encodings.items())),
        ("Contents", f"{result.parameters:,} parameters in {result.tensors:,} tensors and {result.shards} files"),
        ("Size", f"{size(result.bytes)}: {types}"),
        (
            "Linear layers",
            f"{result.unquantized_linear_layers} unquantized, {result.ragged_layers} quantized but ragged",
        ),
    ]
    paths = ", ".join(f"{generation}: {path}" for generation, path in result.paths.items())
    rows.append(("Paths" if result.dialect else "Paths as fp8-block", paths))
    return rows + listed("Faults", result.faults or ["none"])
