"""An output head that shares the embedding's weight: quantizing it parts the two, and dequantizing joins them again.

`tie_word_embeddings` stays as it is, because some families read it for other purposes too.
"""

from collections.abc import Callable
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from ...nn.state import is_quantized

_UNTIED = "_untied_weights_keys"


def tied_names(model: Any) -> set[str]:
    return {*model.all_tied_weights_keys.keys(), *model.all_tied_weights_keys.values()}


def ties_of(model: Any) -> list[tuple[str, str]]:
    """The pairs of names that share a weight, or would if neither were quantized."""
    return [*model.all_tied_weights_keys.items(), *vars(model).get(_UNTIED, {}).values()]


def untie(model: nn.Module, is_8_bit: Callable[[nn.Module], bool] = is_quantized) -> None:
    """Stop transformers from tying the weights of 8-bit layers, now or in a later `tie_weights()`."""
    for part in _pretrained(model):
        ties, parted = getattr(part, "all_tied_weights_keys", {}), {}
        for pair in ties.items():
            for own, other in (pair, pair[::-1]):
                if own.endswith(".weight") and is_8_bit(part.get_submodule(own.removesuffix(".weight"))):
                    parted[pair[0]] = own, other
        if parted:
            vars(part).setdefault(_UNTIED, {}).update(parted)
            _set_ties(part, {target: source for target, source in ties.items() if target not in parted})


def retie(model: nn.Module) -> None:
    """Give each head that is no longer quantized the embedding's weight back, which is more exact than its own."""
    for part in _pretrained(model):
        parted = vars(part).get(_UNTIED, {})
        for target, (own, other) in list(parted.items()):
            if not is_quantized(head := part.get_submodule(own.removesuffix(".weight"))):
                getattr(head, "base_layer", head).weight = part.get_submodule(other.removesuffix(".weight")).weight
                _set_ties(part, part.all_tied_weights_keys | {target: other if target == own else own})
                del parted[target]


def _pretrained(model: nn.Module) -> list[Any]:
    return [part for part in model.modules() if isinstance(part, PreTrainedModel)]


def _set_ties(model: Any, ties: dict[str, str]) -> None:
    model.all_tied_weights_keys, model._tied_weights_keys = ties, dict(ties)
