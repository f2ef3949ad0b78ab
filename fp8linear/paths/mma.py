"""What the paths that run on the `mma.sync` kernel share."""

import torch

from ..cuda import compiler
from ..cuda.device import capability_of
from ..cuda.targets import Target, Version, oldest_nvrtc
from ..kernels import packing
from ..kernels.arguments import ScalePlaces
from ..kernels.family import plain_scale_stride
from ..kernels.layout import Layout
from ..kernels.mma import exponents
from ..kernels.mma.configs import Chip
from ..kernels.mma.dense import mma_gemm
from ..kernels.moe.problem import ExpertsLayout
from ..kernels.problem import Gemm, Signature
from ..kernels.quantizer import Quantizer, can_fuse_steps
from ..quant import folding
from ..quant.quantized import Quantized
from ..quant.schemes import CHANNEL, INT8_BLOCK, MXFP8, Block, Scheme
from .base import Path, compiler_refusal
from .experts import ExpertsBackend, MmaBackend

FIRST_WITH_FP8: Version = (8, 9)


class MmaPath(Path):
    earliest: Version = (8, 0)

    def multiplies(self, scheme: Scheme) -> bool:
        """Whether the tensor cores take this scheme's codes as they are. If not, they are widened to 16 bits."""
        return False

    def token_scheme(self, scheme: Scheme) -> Scheme | None:
        return super().token_scheme(scheme) if self.multiplies(scheme) else None

    def suits(self, scheme: Scheme, capability: Version) -> bool:
        """The B300 is reported to multiply INT8 at a small fraction of its 16-bit rate."""
        return not (tuple(capability) == (10, 3) and scheme == INT8_BLOCK and self.multiplies(scheme))

    def refusal(self, scheme: Scheme, capability: Version, nvrtc: Version | None) -> str | None:
        if tuple(capability) < self.earliest:
            return "it needs compute capability {}.{} or later and the GPU has {}.{}".format(
                *self.earliest, *capability
            )
        return compiler_refusal(nvrtc, oldest_nvrtc(capability))

    def fuses(self, layout: Layout) -> bool:
        """The quantizer does the fused steps, so a GEMM in 16 bits has none."""
        return can_fuse_steps(layout) and self.multiplies(layout.scheme)

    def chip(self, index: int) -> Chip:
        chip, nvrtc = Chip.of(index), compiler.version()
        assert nvrtc, "selection has refused this path"
        return chip._replace(target=self.target(torch.cuda.get_device_capability(index), nvrtc))

    def pack(self, weight: Quantized) -> tuple[torch.Tensor, torch.Tensor]:
        weight = folding.as_blockwise(weight) if self.folds(weight.scheme) else weight
        codes, scales = packing.pack(weight)
        if weight.block == CHANNEL:
            return codes, torch.nn.functional.pad(scales, (0, packing.OVERHANG))
        return codes, exponents.interleave(scales) if weight.scheme == MXFP8 else scales

    def unpack(self, layout: Layout, codes: torch.Tensor, scales: torch.Tensor) -> Quantized:
        if self.folds(layout.scheme):
            return folding.from_blockwise(self.unpack(layout.blockwise, codes, scales))
        if layout.block == CHANNEL:
            return packing.unpack(layout, codes, scales[:, : layout.n])
        return packing.unpack(layout, codes, exponents.separate(scales, layout) if layout.scheme == MXFP8 else scales)

    def scale_places(self, layout: Layout) -> ScalePlaces:
        return ScalePlaces.of(plain_scale_stride(layout), layout.block[0])

    def experts(self, layout: ExpertsLayout) -> ExpertsBackend:
        return MmaBackend(layout, self.folds(layout.scheme), self.token_scheme(layout.scheme), self.chip)

    def bind(self, layout: Layout, signature: Signature, device: torch.device) -> Gemm:
        layout = layout.blockwise if self.folds(layout.scheme) else layout
        mixed = layout.scheme == MXFP8 and signature.input.itemsize == 1  # the tokens' scales are FP32
        widened = mixed or not self.multiplies(layout.scheme)
        return mma_gemm(layout, signature, widened, self.chip(device.index), device.index)

    def quantize_activations(self, x: torch.Tensor, scheme: Scheme, offset: int, block: Block) -> Quantized:
        converts = scheme.code_dtype == torch.int8 or (capability_of(x.device) or (0, 0)) >= FIRST_WITH_FP8
        if not converts or type(x) is not torch.Tensor or torch.compiler.is_compiling():
            return super().quantize_activations(x, scheme, offset, block)
        chip = Chip.of(x.device.index)
        tokens = x.dtype, scheme.code_dtype, x.shape[1], offset, scheme.rotated
        return Quantizer(Target(chip.target, x.device.index, chip.dependent), *tokens, per_token=block == CHANNEL)(x)
