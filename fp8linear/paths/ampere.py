"""A100, A10 and RTX 30, whose tensor cores have INT8 but no FP8."""

import torch

from ..cuda.targets import Version
from ..quant import reencoding
from ..quant.quantized import Quantized
from ..quant.schemes import INT8_BLOCK, Scheme
from .mma import FIRST_WITH_FP8, MmaPath


class AmperePath(MmaPath):
    """INT8 tensor cores. A layer's FP8 weight becomes INT8. If `matmul` is forced here, it widens FP8, exactly."""

    name = "ampere"

    def multiplies(self, scheme: Scheme) -> bool:
        return scheme.code_dtype == torch.int8

    def suits(self, scheme: Scheme, capability: Version) -> bool:
        return tuple(capability) < FIRST_WITH_FP8

    def held_scheme(self, scheme: Scheme) -> Scheme:
        return scheme if self.multiplies(scheme) else INT8_BLOCK

    def adapt(self, weight: Quantized) -> Quantized:
        return weight if self.multiplies(weight.scheme) else reencoding.as_int8(weight)
