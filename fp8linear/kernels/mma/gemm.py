"""A dense layer on the `mma.sync` kernel: turns the heuristics' choice of config into launches."""

import secrets
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import torch

from ...cuda import driver
from ...cuda.compiler import Source
from ...quant.activation import Activation
from ...quant.quantized import Quantized
from ...quant.rotation import rotate
from ...quant.schemes import BLOCK_K, CHANNEL, MOST_TOKENS_BY_BLOCK, MXFP8, ceil_div
from ..arguments import MmaArguments, Problem, Span, SplitK, Tokens
from ..launch import MOST_TOKENS_TO_PREFETCH, NO_SCALES, PlannedGemm, epilogue_defines, fill_problem
from ..packing import CHUNK
from ..problem import Gemm, Layout, Norm, Signature
from ..quantizer import C_TYPES, Quantizer, TokenScales, activation_defines, readable
from .configs import BAND_TOKENS, Chip, Config, Operands
from .heuristics import ANY_TOKENS, Planner, planner_for

_TAG = secrets.randbits(64) | 1  # marks split-K's messages; no result depends on it
_NO_SPLIT = SplitK(splits=1)

PREFETCH_CLOCKS = 1300
"""For which DRAM would be idle between one kernel's last load and the next one's first."""


class Route(NamedTuple):
    """How some numbers of tokens reach the tensor cores: with a scale for each K block, or one for each token."""

    per_token: bool
    operands: Operands
    planner: Planner
    quantizer: Quantizer | None


class Plan(NamedTuple):
    template: Problem
    launch: driver.Launch
    quantizer: Quantizer | None
    quantize: driver.Launch | None
    splits: int
    workspace_bytes: int


