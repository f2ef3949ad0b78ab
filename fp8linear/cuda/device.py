"""What a GPU offers."""

import re
from pathlib import Path

import torch


def capability_of(device: torch.device | str | None) -> tuple[int, int] | None:
    """The compute capability of `device`, by default the current GPU; None if it is not an NVIDIA GPU."""
    if torch.version.cuda is None or not torch.cuda.is_available():
        return None
    if device is not None and torch.device(device).type != "cuda":
        return None
    return torch.cuda.get_device_capability(device)


def resolve(device: torch.device | str | None) -> torch.device:
    """A GPU with its index: `device`, by default the current one."""
    index = None if device is None else torch.device(device).index
    return torch.device("cuda", torch.cuda.current_device() if index is None else index)


def describe(device: torch.device) -> str:
    gpu = torch.cuda.get_device_properties(device)
    size = f"{gpu.multi_processor_count} SMs, {gpu.total_memory / 2**30:.0f} GiB"
    return f"{gpu.name}, compute capability {gpu.major}.{gpu.minor}, {size}"


def driver_cuda() -> tuple[int, int] | None:
    """The CUDA version that the driver supports, or None without a driver."""
    try:
        from cuda.bindings import driver

        status, number = driver.cuDriverGetVersion()
    except (ImportError, RuntimeError, OSError):
        return None
    return None if int(status) else (number // 1000, number % 1000 // 10)


def driver_version() -> str | None:
    """The driver's release where the kernel shows it, and the CUDA version that it supports."""
    if (cuda := driver_cuda()) is None:
        return None
    supported = "for CUDA {}.{}".format(*cuda)
    try:
        release = re.search(r"\d+\.\d+[.\d]*", Path("/proc/driver/nvidia/version").read_text(errors="replace"))
    except OSError:
        release = None
    return f"{release[0]}, {supported}" if release else supported


def identify(device: torch.device) -> str:
    """The same for GPUs that run the same code in the same way."""
    return f"{describe(device)}; driver {driver_version()}"
