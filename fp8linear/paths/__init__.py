"""The ways to run a quantized product, and the choice among them."""

from .base import Layout, Norm, Path, Product, Signature, parse_layout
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
