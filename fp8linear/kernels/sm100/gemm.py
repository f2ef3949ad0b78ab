"""A dense layer on the `tcgen05` kernel: turns the heuristics' choice of config into launches."""

from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from ...cuda import driver
from ...cuda.compiler import Source
from ...quant.activation import Activation
from ...quant.quantized import Quantized
from ...quant.schemes import BLOCK_K, CHANNEL, MOST_TOKENS_BY_BLOCK, MXFP8, ceil_div
from ..arguments import Problem, Span, Tokens
from ..launch import MOST_TOKENS_TO_PREFETCH, PlannedGemm, fill_problem
from ..mma.configs import Chip
from ..packing import CHUNK
from ..problem import Gemm, Layout, Norm, Signature
from ..quantizer import Quantizer, TokenScales, readable
from . import heuristics
from .configs import GATED, Config
from .kernel import Gate, Launch, Variant, can_gate

_IDLE_CLOCKS = 2600  # for which DRAM would rest between one kernel's last load and the next one's first


class _Plan(NamedTuple):
    template: Problem
    launch: Launch
    quantizer: Quantizer
    quantize: driver.Launch | None
    prefetched: int  # bytes of weights, by the kernel that quantizes


class Sm100Gemm(PlannedGemm[_Plan]):
    def __init__(
        self,
        layout: Layout,
        signature: Signature,
        chip: Chip,
        index: int,
        config: Config | None = None,
        gate: Gate | None = None,
    ) -> None:
        """`config` overrides the heuristics, for tests and tuning. With a `gate` the output is half as wide."""
        stride = 0 if layout.block == CHANNEL else ceil_div(layout.n, layout.block[0])
        super().__init__(layout, signature, index, stride)
        self._chip, self._forced, self._gate, self._columns = chip, config, gate, layout.n // (2 if gate else 1)
        self._layer = heuristics.Layer(layout.n, self._k_blocks, chip.sms, chip.dram_bytes, layout.batch_invariant)

    def config_for(self, m: int) -> Config:
        return self._forced or heuristics.config_for(m, self._layer)

    def _per_token(self, m: int) -> bool:
        return self._signature.per_token if self._takes_codes else self._layout.token_block(m) == CHANNEL

    def _variant(self, config: Config, per_token: bool) -> Variant:
        return Variant(config, self._layout, self._signature, per_token, self._gate)

    def _quantizer(self, per_token: bool) -> Quantizer:
        scheme, signature = self._layout.scheme, self._signature
        tokens = signature.input, scheme.code_dtype, self._k, self._offset, self._index, scheme.rotated
        return Quantizer(self._chip.target, *tokens, mx=scheme == MXFP8, fused=signature.fused, per_token=per_token)

    def sources(self) -> list[Source]:
        few = range(1, MOST_TOKENS_BY_BLOCK + 1)
        many = [self._forced] if self._forced else heuristics.configs_for(self._layer)
        uses = [(self.config_for(m), self._per_token(m)) for m in few if not self._gate]
        uses += [(config, self._per_token(few.stop)) for config in many]
        sources = [self._variant(*use).source(self._chip.target) for use in dict.fromkeys(uses)]
        kinds = () if self._takes_codes else dict.fromkeys(per_token for _, per_token in uses)
        return sources + [self._quantizer(per_token).source for per_token in kinds]

    def variants(self, m: int) -> dict[str, Gemm]:
        layout, facts = self._layout, (self._signature, self._chip, self._index)
        configs = heuristics.suited_to(m, self._k_blocks, layout.batch_invariant)
        return {str(config): Sm100Gemm(layout, *facts, config) for config in configs}

    def linear(self, x: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None, out: Tensor) -> None:
        x, stride = readable(x, self._k, self._aligned)
        self._quantize_and_multiply(x, stride, None, codes, scales, bias, out)

    def linear_fused(
        self, x: Tensor, norm: Norm | None, codes: Tensor, scales: Tensor, bias: Tensor | None, out: Tensor
    ) -> None:
        self._quantize_and_multiply(x, x.shape[-1], norm, codes, scales, bias, out)

    def linear_quantized(self, x: Quantized, codes: Tensor, scales: Tensor, bias: Tensor | None, out: Tensor) -> None:
        m = x.shape[0]
        plan = self._plans.get(m) or self._new_plan(m)
        _held, tokens = self._copyable(x.codes.view(torch.uint8), m)
        token_scales = x.scales.data_ptr(), x.scales.stride(0), x.scales.stride(1)
        self._multiply(plan, tokens, token_scales, codes, scales, bias, out)

    @cached_property
    def with_swiglu(self) -> "Sm100Gemm | None":
        """This GEMM with SwiGLU in its epilogue, if it can have that. It serves only some M, so is not invariant."""
        layout, scheme = self._layout, self._layout.scheme
        if layout.batch_invariant or not can_gate(layout, self._signature):
            return None
        # Otherwise the next layer wants other scales than FP32 ones for each K block.
        quantizes = self._signature.codes_out and scheme != MXFP8 and layout.block != CHANNEL
        gate = Gate(Activation("silu"), quantizes)
        return Sm100Gemm(layout, self._signature, self._chip, self._index, GATED, gate)

    def swiglu(
        self, x: Tensor, norm: Norm | None, codes: Tensor, scales: Tensor, bias: Tensor | None
    ) -> Tensor | Quantized | None:
        if (gemm := self.with_swiglu) is None:
            return None
        m, width = len(x), self._n // 2
        if not (self._forced == GATED or heuristics.gate_pays(m, self._layer)):
            return None
        x, stride = readable(x, self._k, self._aligned)
        if not (gemm._gate and gemm._gate.quantizes):
            out = x.new_empty((m, width))
            gemm._quantize_and_multiply(x, stride, norm, codes, scales, bias, out)
            return out
        out = x.new_empty((m, width), dtype=self._layout.scheme.code_dtype)
        out_scales = x.new_empty((width // BLOCK_K, m), dtype=torch.float32)
        gemm._quantize_and_multiply(x, stride, norm, codes, scales, bias, out, out_scales)
        return Quantized(out, out_scales.T, (1, BLOCK_K))

    def _quantize_and_multiply(
        self,
        x: Tensor,
        stride: int,
        norm: Norm | None,
        codes: Tensor,
        scales: Tensor,
        bias: Tensor | None,
        out: Tensor,
        out_scales: Tensor | None = None,
    ) -> None:
        m = out.numel() // self._columns
        plan = self._plans.get(m) or self._new_plan(m)
        assert plan.quantize
        scratch = codes.new_empty(plan.quantizer.scratch_bytes(m))
        prefetch = (Span(codes.data_ptr(), plan.prefetched), Span()) if plan.prefetched else None
        tokens = plan.quantizer.run(plan.quantize, x, stride, scratch, m, norm, prefetch)
        self._multiply(plan, *tokens, codes, scales, bias, out, out_scales)

    def _multiply(
        self,
        plan: _Plan,
        tokens: Tokens,
        token_scales: TokenScales,
        codes: Tensor,
        scales: Tensor,
        bias: Tensor | None,
        out: Tensor,
        out_scales: Tensor | None = None,
    ) -> None:
        bias = None if bias is None else bias.contiguous()
        aligned = out.clone() if out.data_ptr() % CHUNK else out
        problem = fill_problem(plan.template, tokens, token_scales, codes, scales, bias, aligned)
        if out_scales is not None:
            problem.experts.out_scales, problem.experts.out_scale_stride = out_scales.data_ptr(), tokens.rows
        plan.launch(problem)
        if aligned is not out:
            out.copy_(aligned)

    def _plan(self, m: int) -> _Plan:
        config, per_token, chip = self.config_for(m), self._per_token(m), self._chip
        variant, quantizer = self._variant(config, per_token), self._quantizer(per_token)
        blocks = config.blocks(config.tiles(m, self._n), chip.sms)
        launch = Launch(variant, variant.source(chip.target), self._index, blocks)

        head = min(self._whole, ceil_div(round(_IDLE_CLOCKS * chip.sms * chip.dram_bytes), self._n * BLOCK_K))
        if m > MOST_TOKENS_TO_PREFETCH or not head:
            by_gemm = by_quantizer = 0
        elif config.blocks_per_sm > 1 or self._takes_codes:
            # A quantizer that prefetches anything lets the GEMM start at once.
            by_gemm, by_quantizer = ceil_div(head, config.splits), CHUNK
        else:  # a block that fills an SM starts too late
            by_gemm, by_quantizer = 0, head * self._n * BLOCK_K
        quantize = None if self._takes_codes else quantizer.launch_for(m)
        return _Plan(self._template(0, by_gemm), launch, quantizer, quantize, by_quantizer)
