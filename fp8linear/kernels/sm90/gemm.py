"""A dense layer on the Hopper kernels: turns the heuristics' choice of config into launches."""

from math import isfinite
from typing import NamedTuple

import torch

from ...cuda import driver, rates
from ...cuda.compiler import Source
from ...quant.quantized import Quantized
from ...quant.schemes import BLOCK_K, CHANNEL, MOST_TOKENS_BY_BLOCK, MXFP8, WHOLE, ceil_div, round_up
from ..arguments import DecodeArguments, PrefillArguments, Problem, Span, Tokens
from ..launch import (
    MOST_TOKENS_TO_PREFETCH,
    NO_MAP,
    NO_SCALES,
    PlannedGemm,
    TokenScales,
    epilogue_defines,
    fill_problem,
)
from ..problem import Gemm, Layout, Norm, Signature
from ..quantizer import C_TYPES, Quantizer, is_aligned, readable
from . import heuristics, weight_scales
from .configs import CONFIGS, SWIGLU_CONFIGS, Config, Decode, Operands
from .cost import Card

TARGET = "sm_90a"

PREFETCH_BYTES = 4.5e6
"""What DRAM delivers between one kernel's last load and the next one's first."""

_MOST_TOKENS_NORMED = 8  # see csrc/sm90/decode_norm.cuh; half as many if they are rotated too
BAND_TOKENS = 4096


class Route(NamedTuple):
    """How some numbers of tokens are quantized and multiplied."""

    signature: Signature  # `per_token` also if it is our own quantizer that gives each token one scale
    layer: heuristics.Layer
    quantizer: Quantizer


class _Plan(NamedTuple):
    route: Route
    config: Config
    template: Problem
    launch: driver.Launch
    quantize: driver.Launch | None
    prefetched: int  # K blocks of weights, by the kernel that quantizes


def source_of(config: Config, layout: Layout, signature: Signature) -> Source:
    """The kernel for `config`. N and K are arguments, so layers of all shapes share it."""
    code, is_decode = layout.scheme.code_dtype, isinstance(config, Decode)
    operands = operands_of(layout, signature)
    source = signature.input if is_decode and not operands.quantized else code
    defines: dict[str, int | str] = {
        **epilogue_defines(layout, signature, 1 if is_decode else 2),
        "INPUT": C_TYPES[source],
        "CODE": C_TYPES[code],
        "ROTATED": layout.scheme.rotated and source != code,
        "SCALE_ROWS": weight_scales.rows_of(layout),
        "FACTORS": layout.scheme == MXFP8 or layout.block == CHANNEL,
        **config.defines(),
    }
    if isinstance(config, Decode):
        defines["ALIGNED"] = source == code or is_aligned(layout.k, layout.offset)
    else:
        defines["BATCH"] = config.batch(operands)
        defines["UNSCALED"] = operands.unscaled
        if not _stores_by_tma(layout, signature):
            defines["BOX_COLUMNS"] = 0
    return Source.of(config.kernel, TARGET, defines)


def operands_of(layout: Layout, signature: Signature) -> Operands:
    scheme, unscaled = layout.scheme, signature.per_token
    quantized = signature.input.itemsize == 1 or signature.fused is not None or unscaled
    row_scales = weight_scales.rows_of(layout) == 1
    return Operands(scheme.code_dtype == torch.int8, row_scales, scheme.rotated, quantized, unscaled)


def _stores_by_tma(layout: Layout, signature: Signature) -> bool:
    return signature.output.itemsize == 2 and layout.n % 8 == 0


