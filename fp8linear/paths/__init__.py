"""The ways to run a quantized GEMM, and the choice among them."""

from ..kernels.layout import Layout, parse_layout
from ..kernels.problem import Gemm, Norm, Signature
from .base import Path
from .selection import PATHS, PREFER_WEIGHT_ONLY, Selection, select_path, select_quantizer

__all__ = [
    "PATHS",
    "PREFER_WEIGHT_ONLY",
    "Gemm",
    "Layout",
    "Norm",
    "Path",
    "Selection",
    "Signature",
    "parse_layout",
    "select_path",
    "select_quantizer",
]
