"""Problems whose answers are known, because no sum in them rounds in any order."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from ...kernels.problem import Gemm, Layout, Norm, Signature
from ...quant import reference
from ...quant.activation import Activation
from ...quant.quantized import Quantized, scale_grid
from ...quant.rotation import rotate
from ...quant.schemes import BLOCK_K, CHANNEL, FP8_BLOCK, MXFP8, Block, Scheme, ceil_div
from ..base import Path

Use = Literal["plain", "bias", "codes", "gate", "norm"]
"""How a layer is called: with plain tokens, with a bias too, with quantized tokens, or after a fused step."""

_BF16, _F64 = torch.bfloat16, torch.float64
_DISTINCT_TOKENS = 61  # a larger batch repeats them in a random order, which keeps the answer cheap
_FP8_STEP, _INT8_STEPS = 0.07, 0.02  # what quantizing a result may cost: of the value, and of its row's largest
_EPSILON = 64.0  # large enough to show beside the tokens' mean square


class Shape(NamedTuple):
    m: int
    n: int
    k: int


class Chooser:
    """Makes tensors on the CPU from given values, the same in every run."""

    def __init__(self, seed: int = 0) -> None:
        self._generator = torch.Generator().manual_seed(seed)

    def __call__(self, values: Sequence[float], *size: int) -> Tensor:
        places = torch.randint(len(values), size, generator=self._generator, device="cpu")
        return torch.tensor(values, dtype=torch.float32, device="cpu")[places]


def _anchors(k: int) -> list[int]:
    """A column of each K block. It holds the largest code in every token, which then quantizes without loss.

    FP8 tensor cores keep about 14 bits, so the weights there are zero.
    """
    return [min(k - 1, k_block * BLOCK_K + 37 * k_block % BLOCK_K) for k_block in range(ceil_div(k, BLOCK_K))]


def exact_tokens(scheme: Scheme, m: int, k: int, per_token: bool = False) -> Tensor:
    """Small integers times short scales, in BF16. For a rotated scheme, they are close to that once rotated."""
    choose, k_blocks = Chooser(1), ceil_div(k, BLOCK_K)
    x = choose([-3, -2, -1, 1, 2, 3], m, k)
    x[:, _anchors(k)] = scheme.largest_code
    scales = choose([0.75, 1, 1.5] if scheme == FP8_BLOCK else [0.5, 1, 2], m, 1 if per_token else k_blocks)
    x *= scales.expand(m, k_blocks).repeat_interleave(BLOCK_K, 1)[:, :k]
    return (rotate(x) if scheme.rotated else x).to(_BF16)


def exact_weight(scheme: Scheme, block: Block, n: int, k: int) -> Quantized:
    choose = Chooser(2)
    codes = choose([-2, -1, 1, 2], n, k)
    codes[:, _anchors(k)] = 0
    scales = choose([125, 126, 127] if scheme == MXFP8 else [0.25, 0.75, 1, 1.25, 1.75], *scale_grid((n, k), block))
    return Quantized(codes.to(scheme.code_dtype), scales.to(scheme.scale_dtype), block, rotated=scheme.rotated)


def bounds(exact: Tensor, slack: Tensor | None) -> tuple[Tensor, Tensor]:
    """The least and the greatest right value in BF16. Where a step is irrational, `slack` allows one more rounding."""
    if slack is None:
        return (rounded := exact.to(_BF16)), rounded
    slack = slack + 2**-8 * exact.abs()
    return (exact - slack).to(_BF16), (exact + slack).to(_BF16)


def first_mistake(right: Tensor, result: Tensor, exact: Tensor, problem: str) -> str:
    row, column = (~right).nonzero()[0].tolist()
    return (
        f"{int((~right).sum())} of {right.numel()} values for {problem}; "
        f"[{row}, {column}] is {result[row, column]:g}, not {exact[row, column]:g}"
    )


def _within(result: Tensor, low: Tensor, high: Tensor) -> Tensor:
    return (low <= result) & (result <= high)


def _mistake(result: Tensor, low: Tensor, high: Tensor, problem: str) -> str | None:
    right = _within(result, low, high)
    return None if right.all() else first_mistake(right, result, (low + high) / 2, problem)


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

    def problem(self, m: int, use: Use, swiglu: bool = False) -> "Problem":
        """With `swiglu` it asks for SwiGLU of the result's halves, which may come back quantized."""
        layout, scheme, choose = self.layout, self._weight.scheme, Chooser(3)
        token_block, count = layout.token_block(m), min(m, _DISTINCT_TOKENS)
        order = (choose(range(count), m).long() if m > count else torch.arange(m, device="cpu")).to(self.device)

        def spread(rows: Tensor) -> Tensor:
            return rows.to(self.device)[order]

        tokens = exact_tokens(scheme, count, layout.k, token_block == CHANNEL)
        bias = choose([-7, -2, 3, 5], layout.n).to(_BF16) if use == "bias" else None
        signature, norm = Signature(_BF16, _BF16, None if bias is None else _BF16), None
        x: Tensor | Quantized = spread(tokens)
        if use == "codes":
            given = reference.quantize_activations(tokens, scheme, 0, token_block)
            codes = spread(given.codes.view(torch.uint8)).view(given.codes.dtype)
            x = replace(given, codes=codes, scales=spread(given.scales))
            signature = Signature(codes.dtype, _BF16, per_token=token_block == CHANNEL)
        elif use == "gate":
            gate = choose([32, 64, 128], *tokens.shape)  # where SiLU changes nothing
            x, signature = spread(torch.cat([gate, tokens / gate], 1).to(_BF16)), signature._replace(fused=use)
        elif use == "norm":
            gains, share = choose([-2, -1, 0.5, 1, 2], layout.k), choose([-1, 0.5, 2], *tokens.shape)
            total = tokens / gains
            x, residual, expected = (spread((total * part).to(_BF16)) for part in (share, 1 - share, 1))
            norm = Norm(residual, expected, (gains - 1).to(self.device, _BF16), _EPSILON, gain_offset=1.0)
            tokens = tokens * (total.double().square().mean(1, keepdim=True) + _EPSILON).rsqrt().float()
            signature = signature._replace(fused=use)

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
        low, high = bounds(exact, slack)
        bias = None if bias is None else bias.to(self.device)
        least = spread(low)
        return Problem(self, signature, x, norm, bias, least, least if high is low else spread(high), swiglu)


