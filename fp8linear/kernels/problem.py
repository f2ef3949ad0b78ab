"""What a GEMM is asked to do: its types, and the calls that run it."""

from abc import ABC, abstractmethod
from typing import Literal, NamedTuple

import torch

from ..quant.activation import Activation
from ..quant.quantized import Quantized
from .layout import Layout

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


class Signature(NamedTuple):
    """The types of a GEMM. `input` is an 8-bit type when the caller has quantized the tokens."""

    input: torch.dtype
    output: torch.dtype
    bias: torch.dtype | None = None
    accumulate: bool = False
    scale_rows: int = 1  # tokens that share a scale, if they arrive as codes
    fused: Fused = None
    per_token: bool = False  # codes arrive with one scale a token, for a layout that `takes_token_scales`
    codes_out: bool = False  # the next layer takes codes of this one's type in 1×128, so `swiglu` may return those
    keeps_norm: bool = False  # the fused norm is also written to `Norm.normed`
    activation: Activation | None = None  # that the epilogue applies; a dense layer's joins its product's two halves


class Gemm(ABC):
    """One layout and signature on one device, ready to run. Arguments are already checked, and M is positive."""

    layout: Layout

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
        x: torch.Tensor,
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
        self, x: torch.Tensor, norm: Norm | None, codes: torch.Tensor, scales: torch.Tensor, bias: torch.Tensor | None
    ) -> torch.Tensor | Quantized | None:
        """As `linear` or `linear_fused` of a contiguous, aligned M×K `x`, but return SwiGLU of the product's halves.

        None means that nothing was done, because a separate step is the only way or the faster one.
        """
        return None

    def variants(self, m: int) -> "dict[str, Gemm]":
        """For the self-check: by its name, this GEMM forced to each config that some layer could run `m` tokens in."""
        return {"": self}

    def prepare(self) -> None:  # noqa: B027
        """Compile whatever any number of tokens would need."""
