"""Models that carry PEFT adapters. PEFT itself is imported only if the program has already done so."""

import sys
from collections.abc import Iterator
from functools import wraps
from typing import Any

from torch import nn

from ..nn.linear import QuantLinear
from ..nn.restore import restore_layers
from ..nn.selection import BaseNames
from ..nn.state import is_quantized


def base_names(model: nn.Module) -> BaseNames | None:
    """The modules of the base model, each with the name that it has without adapters. None if there is no adapter."""
    return dict(_base_modules(model, "", "")) if has_adapters(model) else None


def has_adapters(model: nn.Module) -> bool:
    return "peft" in sys.modules and any(_wrapped_children(module) is not None for module in model.modules())


def _base_modules(module: nn.Module, name: str, base_name: str) -> Iterator[tuple[str, str]]:
    yield name, base_name
    wrapped = _wrapped_children(module)
    for key, child in module._modules.items():
        if child is not None and (wrapped is None or key in wrapped):
            own = f"{base_name}.{key}".lstrip(".") if wrapped is None else base_name
            yield from _base_modules(child, f"{name}.{key}".lstrip("."), own)


def _wrapped_children(module: nn.Module) -> tuple[str, ...] | None:
    """For one of PEFT's wrappers, the children that belong to the base model and may be quantized."""
    import peft
    from peft.tuners.tuners_utils import BaseTuner, BaseTunerLayer
    from peft.utils.other import AuxiliaryTrainingWrapper

    if isinstance(module, peft.PeftModel | peft.PeftMixedModel):
        return ("base_model",)
    if isinstance(module, BaseTuner):
        return ("model",)
    if isinstance(module, BaseTunerLayer):
        # These two add their update to the base layer's parameter itself, which must therefore stay one.
        needs_weight = hasattr(module, "parameter_name") or isinstance(module.get_base_layer(), nn.MultiheadAttention)
        return () if needs_weight else ("base_layer",)
    return () if isinstance(module, AuxiliaryTrainingWrapper) else None


def match_orientation(model: nn.Module) -> None:
    """Tell adapters how their base weight lies now: GPT-2's `Conv1D` is K×N, and its 8-bit replacement is N×K."""
    wrappers: Iterator[Any] = (module for module in model.modules() if "base_layer" in module._modules)
    for wrapper in wrappers:
        base = wrapper.base_layer
        if isinstance(base, QuantLinear) or type(base).__name__ == "Conv1D":
            for part in wrapper.modules():
                if "fan_in_fan_out" in vars(part):
                    part.fan_in_fan_out = not isinstance(base, QuantLinear)


def make_copies_trainable(other: Any) -> None:
    """PEFT trains a copy of each module in `modules_to_save`. A quantized copy would stay frozen, so dequantize it."""
    update = other.ModulesToSaveWrapper.update

    @wraps(update)
    def dequantizing(self: Any, adapter_name: str, *args: Any, **kwargs: Any) -> None:
        update(self, adapter_name, *args, **kwargs)
        if is_quantized(self.modules_to_save):
            restore_layers(self.modules_to_save)
            self.modules_to_save[adapter_name].requires_grad_(adapter_name in self.active_adapters)

    other.ModulesToSaveWrapper.update = dequantizing
