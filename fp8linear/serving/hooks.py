"""Whether a module's work may be done without calling it."""

from torch import nn
from torch.nn.modules import module as torch_module


def are_hooked(*modules: nn.Module) -> bool:
    """Whether someone is waiting to see, or to change, what passes through one of them."""
    if torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks:
        return True
    return any(module._forward_hooks or module._forward_pre_hooks for module in modules)


def are_intercepted(*modules: nn.Module) -> bool:
    """The same, or one of them has been given another `forward`, as an offloader does."""
    return are_hooked(*modules) or any("forward" in vars(module) for module in modules)
