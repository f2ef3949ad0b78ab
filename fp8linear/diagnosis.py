"""What this machine has, and what each scheme would run on."""

import platform
from dataclasses import dataclass
from importlib import metadata

import torch

from .cuda import compiler
from .errors import Error
from .paths import Selection, select_path
from .schemes import SCHEMES
from .version import __version__

_PACKAGES = ("cuda-bindings", "transformers", "vllm")


@dataclass
class Device:
    name: str
    description: str
    paths: dict[str, Selection]
    faults: list[str]  # why a scheme has no path at all, as when FP8LINEAR_PATH names one that cannot run here


@dataclass
class Diagnosis:
    versions: dict[str, str | None]
    cache: str
    devices: list[Device]


def diagnose() -> Diagnosis:
    nvrtc = compiler.version()
    versions = {
        "fp8linear": __version__,
        "Python": f"{platform.python_version()} on {platform.system()} {platform.machine()}",
        "torch": str(torch.__version__),
        "torch's CUDA": torch.version.cuda,
        "NVRTC": nvrtc and "{}.{}".format(*nvrtc),
        **{package: _installed(package) for package in _PACKAGES},
    }
    devices = [_device(f"cuda:{index}", _describe(index)) for index in range(torch.cuda.device_count())]
    return Diagnosis(versions, str(compiler.cache_folder()), devices or [_device("cpu", "PyTorch sees no CUDA GPU")])


def _installed(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _describe(index: int) -> str:
    gpu = torch.cuda.get_device_properties(index)
    size = f"{gpu.multi_processor_count} SMs, {gpu.total_memory / 2**30:.0f} GiB"
    return f"{gpu.name}, compute capability {gpu.major}.{gpu.minor}, {size}"


def _device(name: str, description: str) -> Device:
    device = Device(name, description, {}, [])
    for scheme in SCHEMES:
        try:
            device.paths[scheme] = select_path(scheme, device=name)
        except Error as error:
            device.faults.append(f"{scheme}: {error}")
    return device
