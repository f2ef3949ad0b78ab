"""accelerate's placing and offloading, for modules whose weights are packed buffers.

accelerate moves tensors one by one, and offloads only those that a state dict holds. Left alone, it would keep every
8-bit weight on the execution device, arranged for the device that it came from.
"""

from collections.abc import Iterator
from functools import wraps
from typing import Any

from torch import Tensor, nn

from ..nn.packed import PackedModule

_OFFLOADED = "_fp8linear_offloaded"  # on a hook: by the name of each module, its packed buffers in host memory


def follow_placement(hooks: Any) -> None:
    """Have `AlignDevicesHook` treat packed buffers as it treats parameters."""
    kind = hooks.AlignDevicesHook
    attach, before, after, detach = kind.init_hook, kind.pre_forward, kind.post_forward, kind.detach_hook

    @wraps(attach)
    def init_hook(hook: Any, module: nn.Module) -> Any:
        result = attach(hook, module)  # which leaves buffers on the execution device
        for name, layer in _served(hook, module):
            layer.follow_buffers()
            if hook.offload:
                buffers = {key: tensor.cpu() for key, tensor in layer.packed_buffers().items()}
                vars(hook).setdefault(_OFFLOADED, {})[name] = buffers
        _place(hook, module, "meta")
        return result

    @wraps(before)
    def pre_forward(hook: Any, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        _place(hook, module, hook.execution_device)
        return before(hook, module, *args, **kwargs)

    @wraps(after)
    def post_forward(hook: Any, module: nn.Module, output: Any) -> Any:
        _place(hook, module, "meta")
        return after(hook, module, output)

    @wraps(detach)
    def detach_hook(hook: Any, module: nn.Module) -> Any:
        _place(hook, module, "cpu")
        result = detach(hook, module)  # which returns each tensor to the device that it came from
        for name in vars(hook).pop(_OFFLOADED, ()):
            module.get_submodule(name).follow_buffers()  # type: ignore[operator]
        return result

    kind.init_hook, kind.pre_forward, kind.post_forward, kind.detach_hook = (
        init_hook,
        pre_forward,
        post_forward,
        detach_hook,
    )


def _served(hook: Any, module: nn.Module) -> Iterator[tuple[str, PackedModule]]:
    """The packed modules whose tensors this hook places."""
    for name, part in module.named_modules() if hook.place_submodules else [("", module)]:
        if isinstance(part, PackedModule):
            yield name, part


def _place(hook: Any, module: nn.Module, device: Any) -> None:
    offloaded: dict[str, dict[str, Tensor]] = getattr(hook, _OFFLOADED, {})
    for name, buffers in offloaded.items():
        module.get_submodule(name)._buffers.update({key: tensor.to(device) for key, tensor in buffers.items()})
