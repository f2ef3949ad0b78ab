"""Any GPU from Ampere on, when the inputs are not to be quantized."""

from ..quant.schemes import Scheme
from .mma import MmaPath


class WeightOnlyPath(MmaPath):
    """16-bit tensor cores: stored codes and activations both enter the GEMM exactly."""

    name = "weight-only"

    def token_scheme(self, scheme: Scheme) -> Scheme | None:
        return None
