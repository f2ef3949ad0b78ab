"""What PyTorch's side does if the grouped kernels lose their race against BF16 on this GPU."""

import warnings

import torch
from torch import nn

from ..errors import SlowPathWarning, UnquantizedWarning
from ..kernels.moe.problem import ExpertsLayout
from ..ops.expert_race import ExpertsShape, race_experts
from ..quant.schemes import Scheme
from .experts_source import expert_weights, top_k_of

_USUAL_TOP_K = 8


def stays_unquantized(module: nn.Module, scheme: Scheme, path: str) -> bool:
    """Whether these are 16-bit experts that are faster as they are. If so, it warns."""
    if not (weights := expert_weights(module)):
        return False
    up, down = weights.values()
    count, hidden, inner = down.shape
    shape = ExpertsShape(count, top_k_of(module) or _USUAL_TOP_K, hidden, inner, up.shape[1] != inner)
    if times := up.dtype.itemsize == 2 and _lost(scheme, shape, up.device, path):
        warnings.warn(
            f"the experts stay in 16 bits, because {scheme.name} is slower on this GPU ({times}); "
            "set FP8LINEAR_SELF_CHECK=untimed to quantize them and halve their memory",
            UnquantizedWarning,
            stacklevel=1,
        )
    return bool(times)


def warn_if_slower(scheme: Scheme, layout: ExpertsLayout, top_k: int | None, device: torch.device, path: str) -> None:
    """`scheme` is the one that the weights had before they were packed."""
    shape = ExpertsShape(layout.experts, top_k or _USUAL_TOP_K, layout.hidden, layout.inner, layout.gated)
    if times := layout.path != "reference" and _lost(scheme, shape, device, path):
        warnings.warn(
            f"BF16 experts would be faster on this GPU than these {scheme.name} ones ({times}); "
            "if there is memory for them, call fp8linear.dequantize_model or load the 16-bit model",
            SlowPathWarning,
            stacklevel=1,
        )


def _lost(scheme: Scheme, shape: ExpertsShape, device: torch.device, path: str) -> str | None:
    race = race_experts(scheme, shape, device, path=path)
    return race.detail if race and race.outcome == "slower" else None
