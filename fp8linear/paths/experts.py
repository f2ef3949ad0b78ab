"""How each kind of path holds and runs a layer of routed experts."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..kernels.mma.configs import Chip
from ..kernels.mma.experts import mma_experts
from ..kernels.moe.packing import Arrangement, arrange
from ..kernels.moe.problem import Choices, ExpertsLayer, ExpertsLayout, ExpertsSignature, Projection, Which
from ..kernels.sm90.experts import sm90_experts
from ..quant import folding, reference
from ..quant.quantized import Quantized
from ..quant.schemes import BLOCK_K, FP8_BLOCK, Scheme


class ExpertsBackend(ABC):
    """A path's side of one layout."""

    def __init__(self, layout: ExpertsLayout) -> None:
        self.layout = layout

    @abstractmethod
    def pack(self, which: Which, stack: Quantized) -> Projection:
        """Codes as uint8, and scales. They may share memory with `stack`."""

    @abstractmethod
    def unpack(self, which: Which, packed: Projection) -> Quantized:
        """The exact inverse of `pack`."""

    def pack_bias(self, which: Which, bias: Tensor) -> Tensor:
        return bias.float().contiguous()

    def unpack_bias(self, which: Which, bias: Tensor) -> Tensor:
        return bias

    @abstractmethod
    def bind(self, signature: ExpertsSignature, device: torch.device) -> ExpertsLayer: ...


class KernelBackend(ExpertsBackend):
    """Folded MXFP8 runs as `fp8-block` with scales of 1×128."""

    for_wgmma = False

    def __init__(self, layout: ExpertsLayout, folded: bool) -> None:
        super().__init__(layout)
        self._folded, self._held = folded, layout
        if folded:
            up, down = (grid._replace(block=(1, BLOCK_K)) for grid in (layout.up, layout.down))
            self._held = replace(layout, scheme=FP8_BLOCK, up=up, down=down)

    def arrangement(self, which: Which) -> Arrangement:
        arrangement: Arrangement = getattr(arrange(self._held, self.for_wgmma), which)
        return arrangement

    def pack(self, which: Which, stack: Quantized) -> Projection:
        return self.arrangement(which).pack(
            stack.with_flat(folding.as_blockwise(stack.flat())) if self._folded else stack
        )

    def unpack(self, which: Which, packed: Projection) -> Quantized:
        stack = self.arrangement(which).unpack(packed)
        return stack.with_flat(folding.from_blockwise(stack.flat())) if self._folded else stack

    def pack_bias(self, which: Which, bias: Tensor) -> Tensor:
        return self.arrangement(which).rows.apply(bias.float()).contiguous()

    def unpack_bias(self, which: Which, bias: Tensor) -> Tensor:
        return self.arrangement(which).rows.undo(bias)


class WgmmaBackend(KernelBackend):
    for_wgmma = True

    def bind(self, signature: ExpertsSignature, device: torch.device) -> ExpertsLayer:
        return sm90_experts(self._held, signature, device.index)


class MmaBackend(KernelBackend):
    def __init__(self, layout: ExpertsLayout, folded: bool, tokens: Scheme | None, chip: Callable[[int], Chip]) -> None:
        """`tokens` is the scheme that inputs are quantized in, if they are. `chip` describes the GPU with an index."""
        super().__init__(layout, folded)
        self._tokens, self._chip = tokens, chip

    def bind(self, signature: ExpertsSignature, device: torch.device) -> ExpertsLayer:
        return mma_experts(self._held, signature, self._tokens, self._chip(device.index), device.index)


class ReferenceBackend(ExpertsBackend):
    def __init__(self, layout: ExpertsLayout, tokens: Scheme | None) -> None:
        """`tokens` is the scheme that inputs are quantized in, if they are."""
        super().__init__(layout)
        self.tokens = tokens

    def pack(self, which: Which, stack: Quantized) -> Projection:
        return Projection(stack.codes.view(torch.uint8).flatten(1).contiguous(), stack.scales.flatten(1).contiguous())

    def unpack(self, which: Which, packed: Projection) -> Quantized:
        scheme, grid = self.layout.scheme, self.layout.grid(which)
        codes = packed.codes.unflatten(1, (grid.n, grid.k))
        return Quantized.on_grid(grid, scheme, codes, packed.scales.unflatten(1, grid.shape))

    def bind(self, signature: ExpertsSignature, device: torch.device) -> ExpertsLayer:
        return _ReferenceExperts(self, signature)


def own_experts(ids: Tensor, expert_map: Tensor | None, experts: int) -> Tensor:
    """For each slot, its expert's index on this GPU, or `experts` if it has none."""
    own = ids.flatten().long()
    if expert_map is not None:
        known = (own >= 0) & (own < len(expert_map))
        own = expert_map[own * known].long().masked_fill(~known, -1)
    return own.where((own >= 0) & (own < experts), experts)


@dataclass(frozen=True)
class Slots:
    """The slots of each expert that has any. Making it reads the routing on the host."""

    by_expert: dict[int, Tensor]
    served: Tensor  # for each slot, whether it has an expert

    @classmethod
    def of(cls, ids: Tensor, expert_map: Tensor | None, experts: int) -> "Slots":
        own = own_experts(ids, expert_map, experts)
        groups = own.argsort(stable=True).split(torch.bincount(own, minlength=experts + 1).tolist())
        return cls({expert: slots for expert, slots in enumerate(groups[:experts]) if len(slots)}, own < experts)


class _ReferenceExperts(ExpertsLayer):
    """One expert after another, in plain PyTorch."""

    def __init__(self, backend: ReferenceBackend, signature: ExpertsSignature) -> None:
        super().__init__(backend.layout, signature)
        self._backend = backend

    def project(self, which: Which, x: Tensor, choices: Choices, weight: Projection) -> Tensor:
        layout, stack = self.layout, self._backend.unpack(which, weight)
        slots, copies = Slots.of(choices.ids, choices.expert_map, layout.experts), choices.ids.numel() // len(x)
        results = x.new_zeros((choices.ids.numel(), stack.grid.n))
        for expert, own in slots.by_expert.items():
            matrix, bias = stack.expert(expert), None if weight.bias is None else weight.bias[expert]
            # BLAS picks its order of summation by the shape, so batch invariance gives it one shape.
            for some in own.split(1) if layout.batch_invariant else [own]:
                rows = torch.nn.functional.pad(x[some // copies].detach(), matrix.margins)
                is_rounded = self._backend.tokens is not None
                tokens = reference.quantize_activations(rows, layout.scheme, matrix.offset) if is_rounded else rows
                results[some] = reference.matmul(tokens, matrix, bias).to(x.dtype)
        if choices.weights is None:
            return results
        weighted = results.float() * choices.weights.flatten().where(slots.served, 0)[:, None]
        return sum(weighted.unflatten(0, choices.ids.shape).unbind(1), weighted.new_zeros(())).to(x.dtype)
