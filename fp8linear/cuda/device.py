"""What a GPU offers."""

import torch


def capability_of(device: torch.device | str | None) -> tuple[int, int] | None:
    """The compute capability of `device`, by default the current GPU; None if it is not an NVIDIA GPU."""
    if torch.version.cuda is None or not torch.cuda.is_available():
        return None
    if device is not None and torch.device(device).type != "cuda":
        return None
    return torch.cuda.get_device_capability(device)
