from ..diagnosis import diagnose
from ..errors import Error
from .output import Json, print_json, print_rows


def doctor(json: Json = False) -> None:
    """Show versions, GPUs and the path that each scheme takes, for a bug report. The status is 1 if one has none."""
    result = diagnose()
    if json:
        print_json(result)
    else:
        rows = [(name, version or "none") for name, version in result.versions.items()]
        rows.append(("Kernel cache", result.cache))
        for device in result.devices:
            rows.append((device.name, device.description))
            rows += [(f"  {scheme}", f"{path.name} ({path.reason})") for scheme, path in device.paths.items()]
        print_rows(rows)
    if faults := [f"{device.name}: {fault}" for device in result.devices for fault in device.faults]:
        raise Error(faults[0])
