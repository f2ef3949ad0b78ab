"""The Blackwell chips that have no tensor memory."""

from ..kernels.mma.configs import Chip
from .blackwell import NativePath


class BlackwellRtxPath(NativePath):
    """RTX 50, RTX PRO and DGX Spark: Ada's loop, with the block-scaled instruction for FP8."""

    name = "blackwell-rtx"
    majors = (12,)

    def chip(self, index: int) -> Chip:
        return super().chip(index)._replace(block_scaled=True)
