"""Which path serves a scheme on a device."""

import os
from dataclasses import dataclass

import torch

from ..cuda import compiler
from ..cuda.device import capability_of
from ..errors import Error
from ..schemes import Scheme, get_scheme
from .base import Path, Version
from .hopper import HopperPath
from .mma import AdaPath, AmperePath, WeightOnlyPath
from .reference import ReferencePath

PATHS: dict[str, Path] = {
    path.name: path for path in (HopperPath(), AdaPath(), AmperePath(), WeightOnlyPath(), ReferencePath())
}
"""In order of preference."""


@dataclass(frozen=True)
class Selection:
    name: str
    target: str | None
    reason: str
    forced: bool = False


def select_path(
    scheme: str | Scheme,
    *,
    capability: Version | None = None,
    nvrtc: Version | None = None,
    device: torch.device | str | None = None,
    path: str = "auto",
) -> Selection:
    """The path that a layer of `scheme` takes, and why.

    Given both `capability` and `nvrtc`, the answer depends on the arguments alone. Otherwise what is missing is read
    from `device` (by default the current GPU, if there is one) and the installed compiler, and `FP8LINEAR_PATH`
    stands in for `path="auto"`.
    """
    scheme = get_scheme(scheme)
    if path == "auto" and (capability is None or nvrtc is None):
        path = os.environ.get("FP8LINEAR_PATH") or "auto"
    if path != "auto" and path not in PATHS:
        raise Error(f"unknown path {path!r}; choose one of auto, {', '.join(PATHS)}")
    if capability is None:
        capability = capability_of(device)
    if nvrtc is None and capability is not None:
        nvrtc = compiler.version()

    if path != "auto":
        if refusal := PATHS[path].refusal(scheme, capability, nvrtc):
            raise Error(f"the path {path!r} was forced, but {refusal}; use path='auto' and unset FP8LINEAR_PATH")
        return Selection(path, PATHS[path].target(capability, nvrtc), "forced", forced=True)
    if capability is None:
        return Selection("reference", None, "the layer is not on an NVIDIA GPU")
    refusals = {name: candidate.refusal(scheme, capability, nvrtc) for name, candidate in PATHS.items()}
    name = next(name for name, refusal in refusals.items() if refusal is None and PATHS[name].suits(capability))
    if name == "reference":
        reason = "; ".join(f"{other}: {refusal}" for other, refusal in refusals.items() if refusal)
    else:
        reason = f"the GPU has compute capability {capability[0]}.{capability[1]}"
    return Selection(name, PATHS[name].target(capability, nvrtc), reason)
