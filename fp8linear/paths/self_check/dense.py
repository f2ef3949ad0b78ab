"""The problems of dense layers."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...kernels.layout import Layout
from ...kernels.problem import Gemm, Input, Norm, Signature, Weighted
from ...quant import reference
from ...quant.activation import Activation
from ...quant.quantized import Quantized
from ...quant.schemes import BLOCK_K, CHANNEL, Block, Scheme
from ..base import Path
from .problems import Answer, Chooser, Problem, bounds, exact_tokens, exact_weight

Use = Literal["plain", "bias", "codes", "gate", "norm", "fed", "feeds", "repeated"]
"""How a layer is called: with plain tokens, a bias too, or codes; after a fused step; after or before a
norm that two layers share; or many times in a row."""

_BF16, _F64 = torch.bfloat16, torch.float64
_DISTINCT_TOKENS = 61  # a larger batch repeats them in a random order, which keeps the answer cheap
_FP8_STEP, _INT8_STEPS = 0.07, 0.02  # what quantizing a result may cost: of the value, and of its row's largest
_EPSILON = 64.0  # large enough to show beside the tokens' mean square
_ROUNDS, _CALLS = 5, 10  # of a repeated problem; a round's launches overlap, as a model's do
_LARGE_RESULT = 2**21  # values


class ExactLayer:
    """A weight packed for a path. A block with fewer rows than the scheme's own stands for a run of equal scales."""

    def __init__(self, path: Path, scheme: Scheme, block: Block, n: int, k: int, device: torch.device) -> None:
        self.path, self.device = path, device
        self._weight = weight = exact_weight(scheme, block, n, k)
        self._values = weight.scaled_codes(_F64)
        if block not in scheme.blocks:
            weight = replace(weight.per_row(), run=block[0])
        weight = path.adapt(weight.to(device))
        self.layout = Layout(path.name, weight.scheme, n, k, weight.block, run=weight.run)
        self.packed = path.pack(weight)

    @cached_property
    def fed(self) -> Gemm | None:
        """Its GEMM after a norm that the layer before begins, if it has one."""
        fuses = self.path.fuses(self.layout)
        return self.path.bind(self.layout, Signature(_BF16, _BF16, fused="norm"), self.device).fed if fuses else None

    def problem(self, m: int, use: Use, swiglu: bool = False) -> "DenseProblem":
        """With `swiglu` it asks for SwiGLU of the result's halves, which may come back quantized."""
        layout, scheme, choose = self.layout, self._weight.scheme, Chooser(3)
        token_block, count = layout.token_block(m), min(m, _DISTINCT_TOKENS)
        order = (choose(range(count), m).long() if m > count else torch.arange(m, device="cpu")).to(self.device)

        def spread(rows: Tensor) -> Tensor:
            return rows.to(self.device)[order]

        tokens = exact_tokens(scheme, count, layout.k, token_block == CHANNEL)
        bias = choose([-7, -2, 3, 5], layout.n).to(_BF16) if use == "bias" else None
        signature, norm = Signature(_BF16, _BF16, None if bias is None else _BF16), None
        x: Input = spread(tokens)
        if use == "codes":
            given = reference.quantize_activations(tokens, scheme, 0, token_block)
            codes = spread(given.codes.view(torch.uint8)).view(given.codes.dtype)
            x = replace(given, codes=codes, scales=spread(given.scales))
            signature = Signature(codes.dtype, _BF16, per_token=token_block == CHANNEL)
        elif use == "gate":
            gate = choose([32, 64, 128], *tokens.shape)  # where SiLU changes nothing
            x, signature = spread(torch.cat([gate, tokens / gate], 1).to(_BF16)), signature._replace(fused=use)
        elif use in ("norm", "fed"):
            gains, share = choose([-2, -1, 0.5, 1, 2], layout.k), choose([-1, 0.5, 2], *tokens.shape)
            total = tokens / gains
            x, residual, expected = (spread((total * part).to(_BF16)) for part in (share, 1 - share, 1))
            norm = Norm(residual, expected, (gains - 1).to(self.device, _BF16), _EPSILON, gain_offset=1.0)
            if use == "fed":
                given = reference.quantize_activations(tokens, scheme, 0, token_block)
                pairs = torch.stack([given.scales, total.square().view(count, -1, BLOCK_K).sum(2)], 2)
                pairs = pad(spread(pairs), (0, 0, 0, 0, 0, -m % 4)).transpose(0, 1).contiguous()
                x = Weighted(spread(given.codes.view(torch.uint8)), pairs)
            tokens = tokens * (total.double().square().mean(1, keepdim=True) + _EPSILON).rsqrt().float()
            signature = signature._replace(fused="norm")

        quantized_as = self.path.token_scheme(scheme)
        a = reference.as_multiplied(tokens, self._weight, quantized_as, _F64, token_block == CHANNEL)
        a = given.scaled_codes(_F64) if use == "codes" else a
        slack = None
        if scheme.rotated or norm:
            in_16_bits = norm is not None and quantized_as is None
            slack = (2**-8 if in_16_bits else 2**-16) * (a.abs() @ self._values.abs().T)
        exact = a @ self._values.T + (0 if bias is None else bias)
        if swiglu:
            takes_codes = quantized_as is not None and quantized_as.name == scheme.activations and not scheme.rotated
            exact, signature = Activation()(*exact.chunk(2, 1)), signature._replace(codes_out=takes_codes)
            slack = _FP8_STEP * exact.abs() + _INT8_STEPS * exact.abs().amax(1, keepdim=True)
        if use == "feeds":  # the answer is the sum times the gains; `answers` checks the sum itself
            added, gains = choose([-96, -8, 24, 160], *exact.shape), choose([-2, -1, 0.5, 1, 2], layout.n)
            norm = Norm(
                spread(added.to(_BF16)), spread(added.to(_BF16)), (gains - 1).to(self.device, _BF16), _EPSILON, 1.0
            )
            exact = (exact + added) * gains
            slack = _FP8_STEP * exact.abs() + _INT8_STEPS * exact.abs().amax(1, keepdim=True)
        low, high = bounds(exact, slack)
        bias = None if bias is None else bias.to(self.device)
        least = spread(low)
        return DenseProblem(self, use, signature, x, norm, bias, least, least if high is low else spread(high), swiglu)


