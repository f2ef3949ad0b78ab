from typing import Annotated

import typer

from ..errors import Error
from ..paths.diagnosis import diagnose
from .output import Json, print_json, print_rows


def doctor(
    json: Json = False,
    recheck: Annotated[bool, typer.Option("--recheck", help="Run every self-check again.")] = False,
    experts: Annotated[bool, typer.Option("--experts", help="Also check the kernels for routed experts.")] = False,
) -> None:
    """Show versions, GPUs, and each scheme's path and self-check, for a bug report. Status 1 if one has no path."""
    result = diagnose(recheck, experts)
    if json:
        print_json(result)
    else:
        rows = [(name, version or "none") for name, version in result.versions.items()]
        rows.append(("Kernel cache", result.cache))
        for device in result.devices:
            rows.append((device.name, device.description))
            for scheme, path in device.paths.items():
                rows.append((f"  {scheme}", f"{path.name} ({path.reason})"))
                for each in (*path.checks, *device.experts.get(scheme, ())):
                    rows.append(("", f"self-check of {each.path}{each.scope}: {each.outcome} ({each.detail})"))
        print_rows(rows)
    if faults := [f"{device.name}: {fault}" for device in result.devices for fault in device.faults]:
        raise Error(faults[0])
