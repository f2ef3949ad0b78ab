"""Models that carry PEFT adapters. PEFT itself is imported only if the program has already done so."""

import sys
import warnings
from collections.abc import Iterator
from functools import wraps
from typing import Any

from torch import nn

from ..errors import UnquantizedWarning
from ..nn.choice import BaseNames
from ..nn.experts import QuantExperts
from ..nn.linear import QuantLinear
from ..nn.restore import restore_layers
from ..nn.state import is_quantized, walk


def base_names(model: nn.Module) -> BaseNames | None:
    """The modules of the base model, each with the name that it has without adapters. None if there is no adapter."""
    return dict(_base_modules(model, "", "")) if has_adapters(model) else None


def has_adapters(model: nn.Module) -> bool:
    is_imported = sys.modules.get("peft") is not None
    return is_imported and any(_wrapped_children(module) is not None for module in model.modules())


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


def prepare_injection(tuners: Any) -> None:
    """Fit an adapter's config and a quantized model to each other, as PEFT adds the one to the other."""
    inject, inject_parameters = tuners.BaseTuner.inject_adapter, tuners.BaseTuner._inject_parameters

    @wraps(inject)
    def with_fitted_config(self: Any, model: nn.Module, adapter_name: str, *args: Any, **kwargs: Any) -> Any:
        config = self.peft_config[adapter_name]
        if _quantized_experts(model):
            # In some families PEFT would stretch "all-linear" to the routed experts, which would then need 16 bits.
            tuners._maybe_include_all_linear_layers(config, model)  # puts the layers' names in its place
        has_conv1d = any(type(module).__name__ == "Conv1D" for module in model.modules())
        if getattr(config, "fan_in_fan_out", False) and not has_conv1d and is_quantized(model):
            config.fan_in_fan_out = False
        return inject(self, model, adapter_name, *args, **kwargs)

    @wraps(inject_parameters)
    def with_plain_targets(self: Any, peft_config: Any, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        _dequantize_experts(model, tuple(f".{target}" for target in peft_config.target_parameters))
        return inject_parameters(self, peft_config, model, *args, **kwargs)

    tuners.BaseTuner.inject_adapter, tuners.BaseTuner._inject_parameters = with_fitted_config, with_plain_targets


def _quantized_experts(model: nn.Module) -> dict[str, QuantExperts]:
    return {prefix: module for prefix, module in walk(model) if isinstance(module, QuantExperts)}


def _dequantize_experts(model: nn.Module, endings: tuple[str, ...]) -> None:
    """PEFT adapts experts by adding to their parameters. It would pass over 8-bit experts, which have none."""
    names = [
        prefix[:-1]
        for prefix, experts in _quantized_experts(model).items()
        if any(f".{prefix}{key}".endswith(endings) for key in experts.weight_names)
    ]
    if names:
        warnings.warn(
            f"{names[0]}: the adapter needs these experts' weights, so {len(names)} layers of experts are dequantized; "
            "to keep them in 8 bits, target only linear layers, as target_modules='all-linear' does",
            UnquantizedWarning,
            stacklevel=1,
        )
    for name in names:
        holder = nn.ModuleList([model.get_submodule(name)])
        restore_layers(holder)
        model.set_submodule(name, holder[0].requires_grad_(False))
