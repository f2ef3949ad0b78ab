"""What a GEMM is asked to do: its types, and the calls that run it."""

from abc import ABC, abstractmethod
from typing import Literal, NamedTuple

import torch

from ..quant.activation import Activation
from ..quant.quantized import Quantized
from .layout import Layout

ANY_TOKENS = range(1, 2**31)

Fused = Literal["gate", "norm", None]
"""The step before a layer that the kernel which quantizes its input also does."""


class Norm(NamedTuple):
    """Tokens are added to `residual` and written to `sum`; the layer's input is the RMS norm of that."""

    residual: torch.Tensor
    sum: torch.Tensor
    gains: torch.Tensor
    epsilon: float
    gain_offset: float = 0.0  # added to each gain: 1 for norms that store their gains less one, as Gemma's do
    normed: torch.Tensor | None = None  # also receives the norm, for its other readers


class Weighted(NamedTuple):
    """A norm that lacks only its division: the sum times the gains, quantized in 1×128. See csrc/sm90/norm.cuh."""

    codes: torch.Tensor
    scales: torch.Tensor  # [K blocks][M rounded up to 4][a scale, and the sum of the squares of the sum]

    @property
    def shape(self) -> torch.Size:
        return self.codes.shape


Input = torch.Tensor | Quantized | Weighted


class Signature(NamedTuple):
    """The types of a GEMM. `input` is an 8-bit type when the caller has quantized the tokens."""

    input: torch.dtype
    output: torch.dtype
    bias: torch.dtype | None = None
    accumulate: bool = False
    scale_rows: int = 1  # tokens that share a scale, if they arrive as codes
    fused: Fused = None  # a norm's tokens arrive as `Weighted` if `input` has 8 bits
    per_token: bool = False  # codes arrive with one scale a token, for a layout that `takes_token_scales`
    codes_out: bool = False  # the next layer takes codes of this one's type in 1×128, so `swiglu` may return those
    keeps_norm: bool = False  # the fused norm is also written to `Norm.normed`
    activation: Activation | None = None  # that the epilogue applies; a dense layer's joins its product's two halves
    feeds: bool = False  # the epilogue writes the next layer's `Weighted`
    tokens: range = ANY_TOKENS  # the only numbers of tokens that it will meet


class Gemm(ABC):
    """One layout and signature on one device, ready to run. Arguments are already checked, and M is positive."""

    layout: Layout
    tokens = ANY_TOKENS  # the numbers of them that it is for

    @abstractmethod
    def linear(
        self, x: torch.Tensor, codes: torch.Tensor, scales: torch.Tensor, bias: torch.Tensor | None, out: torch.Tensor
    ) -> None:
        """Write the product of the unquantized tokens `x`, (..., K), to the contiguous `out`, (..., N)."""

    @abstractmethod
    def linear_quantized(
        self, x: Quantized, codes: torch.Tensor, scales: torch.Tensor, bias: torch.Tensor | None, out: torch.Tensor
    ) -> None:
        """Write or add the product of the quantized tokens `x` to the contiguous `out`, M×N.

        Their blocks are 1×128 or 128×128, or whole rows if the signature is `per_token`.
        """

    def linear_fused(
        self,
        x: torch.Tensor | Weighted,
        norm: Norm | None,
        codes: torch.Tensor,
        scales: torch.Tensor,
        bias: torch.Tensor | None,
        out: torch.Tensor,
    ) -> None:
        """`linear` after the signature's fused step, where the path `fuses`. Inputs are contiguous and aligned."""
        raise NotImplementedError

    @property
    def with_swiglu(self) -> "Gemm | None":
        """The GEMM that `swiglu` runs, if there is one."""
        return None

    def swiglu(
        self, x: Input, norm: Norm | None, codes: torch.Tensor, scales: torch.Tensor, bias: torch.Tensor | None
    ) -> torch.Tensor | Quantized | None:
        """As `linear` or `linear_fused` of a contiguous, aligned M×K `x`, but return SwiGLU of the product's halves.

        None means that nothing was done, because a separate step is the only way or the faster one.
        """
        return None

    @property
    def fed(self) -> "Gemm | None":
        """Where this GEMM's norm takes a launch: one for `Weighted` tokens, if there is one."""
        return None

    def feeding(self, fed: "Gemm") -> "Gemm | None":
        """This GEMM with an epilogue that writes the tokens of `fed`, if there is one. Only `feed` can call it."""
        return None

    def pays(self, m: int) -> bool:
        """Whether its epilogue does the next layer's step faster than that layer would."""
        return False

    def feed(
        self, x: Input, norm: Norm, codes: torch.Tensor, scales: torch.Tensor, bias: torch.Tensor | None
    ) -> Weighted:
        """Multiply a contiguous, aligned `x`, and begin the `norm` that follows the layer."""
        raise NotImplementedError

    def variants(self, m: int) -> "dict[str, Gemm]":
        """For the self-check: by its name, this GEMM forced to each config that some layer could run `m` tokens in."""
        return {"": self}

    def prepare(self) -> None:  # noqa: B027
        """Compile whatever any number of tokens would need."""
