"""Where a model is converted or loaded."""

import torch

from ..errors import Error


def choose_device(device: torch.device | str) -> torch.device:
    """`"auto"` is the current GPU if there is one, and otherwise the CPU."""
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        chosen = torch.device(device)
    except (RuntimeError, TypeError):
        chosen = None
    if chosen is None or chosen.type not in ("cpu", "cuda"):
        raise Error(f"unknown device {device!r}; choose auto, cpu, cuda or cuda:N")
    if chosen.type == "cpu":
        return chosen
    if (chosen.index or 0) >= (count := torch.cuda.device_count()):
        raise Error(f"there is no {chosen}: PyTorch sees {count} GPUs; choose another device, or auto")
    return torch.device("cuda", torch.cuda.current_device() if chosen.index is None else chosen.index)
