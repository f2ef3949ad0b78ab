"""From a stored 8-bit weight to the layer that runs it, for `load_weights` and `from_pretrained` alike."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ...errors import Error, UnquantizedWarning
from ...nn.experts import stores_transposed
from ...nn.replace import install, replacement
from ...paths import PREFER_WEIGHT_ONLY
from ...quant.quantized import Quantized, coarsen
from ...quant.reencoding import as_rotated
from ...quant.schemes import Block
from ..read.weights import StoredWeight

Fetch = Callable[[], Quantized]

OTHER_MODEL = "use the config or the module that these weights were saved from"


class Weight(NamedTuple):
    """The 8-bit values of one parameter, not yet read."""

    fetches: Sequence[Fetch]  # of an N×K matrix, or of one for each expert
    weight_only: bool = False  # its checkpoint was made for 16-bit inputs

    @classmethod
    def of(cls, stored: StoredWeight) -> "Weight":
        def fetch(expert: int | None) -> Quantized:
            return coarsen(stored.read(expert))

        return cls([partial(fetch, expert) for expert in stored.experts], stored.encoding.weight_only)

    def read(self, name: str, shape: Sequence[int], device: torch.device) -> "Matrices":
        """`shape` is what the model needs: N×K or E×N×K."""
        matrices, count = [], len(self.fetches)
        for fetch in self.fetches:
            matrix = fetch()
            check_shape(name, (count, *matrix.shape) if len(shape) == 3 or count > 1 else matrix.shape, shape)
            matrices.append(matrix.to(device))
        return Matrices(matrices, self.weight_only)

    def dequantize_into(self, tensor: Tensor, name: str, module: nn.Module) -> Tensor:
        """For 8-bit embeddings, tied weights and unknown kinds of module, which have no 8-bit layer to go to."""
        upright = tensor.mT if holds_transposed(module) else tensor
        matrices = self.read(name, upright.shape, tensor.device).parts
        for place, matrix in zip(upright if upright.dim() == 3 else [upright], matrices, strict=True):
            place.copy_(matrix.dequantize())
        return tensor


class Matrices(NamedTuple):
    """A `Weight` that has been read."""

    parts: list[Quantized]
    weight_only: bool

    def to(self, device: torch.device) -> "Matrices":
        return self._replace(parts=[matrix.to(device) for matrix in self.parts])

    def rotated(self, block: Block) -> "Matrices":
        """Re-encoded as `int8-rotated`, which rounds inputs to 8 bits whatever the checkpoint was made for."""
        return Matrices(
            [each if each.rotated and each.block == block else as_rotated(each, block) for each in self.parts], False
        )


def install_layer(
    model: nn.Module,
    names: Sequence[str],
    module: nn.Module,
    weights: Mapping[str, Matrices],
    *,
    path: str,
    batch_invariant: bool,
    dtype: torch.dtype | None = None,
) -> nn.Module:
    """Put the 8-bit layer with these weights, by parameter name, in the place of `module` under all its `names`."""
    weight_only = any(weight.weight_only for weight in weights.values())
    path = PREFER_WEIGHT_ONLY if path == "auto" and weight_only else path
    parts = {key: weight.parts for key, weight in weights.items()}
    layer = replacement(module, parts, name=names[0], path=path, batch_invariant=batch_invariant, dtype=dtype)
    layer.weight_only |= weight_only
    install(model, names, module, layer)
    return layer


def holds_transposed(module: nn.Module) -> bool:
    """Whether the module's weights are K×N."""
    return stores_transposed(module) or type(module).__name__ == "Conv1D"


def check_shape(name: str, found: Sequence[int], wanted: Sequence[int]) -> None:
    if tuple(found) != tuple(wanted):
        raise Error(f"{name}: stored with shape {tuple(found)}, but the model's is {tuple(wanted)}; {OTHER_MODEL}")


def warn_of_dequantized(names: Sequence[str]) -> None:
    if names:
        warnings.warn(
            f"{names[0]} and {len(names) - 1} more are stored in 8 bits but belong to no plain linear layer, "
            "so they are held dequantized",
            UnquantizedWarning,
            stacklevel=1,
        )
