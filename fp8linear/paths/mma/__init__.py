"""The three paths that share csrc/mma_product.cu. Each runs on any later GPU too, if it is forced."""

import torch

from ... import reencoding
from ...cuda.compiler import INSTALL_HINT
from ...cuda.device import capability_of
from ...cuda.targets import portable_target
from ...quantized import Quantized
from ...schemes import MXFP8, Scheme
from .. import packing
from ..base import Layout, Path, Product, Signature, Version
from ..quantizer import Quantizer
from . import exponents
from .forms import Chip
from .product import MmaProduct


class _MmaPath(Path):
    earliest: Version = (8, 0)

    def multiplies(self, scheme: Scheme) -> bool:
        """Whether the tensor cores take this scheme's codes as they are. If not, they are widened to 16 bits."""
        return False

    def refusal(self, scheme: Scheme, capability: Version | None, nvrtc: Version | None) -> str | None:
        if capability is None:
            return "the layer is not on an NVIDIA GPU"
        major, minor = capability
        if (major, minor) < self.earliest:
            return "it needs compute capability {}.{} or later and the GPU has {}.{}".format(
                *self.earliest, *capability
            )
        if nvrtc is None or tuple(nvrtc) < (12, 8):
            return f"it needs the compiler NVRTC 12.8 or later ({INSTALL_HINT})"
        if portable_target(capability, nvrtc) is None:
            return f"NVRTC {nvrtc[0]}.{nvrtc[1]} cannot compile for compute capability {major}.{minor}"
        return None

    def target(self, capability: Version | None, nvrtc: Version | None) -> str | None:
        return portable_target(capability, nvrtc) if capability and nvrtc else None

    def pack(self, weight: Quantized) -> tuple[torch.Tensor, torch.Tensor]:
        codes, scales = packing.pack(weight)
        return codes, exponents.interleave(scales) if weight.scheme == MXFP8 else scales

    def unpack(self, layout: Layout, codes: torch.Tensor, scales: torch.Tensor) -> Quantized:
        return packing.unpack(layout, codes, exponents.separate(scales, layout) if layout.scheme == MXFP8 else scales)

    def bind(self, layout: Layout, signature: Signature, device: torch.device) -> Product:
        return MmaProduct(layout, signature, not self.multiplies(layout.scheme), Chip.of(device.index), device.index)

    def quantize_activations(self, x: torch.Tensor, scheme: Scheme, offset: int) -> Quantized:
        converts = scheme.code_dtype == torch.int8 or (capability_of(x.device) or (0, 0)) >= AdaPath.earliest
        if not converts or type(x) is not torch.Tensor or torch.compiler.is_compiling():
            return super().quantize_activations(x, scheme, offset)
        index = x.device.index
        options = {"rotated": scheme.rotated, "dependent": False}
        return Quantizer(Chip.of(index).target, x.dtype, scheme.code_dtype, x.shape[1], offset, index, **options)(x)


class AmperePath(_MmaPath):
    """INT8 tensor cores. A layer's FP8 weight becomes INT8; the FP8 operands of `matmul` are widened, exactly."""

    name = "ampere"

    def multiplies(self, scheme: Scheme) -> bool:
        return scheme.code_dtype == torch.int8

    def suits(self, capability: Version) -> bool:
        return tuple(capability) < AdaPath.earliest

    def adapt(self, weight: Quantized) -> Quantized:
        return weight if self.multiplies(weight.scheme) else reencoding.as_int8(weight)


class AdaPath(_MmaPath):
    """FP8 and INT8 tensor cores."""

    name = "ada"
    earliest = (8, 9)

    def multiplies(self, scheme: Scheme) -> bool:
        return True

    def refusal(self, scheme: Scheme, capability: Version | None, nvrtc: Version | None) -> str | None:
        return super().refusal(scheme, capability, nvrtc) or ("it has no kernel for mxfp8" if scheme == MXFP8 else None)


class WeightOnlyPath(_MmaPath):
    """16-bit tensor cores: stored codes and activations both enter the product exactly."""

    name = "weight-only"
    quantizes_input = False
