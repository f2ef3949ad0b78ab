"""H100 and H200: `wgmma` on FP8 or INT8 codes, promoted to FP32 after every 128 of K."""

from dataclasses import replace

import torch

from ..cuda.targets import Target, Version, oldest_nvrtc
from ..kernels import packing
from ..kernels.arguments import ScalePlaces
from ..kernels.layout import Layout
from ..kernels.moe.problem import ExpertsLayout
from ..kernels.problem import Gemm, Signature
from ..kernels.quantizer import Quantizer, can_fuse_steps
from ..kernels.sm90 import weight_scales
from ..kernels.sm90.dense import sm90_gemm
from ..kernels.sm90.kernel import TARGET
from ..quant import folding
from ..quant.quantized import Quantized
from ..quant.schemes import BLOCK_K, CHANNEL, FP8_BLOCK, MXFP8, Block, Scheme, ceil_div
from .base import Path, compiler_refusal
from .experts import ExpertsBackend, WgmmaBackend


class HopperPath(Path):
    name = "hopper"

    def suits(self, scheme: Scheme, capability: Version) -> bool:
        return tuple(capability) == (9, 0)

    def refusal(self, scheme: Scheme, capability: Version, nvrtc: Version | None) -> str | None:
        if tuple(capability) != (9, 0):
            return f"it needs compute capability 9.0 and the GPU has {capability[0]}.{capability[1]}"
        return compiler_refusal(nvrtc, oldest_nvrtc(capability))

    def target(self, capability: Version, nvrtc: Version) -> str:
        return TARGET

    def folds(self, scheme: Scheme) -> bool:
        return scheme == MXFP8

    def fuses(self, layout: Layout) -> bool:
        return can_fuse_steps(layout)

    def pack(self, weight: Quantized) -> tuple[torch.Tensor, torch.Tensor]:
        factors = None
        if self.folds(weight.scheme):
            weight, factors = folding.as_factors(weight)
        codes, scales = packing.pack(weight)
        if not (rows := weight_scales.shared_rows(weight.block, weight.run)):
            return codes, weight_scales.join_factors(scales[:0], scales[0])
        scales = weight_scales.spread(scales[:, :: rows // weight.block[0]], weight.shape[0], rows)
        return codes, scales if factors is None else weight_scales.join_factors(scales, factors)

    def unpack(self, layout: Layout, codes: torch.Tensor, scales: torch.Tensor) -> Quantized:
        n = layout.n
        if self.folds(layout.scheme):
            blocks = replace(layout, scheme=FP8_BLOCK, block=FP8_BLOCK.block, run=1)
            scales, factors = weight_scales.split_factors(scales, n)
            return folding.from_factors(self.unpack(blocks, codes, scales), factors)
        if not (rows := weight_scales.rows_of(layout)):
            return packing.unpack(layout, codes, weight_scales.split_factors(scales, n)[1][None])
        scales = weight_scales.gather(scales, n, rows)
        if rows > layout.block[0]:
            scales = scales.repeat_interleave(rows, dim=1)[:, :n]
        return packing.unpack(layout, codes, scales)

    def scale_places(self, layout: Layout) -> ScalePlaces:
        rows = weight_scales.rows_of(layout)
        places = ScalePlaces.of(weight_scales.stride(layout.n, rows), weight_scales.RUN if rows > 1 else 1, rows == 1)
        if self.folds(layout.scheme):
            places.factors = places.stride * ceil_div(layout.offset + layout.k, BLOCK_K)
        return places

    def experts(self, layout: ExpertsLayout) -> ExpertsBackend:
        return WgmmaBackend(layout, self.folds(layout.scheme))

    def bind(self, layout: Layout, signature: Signature, device: torch.device) -> Gemm:
        return sm90_gemm(layout, signature, device.index)

    def quantize_activations(self, x: torch.Tensor, scheme: Scheme, offset: int, block: Block) -> Quantized:
        if type(x) is not torch.Tensor or torch.compiler.is_compiling():  # a tracer's tensors have no address
            return super().quantize_activations(x, scheme, offset, block)
        tokens = x.dtype, scheme.code_dtype, x.shape[1], offset, scheme.rotated
        return Quantizer(Target(TARGET, x.device.index), *tokens, per_token=block == CHANNEL)(x)
