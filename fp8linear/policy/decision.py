"""A user's `ignore` and `include`, applied on top of the default roles."""

from collections.abc import Iterable
from copy import copy

from ..errors import Error, about
from ..quant.schemes import INT8_ROTATED, Scheme
from .patterns import Given, Patterns
from .roles import HEAD, TOWER, head_or_router, sensitive_role

IGNORED = "ignored on request"


class Policy:
    """`ignore` wins over `include`, and `include` wins over a layer's role.

    Each method takes all the names of one layer, since modules can be shared and vLLM renames them.
    """

    def __init__(self, ignore: Given = (), include: Given = ()) -> None:
        with about("ignore"):
            self.ignore = Patterns(ignore)
        with about("include"):
            self.include = Patterns(include)
        self._only_towers = False

    def for_layers(self, layers: Iterable[str]) -> "Policy":
        """This policy for a model with these linear layers. A model that is nothing but a tower is quantized."""
        roles = set(map(sensitive_role, layers))
        fitted = copy(self)
        fitted._only_towers = TOWER in roles and None not in roles
        return fitted

    def role(self, *names: str) -> str | None:
        """Why the layer would stay unquantized with neither `ignore` nor `include`."""
        return next(filter(None, map(head_or_router if self._only_towers else sensitive_role, names)), None)

    def why_left(self, *names: str) -> str | None:
        """Why the layer stays unquantized, or None if it is quantized."""
        role = None if self.include.picks(*names) else self.role(*names)
        return role or (IGNORED if self.ignore.picks(*names) else None)

    def scheme_for(self, scheme: Scheme, *names: str, head: bool = False) -> Scheme | None:
        """The layer's scheme in a model of `scheme`, or None if it stays unquantized.

        `head` marks an output head that its name may not give away. An included head is always `int8-rotated`, the
        most accurate scheme, because its error goes straight into the logits.
        """
        if self.why_left(*names) or (head and not self.include.picks(*names)):
            return None
        return INT8_ROTATED if head or self.role(*names) == HEAD else scheme

    def check_used(self, names: Iterable[str], cure: str) -> None:
        """Raise for a pattern that picks none of a model's `names`, which is most likely a typing error."""
        names = list(names)
        for option, patterns in (("ignore", self.ignore), ("include", self.include)):
            for pattern in patterns.unused(names):
                raise Error(f"{option} pattern {pattern!r} matches no module; {cure}")
