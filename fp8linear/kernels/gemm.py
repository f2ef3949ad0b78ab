"""A dense layer on any family of our kernels, in three steps.

prepare   compiles the kernels that some number of tokens will need
plan      picks a config for one number of tokens, and works out its grid and all arguments but the addresses
call      fills in the addresses, and queues a quantizer if one is needed and then the GEMM
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import torch
from torch import Tensor

from ..cuda import driver
from ..cuda.compiler import Source
from ..quant.activation import Activation
from ..quant.quantized import Quantized
from ..quant.rotation import rotate
from ..quant.schemes import BLOCK_K, MXFP8, round_up
from .arguments import Problem, Span, Tokens
from .family import Family, GemmKernel, Geometry, Route
from .layout import Layout
from .packing import CHUNK, split_width
from .problem import Gemm, Input, Norm, Signature, Weighted
from .quantizer import NormAt, Quantizer, TokenScales, is_aligned, norm_at, readable

MOST_PLANS = 4096
"""For one layer shape."""

MOST_CALLS = 8192
"""Whose arguments are kept, over all layers. PyTorch's allocator repeats addresses, so most calls find theirs."""

_NO_SCALES: TokenScales = (0, 0, 0)
_SCRATCH_ALIGNMENT = 256

_TokensAt = tuple[int, int, int, int, int]
"""The fields of `Tokens`."""


@dataclass(frozen=True, eq=False)
class Plan:
    """All that a call needs for one number of tokens."""

    route: Route[Any]
    kernel: GemmKernel[Any]
    geometry: Geometry
    problem: Problem
    multiply: Callable[[Problem], driver.Call]
    quantizer: Quantizer | None
    scratch_bytes: int  # the GEMM's workspace, and then the quantizer's results


