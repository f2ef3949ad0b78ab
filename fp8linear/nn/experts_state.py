"""Packed experts, one at a time: as matrices, as `QuantLinear` layers, and as the entries of a state dict."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ..errors import Error, about
from ..kernels.moe.problem import ExpertsLayout, Projection, Which
from ..ops.packed_experts import unpack_expert
from ..quant.experts import Grid, Stack
from ..quant.quantized import Quantized
from ..quant.schemes import Scheme
from .experts_stacks import matrices_of
from .linear import QuantLinear
from .weight_view import WeightView


@dataclass(frozen=True, eq=False)
class ExpertMatrix:
    """One expert's weight in one projection, still packed. It has the members by which a `QuantLinear` is read."""

    packed: Projection
    experts: ExpertsLayout
    which: Which
    index: int
    name: str
    dtype: torch.dtype
    reencoded_from: Scheme | None

    @property
    def layout(self) -> Grid:
        return self.experts.grid(self.which)

    @property
    def scheme(self) -> Scheme:
        return self.experts.scheme

    @property
    def path(self) -> str:
        return self.experts.path

    @property
    def batch_invariant(self) -> bool:
        return self.experts.batch_invariant

    @property
    def out_features(self) -> int:
        return self.layout.n

    @property
    def weight(self) -> Tensor:
        shape = self.out_features, self.layout.inputs
        return WeightView(shape, self.dtype, self.packed.codes.device, lambda: self.dequantize(self.dtype))

    def quantized(self) -> Quantized:
        return unpack_expert(self.packed.codes, self.packed.scales, self.experts.key, self.which, self.index).expert(0)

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


def state_keys(prefix: str, count: int, scheme: Scheme) -> list[tuple[str, str]]:
    """Of each expert's codes and scales: those of a list of `QuantLinear`."""
    return [(f"{prefix}.{index}.weight", f"{prefix}.{index}.{scheme.scale_name}") for index in range(count)]


def state_entries(prefix: str, stack: Stack) -> Iterator[tuple[str, Tensor]]:
    """Each tensor is a copy, since savers drop or refuse tensors that share memory."""
    for keys, matrix in zip(state_keys(prefix, len(stack), stack.scheme), matrices_of(stack), strict=True):
        for key, tensor in zip(keys, (matrix.codes, matrix.scales), strict=True):
            yield key, tensor.clone(memory_format=torch.contiguous_format)


def stored_matrix(state: Mapping[str, Any], keys: tuple[str, str], scheme: Scheme, grid: Grid) -> Quantized | None:
    """One expert's matrix, which must have the shape of `grid`. None if the state dict has neither of its keys."""
    absent = [key for key in keys if key not in state]
    if len(absent) == 2:
        return None
    with about(keys[0].removesuffix(".weight")):
        if absent:
            raise Error(f"the state dict lacks {absent[0]}; load codes and scales together, from a quantized model")
        matrix = Quantized.from_checkpoint(scheme, state[keys[0]], state[keys[1]], grid.offset)
        if (found := tuple(matrix.shape)) != (grid.n, grid.k):
            raise Error(f"the stored weight is {found} and this layer {(grid.n, grid.k)}; load the matching model")
        return replace(matrix, margins=grid.margins)
