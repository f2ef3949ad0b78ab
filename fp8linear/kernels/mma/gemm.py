"""Turns a config into launches."""

import struct
from typing import NamedTuple

import torch

from ...cuda import driver
from ...cuda.compiler import Source
from ...quant.quantized import Quantized
from ...quant.rotation import rotate
from ...quant.schemes import BLOCK_K, MXFP8, ceil_div, round_up
from ..launch import PlannedGemm
from ..problem import Layout, Signature
from ..quantizer import C_TYPES, TOKENS_FORMAT, Quantizer, readable
from .configs import Chip, Config, Operands
from .heuristics import planner_for

_PROBLEM = struct.Struct(f"{TOKENS_FORMAT}PqqPPPP6i")  # csrc/mma/problem.cuh
_CHUNK = 16  # bytes that one copy moves
_BAND_TOKENS = 1024


class Step(NamedTuple):
    """All that a call needs for one number of tokens."""

    launch: driver.Launch
    quantize: driver.Launch | None
    band_bits: int
    box_rows: int = 0  # of weights, for a kernel that reads through tensor maps


class MmaGemm(PlannedGemm[Step]):
    def __init__(
        self, layout: Layout, signature: Signature, widened: bool, chip: Chip, index: int, config: Config | None = None
    ) -> None:
        """`widened` multiplies in 16 bits. `config` overrides the planner, for tests and tuning."""
        super().__init__(layout, signature, index)
        self._widened, self._chip = widened, chip
        code = layout.scheme.code_dtype

        self._quantizer = None
        if not widened:
            self._token = code
            if not self._takes_codes:
                tokens = signature.input, code, self._k, self._offset, index, layout.scheme.rotated
                self._quantizer = Quantizer(chip.target, *tokens, dependent=False, mx=layout.scheme == MXFP8)
        elif self._takes_codes:
            self._token = torch.bfloat16  # holds every code exactly
        else:
            self._token = torch.float32 if layout.scheme.rotated else signature.input
        quantized_here = self._quantizer is not None
        self.operands = Operands(self._token.itemsize, layout.block[0], quantized_here, layout.scheme.rotated)
        self._planner = planner_for(chip, self.operands, layout.n, self._k_blocks, layout.batch_invariant)
        self._forced = config

    def source_of(self, config: Config) -> Source:
        """The kernel for `config`. N and K are arguments, so layers of all shapes share it."""
        layout, signature = self._layout, self._signature
        defines: dict[str, int | str] = {
            "INPUT": C_TYPES[signature.input if config.fused else self._token],
            "CODE": C_TYPES[layout.scheme.code_dtype],
            "OUTPUT": C_TYPES[signature.output],
            "BIAS": C_TYPES[signature.bias],
            "ACCUMULATE": signature.accumulate,
            "WIDENED": self._widened,
            "SCALED_INPUT": self._takes_codes or not (self._widened or config.fused),
            "ROTATED": config.fused and layout.scheme.rotated,
            "ALIGNED": not config.fused or self._aligned,
            "ALIGNED_OUT": layout.n % 8 == 0,
            "SCALE_ROWS": layout.block[0],
            "TOKEN_SCALE_ROWS": signature.scale_rows,
            "MX": layout.scheme == MXFP8,
            "BLOCK_SCALED": self._chip.block_scaled and self._token == torch.float8_e4m3fn,
            **config.defines(self.operands),
        }
        return Source.of("mma_gemm", self._chip.target, defines)

    def sources(self) -> list[Source]:
        return [*self._gemm_sources(), *([self._quantizer.source] if self._quantizer else [])]

    def _gemm_sources(self) -> list[Source]:
        return [self.source_of(config) for config in ([self._forced] if self._forced else self._planner.configs)]

    def linear(
        self, x: torch.Tensor, codes: torch.Tensor, scales: torch.Tensor, bias: torch.Tensor | None, out: torch.Tensor
    ) -> None:
        m = out.numel() // self._n
        step = self._steps.get(m) or self._step(m)
        if self._quantizer is None:
            if self._layout.scheme.rotated:
                x = rotate(x.reshape(m, self._k).float())
            x, tokens = self._copyable(x, m)
            self._multiply(step, (*tokens, 0, 0, 0), codes, scales, bias, out)
            return
        x, stride = readable(x, self._k, self._aligned)
        if step.quantize is None:
            self._multiply(step, (x.data_ptr(), stride, m, self._k, self._offset, 0, 0, 0), codes, scales, bias, out)
            return
        width = self._k_blocks * BLOCK_K
        scratch = codes.new_empty(m * (width + 4 * self._k_blocks))
        x_codes = scratch.data_ptr()
        x_scales = x_codes + m * width
        step.quantize(self._quantizer.arguments(x.data_ptr(), stride, m, x_codes, x_scales, 0, 0, 0, 0))
        self._multiply(step, (x_codes, width, m, width, 0, x_scales, 1, m), codes, scales, bias, out)

    def linear_quantized(
        self, x: Quantized, codes: torch.Tensor, scales: torch.Tensor, bias: torch.Tensor | None, out: torch.Tensor
    ) -> None:
        m = x.shape[0]
        step = self._steps.get(m) or self._step(m)
        _held, tokens = self._copyable(x.codes.to(self._token) if self._widened else x.codes.view(torch.uint8), m)
        self._multiply(step, (*tokens, x.scales.data_ptr(), *x.scales.stride()), codes, scales, bias, out)

    def _copyable(self, x: torch.Tensor, m: int) -> tuple[torch.Tensor, tuple[int, ...]]:
        """`x`, or a zero-filled copy if it does not lie in whole aligned chunks; and its struct Tokens."""
        k, offset, chunk = self._k, self._offset, _CHUNK // x.element_size()
        x, stride = readable(x, k, False)
        if (k | offset | stride) % chunk == 0 and stride >= k and x.data_ptr() % _CHUNK == 0:
            return x, (x.data_ptr(), stride, m, k, offset)
        width = round_up(offset + k, chunk)
        padded = x.new_zeros((m, width))
        padded[:, offset : offset + k] = x.reshape(m, k)
        return padded, (padded.data_ptr(), width, m, width, 0)

    def _multiply(
        self,
        step: Step,
        tokens: tuple[int, ...],
        codes: torch.Tensor,
        scales: torch.Tensor,
        bias: torch.Tensor | None,
        out: torch.Tensor,
    ) -> None:
        """`tokens` is a struct Tokens, then the address and the two strides of their scales."""
        if bias is not None:
            bias = bias.contiguous()
        aligned = out.clone() if out.data_ptr() % _CHUNK else out
        addresses = codes.data_ptr(), scales.data_ptr(), 0 if bias is None else bias.data_ptr(), aligned.data_ptr()
        scale_bits = self._signature.scale_rows.bit_length() - 1
        sizes = self._n, self._k_blocks, self._whole, scale_bits, self._tail, step.band_bits
        self._launch(step, _PROBLEM.pack(*tokens, *addresses, *sizes), tokens, addresses[0])
        if aligned is not out:
            out.copy_(aligned)

    def _launch(self, step: Step, problem: bytes, tokens: tuple[int, ...], codes: int) -> None:
        step.launch(problem)

    def _plan(self, m: int) -> Step:
        config = self._forced or self._planner.plan(m)
        (kernel,) = driver.load([self.source_of(config)], self._index)
        tiles = ceil_div(m, config.tokens)
        band_bits = (min(tiles, _BAND_TOKENS // config.tokens) - 1).bit_length()
        grid = ceil_div(self._n, config.rows) << band_bits, ceil_div(tiles, 1 << band_bits)
        launch = driver.Launch(kernel, grid, 32 * config.warps, config.shared(self.operands), dependent=False)
        quantize = self._quantizer.launch_for(m) if self._quantizer and not config.fused else None
        return Step(launch, quantize, band_bits)
