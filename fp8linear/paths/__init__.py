"""The ways to run a quantized GEMM, and the choice among them."""

from ..kernels.problem import Gemm, Layout, Norm, Signature, parse_layout
from .base import Path
from .selection import PATHS, Selection, select_path, select_quantizer

__all__ = [
    "PATHS",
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
