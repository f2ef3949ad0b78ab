"""L4, L40S and RTX 40."""

from ..cuda.targets import Version
from ..quant.schemes import MXFP8, Scheme
from .mma import FIRST_WITH_FP8, MmaPath


class AdaPath(MmaPath):
    """FP8 and INT8 tensor cores."""

    name = "ada"
    earliest = FIRST_WITH_FP8

    def multiplies(self, scheme: Scheme) -> bool:
        return True

    def suits(self, scheme: Scheme, capability: Version) -> bool:
        return tuple(capability) >= self.earliest and super().suits(scheme, capability)

    def folds(self, scheme: Scheme) -> bool:
        return scheme == MXFP8