class MmaGemm(PlannedGemm[Plan]):
    def __init__(
        self,
        layout: Layout,
        signature: Signature,
        widened: bool,
        chip: Chip,
        index: int,
        config: Config | None = None,
        gated: bool = False,
    ) -> None:
        """`widened` multiplies in 16 bits. `config` overrides the heuristics, for tests and tuning.

        If `gated`, the output is half as wide: SwiGLU of the product's halves.
        """
        self._by_row = layout.block == CHANNEL
        super().__init__(layout, signature, index, 0 if self._by_row else ceil_div(layout.n, layout.block[0]))
        self._widened, self._chip, self._forced, self._gated = widened, chip, config, gated
        self._columns = layout.n >> gated
        if not widened:
            self._token = layout.scheme.code_dtype
        elif self._takes_codes:
            self._token = torch.bfloat16  # holds every code exactly
        else:
            self._token = torch.float32 if layout.scheme.rotated else signature.input

        self._quantizes = not (widened or self._takes_codes)
        if self._quantizes and layout.takes_token_scales:
            few, many = ANY_TOKENS[:MOST_TOKENS_BY_BLOCK], ANY_TOKENS[MOST_TOKENS_BY_BLOCK:]
            self.routes = [self._route(False, few), self._route(True, many)]
        else:
            self.routes = [self._route(signature.per_token, ANY_TOKENS)]
        self.operands = self.routes[0].operands

    def _route(self, per_token: bool, tokens: range) -> Route:
        layout, signature, chip, scheme = self._layout, self._signature, self._chip, self._layout.scheme
        widens_tokens = self._token == torch.int8 and chip.has_slow_int8
        integer = self._token == torch.int8 and not widens_tokens
        operands = Operands(
            self._token.itemsize,
            BLOCK_K if self._by_row else layout.block[0],
            raw=self._quantizes and not (per_token or signature.fused or widens_tokens),
            rotated=scheme.rotated,
            fp8=self._token == torch.float8_e4m3fn,
            integer=per_token and integer,  # no such token is wide enough to overflow an int32
            gated=self._gated,
            widens_tokens=widens_tokens,
        )
        quantizer = None
        if self._quantizes:
            facts = signature.input, scheme.code_dtype, self._k, self._offset, self._index, scheme.rotated
            quantizer = Quantizer(chip.target, *facts, chip.dependent, scheme == MXFP8, signature.fused, per_token)
        planner = planner_for(chip, operands, layout.n, self._k_blocks, layout.batch_invariant, tokens=tokens)
        return Route(per_token, operands, planner, quantizer)

    def route_for(self, m: int) -> Route:
        return self.routes[-1 if self._layout.token_block(m) == CHANNEL else 0]

    def source_of(self, config: Config, route: Route | None = None) -> Source:
        """The kernel for `config`, by default for few tokens. N and K are arguments, so all shapes share it."""
        layout, signature, route = self._layout, self._signature, route or self.routes[0]
        defines: dict[str, int | str] = {
            **epilogue_defines(layout, signature, 8),
            "INPUT": C_TYPES[signature.input if config.fused else self._token],
            "CODE": C_TYPES[layout.scheme.code_dtype],
            "WIDENED": route.operands.operand_bytes > 1,
            "SCALED_INPUT": self._takes_codes or not (self._widened or config.fused),
            "ROTATED": config.fused and layout.scheme.rotated,
            "ALIGNED": not config.fused or self._aligned,
            "SCALE_ROWS": route.operands.scale_rows,
            "TOKEN_SCALE_ROWS": signature.scale_rows,
            "FACTORS": self._by_row,
            "PER_TOKEN": route.per_token,
            "INTEGER_LOOP": route.operands.integer,
            "MX": layout.scheme == MXFP8,
            "BLOCK_SCALED": self._chip.block_scaled and route.operands.fp8,
            **(activation_defines(Activation("silu"), True) if self._gated else {}),
            **config.defines(route.operands),
        }
        return Source.of("mma_gemm", self._chip.target, defines)

    def sources(self) -> list[Source]:
        sources = []
        for route in reversed(self.routes):
            forced = [self._forced] if self._forced and (route.operands.raw or not self._forced.fused) else []
            sources += [self.source_of(each, route) for each in (forced if self._forced else route.planner.configs)]
            sources += [route.quantizer.source] if route.quantizer else []
        return sources

    def forced(self, config: Config | None, gated: bool | None = None) -> "MmaGemm":
        """The same GEMM, with `config` for every number of tokens."""
        gated = self._gated if gated is None else gated
        return MmaGemm(self._layout, self._signature, self._widened, self._chip, self._index, config, gated)

    def variants(self, m: int) -> dict[str, Gemm]:
        """Each config whose tile suits `m` tokens, and with split-K too if it can have that."""
        planner = self.route_for(m).planner
        reach = min(m, max(config.block_m for config in planner.allowed))
        configs = [config for config in planner.allowed if reach <= 4 * config.block_m <= 16 * max(m, 4)]
        can_split = [each for each in configs if 1 < each.slices <= self._k_blocks // 3 and m <= BAND_TOKENS]
        return {str(each): self.forced(each) for each in (*configs, *(replace(each, splits=3) for each in can_split))}

    def linear(
        self, x: torch.Tensor, codes: torch.Tensor, scales: torch.Tensor, bias: torch.Tensor | None, out: torch.Tensor
    ) -> None:
        m = out.numel() // self._columns
        plan = self._plans.get(m) or self._new_plan(m)
        if self._widened:
            if self._layout.scheme.rotated:
                x = rotate(x.reshape(m, self._k).float())
            x, tokens = self._copyable(x, m)
            self._multiply(plan, tokens, NO_SCALES, codes, scales, bias, out)
            return
        x, stride = readable(x, self._k, self._aligned)
        if plan.quantize is None:
            tokens = Tokens(values=x.data_ptr(), stride=stride, rows=m, columns=self._k, offset=self._offset)
            self._multiply(plan, tokens, NO_SCALES, codes, scales, bias, out)
        else:
            self._quantize_and_multiply(plan, x, stride, None, codes, scales, bias, out)

    def linear_fused(
        self,
        x: torch.Tensor,
        norm: Norm | None,
        codes: torch.Tensor,
        scales: torch.Tensor,
        bias: torch.Tensor | None,
        out: torch.Tensor,
    ) -> None:
        m = out.numel() // self._columns
        plan = self._plans.get(m) or self._new_plan(m)
        self._quantize_and_multiply(plan, x, x.shape[-1], norm, codes, scales, bias, out)

    @cached_property
    def with_swiglu(self) -> "MmaGemm | None":
        """The GEMM that `swiglu` runs. There is none if the halves would have ragged tiles or share scales."""
        return None if self._n % (2 * BLOCK_K) else self.forced(self._forced, gated=True)

    def swiglu(
        self, x: torch.Tensor, norm: Norm | None, codes: torch.Tensor, scales: torch.Tensor, bias: torch.Tensor | None
    ) -> torch.Tensor | None:
        if (gemm := self.with_swiglu) is None:
            return None
        out = x.new_empty((len(x), self._n // 2))
        if norm:
            gemm.linear_fused(x, norm, codes, scales, bias, out)
        else:
            gemm.linear(x, codes, scales, bias, out)
        return out

    def _quantize_and_multiply(
        self,
        plan: Plan,
        x: torch.Tensor,
        stride: int,
        norm: Norm | None,
        codes: torch.Tensor,
        scales: torch.Tensor,
        bias: torch.Tensor | None,
        out: torch.Tensor,
    ) -> None:
        assert plan.quantizer
        assert plan.quantize
        m = out.numel() // self._columns
        scratch = codes.new_empty(plan.quantizer.scratch_bytes(m))
        # A quantizer that prefetches anything lets the GEMM start at once, and that prefetches the rest from every SM.
        prefetch = (Span(codes.data_ptr(), CHUNK), Span()) if plan.template.prefetch_k_blocks else None
        tokens = plan.quantizer.run(plan.quantize, x, stride, scratch, m, norm, prefetch)
        self._multiply(plan, *tokens, codes, scales, bias, out)

    def linear_quantized(
        self, x: Quantized, codes: torch.Tensor, scales: torch.Tensor, bias: torch.Tensor | None, out: torch.Tensor
    ) -> None:
        m = x.shape[0]
        plan = self._plans.get(m) or self._new_plan(m)
        _held, tokens = self._copyable(x.codes.to(self._token) if self._widened else x.codes.view(torch.uint8), m)
        token_scales = x.scales.data_ptr(), x.scales.stride(0), x.scales.stride(1)
        self._multiply(plan, tokens, token_scales, codes, scales, bias, out)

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
        aligned = out.clone() if out.data_ptr() % CHUNK else out
        split_k = _NO_SPLIT
        if plan.splits > 1:
            workspace = codes.new_empty(plan.workspace_bytes)
            split_k = SplitK(workspace.data_ptr(), _TAG, plan.splits)
        problem = fill_problem(plan.template, tokens, token_scales, codes, scales, bias, aligned)
        plan.launch(MmaArguments(problem, split_k))
        if aligned is not out:
            out.copy_(aligned)

    def _plan(self, m: int) -> Plan:
        route, chip = self.route_for(m), self._chip
        config = self._forced or route.planner.plan(m)
        (kernel,) = driver.load([self.source_of(config, route)], self._index)
        tiles = ceil_div(m, config.block_m)
        band_bits = (min(tiles, BAND_TOKENS // config.block_m) - 1).bit_length()
        across, bands = ceil_div(self._n, config.block_n) << band_bits, ceil_div(tiles, 1 << band_bits)
        assert bands == 1 or config.splits == 1
        shape = (across, bands * config.splits), 32 * config.warps, config.shared(route.operands)
        launch = driver.Launch(kernel, *shape, dependent=chip.dependent)

        quantizer = None if config.fused else route.quantizer
        quantize = quantizer.launch_for(m) if quantizer else None
        idle = PREFETCH_CLOCKS * (2 if quantizer and config.eager else 1)  # DRAM idles through a short quantizer too
        head = round(idle * chip.sms * chip.dram_bytes / (self._n * BLOCK_K))
        prefetched = min(max(head, 1), self._whole) if chip.dependent and m <= MOST_TOKENS_TO_PREFETCH else 0
        template = self._template(band_bits, prefetched)
        return Plan(template, launch, quantizer, quantize, config.splits, config.workspace(across))
