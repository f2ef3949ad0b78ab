"""Any GPU from Ampere on, when the inputs are not to be quantized."""

import torch

from ..kernels.layout import Layout
from ..kernels.problem import Gemm, Signature
from ..kernels.sm90.widened import widened_gemm
from .mma import MmaPath


class WeightOnlyPath(MmaPath):
    """16-bit tensor cores: stored codes and activations both enter the GEMM exactly."""

    name = "weight-only"

    def bind(self, layout: Layout, signature: Signature, device: torch.device) -> Gemm:
        if tuple(torch.cuda.get_device_capability(device.index)) != (9, 0):
            return super().bind(layout, signature, device)
        return widened_gemm(layout, signature, self.chip(device.index), device.index)
