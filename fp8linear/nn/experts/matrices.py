"""Packed experts, one at a time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...kernels.moe.problem import ExpertsLayout, Projection, Which
from ...ops.packed_experts import unpack_expert
from ...quant.grid import Grid
from ...quant.quantized import Quantized
from ...quant.schemes import Scheme
from ..linear import QuantLinear
from ..weight_view import WeightView


@dataclass(frozen=True, eq=False)
class ExpertMatrix:
    """One expert's weight in one projection, still packed. It has the members by which a `QuantLinear` is read."""

    packed: Projection
    layout: ExpertsLayout
    which: Which
    index: int
    name: str
    dtype: torch.dtype
    weight_only: bool

    @property
    def grid(self) -> Grid:
        return self.layout.grid(self.which)

    @property
    def scheme(self) -> Scheme:
        return self.layout.scheme

    @property
    def path(self) -> str:
        return self.layout.path

    @property
    def out_features(self) -> int:
        return self.grid.n

    @property
    def weight(self) -> Tensor:
        shape = self.out_features, self.grid.inputs
        return WeightView(shape, self.dtype, self.packed.codes.device, lambda: self.dequantize(self.dtype))

    def quantized(self) -> Quantized:
        return unpack_expert(self.packed.codes, self.packed.scales, self.layout.key, self.which, self.index).expert(0)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        return self.quantized().dequantize(dtype)


class LayerList(Sequence[QuantLinear]):
    """Makes each layer when it is asked for, so that the experts are held only once."""

    def __init__(self, count: int, make: Callable[[int], QuantLinear]) -> None:
        self._count, self._make = count, make

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: Any) -> Any:
        chosen = range(self._count)[index]
        return self._make(chosen) if isinstance(chosen, int) else list(map(self._make, chosen))


def write_back(experts: Any, prefix: str, layer: QuantLinear, faults: object) -> None:
    """A hook by which a weight that is loaded into one expert's layer reaches the experts. Pickles name it."""
    experts.load_state_dict(layer.state_dict(prefix=prefix), strict=False)
    which, index, _ = prefix.split(".")
    if layer.bias is not None:
        experts._bias(which).detach()[int(index)] = layer.bias.detach()