class Sm90Gemm(PlannedGemm[_Plan]):
    def __init__(self, layout: Layout, signature: Signature, index: int, config: Config | None = None) -> None:
        """`config` overrides the heuristics, for tests and tuning."""
        super().__init__(layout, signature, index, weight_scales.stride(layout.n, weight_scales.rows_of(layout)))
        self._forced, self._stores_by_tma, self._columns = config, _stores_by_tma(layout, signature), layout.n
        self._routes = [self._new_route(signature, 1, WHOLE)]  # the first that takes a number of tokens serves it
        if layout.takes_token_scales and not self._takes_codes:
            few, many = signature, signature._replace(per_token=True)
            self._routes = [
                self._new_route(few, 1, MOST_TOKENS_BY_BLOCK),
                self._new_route(many, MOST_TOKENS_BY_BLOCK + 1, WHOLE),
            ]
        if signature.fused == "norm" and not layout.batch_invariant and not signature.keeps_norm:
            most, first = _MOST_TOKENS_NORMED >> layout.scheme.rotated, self._routes[0]
            plain = self._new_route(signature._replace(fused=None), 1, most)
            layer = plain.layer._replace(operands=plain.layer.operands._replace(norms=True))
            if isfinite(heuristics.estimate(config or heuristics.config_for(1, layer), 1, layer)):
                rest = self._new_route(first.signature, most + 1, first.layer.tokens[1])
                self._routes[:1] = plain._replace(layer=layer), rest

    def _new_route(self, signature: Signature, fewest: int, most: int) -> Route:
        layout, source = self._layout, torch.bfloat16 if self._takes_codes else signature.input
        tokens = source, layout.scheme.code_dtype, layout.k, layout.offset, self._index, layout.scheme.rotated
        quantizer = Quantizer(TARGET, *tokens, fused=signature.fused, per_token=signature.per_token)
        return Route(signature, self._describe(signature)._replace(tokens=(fewest, most)), quantizer)

    def _describe(self, signature: Signature) -> heuristics.Layer:
        layout, sms = self._layout, torch.cuda.get_device_properties(self._index).multi_processor_count
        operands, card = operands_of(layout, signature), Card.of(rates.of(self._index))
        return heuristics.Layer(layout.n, self._k_blocks, sms, layout.batch_invariant, operands, card=card)

    def _route(self, m: int) -> Route:
        return next(route for route in self._routes if m <= route.layer.tokens[1])

    def _source(self, config: Config, route: Route) -> Source:
        source = source_of(config, self._layout, route.signature)
        return source.with_defines({"NORMS": True}) if route.layer.operands.norms else source

    def sources(self) -> list[Source]:
        sources = []
        for route in self._routes:
            configs = [self._forced] if self._forced else heuristics.configs_for(route.layer)
            sources += [self._source(config, route) for config in configs]
            sources += [] if self._takes_codes or route.layer.operands.norms else [route.quantizer.source]
        return sources

    def variants(self, m: int) -> dict[str, Gemm]:
        # After a separate norm, tiles of eight tokens meet only more tokens than that.
        every_tile = self._signature.fused == "norm" and m <= 2 * _MOST_TOKENS_NORMED

        def serves(config: Config) -> bool:
            suits = (
                m <= MOST_TOKENS_BY_BLOCK and (every_tile or (m > 8) == (config.block_m > 8))
                if isinstance(config, Decode)
                else m > (16 if config.consumers == 1 else MOST_TOKENS_BY_BLOCK)
            )
            return suits and isfinite(heuristics.estimate(config, m, self._route(m).layer))

        arguments = self._layout, self._signature, self._index
        return {str(config): type(self)(*arguments, config) for config in filter(serves, CONFIGS + SWIGLU_CONFIGS)}

    def linear(
        self, x: torch.Tensor, codes: torch.Tensor, scales: torch.Tensor, bias: torch.Tensor | None, out: torch.Tensor
    ) -> None:
        m = out.numel() // self._n
        plan = self._plans.get(m) or self._new_plan(m)
        self._run(plan, *readable(x, self._k, self._aligned), None, codes, scales, bias, out)

    def linear_fused(
        self,
        x: torch.Tensor,
        norm: Norm | None,
        codes: torch.Tensor,
        scales: torch.Tensor,
        bias: torch.Tensor | None,
        out: torch.Tensor,
    ) -> None:
        m = out.numel() // self._n
        self._run(self._plans.get(m) or self._new_plan(m), x, x.shape[-1], norm, codes, scales, bias, out)

    def _run(
        self,
        plan: _Plan,
        x: torch.Tensor,
        stride: int,
        norm: Norm | None,
        codes: torch.Tensor,
        scales: torch.Tensor,
        bias: torch.Tensor | None,
        out: torch.Tensor,
    ) -> None:
        m, quantizer = out.numel() // self._columns, plan.route.quantizer
        if plan.quantize is None:
            tokens = Tokens(values=x.data_ptr(), stride=stride, rows=m, columns=self._k, offset=self._offset)
            return self._multiply(plan, tokens, NO_SCALES, codes, scales, bias, out, norm)
        scratch, prefetch = codes.new_empty(quantizer.scratch_bytes(m)), None
        if plan.prefetched:
            weights = Span(start=codes.data_ptr(), bytes=plan.prefetched * self._n * BLOCK_K)
            prefetch = weights, Span(start=scales.data_ptr(), bytes=plan.prefetched * self._scale_stride * 4)
        quantized = quantizer.run(plan.quantize, x, stride, scratch, m, norm, prefetch)
        self._multiply(plan, *quantized, codes, scales, bias, out)

    def linear_quantized(
        self, x: Quantized, codes: torch.Tensor, scales: torch.Tensor, bias: torch.Tensor | None, out: torch.Tensor
    ) -> None:
        x = x.per_row()
        m, x_codes = x.shape[0], x.codes.view(torch.uint8)
        plan = self._plans.get(m) or self._new_plan(m)
        stride, across = x_codes.stride()
        if self._offset or across != 1 or stride < self._k or (self._k | stride | x_codes.data_ptr()) % 16:
            stride = round_up(self._offset + self._k, 16)
            x_codes = x_codes.new_zeros((m, stride))
            x_codes[:, self._offset : self._offset + self._k] = x.codes.view(torch.uint8)
        x_scales, per_token = x.scales, self._signature.per_token
        bulk_copyable = x_scales.stride(0) == 1 and x_scales.stride(1) % 4 == 0 and x_scales.data_ptr() % 16 == 0
        bulk_copyable &= x_scales.stride(1) >= m  # or the copies, which end on 16 bytes, pass the tensor's end
        if not (bulk_copyable or per_token or isinstance(plan.config, Decode)):
            x_scales = x_scales.new_empty((self._k_blocks, round_up(m, 4)))[:, :m].T.copy_(x_scales)
        tokens = Tokens(values=x_codes.data_ptr(), stride=stride, rows=m, columns=x_codes.shape[1])
        token_scales = x_scales.data_ptr(), x_scales.stride(0), 0 if per_token else x_scales.stride(1)
        aligned = out.clone() if out.data_ptr() % 16 else out
        self._multiply(plan, tokens, token_scales, codes, scales, bias, aligned)
        if aligned is not out:
            out.copy_(aligned)

    def _multiply(
        self,
        plan: _Plan,
        tokens: Tokens,
        token_scales: TokenScales,
        codes: torch.Tensor,
        scales: torch.Tensor,
        bias: torch.Tensor | None,
        out: torch.Tensor,
        norm: Norm | None = None,
    ) -> None:
        config, bias = plan.config, None if bias is None else bias.contiguous()
        problem = fill_problem(plan.template, tokens, token_scales, codes, scales, bias, out)
        self._place_output(problem, out)
        tail = self._tail_map(problem.weights, config.weight_slice) if self._tail else NO_MAP
        if isinstance(config, Decode):
            arguments = DecodeArguments(tail=tail, problem=problem)
            if norm:
                addresses = norm.residual.data_ptr(), norm.gains.data_ptr(), norm.sum.data_ptr()
                arguments.norm = (*addresses, norm.epsilon, norm.gain_offset)
            return plan.launch(arguments)
        m, n, index, block_m = tokens.rows, self._columns, self._index, config.tile[0]
        matrix = index, tokens.values, 1, m, tokens.columns, tokens.stride
        whole = driver.tensor_map(*matrix, min(m, block_m), BLOCK_K)
        last = driver.tensor_map(*matrix, m % block_m or block_m, BLOCK_K)
        out_map = NO_MAP
        if self._stores_by_tma and out.element_size() == 2:
            out_map = driver.tensor_map(index, problem.out, 2, m, n, 2 * n, 16, config.box_columns)
        plan.launch(PrefillArguments(tail=tail, tokens=whole, last_tokens=last, out=out_map, problem=problem))

    def _place_output(self, problem: Problem, out: torch.Tensor) -> None:
        """For an epilogue that writes more than `out`."""

    def _plan(self, m: int) -> _Plan:
        route = self._route(m)
        config = self._forced or heuristics.config_for(m, route.layer)
        (kernel,) = driver.load([self._source(config, route)], self._index)
        block_m, block_n = config.tile
        head = round(PREFETCH_BYTES / (self._n * BLOCK_K))  # K blocks that the first kernel to start prefetches
        by_gemm, by_quantizer = ceil_div(head, config.splits), 0
        quantizes_first = route.layer.operands.quantized and not self._takes_codes
        if isinstance(config, Decode):
            grid, band_bits = (ceil_div(self._n, block_n) * config.splits, ceil_div(m, block_m)), 0
        else:
            clusters = config.clusters(m, self._n)
            if config.splits == 1:
                clusters = min(clusters, kernel.resident_clusters(config.threads, config.shared, config.cluster))
            grid, band_bits = (clusters * config.cluster, 1), (BAND_TOKENS // block_m).bit_length() - 1
            if not self._takes_codes:  # a block of this kernel fills an SM, so it starts too late to prefetch
                quantizes_first, by_gemm = True, 0
                by_quantizer = min(head, self._whole) if m <= MOST_TOKENS_TO_PREFETCH else 0
        launch = driver.Launch(kernel, grid, config.threads, config.shared, config.cluster)
        quantize = route.quantizer.launch_for(m) if quantizes_first else None
        return _Plan(route, config, self._template(band_bits, by_gemm), launch, quantize, by_quantizer)
