"""Finding the modules of a model that the policy wants quantized."""

import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from torch import Tensor, nn

from ..errors import Error, UnquantizedWarning
from ..policy import HEAD, Policy, sensitive_role
from ..quant.schemes import FP8_BLOCK, Scheme
from .experts import expert_weights
from .linear import float_weight
from .packed import PackedModule

BaseNames = Mapping[str, str]
"""From a module's name in the model to its name without wrappers. A module that belongs to an adapter is absent."""


class Choice(NamedTuple):
    names: list[str]  # all under which the model holds the module
    scheme: Scheme
    is_head: bool
    is_tied: bool  # only a head can be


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
        if name and (isinstance(modules[name], PackedModule) or replaceable_weights(modules[name])):
            groups[modules[name]].append(name)
    heads = output_heads(model, base_names)
    policy = policy.for_layers(base[names[0]] for module, names in groups.items() if module not in heads)
    holders = Counter(id(tensor) for module in model.modules() for tensor in module.parameters(recurse=False))

    chosen, eligible = [], []
    for module, names in groups.items():
        known_as = list(dict.fromkeys([*names, *(base[name] for name in names)]))
        is_head = module in heads or policy.role(*known_as) == HEAD
        keys = replaceable_weights(module)
        is_tied = any(holders[id(getattr(module, key))] > 1 or f"{names[0]}.{key}" in tied for key in keys)
        if (is_tied and not heads.get(module)) or any(is_never_called(model, name) for name in names):
            continue
        eligible += known_as
        if keys and (own := policy.scheme_for(scheme, *known_as, head=is_head)):
            chosen.append(Choice(names, own, is_head, is_tied))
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


def output_heads(model: nn.Module, base_names: BaseNames | None = None) -> dict[nn.Module, bool]:
    """The modules that are output heads in the bare model, whatever wraps that.

    True marks those that a transformers model names as its output embeddings, with any adapter's wrapper around them.
    """
    modules = dict(model.named_modules(remove_duplicate=False))
    base = {name: name for name in modules} if base_names is None else base_names
    heads: dict[nn.Module, bool] = {}
    for root in {"", *_bare_models(model, "")} & base.keys():
        inside, prefix = f"{root}.".lstrip("."), f"{base[root]}.".lstrip(".")
        for name, own in base.items():
            if name.startswith(inside) and sensitive_role(own.removeprefix(prefix)) == HEAD:
                heads.setdefault(modules[name], False)
        embeddings = getattr(type(modules[root]), "get_output_embeddings", lambda _: None)(modules[root])
        heads |= dict.fromkeys(embeddings.modules() if isinstance(embeddings, nn.Module) else (), True)
    return heads


def _bare_models(module: nn.Module, name: str) -> Iterator[str]:
    """The names of the outermost models of transformers and diffusers, and of all that PyTorch's wrappers hold."""
    if hasattr(type(module), "get_output_embeddings") or hasattr(type(module), "load_config"):
        yield name
        return
    is_parallel = isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel)
    for key, child in module.named_children():
        inner = f"{name}.{key}".lstrip(".")
        if is_parallel or key in ("_orig_mod", "_fsdp_wrapped_module"):
            yield inner
        yield from _bare_models(child, inner)
