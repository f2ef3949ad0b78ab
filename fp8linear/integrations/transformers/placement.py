"""Which of a model's tensors each tensor of a checkpoint belongs to, after transformers' renaming and conversions."""

import re
from collections import defaultdict
from collections.abc import Callable
from copy import deepcopy
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor
from transformers.core_model_loading import Transpose, WeightConverter, dot_natural_key, rename_source_key

from ...checkpoint.architecture import roles
from ...checkpoint.folder.files import first_line
from ...checkpoint.modules.layers import Weight
from ...checkpoint.modules.loading import unquantized_state
from ...checkpoint.read.companions import Meaning, is_unused, unknown_companion
from ...checkpoint.read.reader import Checkpoint
from ...errors import Error, about
from .rows import Recipe, RowNumbers, Run, gather

_ONE_EXPERT = re.compile(r"(?P<block>.+)\.(?P<expert>\d+)\.(?P<part>gate_proj|up_proj|gate_up_proj|down_proj)\.weight")


def transposes(conversion: Any) -> bool:
    return any(isinstance(operation, Transpose) for operation in getattr(conversion, "operations", ()))


class _Input(NamedTuple):
    """One tensor for a converter."""

    key: str
    pattern: str
    value: Tensor


class Placement:
    """Tensors that the model has no place for, such as a draft head's, are passed over as transformers would."""

    def __init__(self, model: Any, checkpoint: Checkpoint, conversions: list[Any]) -> None:
        self._model, self._checkpoint, self._state = model, checkpoint, unquantized_state(model)
        self._converters = [conversion for conversion in conversions if isinstance(conversion, WeightConverter)]
        self._renamings = [conversion for conversion in conversions if not isinstance(conversion, WeightConverter)]
        self._by_pattern = {pattern: each for each in self._converters for pattern in each.source_patterns}

    def get_parameter(self, name: str) -> Tensor:
        """This object is the model that conversions see. They ask it only for shapes and types."""
        return self._state[name]

    def weights(self) -> dict[str, Weight]:
        """The parameters that are stored in 8 bits."""
        checkpoint, specs, numbers = self._checkpoint, self._checkpoint.specs, RowNumbers()
        placed: dict[str, list[Recipe]] = {}
        to_convert: dict[str, list[_Input]] = defaultdict(list)
        loose_experts: dict[str, dict[int, Recipe]] = defaultdict(dict)
        targets = {}  # of each weight that has one
        for key in sorted(checkpoint.weights, key=dot_natural_key):
            stored = checkpoint.weights[key]
            fused = roles.is_fused_experts(key, stored.codes.shape)
            transposed = fused and roles.experts_are_transposed(key, specs, checkpoint.config)
            fetches = [partial(stored.read, expert, transposed) for expert in stored.experts]
            rows = stored.codes.shape[-1 if transposed else -2]
            target, pattern = self._rename(key)
            if target in self._state:
                targets[key] = target
                if pattern is None or (fused and transposes(self._by_pattern[pattern])):
                    placed[target] = [[Run(fetch, 0, rows)] for fetch in fetches]
                else:
                    stack = numbers.assign(fetches, rows)
                    to_convert[target].append(_Input(key, pattern, stack if len(specs[key].shape) == 3 else stack[0]))
            elif match := _ONE_EXPERT.fullmatch(target):  # of a family whose own checkpoints hold them fused
                choices = [match["part"]] if match["part"] == "down_proj" else ["gate_up_proj", match["part"]]
                for name in (self._prefixed(f"{match['block']}.{choice}") for choice in choices):
                    if name in self._state:  # sorted, gate comes before up
                        targets[key] = name
                        loose_experts[name].setdefault(int(match["expert"]), []).append(Run(fetches[0], 0, rows))
        for key, target in targets.items():
            self._check_companions(key, target)
        self._check_rest_of_experts(targets)

        placed |= {name: list(experts.values()) for name, experts in loose_experts.items()}
        weight_only = {target for key, target in targets.items() if checkpoint.weights[key].encoding.weight_only}
        for target, inputs in to_convert.items():
            converted = self._convert(target, inputs, "in 8 bits")
            with about(inputs[0].key):
                placed |= {name: numbers.recipes(value) for name, value in converted.items()}
            weight_only |= converted.keys() if target in weight_only else set()
        return {
            name: Weight([partial(gather, recipe) for recipe in recipes], name in weight_only)
            for name, recipes in placed.items()
        }

    def tensors(self) -> dict[str, Callable[[], Tensor]]:
        """All other tensors. Only those that transformers converts are read at once."""
        checkpoint, placed, to_convert = self._checkpoint, {}, defaultdict(list)
        for key in sorted(checkpoint.specs.keys() - checkpoint.weights.keys(), key=dot_natural_key):
            target, pattern = self._rename(key)
            if target in self._state and pattern is None:
                placed[target] = partial(checkpoint.tensors[key].read)
            elif target in self._state:
                to_convert[target].append((key, pattern))
        for target, sources in to_convert.items():
            inputs = [_Input(key, pattern, checkpoint.tensors[key].read()) for key, pattern in sources]
            converted = self._convert(target, inputs, "unquantized")
            placed |= {name: partial(value.contiguous) for name, value in converted.items()}
        return dict(placed)

    def _check_companions(self, weight: str, target: str) -> None:
        for name, companion in self._checkpoint.beside[weight].items():
            if companion.meaning is Meaning.UNKNOWN or companion.leaf == "bias":
                place = self._rename(name)[0]  # a pattern for the weight can match its companions too
                is_placed = place in self._state and place != target
                if not is_placed and (companion.leaf != "bias" or self._checkpoint.tensors[name].read().any()):
                    raise unknown_companion(name)

    def _check_rest_of_experts(self, targets: dict[str, str]) -> None:
        """A tensor that serves all of a layer's experts is named after none of their weights."""
        checkpoint, filled = self._checkpoint, set(targets.values())
        blocks = set(map(roles.expert_block, targets)) - {None}
        known = {*checkpoint.weights, *(name for beside in checkpoint.beside.values() for name in beside)}
        for name in sorted(checkpoint.tensors.keys() - known):
            is_weight = name.endswith(".weight")  # an expert that is left in 16 bits gets a more exact error
            if roles.expert_block(name) in blocks and not (is_weight or is_unused(name)):
                place = self._rename(name)[0]
                if place not in self._state or place in filled:  # a pattern for a weight can match it too
                    raise unknown_companion(name)

    def _rename(self, key: str) -> tuple[str, Any]:
        """The name in the model, and the pattern of the converter that leads there, if any."""
        prefix, state = self._model.base_model_prefix, self._state
        target, pattern = rename_source_key(key, self._renamings, self._converters, prefix, state)
        return (key, None) if target not in state and key in state else (target, pattern)

    def _prefixed(self, key: str) -> str:
        return rename_source_key(key, [], [], self._model.base_model_prefix, self._state)[0]

    def _convert(self, target: str, inputs: list[_Input], how: str) -> dict[str, Tensor]:
        converter = deepcopy(self._by_pattern[inputs[0].pattern])
        for each in inputs:
            converter.add_tensor(target, *each)
        try:
            converted = converter.convert(target, model=self, config=self._model.config)
        except (RuntimeError, ValueError, KeyError, IndexError) as error:
            raise Error(
                f"{inputs[0].key}: the weights that make up {target} are not all there {how} ({first_line(error)}); "
                "download the model again, or dequantize it with `fp8linear convert --scheme bf16`"
            ) from None
        return {name: value[0] if isinstance(value, list) else value for name, value in converted.items()}
