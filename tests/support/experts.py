"""Layers of experts whose scales differ everywhere, and the element-by-element check of their results."""

from typing import NamedTuple

import torch

from fp8linear.ops.packed_experts import unpack_experts
from fp8linear.paths import PATHS
from fp8linear.quant import reference
from fp8linear.quant.experts import ExpertWeights
from fp8linear.quant.grid import from_blocks, to_blocks
from fp8linear.quant.quantized import Quantized
from fp8linear.quant.schemes import WHOLE, get_scheme

from .oracle import FP8, uneven
from .rounding import as_multiplied, rotated, scales_for

BY_ROW, BY_TENSOR = (1, WHOLE), (WHOLE, WHOLE)
SIGNS = -1, 1


def random_experts(
    count, hidden, inner, device, scheme="fp8-block", block=None, gated=True, start=0, interleaved=False
):
    """A shard of `inner` channels from `start` on, of experts that are quantized as checkpoints are."""
    scheme, stop = get_scheme(scheme), start + inner
    block, parts = block or scheme.block, 1 + gated
    whole = stop + (-stop % 128 if start else 0)

    def quantized(n, k):
        values = uneven(n, k, device, torch.float32) * 3 / k**0.5
        if block[1] == WHOLE:  # any codes will do as rotated ones
            return reference.quantize(
                values, get_scheme(scheme.name.replace("rotated", "block")), (min(block[0], n), k)
            )
        return reference.quantize(values, scheme, block)

    def stack(matrices, **options):
        codes, scales = (torch.stack(each) for each in zip(*matrices, strict=True))
        return Quantized.from_checkpoint(scheme, codes.view(scheme.code_dtype), scales, stacked=True, **options)

    def rows():
        matrix = quantized(whole, hidden)
        return matrix.codes.view(torch.uint8)[start:stop], matrix.scales[start // block[0] : -(-stop // block[0])]

    def up():
        if interleaved:
            matrix = quantized(2 * inner, hidden)
            return matrix.codes.view(torch.uint8), matrix.scales
        return [torch.cat(each) for each in zip(*(rows() for _ in range(parts)), strict=True)]

    if block[1] == WHOLE:
        downs = [quantized(hidden, inner) for _ in range(count)]
    else:
        downs = [quantized(hidden, whole).columns(start, stop) for _ in range(count)]
    down = [(each.codes.view(torch.uint8), each.scales) for each in downs]
    return ExpertWeights(
        stack([up() for _ in range(count)], parts=1 if interleaved else parts, row_offset=start),
        stack(down, offset=downs[0].offset, margins=downs[0].margins),
        interleaved,
    )


def random_routing(m, count, top_k, device, dtype=torch.int32):
    weights, ids = (torch.randn(m, count, device=device) + torch.randn(count, device=device)).topk(top_k)
    return ids.to(dtype), weights.softmax(-1)


class Bounded(NamedTuple):
    """Exact values, and how far from them a right result may lie."""

    exact: torch.Tensor
    bound: torch.Tensor

    def rounded(self, dtype):
        info = torch.finfo(dtype)
        return Bounded(
            self.exact, self.bound + 0.51 * info.eps * (self.exact.abs() + self.bound + info.smallest_normal)
        )

    def assert_holds(self, result):
        wrong = ~((result.double() - self.exact).abs() <= self.bound)
        assert not wrong.any(), (
            f"{wrong.sum()} of {wrong.numel()} elements are wrong, first {wrong.nonzero()[0].tolist()}"
        )


class Oracle:
    """The layer in FP64, on the operands as its path takes them."""

    def __init__(self, packed, biases=(None, None)):
        self.layout, self.weights, self.biases = packed.layout, unpack_experts(packed), biases
        self.tokens = PATHS[self.layout.path].token_scheme(self.layout.scheme)
        # FP8 tensor cores keep about 14 bits within a K block; everything else sums in FP32 or exactly.
        on_fp8_cores = self.layout.path not in ("weight-only", "reference") and self.layout.scheme.code_dtype == FP8
        self.accumulation = 2.0**-10 if on_fp8_cores and packed.up.codes.is_cuda else 2.0**-18

    def project(self, which, rows, ids, doubt=None, rounds=True):
        """`rows` has one for each slot, each known within `doubt`. A slot without an expert gives exactly zero."""
        stack, bias = getattr(self.weights, which), self.biases[which == "down"]
        exact, bound = rows.new_zeros((2, len(rows), stack.grid.n), dtype=torch.float64)
        for expert in range(len(stack)):
            if (own := ids.flatten() == expert).any():
                matrix = stack.expert(expert)
                a = as_multiplied(rows[own], matrix, self.tokens if rounds else None)
                b = matrix.scaled_codes(torch.float64)
                exact[own] = a @ b.T + (0 if bias is None else bias[expert].double())
                slack = 0 if doubt is None else self._slack(rows[own], doubt[own], matrix)
                bound[own] = (self.accumulation * a.abs() + slack) @ b.abs().T + 2.0**-22 * exact[own].abs()
        return Bounded(exact.unflatten(0, ids.shape), bound.unflatten(0, ids.shape))

    def _slack(self, rows, doubt, matrix):
        """How far each operand can move if its row moves by `doubt`: that, and the step to the next code."""
        rows, doubt = (torch.nn.functional.pad(each.float(), matrix.margins) for each in (rows, doubt))
        if matrix.rotated:  # which spreads the errors: five standard deviations
            spread = to_blocks(doubt, (1, 128)).square().sum(3, keepdim=True).sqrt() / 2
            rows, doubt = rotated(rows), spread.expand(-1, -1, -1, 128).flatten(1)[:, : rows.shape[1]]
        if self.tokens is None:
            return doubt.double()
        tops = to_blocks(rows.abs() + doubt, (1, self.tokens.block[1]), matrix.offset)
        scales = scales_for(tops.amax((1, 3), keepdim=True), self.tokens)
        steps = tops / 8 + scales / 512 if self.tokens.code_dtype == FP8 else scales.expand_as(tops)
        return (doubt + from_blocks(steps, rows.shape, matrix.offset)).double()

    def inner(self, x, ids, activation):
        """The second projection's input. A chain may round the first projection, and the activation."""
        first = self.project("up", x.repeat_interleave(ids.shape[1], 0), ids).rounded(x.dtype)
        (gate, up), (gate_bound, up_bound) = map(self.layout.halves, first)
        inner = activation(gate, up)
        corners = [
            activation(gate + a * gate_bound, None if up is None else up + b * up_bound) for a in SIGNS for b in SIGNS
        ]
        doubt = (torch.stack(corners) - inner).abs().amax(0) + 2.0**-18
        return Bounded(inner.flatten(0, 1), doubt.flatten(0, 1)).rounded(x.dtype)

    def layer(self, x, ids, weights, activation):
        inner, doubt = self.inner(x, ids, activation)
        return self.weighted(self.project("down", inner, ids, doubt), ids, weights, x.dtype)

    def weighted(self, slots, ids, weights, dtype):
        shares = weights.double().where((ids >= 0) & (ids < self.layout.experts), 0)[..., None]
        exact, bound = slots.rounded(dtype)
        return Bounded((exact * shares).sum(1), ((bound + 2.0**-22 * exact.abs()) * shares.abs()).sum(1)).rounded(dtype)


def _token_errors(result, exact):
    return (result.double() - exact).norm(dim=1) / exact.norm(dim=1).clamp(min=1e-30)


def assert_layer(result, x, ids, weights, packed, activation, biases=(None, None)):
    """Every element is within its worst case. That is wide where codes may tip over, so each token is held too.

    A token is also compared with a layer that does not round its inner values. Two right roundings of a value can lie a
    whole step apart, which is an eighth of it, and one channel may carry most of a token. Each lies within a sixteenth
    of the value itself, and on average within 2.7%.
    """
    oracle = Oracle(packed, biases)
    expected = oracle.layer(x, ids, weights, activation)
    expected.assert_holds(result)
    errors = _token_errors(result, expected.exact)
    assert errors.max() <= 0.2  # one step of a token's largest code is an eighth of it
    assert errors.mean() <= 0.025 + 0.05 / len(x) ** 0.5

    slots = oracle.project("down", oracle.inner(x, ids, activation).exact, ids, rounds=False)
    errors = _token_errors(result, oracle.weighted(slots, ids, weights, x.dtype).exact)
    assert errors.max() <= 0.07
    assert errors.mean() <= 0.03 + 0.04 / len(x) ** 0.5
