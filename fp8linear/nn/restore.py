"""Turning quantized layers back into the modules that they replaced."""

from collections import defaultdict
from typing import Any

import torch
from torch import nn

from ..errors import Error, about
from .experts import expert_weights
from .hooks import ACCELERATE_ATTRIBUTES, hand_over_hooks
from .linear import QuantLinear
from .packed import PackedModule
from .rounded import SAMPLES, note_dequantized
from .state import held_weights, walk

_RECORD = "_original"
_MODULE_STATE = frozenset(vars(nn.Module()))


def remember_original(module: nn.Module, layer: nn.Module) -> None:
    """Note on `layer` the class, settings and members of a `module` that an `nn.Linear` could not stand in for."""
    if not isinstance(module, nn.Linear):
        skipped = {*_MODULE_STATE, *ACCELERATE_ATTRIBUTES, SAMPLES, "weight", *expert_weights(module)}
        settings = {key: value for key, value in vars(module).items() if key not in skipped}
        members = [key for key in (*module._parameters, *module._buffers, *module._modules) if key not in skipped]
        vars(layer)[_RECORD] = type(module), settings, members


def restore_layers(model: nn.Module) -> None:
    """Replace each quantized layer by an unquantized one with the same values, in the layer's own type."""
    if isinstance(model, PackedModule):
        raise Error("a lone layer cannot be replaced in place; its .dequantize() gives its weight")
    names: dict[PackedModule, list[str]] = defaultdict(list)
    for prefix, module in walk(model):
        if isinstance(module, PackedModule):
            names[module].append(prefix[:-1])
            with about(prefix[:-1]):
                _record_of(module)
    while names:  # each 8-bit weight is freed before the next one is widened
        layer, aliases = names.popitem()
        module = unquantized(layer)
        hand_back_hooks(layer, module)
        note_dequantized(module, layer.weight_names)
        for name in aliases:
            model.set_submodule(name, module)


def unquantized(layer: nn.Module, *, on_meta: bool = False) -> nn.Module:
    """The module that `layer` replaced, with its other members. Its weights are dequantized, or empty `on_meta`."""
    kind, settings, members = _record_of(layer)
    module = kind.__new__(kind)
    nn.Module.__init__(module)
    vars(module).update(settings, _is_hf_initialized=True)
    for key, held in held_weights(layer).items():
        first = held.layers[0].weight
        transposed = held.transposed if held.stacked else kind is not nn.Linear
        shape = (len(held.layers), *(first.shape[::-1] if transposed else first.shape))
        values = torch.empty(shape, dtype=first.dtype, device="meta" if on_meta else first.device)
        if not on_meta:
            for matrix, part in zip(values.mT if transposed else values, held.layers, strict=True):
                matrix.copy_(part.dequantize(first.dtype))
        module.register_parameter(key, nn.Parameter(values if held.stacked else values[0]))
    for key in members:
        value = getattr(layer, key, None)
        if key in layer._buffers:
            module.register_buffer(key, value, persistent=key not in layer._non_persistent_buffers_set)
        elif value is None:
            module.register_parameter(key, None)
        else:
            setattr(module, key, value)
    return module.train(layer.training)


def hand_back_hooks(layer: nn.Module, module: nn.Module) -> None:
    """Pass on the hooks of a quantized layer, and what they keep on it, but nothing of the layer's own."""
    assert isinstance(layer, PackedModule)
    own = [key for key in vars(layer) if hasattr(type(layer), key) or key in layer._DERIVED]
    hand_over_hooks(layer, module, (*own, *layer.packed_buffers(), _RECORD, SAMPLES))


def _record_of(layer: nn.Module) -> tuple[Any, dict[str, Any], list[str]]:
    if _RECORD in vars(layer):
        return vars(layer)[_RECORD]
    if isinstance(layer, QuantLinear):
        members = [
            key for key in (*layer._parameters, *layer._buffers, *layer._modules) if key not in layer.packed_buffers()
        ]
        return nn.Linear, {"in_features": layer.in_features, "out_features": layer.out_features}, members
    raise Error("these experts do not know what they replaced; save the model with save_model and load it again")
