"""A model's tensors under the names that they had before it was quantized."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch import Tensor, nn

from .experts import QuantExperts
from .experts.matrices import ExpertMatrix
from .linear import QuantLinear
from .packed import PackedModule

Held = QuantLinear | ExpertMatrix


class HeldWeight(NamedTuple):
    """What has taken the place of one parameter: one layer, or a matrix for each expert."""

    layers: Sequence[Held]
    stacked: bool = False
    transposed: bool = False  # the parameter was E×K×N


def walk(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Each module with the prefix of its tensors' names."""
    yield prefix, module
    for name, child in module._modules.items():
        if child is not None:
            yield from walk(child, f"{prefix}{name}.")


def is_quantized(model: nn.Module) -> bool:
    return any(isinstance(module, PackedModule) for module in model.modules())


def held_weights(module: nn.Module) -> dict[str, HeldWeight]:
    """The quantized weights of this very module, by parameter name."""
    if isinstance(module, QuantExperts):
        return {key: HeldWeight(each, True, module.is_transposed) for key, each in module.matrices().items()}
    return {"weight": HeldWeight([module])} if isinstance(module, QuantLinear) else {}


def quantized_weights(model: nn.Module) -> dict[str, HeldWeight]:
    """All quantized weights, still packed, so that listing them costs no memory."""
    return {prefix + key: weight for prefix, module in walk(model) for key, weight in held_weights(module).items()}


def plain_state(model: nn.Module, keep_vars: bool = False) -> dict[str, Tensor]:
    """As `state_dict`, without the quantized weights."""
    state: dict[str, Tensor] = {}
    for prefix, module in walk(model):
        kind = nn.Module if isinstance(module, PackedModule) else type(module)
        kind._save_to_state_dict(module, state, prefix, keep_vars)
    return state


def transient_buffers(model: nn.Module) -> dict[str, Tensor]:
    """The buffers that `state_dict` leaves out, such as rotary frequencies."""
    return {
        prefix + name: buffer
        for prefix, module in walk(model)
        if not isinstance(module, PackedModule)
        for name, buffer in module._buffers.items()
        if buffer is not None and name in module._non_persistent_buffers_set
    }
