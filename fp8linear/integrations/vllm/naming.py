"""Matching patterns written for a checkpoint's layer names against the layers that vLLM builds.

vLLM renames modules (`model.visual` becomes `visual`) and fuses them (`q_proj` goes into `qkv_proj`).
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ... import policy


def parts_of(layer: str, fused: Mapping[str, Sequence[str]]) -> list[str]:
    """The layers that vLLM fuses into `layer`, or just that one."""
    parent, dot, leaf = layer.rpartition(".")
    return [parent + dot + part for part in fused.get(leaf, (leaf,))]


class Renames:
    """The `WeightsMapper`s of a model and of the models inside it."""

    def __init__(self) -> None:
        self._mappers: list[Any] = []

    def add(self, mapper: Any) -> None:
        if mapper not in self._mappers:
            self._mappers.append(mapper)

    def aliases(self, layer: str) -> set[str]:
        """vLLM's name for a layer, and every name that a checkpoint could have for it."""
        found = {layer}
        for mapper in reversed(self._mappers):
            guesses = set(found)
            for rules in (mapper.orig_to_new_prefix, mapper.orig_to_new_substr):
                for old, new in rules.items():
                    guesses |= {f"{name}.".replace(new, old, 1).removesuffix(".") for name in guesses}
            found |= {guess for guess in guesses if _rename(mapper, guess) in found}
        return found

    def match(self, patterns: Iterable[str], layers: Iterable[str]) -> bool:
        """Whether a pattern picks one of these layers, under any of its names."""
        aliases = {alias for layer in layers for alias in self.aliases(layer)}
        return any(policy.matches_any(self._spellings(pattern), alias) for pattern in patterns for alias in aliases)

    def _spellings(self, pattern: str) -> set[str]:
        """A mapper's regular expressions cannot be undone, but a plain pattern can be put through them."""
        found = {pattern}
        for mapper in () if pattern.startswith("re:") else self._mappers:
            if mapper.orig_to_new_regex or mapper.orig_to_new_renaming or mapper.orig_to_new_suffix:
                found |= {_rename(mapper, spelling) for spelling in found}
        return found


def _rename(mapper: Any, layer: str) -> str:
    return (mapper.map_name(f"{layer}.weight") or layer).removesuffix(".weight")
