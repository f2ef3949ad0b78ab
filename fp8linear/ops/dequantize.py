"""The operator that turns a layer's packed weight into a plain N×K matrix.

    torch.ops.fp8linear.dequantize(codes, scales, layout, dtype)

Its kernel compiles on first use, since a model that only runs forward never needs it.
"""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from ..cuda import compiler
from ..cuda.device import capability_of
from ..cuda.targets import Target, portable_target
from ..kernels.dequantize import Dequantizer
from ..kernels.layout import parse_layout
from ..paths import PATHS
from ..quant.schemes import FLOAT_DTYPES
from . import packed
from .library import define


def run_dequantize(codes: Tensor, scales: Tensor, key: str, dtype: torch.dtype) -> Tensor:
    """The body of the operator."""
    return bind(key, codes.device, dtype)(codes, scales)


def target_of(device: torch.device) -> Target | None:
    """For kernels that any GPU can run, and that may follow any other kernel. None if the device is no such GPU."""
    capability, nvrtc = capability_of(device), compiler.version()
    return Target(portable_target(capability, nvrtc), device.index, False) if capability and nvrtc else None


@cache
def bind(key: str, device: torch.device, dtype: torch.dtype) -> Callable[[Tensor, Tensor], Tensor]:
    """The kernel if there is one for this case, and otherwise plain PyTorch, which gives the same bits."""
    layout, target = parse_layout(key), target_of(device)
    path = PATHS[layout.path]
    held = layout.blockwise if path.folds(layout.scheme) else layout
    if target and dtype in FLOAT_DTYPES and (places := path.scale_places(layout)):
        return Dequantizer.dense(target, held, places, dtype)
    return lambda codes, scales: packed.unpack(codes, scales, layout).dequantize(dtype)


def _fake(codes: Tensor, scales: Tensor, key: str, dtype: torch.dtype) -> Tensor:
    layout = parse_layout(key)
    return codes.new_empty((layout.n, layout.inputs), dtype=dtype)


define("dequantize(Tensor codes, Tensor scales, str layout, ScalarType dtype) -> Tensor", run_dequantize, _fake)
