"""Swapping a model's linear layers for quantized ones."""

import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping

from torch import Tensor, nn

from .. import policy
from ..errors import Error, UnquantizedWarning, about
from ..ops.functional import check_finite_weight
from ..paths import select_path
from ..quant.quantized import Quantized
from ..quant.reencoding import logged_once
from ..quant.schemes import Block, get_scheme
from .experts import QuantExperts, expert_weights, quantize_experts
from .hooks import check_hooks, hand_over_hooks
from .linear import QuantLinear, float_weight, layer_class


@logged_once()
def replace_layers(
    model: nn.Module, scheme: str, *, ignore: str | Iterable[str], path: str, block: Block | None, batch_invariant: bool
) -> None:
    """The work of `quantize_model`."""
    chosen = get_scheme(scheme)
    if not isinstance(model, nn.Module):
        raise Error(f"the model is a {type(model).__name__}; pass a torch.nn.Module")
    if float_weight(model) is not None:
        raise Error(f"a lone layer cannot be replaced in place; use {layer_class(chosen).__name__}.from_linear(layer)")
    for name, module in model.named_modules():
        if isinstance(module, QuantLinear) and chosen not in (module.scheme, module.reencoded_from):
            raise Error(f"{name}: already quantized as {module.scheme.name}; start from the unquantized model")
    ignore = policy.as_patterns(ignore)
    layers = find_layers(model, ignore)
    if not layers and not any(isinstance(module, QuantLinear) for module in model.modules()):
        raise Error("the model has no linear layer to quantize; check `ignore`, or use from_linear on chosen layers")
    for aliases in layers:
        with about(aliases[0]):
            _check_layer(model.get_submodule(aliases[0]), scheme, path)
    warn_of_unknown_experts(model, ignore)

    for aliases in layers:
        module = model.get_submodule(aliases[0])
        layer: nn.Module
        if stacks := expert_weights(module):
            weights = {key: quantize_experts(module, key, stack, chosen, block) for key, stack in stacks.items()}
            layer = replacement(module, weights, name=aliases[0], path=path, batch_invariant=batch_invariant)
        else:
            layer = layer_class(chosen).from_linear(
                module, path=path, block=block, batch_invariant=batch_invariant, name=aliases[0]
            )
        hand_over_hooks(module, layer, stacks or ["weight"])
        for name in aliases:
            model.set_submodule(name, layer)


def replaceable_weights(module: nn.Module) -> dict[str, Tensor]:
    """By parameter name, the N×K weight of a linear layer or the E×N×K weights of fused experts; else nothing."""
    weight = float_weight(module)
    return expert_weights(module) if weight is None else {"weight": weight}


def replacement(
    module: nn.Module,
    weights: Mapping[str, Iterable[Quantized]],
    *,
    name: str,
    path: str,
    batch_invariant: bool = False,
) -> nn.Module:
    """What stands in for `module`, given the quantized matrices of each of its `replaceable_weights`."""
    dtype = next(iter(replaceable_weights(module).values())).dtype

    def layer(weight: Quantized, label: str, bias: Tensor | None = None) -> QuantLinear:
        return layer_class(weight.scheme)(
            weight, bias, path=path, dtype=dtype, batch_invariant=batch_invariant, name=label
        )

    if "weight" in weights:
        (weight,) = weights["weight"]
        return layer(weight, name, getattr(module, "bias", None)).train(module.training)
    layers = {
        key: [layer(weight, f"{name}.{key}[{expert}]") for expert, weight in enumerate(stack)]
        for key, stack in weights.items()
    }
    return QuantExperts(module, layers).train(module.training)


def warn_of_unknown_experts(model: nn.Module, ignore: Iterable[str]) -> None:
    """Experts are most of such a model, so leaving them unquantized must not pass in silence."""
    rules = policy.Policy(ignore)
    left = {
        f"{name}.{key}".lstrip("."): weight.nbytes
        for name, module in model.named_modules()
        if not expert_weights(module) and not rules.why_left(name)
        for key, weight in module.named_parameters(recurse=False)
        if weight.dim() == 3 and "bias" not in key and re.search("expert|moe", f"{name}.{key}")
    }
    if left:
        warnings.warn(
            f"{next(iter(left))}: fp8linear does not know how this module computes its experts, so {len(left)} such "
            f"tensors of {sum(left.values()):,} bytes stay unquantized; name the modules in `ignore` to accept that",
            UnquantizedWarning,
            stacklevel=4,
        )


def find_layers(model: nn.Module, ignore: str | Iterable[str] = ()) -> list[list[str]]:
    """The layers that `quantize_model` replaces, each as all the names under which the model holds it."""
    rules = policy.Policy(ignore)
    modules = dict(model.named_modules(remove_duplicate=False))
    rules.check_used(modules, "use a name from model.named_modules()")
    head = model.get_output_embeddings() if hasattr(type(model), "get_output_embeddings") else None  # type: ignore[operator]
    holders = Counter(id(tensor) for module in model.modules() for tensor in module.parameters(recurse=False))

    aliases: dict[nn.Module, list[str]] = defaultdict(list)
    for name, module in modules.items():
        own = [getattr(module, key) for key in replaceable_weights(module)]
        if name and own and module is not head and all(holders[id(weight)] <= 1 for weight in own):
            aliases[module].append(name)

    def stays(name: str) -> bool:
        # nn.MultiheadAttention reads its projection's weight and never calls the layer.
        never_called = isinstance(modules[name.rpartition(".")[0]], nn.MultiheadAttention)
        return never_called or rules.why_left(name) is not None

    return [group for group in aliases.values() if not any(map(stays, group))]


def _check_layer(module: nn.Module, scheme: str, path: str) -> None:
    weights = replaceable_weights(module)
    for weight in weights.values():
        _check_weight(weight, scheme, path)
    check_hooks(module, weights)


def _check_weight(weight: Tensor, scheme: str, path: str) -> None:
    if weight.is_meta:
        raise Error("the weight is on the meta device; load the model onto a CPU or GPU, without offloading")
    if not weight.numel():
        raise Error(f"the weight has shape {tuple(weight.shape)}; leave this layer out with `ignore`")
    check_finite_weight(weight)
    select_path(scheme, device=weight.device, path=path)
