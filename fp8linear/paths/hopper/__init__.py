"""H100 and H200: `wgmma` on FP8 or INT8 codes, promoted to FP32 after every 128 of K."""

from dataclasses import replace

import torch

from ... import folding
from ...cuda.compiler import INSTALL_HINT
from ...quantized import Quantized
from ...schemes import FP8_BLOCK, GROUP, MXFP8, Scheme
from .. import packing
from ..base import Layout, Path, Product, Signature, Version
from ..quantizer import Quantizer
from . import weight_scales
from .product import TARGET, HopperProduct


class HopperPath(Path):
    name = "hopper"

    def refusal(self, scheme: Scheme, capability: Version | None, nvrtc: Version | None) -> str | None:
        if capability is None:
            return "the layer is not on an NVIDIA GPU"
        if tuple(capability) != (9, 0):
            return f"it needs compute capability 9.0 and the GPU has {capability[0]}.{capability[1]}"
        if nvrtc is None or tuple(nvrtc) < (12, 8):
            return f"it needs the compiler NVRTC 12.8 or later ({INSTALL_HINT})"
        return None

    def target(self, capability: Version | None, nvrtc: Version | None) -> str | None:
        return TARGET

    def folds(self, scheme: Scheme) -> bool:
        return scheme == MXFP8

    def adapt(self, weight: Quantized) -> Quantized:
        return folding.fold(weight) if self.folds(weight.scheme) else weight

    def pack(self, weight: Quantized) -> tuple[torch.Tensor, torch.Tensor]:
        codes, scales = packing.pack(folding.as_blockwise(weight) if self.folds(weight.scheme) else weight)
        return codes, weight_scales.spread(scales, weight.shape[0], weight.block[0])

    def unpack(self, layout: Layout, codes: torch.Tensor, scales: torch.Tensor) -> Quantized:
        if self.folds(layout.scheme):
            blockwise = replace(layout, scheme=FP8_BLOCK, block=(1, GROUP))
            return folding.from_blockwise(self.unpack(blockwise, codes, scales))
        return packing.unpack(layout, codes, weight_scales.gather(scales, layout.n, layout.block[0]))

    def bind(self, layout: Layout, signature: Signature, device: torch.device) -> Product:
        return HopperProduct(layout, signature, device.index)

    def quantize_activations(self, x: torch.Tensor, scheme: Scheme, offset: int) -> Quantized:
        if type(x) is not torch.Tensor or torch.compiler.is_compiling():  # a tracer's tensors have no address
            return super().quantize_activations(x, scheme, offset)
        return Quantizer(TARGET, x.dtype, scheme.code_dtype, x.shape[1], offset, x.device.index, scheme.rotated)(x)
