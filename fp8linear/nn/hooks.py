"""What other code has attached to a layer: handing it to the layer's replacement, or refusing when that cannot work."""

from collections.abc import Iterable
from typing import Any

from torch import nn

from ..errors import Error

ACCELERATE_ATTRIBUTES = ("forward", "_hf_hook", "_old_forward")

_CALL_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_HOOK_SETTINGS = (
    "_forward_pre_hooks_with_kwargs",
    "_forward_hooks_with_kwargs",
    "_forward_hooks_always_called",
    "_is_full_backward_hook",
)


def check_hooks(module: nn.Module, weight_names: Iterable[str]) -> None:
    """Refuse a module whose stored weights and class do not tell what it computes."""
    own = vars(module)
    if any(map(nn.parameter.is_lazy, module.parameters(recurse=False))):
        raise Error("this lazy layer has no weight yet; run the model once, then quantize it")
    for name in (*weight_names, "bias"):
        if own.get(name) is not None and module._forward_pre_hooks:  # a parameter would not be in `vars`
            raise Error(
                f"a hook recomputes its {name} for each call; make that permanent with torch.nn.utils' prune.remove, "
                "remove_weight_norm or remove_spectral_norm, or leave the layer out with `ignore`"
            )
    hook = own.get("_hf_hook")
    if hook is not None and not _only_moves_inputs(hook):
        raise Error(
            f"accelerate's {type(hook).__name__} may change its weights between calls; load the model without "
            "offloading, call accelerate.hooks.remove_hook_from_module, or leave the layer out with `ignore`"
        )
    forward = own.get("forward" if hook is None else "_old_forward")
    if forward is not None and forward != type(module).forward.__get__(module):  # accelerate leaves the latter behind
        raise Error("its `forward` was replaced on the instance; quantize before that, or leave it out with `ignore`")


def hand_over_hooks(old: nn.Module, new: nn.Module, weight_names: Iterable[str]) -> None:
    """Let `new` run the hooks of `old`, which has passed `check_hooks`, and hold what was registered on it."""
    skipped = {*weight_names, *ACCELERATE_ATTRIBUTES, "parametrizations"}  # the last holds the 16-bit weight
    members = old._parameters | old._modules
    if any(getattr(old, name) for name in _CALL_HOOKS):
        for name in (*_CALL_HOOKS, *_HOOK_SETTINGS):
            setattr(new, name, getattr(old, name))  # the very dictionaries, since handles point at them
        members = vars(old) | members  # hooks often keep their state on the module that they are given
    for name, value in members.items():
        if name not in skipped and not hasattr(new, name):
            setattr(new, name, value)
    for name, buffer in old._buffers.items():
        if name not in skipped and not hasattr(new, name):
            new.register_buffer(name, buffer, persistent=name not in old._non_persistent_buffers_set)
    if (hook := vars(old).get("_hf_hook")) is not None:
        from accelerate.hooks import AlignDevicesHook, add_hook_to_module

        # A new hook, because the old one knows tied weights by addresses that are free to be used again.
        fresh = AlignDevicesHook(hook.execution_device, io_same_device=hook.io_same_device, skip_keys=hook.skip_keys)
        add_hook_to_module(new, fresh)


def _only_moves_inputs(hook: Any) -> bool:
    """Whether this is the hook that a `device_map` gives to a layer that stays on its device."""
    return type(hook).__name__ == "AlignDevicesHook" and not hook.offload
