"""Routed experts on our grouped GEMMs, as one of vLLM's modular kernels."""

from .choice import choose_method
from .methods import ExpertsMethod

__all__ = ["ExpertsMethod", "choose_method"]
