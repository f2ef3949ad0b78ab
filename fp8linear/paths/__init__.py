"""The ways to run a quantized product, and the choice among them."""

from .base import Layout, Path, Product, Signature, parse_layout
from .selection import PATHS, Selection, select_path

__all__ = ["PATHS", "Layout", "Path", "Product", "Selection", "Signature", "parse_layout", "select_path"]
