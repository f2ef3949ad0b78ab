"""What an adapter needs to find the parameters that a load has left unfilled, by marking them with NaN beforehand."""

import re

import torch

from ..quant.schemes import FLOAT_DTYPES

NEEDED = re.compile(r"(weight|bias|weight_scale(_inv)?)$")
"""What no quantization method can do without."""

HOLD_NAN = (*FLOAT_DTYPES, torch.float8_e4m3fn)
