"""What a GEMM is asked to do: the layout of its packed weight, its types, and the calls that run it."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Literal, NamedTuple

import torch

from ..quant.quantized import Quantized
from ..quant.schemes import BLOCK_K, FP8_BLOCK, SCHEMES, Block, Scheme


@dataclass(frozen=True)
class Layout:
    """All that a path needs to know about a packed weight besides its two tensors."""

    path: str
    scheme: Scheme
    n: int
    k: int  # with the margins
    block: Block
    offset: int = 0
    batch_invariant: bool = False  # sum in an order that does not depend on the number of tokens
    margins: tuple[int, int] = (0, 0)  # of a rotated shard; the operators fill them, and paths never see them

    @cached_property
    def inputs(self) -> int:
        """The width of the layer's input."""
        return self.k - sum(self.margins)

    @property
    def blockwise(self) -> "Layout":
        """Of a folded MXFP8 weight, as the kernels see it."""
        return replace(self, scheme=FP8_BLOCK, block=(1, BLOCK_K))

    @property
    def key(self) -> str:
        """The form that operators take, which therefore enters compiled graphs and their cache keys."""
        numbers = (self.n, self.k, *self.block, self.offset, int(self.batch_invariant), *self.margins)
        return ":".join((self.path, self.scheme.name, *map(str, numbers)))


@cache
def parse_layout(key: str) -> Layout:
    path, scheme, *numbers = key.split(":")
    n, k, height, width, offset, batch_invariant, before, after = map(int, numbers)
    return Layout(path, SCHEMES[scheme], n, k, (height, width), offset, bool(batch_invariant), (before, after))


Fused = Literal["gate", "norm", None]
"""The step before a layer that the kernel which quantizes its input also does."""


class Norm(NamedTuple):
    """Tokens are added to `residual` and written to `sum`; the layer's input is the RMS norm of that."""

    residual: torch.Tensor
    sum: torch.Tensor
    gains: torch.Tensor
    epsilon: float


class Signature(NamedTuple):
    """The types of a GEMM. `input` is an 8-bit type when the caller has quantized the tokens."""

    input: torch.dtype
    output: torch.dtype
    bias: torch.dtype | None = None
    accumulate: bool = False
    scale_rows: int = 1  # tokens that share a scale, if they arrive as codes
    fused: Fused = None


class Gemm(ABC):
    """One layout and signature on one device, ready to run. Arguments are already checked, and M is positive."""

    @abstractmethod
    def linear(
        self, x: torch.Tensor, codes: torch.Tensor, scales: torch.Tensor, bias: torch.Tensor | None, out: torch.Tensor
    ) -> None:
        """Write the product of the unquantized tokens `x`, (..., K), to the contiguous `out`, (..., N)."""

    @abstractmethod
    def linear_quantized(
        self, x: Quantized, codes: torch.Tensor, scales: torch.Tensor, bias: torch.Tensor | None, out: torch.Tensor
    ) -> None:
        """Write or add the product of the quantized tokens `x`, 1×128 or 128×128, to the contiguous `out`, M×N."""

    def linear_fused(
        self,
        x: torch.Tensor,
        norm: Norm | None,
        codes: torch.Tensor,
        scales: torch.Tensor,
        bias: torch.Tensor | None,
        out: torch.Tensor,
    ) -> None:
        """`linear` after the signature's fused step, where the path `fuses`. Inputs are contiguous and aligned."""
        raise NotImplementedError

    def prepare(self) -> None:  # noqa: B027
        """Compile whatever any number of tokens would need."""
