"""Blackwell's own paths. We have not run them on their chips, so each must first prove itself in a child process."""

import torch

from ..cuda.targets import Version, native_target
from ..kernels.layout import Layout
from ..kernels.moe.problem import ExpertsLayer, ExpertsLayout, ExpertsSignature
from ..kernels.problem import Gemm, Signature
from ..kernels.sm100.dense import sm100_gemm
from ..kernels.sm100.experts import sm100_experts
from ..kernels.sm100.kernel import has_instruction
from ..quant.schemes import MXFP8, Scheme
from .base import compiler_refusal
from .experts import ExpertsBackend, MmaBackend
from .mma import MmaPath


class NativePath(MmaPath):
    """A path that compiles for one chip's own instructions."""

    untried = True
    majors: tuple[int, ...]

    def multiplies(self, scheme: Scheme) -> bool:
        return True

    def token_scheme(self, scheme: Scheme) -> Scheme | None:
        return scheme

    def suits(self, scheme: Scheme, capability: Version) -> bool:
        return capability[0] in self.majors and super().suits(scheme, capability)

    def refusal(self, scheme: Scheme, capability: Version, nvrtc: Version | None) -> str | None:
        if capability[0] not in self.majors:
            wanted = " or ".join(f"{major}.x" for major in self.majors)
            return f"it needs compute capability {wanted} and the GPU has {capability[0]}.{capability[1]}"
        return compiler_refusal(nvrtc, native_target(capability)[1])

    def target(self, capability: Version, nvrtc: Version) -> str:
        return native_target(capability)[0]


class BlackwellPath(NativePath):
    """B200, B300 and Thor: `tcgen05`, and `mma.sync` for what that lacks."""

    name = "blackwell"
    majors = (10, 11)

    def bind(self, layout: Layout, signature: Signature, device: torch.device) -> Gemm:
        chip = self.chip(device.index)
        mixed = layout.scheme == MXFP8 and signature.input.itemsize == 1  # the tokens' scales are FP32
        if mixed or not has_instruction(layout.scheme, chip.target):
            return super().bind(layout, signature, device)
        return sm100_gemm(layout, signature, chip, device.index)

    def experts(self, layout: ExpertsLayout) -> ExpertsBackend:
        return _Backend(layout, False, layout.scheme, self.chip)


class _Backend(MmaBackend):
    """Both kernels read the same packing."""

    def bind(self, signature: ExpertsSignature, device: torch.device) -> ExpertsLayer:
        chip = self._chip(device.index)
        if not has_instruction(self.layout.scheme, chip.target):
            return super().bind(signature, device)
        return sm100_experts(self.layout, signature, chip, device.index)
