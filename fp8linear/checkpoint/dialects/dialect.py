"""A parsed `quantization_config`: which layers it quantizes, and how each of them is stored."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Annotated, Any, TypeVar

from pydantic import Field

from ...policy import Patterns
from ...quant.schemes import Scheme
from .encoding import Encoding, UnreadableError

FIX_CONFIG = "correct the config"

_Item = TypeVar("_Item")
Items = Annotated[list[_Item], Field(fail_fast=True)]
"""A list in a schema. Its check stops at the first bad item, where pydantic would describe every one."""


@dataclass(frozen=True)
class Group:
    """Layers that are stored alike. Those without an encoding can only be served by another library's method."""

    encoding: Encoding | None
    targets: Patterns = field(default_factory=Patterns)  # none means every linear layer
    unreadable: str | None = None  # what we cannot read in them; None too if their weights are not quantized


def group(encode: Callable[[], Encoding], targets: Patterns | None = None) -> Group:
    """The group that `encode` describes, whether or not we can read it."""
    try:
        return Group(encode(), targets or Patterns())
    except UnreadableError as error:
        return Group(None, targets or Patterns(), error.what)


def special_experts(**settings: object) -> tuple[Group, ...]:
    """The exceptions for config keys that give experts a format of their own."""
    special = [f"{key} {value!r}" for key, value in settings.items() if str(value).lower() not in ("none", "fp8")]
    return tuple(Group(None, Patterns("experts"), what) for what in special)


@dataclass(frozen=True)
class Dialect:
    """The lookups take all the names of one layer. For compressed-tensors, its class's name may be among them."""

    method: str  # the config's `quant_method`
    groups: tuple[Group, ...]  # those with targets come first
    ignore: Patterns = field(default_factory=Patterns)  # in the syntax of the library that owns the dialect
    exceptions: tuple[Group, ...] = ()  # layers that an option takes from us, whatever the groups and `ignore` say
    config: Mapping[str, Any] = field(default_factory=dict, compare=False, repr=False)  # as it was given

    @cached_property
    def encodings(self) -> list[Encoding]:
        return list(dict.fromkeys(group.encoding for group in self.groups if group.encoding))

    @cached_property
    def encoding(self) -> Encoding:
        """The encoding of most layers."""
        return next(group.encoding for group in reversed(self.groups) if group.encoding)

    @property
    def scheme(self) -> Scheme:
        return self.encoding.scheme

    def ignores(self, *names: str) -> bool:
        return self.ignore.picks(*names)

    def group_of(self, *names: str) -> Group | None:
        """The group of a linear layer; None if the config leaves it unquantized."""
        for exception in self.exceptions:
            if not exception.targets or exception.targets.picks(*names):
                return exception
        if self.ignores(*names):
            return None
        targets, places, others = self._index
        # The layer's own name wins over a wildcard, a wildcard over a regular expression, and then the earlier group.
        ranks = [(target not in names, target.startswith("re:"), places[target]) for target in targets.matching(*names)]
        return self.groups[min(ranks)[2]] if ranks else others

    @cached_property
    def _index(self) -> tuple[Patterns, dict[str, int], Group | None]:
        """All targets in one list, the place of each one's first group, and the group of all other layers.

        A config can have a group for every layer. All its groups' targets are in one syntax.
        """
        places: dict[str, int] = {}
        for place, group in enumerate(self.groups):
            for target in group.targets:
                places.setdefault(target, place)
        others = next((group for group in self.groups if not group.targets), None)
        return Patterns(places, self.groups[0].targets.syntax), places, others

    def encoding_of(self, *names: str) -> Encoding | None:
        """How the config says that a linear layer is stored; None if it is unquantized, or not ours to read."""
        found = self.group_of(*names)
        return found.encoding if found else None
