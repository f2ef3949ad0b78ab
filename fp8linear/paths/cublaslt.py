"""MXFP8 on Blackwell by our quantizer and PyTorch's block-scaled GEMM. We have never run that product."""

from dataclasses import replace

import torch
from torch.nn.functional import pad

from ..cuda import driver
from ..cuda.targets import Version, oldest_nvrtc
from ..kernels import mx_quantizer
from ..kernels.layout import Layout
from ..kernels.mma.configs import Chip
from ..kernels.moe.problem import ExpertsLayout
from ..kernels.problem import Gemm, Signature
from ..quant.grid import scale_grid
from ..quant.quantized import Quantized
from ..quant.schemes import MXFP8, Scheme, round_up
from .base import Path, compiler_refusal
from .experts import ExpertsBackend, MmaBackend
from .weight_only import WeightOnlyPath

_MAJORS = (10, 11, 12)
_ROWS, _RUN = 16, 32  # what N and K must be multiples of
_INVARIANT_TOKENS = 128


class CublasLtPath(Path):
    name = "cublaslt"
    untried = True

    def token_scheme(self, scheme: Scheme) -> Scheme | None:
        return MXFP8

    def suits(self, scheme: Scheme, capability: Version) -> bool:
        return scheme == MXFP8 and capability[0] in _MAJORS

    def refusal(self, scheme: Scheme, capability: Version, nvrtc: Version | None) -> str | None:
        if capability[0] not in _MAJORS:
            return f"it needs compute capability 10.x to 12.x and the GPU has {capability[0]}.{capability[1]}"
        return (
            compiler_refusal(nvrtc, oldest_nvrtc(capability))
            if scheme == MXFP8
            else f"it runs only mxfp8, not {scheme.name}"
        )

    def pack(self, weight: Quantized) -> tuple[torch.Tensor, torch.Tensor]:
        (n, k), offset = weight.shape, weight.offset
        codes = pad(weight.codes.view(torch.uint8), (offset, -(offset + k) % _RUN, 0, -n % _ROWS))
        return codes.contiguous(), mx_quantizer.swizzle(weight.scales)

    def unpack(self, layout: Layout, codes: torch.Tensor, scales: torch.Tensor) -> Quantized:
        n, k, offset = layout.n, layout.k, layout.offset
        grid = mx_quantizer.unswizzle(scales, *scale_grid((n, k), layout.block, offset))
        return Quantized(codes[:n, offset : offset + k].view(MXFP8.code_dtype), grid, layout.block, offset)

    def experts(self, layout: ExpertsLayout) -> ExpertsBackend:
        """cuBLASLt's GEMM takes no routing, so experts run on our `mma.sync` kernel, with the same operands."""
        return MmaBackend(layout, False, MXFP8, Chip.of)

    def bind(self, layout: Layout, signature: Signature, device: torch.device) -> Gemm:
        return _CublasLtGemm(self, layout, signature, device)


class _CublasLtGemm(Gemm):
    def __init__(self, path: CublasLtPath, layout: Layout, signature: Signature, device: torch.device) -> None:
        self._path, self.layout, self._signature, self._index = path, layout, signature, device.index
        self._target = Chip.of(device.index).target
        # PyTorch's product takes no FP32 scales on these chips, so tokens that have them meet repacked weights.
        self._exact_path = WeightOnlyPath()
        if signature.input.itemsize == 1:
            self._exact = self._exact_path.bind(replace(layout, path=self._exact_path.name), signature, device)
        fuses_bias = signature.bias is None or signature.bias == signature.output != torch.float32
        self._direct = fuses_bias and not (layout.n % _ROWS or signature.accumulate or layout.batch_invariant)

    def prepare(self) -> None:
        if self._signature.input.itemsize == 1:
            self._exact.prepare()
        else:
            kernel = self._target, self._signature.input, True, False, True, True, True
            sources = [mx_quantizer.source_for(*kernel, streaming) for streaming in (False, True)]
            driver.load(sources, self._index, wants_l1=True)

    def linear(
        self, x: torch.Tensor, codes: torch.Tensor, scales: torch.Tensor, bias: torch.Tensor | None, out: torch.Tensor
    ) -> None:
        n, k, offset = self.layout.n, self.layout.k, self.layout.offset
        x, out, bias = x.detach().reshape(-1, k), out.view(-1, n), None if bias is None else bias.detach()
        if k != codes.shape[1]:
            x = pad(x, (offset, codes.shape[1] - offset - k))
        if self._direct and out.data_ptr() % 256 == 0:
            self._multiply(x, codes, scales, None if bias is None else bias.contiguous(), out)
            return
        # cuBLASLt picks its order of summation by the shape, so an invariant layer gives it one shape.
        step = _INVARIANT_TOKENS if self.layout.batch_invariant else len(x)
        padded = pad(x, (0, 0, 0, -len(x) % step)) if len(x) % step else x
        sums = x.new_empty((round_up(len(x), step), len(codes)), dtype=torch.float32)
        for tokens, rows in zip(padded.split(step), sums.split(step), strict=True):
            self._multiply(tokens, codes, scales, None, rows)
        sums = sums[: len(x), :n] if bias is None else sums[: len(x), :n] + bias
        out.add_(sums) if self._signature.accumulate else out.copy_(sums)

    def linear_quantized(
        self, x: Quantized, codes: torch.Tensor, scales: torch.Tensor, bias: torch.Tensor | None, out: torch.Tensor
    ) -> None:
        self._exact.linear_quantized(
            x, *self._exact_path.pack(self._path.unpack(self.layout, codes, scales)), bias, out
        )

    def _multiply(
        self, x: torch.Tensor, codes: torch.Tensor, scales: torch.Tensor, bias: torch.Tensor | None, out: torch.Tensor
    ) -> None:
        tokens, _ = mx_quantizer.quantize(x, self._target, rows=True, columns=False, round_up=True, swizzled=True)
        assert tokens
        a, b = tokens[0], codes.view(MXFP8.code_dtype).T
        a_scales, b_scales = (each.view(torch.float8_e8m0fnu) for each in (tokens[1], scales))
        torch._scaled_mm(a, b, a_scales, b_scales, bias, out_dtype=out.dtype, out=out)
