"""The torch operators, the packing of the weights that they take, and the functions on tensors."""

from . import fused, lora, moe, small
from .linear import run_linear
from .linear_gradient import linear_with_gradient
from .moe_gradient import project_with_gradient
from .packed import Packed, pack, prepare, unpack

__all__ = [
    "Packed",
    "fused",
    "linear_with_gradient",
    "lora",
    "moe",
    "pack",
    "prepare",
    "project_with_gradient",
    "run_linear",
    "small",
    "unpack",
]
