"""8-bit linear layers for vLLM and PyTorch. Importing this starts no CUDA and loads neither vLLM nor transformers."""

from . import _moved
from .api import load_model, quantize_model, save_model
from .errors import Error, SlowPathWarning, UnquantizedWarning
from .nn.experts import QuantExperts
from .nn.linear import BlockFP8Linear, BlockInt8Linear, MXFP8Linear, QuantLinear, RotatedInt8Linear
from .ops.functional import matmul, quantize
from .ops.mx import Swizzled, quantize_mxfp8
from .paths import Selection, select_path
from .quant.quantized import Quantized, concatenate
from .version import __version__

__all__ = [
    "BlockFP8Linear",
    "BlockInt8Linear",
    "Error",
    "MXFP8Linear",
    "QuantExperts",
    "QuantLinear",
    "Quantized",
    "RotatedInt8Linear",
    "Selection",
    "SlowPathWarning",
    "Swizzled",
    "UnquantizedWarning",
    "__version__",
    "concatenate",
    "load_model",
    "matmul",
    "quantize",
    "quantize_model",
    "quantize_mxfp8",
    "save_model",
    "select_path",
]

_moved.install()
