"""The namespace `torch.ops.fp8linear`."""

from collections.abc import Callable
from typing import Any

import torch
from torch.compiler import is_compiling

LIBRARY = torch.library.Library("fp8linear", "DEF")


def define(schema: str, body: Any, fake: Any) -> None:
    name = LIBRARY.define(schema)
    LIBRARY.impl(name, body, "CompositeExplicitAutograd")
    torch.library.register_fake(f"fp8linear::{name}", fake, lib=LIBRARY)


WEIGHT = "Tensor codes, Tensor scales, Tensor? bias, str layout"


def is_observed(x: torch.Tensor) -> bool:
    """Whether a tracer or a tensor subclass must see an operator on `x`. If not, its body can be called directly."""
    return bool(
        is_compiling()
        or type(x) is not torch.Tensor
        or torch._C._len_torch_dispatch_stack()
        or torch._C._get_tracing_state()
        or torch._C._are_functorch_transforms_active()
    )


def with_gradient(
    name: str, body: Callable[..., torch.Tensor], save: Callable[..., None], backward: Callable[..., Any]
) -> Callable[..., torch.Tensor]:
    """Give an operator its gradients, and return a cheaper way to call it.

    With few tokens the host sets a training step's time, and the dispatcher's wrapper for autograd takes longer than
    the launches. So a call that nothing observes goes through a plain `autograd.Function`.
    """
    torch.library.register_autograd(f"fp8linear::{name}", backward, setup_context=save, lib=LIBRARY)
    operator = getattr(torch.ops.fp8linear, name)

    def forward(ctx: Any, *inputs: Any) -> torch.Tensor:
        save(ctx, inputs, output := body(*inputs))
        return output

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    function: Any = type(f"fp8linear_{name}", (torch.autograd.Function,), methods)

    def call(*inputs: Any) -> torch.Tensor:
        return operator(*inputs) if is_observed(inputs[0]) else function.apply(*inputs)

    return call
