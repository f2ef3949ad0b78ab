"""The names that a checkpoint may have for a layer that an engine builds.

An engine renames modules (`model.visual` becomes `visual`) and fuses them (`q_proj` goes into `qkv_proj`), while
patterns are mostly written for the checkpoint's names.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ..checkpoint.architecture.roles import EXPERT_PARTS
from ..policy import Patterns


def parts_of(layer: str, fused: Mapping[str, Sequence[str]]) -> list[str]:
    """The layers that the engine fuses into `layer`, or just that one."""
    parent, dot, leaf = layer.rpartition(".")
    return [parent + dot + part for part in fused.get(leaf, (leaf,))]


def parts_of_experts(layer: str) -> list[str]:
    """The projections of a layer of experts, as checkpoints name them fused and as they name the first expert's."""
    return [f"{layer}{expert}.{part}" for expert in ("", ".0") for part in EXPERT_PARTS]


class Renames:
    """The engine's `WeightsMapper`s for a model and of the models inside it, run backwards."""

    def __init__(self) -> None:
        self._mappers: list[Any] = []
        self._lists: Sequence[Patterns] = ()
        self._origins: dict[str, set[str]] | None = None

    def add(self, mapper: Any) -> None:
        if mapper not in self._mappers:
            self._mappers.append(mapper)
            self._origins = None

    def watch(self, lists: Sequence[Patterns]) -> None:
        """A regular expression cannot be run backwards, so such a mapper is run forwards on the names listed here."""
        self._lists, self._origins = lists, None

    def forward(self, tensor: str) -> str:
        for mapper in self._mappers:
            tensor = mapper.map_name(tensor) or tensor
        return tensor

    def aliases(self, *layers: str) -> list[str]:
        """The engine's names for these layers, and every name that a checkpoint could have for them."""
        found = set(layers)
        for mapper in reversed(self._mappers):
            guesses = set(found)
            for rules in (mapper.orig_to_new_prefix, mapper.orig_to_new_substr):
                for old, new in rules.items():
                    guesses |= {f"{name}.".replace(new, old, 1).removesuffix(".") for name in guesses}
            found |= {guess for guess in guesses if _rename(mapper, guess) in found}
        return sorted(found.union(self._listed_aliases(found)))

    def _listed_aliases(self, layers: Iterable[str]) -> set[str]:
        if self._origins is None:
            self._origins = self._trace_listed()
        found = set()
        for layer in layers if self._origins else ():
            parts = layer.split(".")
            for end in range(1, len(parts) + 1):  # a listed name may be that of a parent
                origins = self._origins.get(".".join(parts[:end]), ())
                found |= {".".join((origin, *parts[end:])) for origin in origins}
        return found

    def _trace_listed(self) -> dict[str, set[str]]:
        origins: dict[str, set[str]] = {}
        if any(
            each.orig_to_new_regex or each.orig_to_new_renaming or each.orig_to_new_suffix for each in self._mappers
        ):
            for entry in {entry for entries in self._lists for entry in entries if not entry.startswith("re:")}:
                name = entry
                for mapper in self._mappers:
                    if (name := _rename(mapper, name)) != entry:
                        origins.setdefault(name, set()).add(entry)
        return origins


def _rename(mapper: Any, layer: str) -> str:
    return (mapper.map_name(f"{layer}.weight") or layer).removesuffix(".weight")