@dataclass(eq=False)
class DenseProblem(Problem):
    layer: ExactLayer
    use: Use
    signature: Signature
    x: Input
    norm: Norm | None  # whose `sum` is the right one, if it comes before the layer
    bias: Tensor | None
    low: Tensor
    high: Tensor
    swiglu: bool

    def __post_init__(self) -> None:
        given = {"codes": " as codes", "gate": " after a gate", "norm": " after a norm", "repeated": " again and again"}
        given |= {"fed": " after half a norm", "feeds": " before a norm"}
        sizes = f"M={len(self.low)}{given.get(self.use, '')}, N={self.layer.layout.n}, K={self.layer.layout.k}"
        self.name = f"SwiGLU of {sizes}" if self.swiglu else sizes
        self.device, self.is_large = self.layer.device, self.low.numel() > _LARGE_RESULT

    def bind(self) -> Gemm:
        gemm = self.layer.path.bind(self.layer.layout, self.signature, self.device)
        fed = self.layer.fed
        changed = gemm.fed if self.use == "fed" else (fed and gemm.feeding(fed)) if self.use == "feeds" else gemm
        assert changed, "the trial poses only problems that the path has kernels for"
        return changed

    def blank(self) -> Tensor:
        return torch.full_like(self.low, float("nan"))

    def call(self, gemm: Gemm, norm: Norm | None) -> Input | None:
        weight = (*self.layer.packed, self.bias)
        if self.use == "feeds" and norm:
            return gemm.feed(self.x, norm, *weight)
        if self.swiglu:
            return gemm.swiglu(self.x, norm, *weight)
        out = self.blank()
        if isinstance(self.x, Quantized):
            gemm.linear_quantized(self.x, *weight, out)
        elif isinstance(self.x, Weighted) or self.signature.fused:
            gemm.linear_fused(self.x, norm, *weight, out)
        else:
            for _ in range(_CALLS if self.use == "repeated" else 1):
                gemm.linear(self.x, *weight, out)
        return out

    def answers(self, kernels: Gemm) -> Iterator[Answer]:
        for _ in range(_ROUNDS if self.use == "repeated" else 1):
            norm = self.norm and self.norm._replace(sum=torch.zeros_like(self.norm.sum))
            if (out := self.call(kernels, norm)) is None:
                return
            if norm and isinstance(out, Weighted):
                yield from self._answers_beside(out, norm)
                scales = out.scales[:, : len(self.low), 0].T
                out = Quantized(out.codes, scales, (1, BLOCK_K), rotated=self.layer.layout.scheme.rotated)
            elif norm and self.norm and self.use == "norm":
                yield Answer(f"the residual sum of {self.name}", norm.sum, self.norm.sum, self.norm.sum)
            assert not isinstance(out, Weighted)
            yield Answer(self.name, out.dequantize(_BF16) if isinstance(out, Quantized) else out, self.low, self.high)

    def _answers_beside(self, out: Weighted, norm: Norm) -> Iterator[Answer]:
        """The sum must fit the codes' bounds, and the squares the sum."""
        weighted = norm.sum * (norm.gains + norm.gain_offset)
        yield Answer(f"the residual sum of {self.name}", weighted, self.low, self.high)
        squares = norm.sum.float().square().view(len(weighted), -1, BLOCK_K).sum(2)
        given = out.scales[:, : len(weighted), 1].T
        yield Answer(f"the sums of squares of {self.name}", given, squares * (1 - 2**-6), squares * (1 + 2**-6))
