"""Finding the modules of a model that the policy wants quantized."""

import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from typing import NamedTuple

from torch import Tensor, nn

from ..errors import Error, UnquantizedWarning
from ..policy import HEAD, Policy
from ..quant.schemes import FP8_BLOCK, Scheme
from .experts import QuantExperts, expert_weights
from .linear import QuantLinear, float_weight

QUANTIZED = (QuantLinear, QuantExperts)

BaseNames = Mapping[str, str]
"""From a module's name in the model to its name without wrappers. A module that belongs to an adapter is absent."""


class Choice(NamedTuple):
    names: list[str]  # all under which the model holds the module
    scheme: Scheme
    is_head: bool


def replaceable_weights(module: nn.Module) -> dict[str, Tensor]:
    """By parameter name, the N×K weight of a linear layer or the E×N×K weights of fused experts; else nothing."""
    weight = float_weight(module)
    return expert_weights(module) if weight is None else {"weight": weight}


def is_never_called(model: nn.Module, name: str) -> bool:
    """`nn.MultiheadAttention` multiplies by its projection's weight itself, so an 8-bit layer there would never run."""
    return isinstance(model.get_submodule(name.rpartition(".")[0]), nn.MultiheadAttention)


def choose_layers(
    model: nn.Module,
    scheme: Scheme = FP8_BLOCK,
    policy: Policy | None = None,
    *,
    base_names: BaseNames | None = None,
    tied: Collection[str] = (),
) -> list[Choice]:
    """The modules to replace, each with its scheme. `tied` names weights that are not shared yet but will be."""
    modules = dict(model.named_modules(remove_duplicate=False))
    base = {name: name for name in modules} if base_names is None else base_names
    policy = policy or Policy()
    policy.check_used([*modules, *base.values()], "use a name from model.named_modules()")

    groups: dict[nn.Module, list[str]] = defaultdict(list)
    for name in base:
        if name and (isinstance(modules[name], QUANTIZED) or replaceable_weights(modules[name])):
            groups[modules[name]].append(name)
    policy = policy.for_layers(base[names[0]] for names in groups.values())
    heads = _output_embeddings([modules[name] for name, own in base.items() if not own])
    holders = Counter(id(tensor) for module in model.modules() for tensor in module.parameters(recurse=False))

    chosen, eligible = [], []
    for module, names in groups.items():
        known_as = list(dict.fromkeys([*names, *(base[name] for name in names)]))
        is_head = module in heads or policy.role(*known_as) == HEAD
        keys = replaceable_weights(module)
        is_tied = any(holders[id(getattr(module, key))] > 1 or f"{names[0]}.{key}" in tied for key in keys)
        if (is_tied and module not in heads) or any(is_never_called(model, name) for name in names):
            continue
        eligible += known_as
        if keys and (own := policy.scheme_for(scheme, *known_as, head=is_head)):
            chosen.append(Choice(names, own, is_head))
    for pattern in policy.include.unused(eligible):
        raise Error(
            f"include pattern {pattern!r} picks no layer that can be quantized; embeddings, adapters, tied weights "
            "other than the output head and the inside of nn.MultiheadAttention cannot, so leave the pattern out"
        )
    return chosen


def nothing_to_quantize(policy: Policy) -> Error:
    cure = "check `ignore`" if policy.ignore else "name output heads, routers or towers in `include`"
    return Error(f"the model has no linear layer to quantize; {cure}, or use from_linear on chosen layers")


def warn_of_unknown_experts(model: nn.Module, policy: Policy, base_names: BaseNames | None = None) -> None:
    """Experts are most of such a model, so leaving them unquantized must not pass in silence."""
    left = {
        f"{name}.{key}".lstrip("."): weight.nbytes
        for name, module in model.named_modules()
        for key, weight in module.named_parameters(recurse=False)
        if re.search("expert|moe", f"{name}.{key}") and "bias" not in key and weight.dim() == 3
        if not policy.why_left(name) and not (expert_weights(module) and (base_names is None or name in base_names))
    }
    if left:
        warnings.warn(
            f"{next(iter(left))}: fp8linear does not know how this module computes its experts, or an adapter needs "
            f"their weights, so {len(left)} such tensors of {sum(left.values()):,} bytes stay unquantized; "
            "name the modules in `ignore` to accept that",
            UnquantizedWarning,
            stacklevel=5,
        )


def _output_embeddings(roots: list[nn.Module]) -> set[nn.Module]:
    """The output heads that transformers models name themselves, with whatever an adapter has wrapped in them."""
    heads = (root.get_output_embeddings() for root in roots if hasattr(type(root), "get_output_embeddings"))  # type: ignore[operator]
    return {part for head in heads if isinstance(head, nn.Module) for part in head.modules()}
