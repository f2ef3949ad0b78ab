"""Which of a checkpoint's matrices are quantized unless the user says otherwise."""

from collections.abc import Mapping

from ...policy import TOWER, Policy
from ..folder.shards import Spec
from . import roles

UNKNOWN = "not a known projection (--include quantizes it)"
ADAPTER = "adapter"


class Defaults:
    """Where no engine reads the result any matrix will do, since `load_weights` can put each one in its place."""

    def __init__(self, specs: Mapping[str, Spec], policy: Policy, *, for_engines: bool) -> None:
        self.not_linear = {name: roles.why_not_linear(name, spec.shape) for name, spec in specs.items()}
        self._layers = {
            name
            for name, spec in specs.items()
            if not (self.not_linear[name] or roles.is_adapter(name))
            if not for_engines or roles.is_projection(name, spec.shape)
        }
        self.policy = policy.for_layers(map(roles.layer_name, self._layers))

    def why_left(self, name: str) -> str | None:
        """Why a 16-bit tensor stays as it is unless it is included, or None if it does not."""
        role = self.policy.role(roles.layer_name(name))
        if reason := (role if role == TOWER else None) or self.not_linear[name] or role:
            return reason
        if name in self._layers:
            return None
        return ADAPTER if roles.is_adapter(name) else UNKNOWN
