"""Which tensors of a checkpoint a conversion quantizes: the policy, applied to what names and shapes tell."""

from ...errors import Error
from ...policy import HEAD, Policy
from ...quant.schemes import CHANNEL, FLOAT_DTYPES, FP8_BLOCK
from ..architecture import roles
from ..architecture.defaults import Defaults
from ..folder.shards import StoredTensor
from ..read.reader import Checkpoint
from ..read.weights import StoredWeight
from ..write import engines
from ..write.engines import Outline, Target
from ..write.formats import Format

IGNORED = "matched by --ignore"

Treatment = Target | str
"""How a tensor is quantized, or why it is left unquantized."""


class Chooser:
    def __init__(self, checkpoint: Checkpoint, policy: Policy) -> None:
        self._checkpoint, self._model = checkpoint, Outline(checkpoint.config, checkpoint.specs, checkpoint.kind)
        self.tensors = [checkpoint.tensors[name] for name in self._model.specs]
        self._defaults = Defaults(self._model.specs, policy, for_engines=checkpoint.kind.has_engines)
        self._policy, self._not_linear = self._defaults.policy, self._defaults.not_linear

    def choose(self, target: Target) -> dict[str, Treatment]:
        """The choice for each tensor, by its name."""
        choices = {tensor.name: self._choose(tensor, target) for tensor in self.tensors}
        # Every engine holds a layer's experts in one tensor, so one ignored expert takes the others with it.
        blocks = {roles.expert_block(name) for name, choice in choices.items() if choice == IGNORED} - {None}
        for name, choice in choices.items() if blocks else ():
            if isinstance(choice, Target) and roles.expert_block(name) in blocks:
                choices[name] = IGNORED
        return choices

    def format_for(self, weights: dict[str, Target]) -> Format:
        """Engines build some layers in 16 bits whatever the config says, so an included one may be misread."""
        stored = self._checkpoint.weights
        included = any(name not in stored and self._defaults.why_left(name) for name in weights)
        chunked = any(name in stored and is_chunked(stored[name]) for name in weights)
        return Format(weights, self._model, may_misread=included, as_published=chunked)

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

    def _choose(self, tensor: StoredTensor, target: Target) -> Treatment:
        checkpoint, policy, names = self._checkpoint, self._policy, _names(tensor.name)
        stored, not_linear = checkpoint.weights.get(tensor.name), self._not_linear[tensor.name]
        included = not_linear is None and policy.include.picks(*names)
        if stored is not None:  # its publisher chose to quantize it, whatever its role and its layout
            reason = None if not_linear == roles.UNKNOWN_EXPERTS and len(tensor.shape) == 3 else not_linear
        elif reason := None if included else self._defaults.why_left(tensor.name):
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
        if stored is not None and is_chunked(stored):
            return Target(FP8_BLOCK, FP8_BLOCK.block)
        if included:
            if (scheme := policy.scheme_for(target.scheme, *names)) is None:
                return IGNORED
            target = Target(scheme, CHANNEL if is_head else target.block)
        published = None if stored is None else stored.encoding.block
        return engines.why_vllm_misreads(self._model, tensor.name, target, published) or target


def is_chunked(weight: StoredWeight) -> bool:
    """Whether its rows are in an order that vLLM reads only from these very codes and scales."""
    return weight.chunks > 1 and weight.encoding.block == FP8_BLOCK.block and weight.scales.name.endswith("scale_inv")


def _names(tensor: str) -> tuple[str, str]:
    return roles.layer_name(tensor), tensor
