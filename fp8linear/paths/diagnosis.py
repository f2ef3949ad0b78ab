"""What this machine has, and what each scheme would run on."""

import platform
import warnings
from dataclasses import dataclass, field
from importlib import metadata

import torch

from ..cuda import compiler
from ..cuda.cache import cache_folder
from ..cuda.device import capability_of, describe, driver_version, resolve
from ..errors import Error, SlowPathWarning
from ..quant.schemes import SCHEMES
from ..version import __version__
from . import PATHS, Selection, select_path, self_check

_PACKAGES = ("cuda-bindings", "transformers", "vllm")


@dataclass
class Device:
    name: str
    description: str
    paths: dict[str, Selection]
    faults: list[str]  # why a scheme has no path at all, as when FP8LINEAR_PATH names one that cannot run here
    experts: dict[str, list[self_check.Verdict]] = field(default_factory=dict)  # by scheme, of the checks run so far
    configs: dict[str, list[self_check.Verdict]] = field(default_factory=dict)  # likewise


@dataclass
class Diagnosis:
    versions: dict[str, str | None]
    cache: str
    devices: list[Device]


def diagnose(recheck: bool = False, experts: bool = False) -> Diagnosis:
    """Runs the self-checks that have no verdict yet, or with `recheck` all. Those for experts need `experts`."""
    if recheck:
        self_check.forget()
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    devices = [_device(str(gpu), describe(gpu), experts) for gpu in gpus]
    return Diagnosis(versions(), str(cache_folder()), devices or [_device("cpu", "PyTorch sees no CUDA GPU", experts)])


def versions() -> dict[str, str | None]:
    nvrtc = compiler.version()
    return {
        "fp8linear": __version__,
        "Python": f"{platform.python_version()} on {platform.system()} {platform.machine()}",
        "torch": str(torch.__version__),
        "torch's CUDA": torch.version.cuda,
        "Driver": driver_version(),
        "NVRTC": nvrtc and "{}.{}".format(*nvrtc),
        **{package: _installed(package) for package in _PACKAGES},
    }


def _installed(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _device(name: str, description: str, experts: bool) -> Device:
    device = Device(name, description, {}, [])
    for scheme in SCHEMES:
        try:
            with warnings.catch_warnings(action="ignore", category=SlowPathWarning):  # the report says it all
                device.paths[scheme] = select_path(scheme, device=name)
                if experts:
                    select_path(scheme, device=name, experts=True)
        except Error as error:
            device.faults.append(f"{scheme}: {error}")
        if capability := capability_of(name):
            device.experts[scheme], device.configs[scheme] = [], []
            for path in PATHS.values():
                subject = path, SCHEMES[scheme], resolve(name)
                device.experts[scheme] += self_check.verdicts_on_experts_so_far(*subject)
                device.configs[scheme] += self_check.verdicts_on_configs_so_far(*subject, capability)
    return device
