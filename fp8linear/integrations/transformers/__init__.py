"""fp8linear inside transformers. Importing this registers `Fp8LinearConfig` and the `blockwise_int8` dialect."""

from .quantizer import Fp8LinearConfig

__all__ = ["Fp8LinearConfig"]
