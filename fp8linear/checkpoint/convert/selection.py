"""Which tensors of a checkpoint a conversion quantizes: the policy, applied to what names and shapes tell."""

from typing import NamedTuple

from ...errors import Error
from ...policy import HEAD, TOWER, Policy
from ...quant.schemes import CHANNEL, FLOAT_DTYPES, Block, Scheme
from .. import roles
from ..folder.shards import StoredTensor
from ..read.reader import Checkpoint
from . import engines

UNKNOWN = "not a known projection (--include quantizes it)"
ADAPTER = "adapter"
IGNORED = "matched by --ignore"


class Target(NamedTuple):
    scheme: Scheme
    block: Block


Choice = Target | str
"""How a tensor is quantized, or why it is left unquantized."""


class Selection:
    def __init__(self, checkpoint: Checkpoint, policy: Policy) -> None:
        self._checkpoint = checkpoint
        self.tensors = [tensor for name, tensor in checkpoint.tensors.items() if name not in checkpoint.companions]
        self._not_linear = {tensor.name: roles.why_not_linear(tensor.name, tensor.shape) for tensor in self.tensors}
        self._policy = policy.for_layers(roles.layer_name(t.name) for t in self.tensors if self._could_be_layer(t))

    def choose(self, target: Target) -> dict[str, Choice]:
        """The choice for each tensor, by its name."""
        choices = {tensor.name: self._choose(tensor, target) for tensor in self.tensors}
        # Every engine holds a layer's experts in one tensor, so one ignored expert takes the others with it.
        blocks = {roles.expert_block(name) for name, choice in choices.items() if choice == IGNORED} - {None}
        for name, choice in choices.items() if blocks else ():
            if isinstance(choice, Target) and roles.expert_block(name) in blocks:
                choices[name] = IGNORED
        return choices

    def why_left_by_default(self, tensor: StoredTensor) -> str | None:
        """Why a 16-bit tensor stays as it is unless it is included, or None if it does not."""
        role = self._policy.role(roles.layer_name(tensor.name))
        if reason := (role if role == TOWER else None) or self._not_linear[tensor.name] or role:
            return reason
        if self._could_be_layer(tensor):
            return None
        return ADAPTER if roles.is_adapter(tensor.name) else UNKNOWN

    def check_patterns(self) -> None:
        """Refuse a pattern that can have no effect, which is most likely a typing error."""
        linear = [t.name for t in self.tensors if self._not_linear[t.name] is None]
        example = roles.layer_name(next(iter(linear), self.tensors[0].name))
        cure = f"use whole parts of a name like {example}"
        for pattern in self._policy.ignore.unused(name for t in self.tensors for name in _names(t.name)):
            if pattern != "lm_head":  # a tied head has no tensor
                raise Error(f"--ignore {pattern!r} matches no tensor; {cure}")
        for pattern in self._policy.include.unused(name for weight in linear for name in _names(weight)):
            if self._policy.role(pattern) == HEAD:
                cure = "a head that is tied to the embedding can be included only as a language model's lm_head"
            raise Error(f"--include {pattern!r} matches no linear layer; {cure}")

    def _could_be_layer(self, tensor: StoredTensor) -> bool:
        """Where no engine reads the result any matrix will do, since `load_weights` can put each one in its place."""
        if self._not_linear[tensor.name] or roles.is_adapter(tensor.name):
            return False
        return not self._checkpoint.layout.has_engines or roles.is_projection(tensor.name, tensor.shape)

    def _choose(self, tensor: StoredTensor, target: Target) -> Choice:
        checkpoint, policy, names = self._checkpoint, self._policy, _names(tensor.name)
        stored, not_linear = checkpoint.weights.get(tensor.name), self._not_linear[tensor.name]
        included = not_linear is None and policy.include.picks(*names)
        if stored is not None:  # its publisher chose to quantize it, whatever its role and its layout
            reason = None if not_linear == roles.UNKNOWN_EXPERTS and len(tensor.shape) == 3 else not_linear
        elif reason := None if included else self.why_left_by_default(tensor):
            return reason
        elif tensor.dtype not in FLOAT_DTYPES:
            return f"stored as {tensor.dtype}"
        elif checkpoint.dialect is not None and not included:
            return "unquantized in the source"
        if reason or policy.ignore.picks(*names):
            return reason or IGNORED
        is_head = policy.role(*names) == HEAD
        if is_head and stored is not None and stored.encoding.scheme.rotated:  # included when the source was made
            return Target(stored.encoding.scheme, stored.encoding.block)
        if included:
            scheme = policy.scheme_for(target.scheme, *names)
            return Target(scheme, CHANNEL if is_head else target.block) if scheme else IGNORED
        return engines.why_misread(checkpoint, tensor, *target) or target


def _names(tensor: str) -> tuple[str, str]:
    return roles.layer_name(tensor), tensor
