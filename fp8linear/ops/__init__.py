"""The torch operators, the packing of the weights that they take, and the functions on tensors."""

from . import fused, moe
from .linear import run_linear
from .packed import Packed, pack, prepare, unpack

__all__ = ["Packed", "fused", "moe", "pack", "prepare", "run_linear", "unpack"]