class KernelGemm(Gemm):
    def __init__(self, layout: Layout, signature: Signature, family: Family, config: Any = None) -> None:
        """`config` overrides the cost model, for tests and tuning."""
        self.layout, self.signature, self._family, self._forced = layout, signature, family, config
        self.routes = [route for route in family(layout, signature) if config is None or route.accepts(config)]
        self._k, self._offset, self._aligned = layout.k, layout.offset, is_aligned(layout.k, layout.offset)
        self._columns = layout.n // 2 if signature.activation else layout.n
        self.tokens, self._prepared = signature.tokens, False
        self.plan_for = lru_cache(MOST_PLANS)(self._plan)
        self._epilogue_pays = lru_cache(MOST_PLANS)(lambda m: self.route_for(m).epilogue_pays(m))

    # Compiling and planning

    def forced(self, config: Any) -> "KernelGemm":
        return KernelGemm(self.layout, self.signature, self._family, config)

    def variants(self, m: int) -> dict[str, Gemm]:
        return {str(config): self.forced(config) for config in self.route_for(m).suited_to(m)}

    @cached_property
    def with_swiglu(self) -> "KernelGemm | None":
        if self.layout.n % (2 * BLOCK_K):  # tiles must cover both halves exactly
            return None
        return self._changed(activation=Activation())

    @cached_property
    def fed(self) -> "KernelGemm | None":
        tokens = next((route.fed_tokens for route in self.routes if route.fed_tokens), None)
        return self._changed(input=self.layout.scheme.code_dtype, tokens=tokens) if tokens else None

    def pays(self, m: int) -> bool:
        return m in self.tokens and self._epilogue_pays(m)

    def feeding(self, fed: Gemm) -> "KernelGemm | None":
        return self._changed(feeds=True, tokens=fed.tokens) if all(route.can_feed for route in self.routes) else None

    def _changed(self, **fields: Any) -> "KernelGemm | None":
        gemm = KernelGemm(self.layout, self.signature._replace(**fields), self._family, self._forced)
        return gemm if gemm.routes else None

    def route_for(self, m: int) -> Route[Any]:
        return next((route for route in self.routes if m < route.tokens.stop), self.routes[-1])

    def sources(self) -> list[Source]:
        """Every kernel that some number of tokens needs."""
        sources = []
        for route in self.routes:
            kernels = [route.kernel(config) for config in ([self._forced] if self._forced else route.shortlist())]
            sources += [kernel.source for kernel in kernels]
            sources += {quantizer.source for kernel in kernels if (quantizer := _quantizer(route, kernel))}
        return sources

    def prepare(self) -> None:
        if not self._prepared:
            driver.load(self.sources(), self.routes[0].target.index)
            self._prepared = True

    def _plan(self, m: int) -> Plan:
        route, (whole, tail) = self.route_for(m), split_width(self._k, self._offset)
        kernel = route.kernel(self._forced or route.config_for(m))
        geometry, quantizer = kernel.dense(m), _quantizer(route, kernel)
        problem = Problem(n=self.layout.n, k_blocks=route.k_blocks, whole_k_blocks=whole, tail_bytes=tail)
        problem.weight_scale_stride = route.scale_stride
        problem.token_scale_bits = self.signature.scale_rows.bit_length() - 1
        problem.experts.out_scale_stride = round_up(m, 4)
        scratch_bytes = _workspace_end(geometry) + (quantizer.scratch_bytes(m) if quantizer else 0)
        return Plan(route, kernel, geometry, problem, kernel.launcher(geometry, m), quantizer, scratch_bytes)

    # Calling

    def linear(self, x: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None, out: Tensor) -> None:
        m = out.numel() // self._columns
        plan = self.plan_for(m)
        x, tokens = self._values(plan, x, m)
        _run(plan, tokens, _NO_SCALES, None, codes, scales, bias, out)

    def linear_fused(
        self, x: Tensor | Weighted, norm: Norm | None, codes: Tensor, scales: Tensor, bias: Tensor | None, out: Tensor
    ) -> None:
        self._multiply(x, norm_at(norm), codes, scales, bias, out)

    def linear_quantized(self, x: Quantized, codes: Tensor, scales: Tensor, bias: Tensor | None, out: Tensor) -> None:
        self._multiply(x, None, codes, scales, bias, out)

    def swiglu(
        self, x: Input, norm: Norm | None, codes: Tensor, scales: Tensor, bias: Tensor | None
    ) -> Tensor | Quantized | None:
        gemm, m, width = self.with_swiglu, x.shape[0], self.layout.n // 2
        if gemm is None or not (self._forced or gemm.pays(m)):
            return None
        given = x, norm_at(norm), codes, scales, bias
        if not gemm.plan_for(m).kernel.writes_codes:
            gemm._multiply(*given, out := codes.new_empty((m, width), dtype=self.signature.output))
            return out
        out = codes.new_empty((m, width), dtype=self.layout.scheme.code_dtype)
        out_scales = codes.new_empty((width // BLOCK_K, round_up(m, 4)), dtype=torch.float32)
        gemm._multiply(*given, out, out_scales.data_ptr())
        return Quantized(out, out_scales.T[:m], (1, BLOCK_K))

    def feed(self, x: Input, norm: Norm, codes: Tensor, scales: Tensor, bias: Tensor | None) -> Weighted:
        m, n = x.shape[0], self.layout.n
        out = codes.new_empty((m, n), dtype=self.layout.scheme.code_dtype)
        out_scales = codes.new_empty((n // BLOCK_K, round_up(m, 4), 2), dtype=torch.float32)
        self._multiply(x, norm_at(norm), codes, scales, bias, out, out_scales.data_ptr())
        return Weighted(out, out_scales)

    def _multiply(
        self,
        x: Input,
        norm: NormAt | None,
        codes: Tensor,
        scales: Tensor,
        bias: Tensor | None,
        out: Tensor,
        out_scales: int = 0,
    ) -> None:
        m, token_scales = out.numel() // self._columns, _NO_SCALES
        plan, per_token = self.plan_for(m), self.signature.per_token
        if isinstance(x, Weighted):
            tokens, token_scales = (
                (x.codes.data_ptr(), self._k, m, self._k, 0),
                (x.scales.data_ptr(), 2, x.scales.stride(0)),
            )
        elif isinstance(x, Quantized):
            route = plan.route
            x = x if route.takes_any_codes else x.per_row()
            values = x.codes.to(route.widened) if route.widened else x.codes.view(torch.uint8)
            _held, tokens = self._copyable(route, values, m)
            runs = _in_runs(x.scales, per_token) if plan.kernel.copies_scales else x.scales
            token_scales = runs.data_ptr(), runs.stride(0), 0 if per_token else runs.stride(1)
        elif self.signature.fused:
            tokens = x.data_ptr(), x.shape[-1], m, self._k, 0
        else:
            _held, tokens = self._values(plan, x, m)
        _run(plan, tokens, token_scales, norm, codes, scales, bias, out, out_scales)

    def _values(self, plan: Plan, x: Tensor, m: int) -> tuple[Tensor, _TokensAt]:
        """Unquantized tokens where the plan's first kernel can read them, and their description."""
        if plan.route.widened:
            x = rotate(x.reshape(m, self._k).float()) if self.layout.scheme.rotated else x
            return self._copyable(plan.route, x, m)
        x, stride = readable(x, self._k, self._aligned)
        return x, (x.data_ptr(), stride, m, self._k, self._offset)

    def _copyable(self, route: Route[Any], x: Tensor, m: int) -> tuple[Tensor, _TokensAt]:
        """`x`, or a zero-filled copy if it does not lie in whole aligned chunks; and its description."""
        k, offset, chunk = self._k, self._offset, CHUNK // x.element_size()
        x, stride = readable(x, k, False)
        in_chunks = (k | offset | stride) % chunk == 0 and stride >= k and x.data_ptr() % CHUNK == 0
        if in_chunks and (route.takes_any_codes or not offset):
            return x, (x.data_ptr(), stride, m, k, offset)
        width = round_up(offset + k, chunk)
        padded = x.new_zeros((m, width))
        padded[:, offset : offset + k] = x.reshape(m, k)
        return padded, (padded.data_ptr(), width, m, width, 0)


def _quantizer(route: Route[Any], kernel: GemmKernel[Any]) -> Quantizer | None:
    """What runs before the GEMM, if anything."""
    layout, signature = route.layout, route.signature
    if kernel.quantizes or route.widened or signature.input.itemsize == 1:
        return None
    scheme, mx = layout.scheme, layout.scheme == MXFP8 and route.mx_tokens
    tokens = signature.input, scheme.code_dtype, layout.k, layout.offset
    return Quantizer(route.target, *tokens, scheme.rotated, mx, signature.fused, signature.per_token)


def _workspace_end(geometry: Geometry) -> int:
    return round_up(geometry.workspace_bytes, _SCRATCH_ALIGNMENT)


def _in_runs(scales: Tensor, per_token: bool) -> Tensor:
    """The tokens' scales, such that each K block's can be copied in chunks without passing the tensor's end."""
    (m, k_blocks), (down, across) = scales.shape, scales.stride()
    if down == 1 and (per_token or (across % 4 == 0 and across >= m and scales.data_ptr() % CHUNK == 0)):
        return scales
    return scales.new_empty((k_blocks, round_up(m, 4)))[:, :m].T.copy_(scales)


def _run(
    plan: Plan,
    tokens: _TokensAt,
    token_scales: TokenScales,
    norm: NormAt | None,
    codes: Tensor,
    scales: Tensor,
    bias: Tensor | None,
    out: Tensor,
    out_scales: int = 0,
) -> None:
    if (to := out.data_ptr()) % CHUNK:
        _run(plan, tokens, token_scales, norm, codes, scales, bias, aligned := out.clone(), out_scales)
        out.copy_(aligned)
        return
    bias_at = scratch_at = 0
    if bias is not None:
        bias_at = (bias := bias.contiguous()).data_ptr()
    if plan.scratch_bytes:  # each call has its own, so streams and CUDA graphs share nothing
        scratch_at = (_scratch := codes.new_empty(plan.scratch_bytes)).data_ptr()
    at = codes.data_ptr(), scales.data_ptr(), bias_at, to, out_scales, scratch_at
    driver.queue(_calls(plan, tokens, token_scales, norm, at), plan.route.target.index)


@lru_cache(MOST_CALLS)
def _calls(
    plan: Plan, tokens_at: _TokensAt, token_scales: TokenScales, norm: NormAt | None, at: tuple[int, ...]
) -> tuple[driver.Call, ...]:
    """The plan's launches for tensors at these addresses."""
    problem, tokens, calls = Problem.from_buffer_copy(plan.problem), Tokens(*tokens_at), []
    codes, scales, problem.bias, problem.out, problem.experts.out_scales, scratch = at
    if quantizer := plan.quantizer:
        work = quantizer.work(tokens, scratch + _workspace_end(plan.geometry))
        work.weights, work.weight_scales = map(Span, (codes, scales), plan.geometry.prefetched_before)
        calls.append(quantizer.call(work, None if plan.route.signature.feeds else norm))
        tokens, token_scales = quantizer.results(work)
    if norm:
        problem.norm = norm.residual, norm.gains, norm.sum, norm.epsilon, norm.gain_offset
    problem.tokens, problem.weights, problem.weight_scales, problem.workspace = tokens, codes, scales, scratch
    problem.token_scales, problem.token_scale_row_stride, problem.token_scale_k_stride = token_scales
    return *calls, plan.multiply(problem)
