"""A dense layer on the `mma.sync` kernel: turns the heuristics' choice of config into launches."""

from typing import NamedTuple

import torch

from ...cuda import driver
from ...cuda.compiler import Source
from ...quant.quantized import Quantized
from ...quant.rotation import rotate
from ...quant.schemes import MXFP8, ceil_div, round_up
from ..arguments import Problem, TokenArguments, Tokens
from ..launch import NO_SCALES, PlannedGemm, TokenScales, epilogue_defines, fill_problem
from ..problem import Layout, Signature
from ..quantizer import C_TYPES, Quantizer, readable
from .configs import Chip, Config, Operands
from .heuristics import planner_for

_CHUNK = 16  # bytes that one copy moves
BAND_TOKENS = 1024


class Plan(NamedTuple):
    template: Problem
    launch: driver.Launch
    quantize: driver.Launch | None
    box_rows: int = 0  # of weights, for a kernel that reads through tensor maps


class MmaGemm(PlannedGemm[Plan]):
    def __init__(
        self, layout: Layout, signature: Signature, widened: bool, chip: Chip, index: int, config: Config | None = None
    ) -> None:
        """`widened` multiplies in 16 bits. `config` overrides the heuristics, for tests and tuning."""
        super().__init__(layout, signature, index, ceil_div(layout.n, layout.block[0]))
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
            **epilogue_defines(layout, signature, 8),
            "INPUT": C_TYPES[signature.input if config.fused else self._token],
            "CODE": C_TYPES[layout.scheme.code_dtype],
            "WIDENED": self._widened,
            "SCALED_INPUT": self._takes_codes or not (self._widened or config.fused),
            "ROTATED": config.fused and layout.scheme.rotated,
            "ALIGNED": not config.fused or self._aligned,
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
        plan = self._plans.get(m) or self._new_plan(m)
        if self._quantizer is None:
            if self._layout.scheme.rotated:
                x = rotate(x.reshape(m, self._k).float())
            x, tokens = self._copyable(x, m)
            self._multiply(plan, tokens, NO_SCALES, codes, scales, bias, out)
            return
        x, stride = readable(x, self._k, self._aligned)
        if plan.quantize is None:
            tokens = Tokens(values=x.data_ptr(), stride=stride, rows=m, columns=self._k, offset=self._offset)
            self._multiply(plan, tokens, NO_SCALES, codes, scales, bias, out)
            return
        scratch = codes.new_empty(self._quantizer.scratch_bytes(m))
        work = self._quantizer.arguments(x.data_ptr(), stride, m, scratch.data_ptr())
        plan.quantize(TokenArguments(work))
        self._multiply(plan, *self._quantizer.results(work, m), codes, scales, bias, out)

    def linear_quantized(
        self, x: Quantized, codes: torch.Tensor, scales: torch.Tensor, bias: torch.Tensor | None, out: torch.Tensor
    ) -> None:
        m = x.shape[0]
        plan = self._plans.get(m) or self._new_plan(m)
        _held, tokens = self._copyable(x.codes.to(self._token) if self._widened else x.codes.view(torch.uint8), m)
        token_scales = x.scales.data_ptr(), x.scales.stride(0), x.scales.stride(1)
        self._multiply(plan, tokens, token_scales, codes, scales, bias, out)

    def _copyable(self, x: torch.Tensor, m: int) -> tuple[torch.Tensor, Tokens]:
        """`x`, or a zero-filled copy if it does not lie in whole aligned chunks; and its description."""
        k, offset, chunk = self._k, self._offset, _CHUNK // x.element_size()
        x, stride = readable(x, k, False)
        if (k | offset | stride) % chunk == 0 and stride >= k and x.data_ptr() % _CHUNK == 0:
            return x, Tokens(values=x.data_ptr(), stride=stride, rows=m, columns=k, offset=offset)
        width = round_up(offset + k, chunk)
        padded = x.new_zeros((m, width))
        padded[:, offset : offset + k] = x.reshape(m, k)
        return padded, Tokens(values=padded.data_ptr(), stride=width, rows=m, columns=width)

    def _multiply(
        self,
        plan: Plan,
        tokens: Tokens,
        token_scales: TokenScales,
        codes: torch.Tensor,
        scales: torch.Tensor,
        bias: torch.Tensor | None,
        out: torch.Tensor,
    ) -> None:
        bias = None if bias is None else bias.contiguous()
        aligned = out.clone() if out.data_ptr() % _CHUNK else out
        self._launch(plan, fill_problem(plan.template, tokens, token_scales, codes, scales, bias, aligned))
        if aligned is not out:
            out.copy_(aligned)

    def _launch(self, plan: Plan, problem: Problem) -> None:
        plan.launch(problem)

    def _plan(self, m: int) -> Plan:
        config = self._forced or self._planner.plan(m)
        (kernel,) = driver.load([self.source_of(config)], self._index)
        tiles = ceil_div(m, config.block_m)
        band_bits = (min(tiles, BAND_TOKENS // config.block_m) - 1).bit_length()
        grid = ceil_div(self._n, config.block_n) << band_bits, ceil_div(tiles, 1 << band_bits)
        launch = driver.Launch(kernel, grid, 32 * config.warps, config.shared(self.operands), dependent=False)
        quantize = self._quantizer.launch_for(m) if self._quantizer and not config.fused else None
        return Plan(self._template(band_bits), launch, quantize)
