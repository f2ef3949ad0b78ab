from typing import Annotated

import typer

from ..bench.survey import survey
from ..errors import Error
from ..paths import self_check
from ..paths.diagnosis import diagnose
from ..quant.schemes import SCHEMES, get_scheme
from .doctor_report import markdown
from .output import Json, print_json, print_rows, progress_bar


def doctor(
    json: Json = False,
    recheck: Annotated[bool, typer.Option("--recheck", help="Run every self-check again.")] = False,
    experts: Annotated[bool, typer.Option("--experts", help="Also check the kernels for routed experts.")] = False,
    full: Annotated[
        bool, typer.Option("--full", help="Check and time every kernel, for a report with no personal details.")
    ] = False,
    scheme: Annotated[list[str] | None, typer.Option(help="With --full, only this scheme. May repeat.")] = None,
    rivals: Annotated[bool, typer.Option(help="With --full, time vLLM's kernels too, if it is installed.")] = True,
) -> None:
    """Show versions, GPUs, and each scheme's path and self-check, for a bug report. Status 1 if one has no path."""
    if full:
        faults = _full(scheme or list(SCHEMES), recheck, rivals, json)
    elif scheme or not rivals:
        raise Error(f"{'--scheme' if scheme else '--no-rivals'} is for the full report; add --full, or drop it")
    else:
        faults = _brief(recheck, experts, json)
    if faults:
        raise Error(faults[0])


def _brief(recheck: bool, experts: bool, json: bool) -> list[str]:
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
                for each in (*path.checks, *device.configs.get(scheme, ()), *device.experts.get(scheme, ())):
                    rows.append(("", f"self-check of {each.path}{each.scope}: {each.summary} ({each.detail})"))
        print_rows(rows)
    return [f"{device.name}: {fault}" for device in result.devices for fault in device.faults]


def _full(names: list[str], recheck: bool, rivals: bool, json: bool) -> list[str]:
    schemes = [get_scheme(name) for name in dict.fromkeys(names)]
    if self_check.mode() == "off":
        raise Error("FP8LINEAR_SELF_CHECK=off would skip the checks that --full reports; unset it")
    if recheck:
        self_check.forget()
    with progress_bar("Checking and timing") as advance:
        result = survey(schemes, rivals, advance)
    print_json(result) if json else print(markdown(result))
    return result.faults
