"""What every path provides."""

from abc import ABC, abstractmethod

import torch

from ..cuda.compiler import INSTALL_HINT
from ..cuda.targets import Version, portable_target
from ..kernels.arguments import ScalePlaces
from ..kernels.layout import Layout
from ..kernels.moe.problem import ExpertsLayout
from ..kernels.problem import Gemm, Signature
from ..quant import folding, reference
from ..quant.experts import ExpertWeights
from ..quant.quantized import Quantized
from ..quant.schemes import BLOCK_K, SCHEMES, Block, Scheme
from .experts import ExpertsBackend


def compiler_refusal(nvrtc: Version | None, oldest: Version) -> str | None:
    if nvrtc is not None and tuple(nvrtc) >= oldest:
        return None
    found = "none is installed" if nvrtc is None else "this is {}.{}".format(*nvrtc)
    return f"it needs the compiler NVRTC {oldest[0]}.{oldest[1]} or later and {found} ({INSTALL_HINT})"


class Path(ABC):
    """One way to run the GEMM, with a private arrangement of the weights."""

    name: str
    has_kernels = True  # the others are plain PyTorch, which runs on any device and needs no check
    untried = False  # its kernels have never run on their own chips, so its self-check runs in a child process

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

    def held(self, scheme: Scheme, block: Block) -> tuple[Scheme, Block]:
        """The scheme and the block of what the kernels get for such a weight."""
        held = self.held_scheme(scheme)
        return held, block if held == scheme else (1, BLOCK_K)

    def folds(self, scheme: Scheme) -> bool:
        """Whether this path can hold a weight of `scheme` only as `adapt` returns it."""
        return False

    def fuses(self, layout: Layout) -> bool:
        """Whether its GEMMs of this layout have `linear_fused`."""
        return False

    def adapt(self, weight: Quantized) -> Quantized:
        """The weight that a layer on this path holds in place of `weight`. A path that changes it logs that."""
        return folding.fold(weight) if self.folds(weight.scheme) else weight

    def adapt_experts(
        self, weights: ExpertWeights, batch_invariant: bool = False
    ) -> tuple[ExpertWeights, ExpertsLayout]:
        """As `adapt`, with the layout that the result has on this path."""
        up, down, scheme = weights.up, weights.down, weights.up.scheme
        if self.folds(scheme) or self.held_scheme(scheme) != scheme:
            up, down = (stack.with_flat(self.adapt(stack.flat())) for stack in (up, down))
        layout = ExpertsLayout(self.name, up.scheme, len(up), up.grid, down.grid, weights.interleaved, batch_invariant)
        return ExpertWeights(up, down, weights.interleaved), layout

    def target(self, capability: Version, nvrtc: Version) -> str:
        """The compiler's target, for a path that compiles anything."""
        return portable_target(capability, nvrtc)

    @abstractmethod
    def pack(self, weight: Quantized) -> tuple[torch.Tensor, torch.Tensor]:
        """Codes as uint8, and scales, arranged for this path. They may share memory with `weight`."""

    @abstractmethod
    def unpack(self, layout: Layout, codes: torch.Tensor, scales: torch.Tensor) -> Quantized:
        """The exact inverse of `pack`."""

    def scale_places(self, layout: Layout) -> ScalePlaces | None:
        """Where the packed scales lie, if the codes lie as in kernels/packing.py. Kernels can then pack and unpack."""
        return None

    @abstractmethod
    def bind(self, layout: Layout, signature: Signature, device: torch.device) -> Gemm: ...

    @abstractmethod
    def experts(self, layout: ExpertsLayout) -> ExpertsBackend:
        """What packs and runs a layer of experts on this path."""

    def quantize_activations(self, x: torch.Tensor, scheme: Scheme, offset: int, block: Block) -> Quantized:
        """The same bytes as the reference's, by a kernel if the path has one."""
        return reference.quantize_activations(x, scheme, offset, block)
