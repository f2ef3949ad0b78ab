"""Swapping a model's linear layers for quantized ones."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import TypeVar

from torch import nn

from . import names
from .errors import Error, about
from .functional import check_finite_weight
from .linear import QuantLinear, float_weight, layer_class
from .paths import select_path
from .schemes import Block, get_scheme

Model = TypeVar("Model", bound=nn.Module)


def quantize_model(
    model: Model,
    scheme: str = "fp8-block",
    *,
    ignore: str | Iterable[str] = (),
    path: str = "auto",
    block: Block | None = None,
    batch_invariant: bool = False,
) -> Model:
    """Replace the model's `nn.Linear` and `Conv1D` layers in place, one at a time, and return the model.

    Output heads, routers, vision towers and tied weights are left alone, as is whatever `ignore` matches (see
    `names.matches`). Every layer is checked before the first is replaced, so bad input changes nothing.
    """
    chosen = get_scheme(scheme)
    if not isinstance(model, nn.Module):
        raise Error(f"the model is a {type(model).__name__}; pass a torch.nn.Module")
    if float_weight(model) is not None:
        raise Error(f"a lone layer cannot be replaced in place; use {layer_class(chosen).__name__}.from_linear(layer)")
    for name, module in model.named_modules():
        if isinstance(module, QuantLinear) and module.scheme != chosen:
            raise Error(f"{name}: already quantized as {module.scheme.name}; start from the unquantized model")
    layers = find_layers(model, ignore)
    if not layers and not any(isinstance(module, QuantLinear) for module in model.modules()):
        raise Error("the model has no linear layer to quantize; check `ignore`, or use from_linear on chosen layers")
    for aliases in layers:
        with about(aliases[0]):
            _check_layer(model.get_submodule(aliases[0]), scheme, path)

    for aliases in layers:
        layer = layer_class(chosen).from_linear(
            model.get_submodule(aliases[0]), path=path, block=block, batch_invariant=batch_invariant, name=aliases[0]
        )
        for name in aliases:
            model.set_submodule(name, layer)
    return model


def find_layers(model: nn.Module, ignore: str | Iterable[str] = ()) -> list[list[str]]:
    """The layers that `quantize_model` replaces, each as all the names under which the model holds it."""
    patterns = [ignore] if isinstance(ignore, str) else list(ignore)
    modules = dict(model.named_modules(remove_duplicate=False))
    for pattern in patterns:
        if not any(names.matches(pattern, name) for name in modules):
            raise Error(f"ignore pattern {pattern!r} matches no module; use a name from model.named_modules()")
    head = model.get_output_embeddings() if hasattr(type(model), "get_output_embeddings") else None  # type: ignore[operator]
    holders = Counter(id(tensor) for module in model.modules() for tensor in module.parameters(recurse=False))

    aliases: dict[nn.Module, list[str]] = defaultdict(list)
    for name, module in modules.items():
        if float_weight(module) is not None and module is not head and holders[id(module.weight)] <= 1:
            aliases[module].append(name)

    def stays(name: str) -> bool:
        # nn.MultiheadAttention reads its projection's weight and never calls the layer.
        never_called = isinstance(modules[name.rpartition(".")[0]], nn.MultiheadAttention)
        return never_called or names.sensitive_role(name) is not None or names.matches_any(patterns, name)

    return [group for group in aliases.values() if not any(map(stays, group))]


def _check_layer(layer: nn.Module, scheme: str, path: str) -> None:
    weight = float_weight(layer)
    assert weight is not None
    if weight.is_meta:
        raise Error("the weight is on the meta device; load the model onto a CPU or GPU, without offloading")
    if not weight.numel():
        raise Error(f"the weight has shape {tuple(weight.shape)}; leave this layer out with `ignore`")
    check_finite_weight(weight)
    select_path(scheme, device=weight.device, path=path)
