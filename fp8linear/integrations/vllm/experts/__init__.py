"""Routed experts on our grouped GEMMs, as one of vLLM's modular kernels."""

from .methods import ExpertsMethod
from .selection import choose_method

__all__ = ["ExpertsMethod", "choose_method"]
