"""What every path provides, and the description of a packed weight that operators carry."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Literal, NamedTuple

import torch

from .. import folding, reference
from ..cuda.compiler import INSTALL_HINT
from ..cuda.targets import OLDEST_NVRTC, portable_target
from ..quantized import Quantized
from ..schemes import FP8_BLOCK, GROUP, SCHEMES, Block, Scheme

Version = tuple[int, int]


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
        return replace(self, scheme=FP8_BLOCK, block=(1, GROUP))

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
    """The types of a product. `input` is an 8-bit type when the caller has quantized the tokens."""

    input: torch.dtype
    output: torch.dtype
    bias: torch.dtype | None = None
    accumulate: bool = False
    scale_rows: int = 1  # tokens that share a scale, if they arrive as codes
    fused: Fused = None


class Product(ABC):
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


def compiler_refusal(nvrtc: Version | None, oldest: Version = OLDEST_NVRTC) -> str | None:
    if nvrtc is not None and tuple(nvrtc) >= oldest:
        return None
    found = "none is installed" if nvrtc is None else "this is {}.{}".format(*nvrtc)
    return f"it needs the compiler NVRTC {oldest[0]}.{oldest[1]} or later and {found} ({INSTALL_HINT})"


class Path(ABC):
    """One way to run the product, with a private arrangement of the weights."""

    name: str
    untried = False  # its kernels have never run on their own chips, so its self-check is isolated and timed

    @abstractmethod
    def refusal(self, scheme: Scheme, capability: Version, nvrtc: Version | None) -> str | None:
        """Why this path cannot run `scheme` on such a GPU with such a compiler, if it cannot."""

    def suits(self, scheme: Scheme, capability: Version) -> bool:
        """Whether to try this path on such a GPU without being forced."""
        return True

    def token_scheme(self, scheme: Scheme) -> Scheme | None:
        """How this path quantizes the input for a weight of `scheme`, if it does."""
        return SCHEMES[scheme.activations]

    def held_scheme(self, scheme: Scheme) -> Scheme:
        """The scheme of what `adapt` returns."""
        return scheme

    def folds(self, scheme: Scheme) -> bool:
        """Whether this path can hold a weight of `scheme` only as `adapt` returns it."""
        return False

    def fuses(self, layout: Layout) -> bool:
        """Whether its products of this layout have `linear_fused`."""
        return False

    def adapt(self, weight: Quantized) -> Quantized:
        """The weight that a layer on this path holds in place of `weight`. A path that changes it logs that."""
        return folding.fold(weight) if self.folds(weight.scheme) else weight

    def target(self, capability: Version, nvrtc: Version) -> str:
        """The compiler's target, for a path that compiles anything."""
        return portable_target(capability, nvrtc)

    @abstractmethod
    def pack(self, weight: Quantized) -> tuple[torch.Tensor, torch.Tensor]:
        """Codes as uint8, and scales, arranged for this path. They may share memory with `weight`."""

    @abstractmethod
    def unpack(self, layout: Layout, codes: torch.Tensor, scales: torch.Tensor) -> Quantized:
        """The exact inverse of `pack`."""

    @abstractmethod
    def bind(self, layout: Layout, signature: Signature, device: torch.device) -> Product: ...

    def quantize_activations(self, x: torch.Tensor, scheme: Scheme, offset: int) -> Quantized:
        """The same bytes as the reference's, by a kernel if the path has one."""
        return reference.quantize_activations(x, scheme, offset)
