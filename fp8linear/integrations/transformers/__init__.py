"""fp8linear inside transformers. Importing fp8linear imports this package as soon as transformers' models are."""

from .config import Fp8LinearConfig
from .registration import register

__all__ = ["Fp8LinearConfig"]

register()
