"""8-bit linear layers for vLLM and PyTorch. Importing this starts no CUDA and loads neither vLLM nor transformers."""

from .errors import Error, SlowPathWarning
from .functional import matmul, quantize
from .linear import BlockFP8Linear, BlockInt8Linear, MXFP8Linear, QuantLinear
from .model import quantize_model
from .paths import Selection, select_path
from .quantized import Quantized, concatenate
from .version import __version__

__all__ = [
    "BlockFP8Linear",
    "BlockInt8Linear",
    "Error",
    "MXFP8Linear",
    "QuantLinear",
    "Quantized",
    "Selection",
    "SlowPathWarning",
    "__version__",
    "concatenate",
    "matmul",
    "quantize",
    "quantize_model",
    "select_path",
]
