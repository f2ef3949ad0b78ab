"""8-bit linear layers for vLLM and PyTorch. Importing this starts no CUDA and loads neither vLLM nor transformers."""

from typing import Any

from . import fusion, migrations
from .api import dequantize_model, load_model, load_weights, quantize_model, save_model
from .errors import Error, SlowPathWarning, UnquantizedWarning
from .integrations.attach import attach as _attach
from .nn.experts import QuantExperts
from .nn.head import RefinedHead
from .nn.linear import BlockFP8Linear, BlockInt8Linear, MXFP8Linear, QuantLinear, RotatedInt8Linear
from .ops.functional import quantize
from .ops.matmul import matmul
from .ops.mx import Swizzled, quantize_mxfp8
from .paths import Selection, select_path
from .quant.activation import Activation
from .quant.quantized import Quantized, concatenate
from .version import __version__

__all__ = [
    "Activation",
    "BlockFP8Linear",
    "BlockInt8Linear",
    "Error",
    "MXFP8Linear",
    "QuantExperts",
    "QuantLinear",
    "Quantized",
    "RefinedHead",
    "RotatedInt8Linear",
    "Selection",
    "SlowPathWarning",
    "Swizzled",
    "UnquantizedWarning",
    "__version__",
    "concatenate",
    "dequantize_model",
    "fusion",
    "load_model",
    "load_weights",
    "matmul",
    "quantize",
    "quantize_model",
    "quantize_mxfp8",
    "save_model",
    "select_path",
]

migrations.keep_pickled_names()
_attach()


def __getattr__(name: str) -> Any:
    if name == "Fp8LinearConfig":  # made on first use, because it imports transformers
        from .integrations.transformers import Fp8LinearConfig

        return Fp8LinearConfig
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
