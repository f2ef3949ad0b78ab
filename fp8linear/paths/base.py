"""What every path provides, and the description of a packed weight that operators carry."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cache, cached_property
from typing import NamedTuple

import torch

from .. import reference
from ..quantized import Quantized
from ..schemes import SCHEMES, Block, Scheme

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
    margins: tuple[int, int] = (
        0,
        0,
    )  # of a rotated shard. The operators fill them with zeros, and paths never see them

    @cached_property
    def inputs(self) -> int:
        """The width of the layer's input."""
        return self.k - sum(self.margins)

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


class Signature(NamedTuple):
    """The types of a product. `input` is an 8-bit type when the caller has quantized the tokens."""

    input: torch.dtype
    output: torch.dtype
    bias: torch.dtype | None = None
    accumulate: bool = False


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

    def prepare(self) -> None:  # noqa: B027
        """Compile whatever any number of tokens would need."""


class Path(ABC):
    """One way to run the product, with a private arrangement of the weights."""

    name: str
    quantizes_input = True

    @abstractmethod
    def refusal(self, scheme: Scheme, capability: Version | None, nvrtc: Version | None) -> str | None:
        """Why this path cannot run `scheme` on such a GPU (None: no GPU) with such a compiler, if it cannot."""

    def suits(self, capability: Version) -> bool:
        """Whether to take this path on a GPU that can run it, without being forced."""
        return True

    def folds(self, scheme: Scheme) -> bool:
        """Whether this path can hold a weight of `scheme` only as `adapt` returns it."""
        return False

    def adapt(self, weight: Quantized) -> Quantized:
        """The weight that a layer on this path holds in place of `weight`. A path that changes it logs that."""
        return weight

    @abstractmethod
    def target(self, capability: Version | None, nvrtc: Version | None) -> str | None:
        """The compiler's target, for a path that compiles anything."""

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