@dataclass
class Problem:
    """One call of a layer, on its device, with the bounds of a right result."""

    layer: ExactLayer
    signature: Signature
    x: Tensor | Quantized
    norm: Norm | None  # whose `sum` is the right one
    bias: Tensor | None
    low: Tensor
    high: Tensor
    swiglu: bool

    def bind(self) -> Gemm:
        return self.layer.path.bind(self.layer.layout, self.signature, self.layer.device)

    def blank(self) -> Tensor:
        return torch.full_like(self.low, float("nan"))

    def call(self, gemm: Gemm, norm: Norm | None) -> Tensor | Quantized | None:
        weight = (*self.layer.packed, self.bias)
        if self.swiglu and isinstance(self.x, Tensor):
            return gemm.swiglu(self.x, norm, *weight)
        out = self.blank()
        if isinstance(self.x, Quantized):
            gemm.linear_quantized(self.x, *weight, out)
        elif self.signature.fused:
            gemm.linear_fused(self.x, norm, *weight, out)
        else:
            gemm.linear(self.x, *weight, out)
        return out

    def solved_by(self, gemm: Gemm) -> Tensor:
        """Whether the answer of `gemm` is right, as a tensor, so that nobody has to wait for the device yet."""
        right = torch.ones((), dtype=torch.bool, device=self.layer.device)
        for _, result, low, high in self._answers(gemm):
            right &= _within(result, low, high).all()
        return right

    def mistake_of(self, gemm: Gemm, config: str = "") -> str | None:
        """What is wrong with the answer of `gemm`, if anything."""
        mistakes = (_mistake(out, low, high, what + self.name(config)) for what, out, low, high in self._answers(gemm))
        return next(filter(None, mistakes), None)

    def mistake_in(self, out: Tensor, config: str = "") -> str | None:
        return _mistake(out, self.low, self.high, self.name(config))

    def _answers(self, gemm: Gemm) -> list[tuple[str, Tensor, Tensor, Tensor]]:
        """Each result of a call: what it is, its values, and their bounds."""
        norm = self.norm and self.norm._replace(sum=torch.zeros_like(self.norm.sum))
        if (out := self.call(gemm, norm)) is None:
            return []
        sums = [("the residual sum of ", norm.sum, self.norm.sum, self.norm.sum)] if norm and self.norm else []
        return [*sums, ("", out.dequantize(_BF16) if isinstance(out, Quantized) else out, self.low, self.high)]

    def name(self, config: str) -> str:
        m, fused = len(self.low), self.signature.fused
        given = f" after a {fused}" if fused else " as codes" if isinstance(self.x, Quantized) else ""
        sizes = f"M={m}{given}, N={self.layer.layout.n}, K={self.layer.layout.k}"
        return ("SwiGLU of " if self.swiglu else "") + sizes + (f" in {config}" if config else "")
