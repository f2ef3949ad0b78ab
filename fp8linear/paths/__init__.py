"""The ways to run a quantized product, and the choice among them."""

from ..kernels.problem import Layout, Norm, Product, Signature, parse_layout
from .base import Path
from .selection import PATHS, Selection, select_path, select_quantizer

__all__ = [
    "PATHS",
    "Layout",
    "Norm",
    "Path",
    "Product",
    "Selection",
    "Signature",
    "parse_layout",
    "select_path",
    "select_quantizer",
]
