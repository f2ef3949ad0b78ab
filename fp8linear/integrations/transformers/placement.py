"""Which of a model's parameters each 8-bit weight of a checkpoint belongs to."""

import re
from collections import defaultdict
from copy import deepcopy
from functools import partial
from typing import Any

from transformers.core_model_loading import Transpose, WeightConverter, dot_natural_key, rename_source_key

from ...checkpoint.architecture import roles
from ...checkpoint.folder.files import first_line
from ...checkpoint.read.reader import Checkpoint
from ...errors import Error, about
from .rows import Fetch, Recipe, RowNumbers, Run

_ONE_EXPERT = re.compile(r"(?P<block>.+)\.(?P<expert>\d+)\.(?P<part>gate_proj|up_proj|gate_up_proj|down_proj)\.weight")


def transposes(conversion: Any) -> bool:
    return any(isinstance(operation, Transpose) for operation in getattr(conversion, "operations", ()))


def place_weights(model: Any, checkpoint: Checkpoint, conversions: list[Any]) -> dict[str, list[Recipe]]:
    """For each parameter that is stored in 8 bits, how to read its N×K matrices: one, or one for each expert.

    Weights that the model has no place for, such as a draft head's, are passed over as transformers would.
    """
    converters = [conversion for conversion in conversions if isinstance(conversion, WeightConverter)]
    renamings = [conversion for conversion in conversions if not isinstance(conversion, WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    state = model.state_dict()
    specs = {name: tensor.spec for name, tensor in checkpoint.tensors.items()}

    def prefixed(key: str) -> str:
        return rename_source_key(key, [], [], model.base_model_prefix, state)[0]

    placed: dict[str, list[Recipe]] = {}
    to_convert: dict[str, list[tuple[str, str, list[Fetch], int]]] = defaultdict(list)
    loose_experts: dict[str, dict[int, Recipe]] = defaultdict(dict)
    for key in sorted(checkpoint.weights, key=dot_natural_key):
        stored = checkpoint.weights[key]
        fused = roles.is_fused_experts(key, stored.codes.shape)
        transposed = fused and roles.experts_are_transposed(key, specs, checkpoint.config)
        experts = range(stored.codes.shape[0]) if len(stored.codes.shape) == 3 else [None]
        fetches: list[Fetch] = [partial(stored.read_for_layer, expert, transposed) for expert in experts]
        rows = stored.codes.shape[-1 if transposed else -2]
        whole = [[Run(fetch, 0, rows)] for fetch in fetches]

        target, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, state)
        if target not in state and key in state:
            target, pattern = key, None
        if target in state and (pattern is None or (fused and transposes(by_pattern[pattern]))):
            placed[target] = whole
        elif target in state:
            to_convert[target].append((key, pattern, fetches, rows))
        elif match := _ONE_EXPERT.fullmatch(target):  # of a family whose own checkpoints hold them fused
            choices = [match["part"]] if match["part"] == "down_proj" else ["gate_up_proj", match["part"]]
            for name in (prefixed(f"{match['block']}.{choice}") for choice in choices):
                if name in state:  # sorted, gate comes before up
                    loose_experts[name].setdefault(int(match["expert"]), []).extend(whole[0])

    for target, sources in to_convert.items():
        converter, numbers = deepcopy(by_pattern[sources[0][1]]), RowNumbers()
        for key, pattern, fetches, rows in sources:
            stack = numbers.assign(fetches, rows)
            converter.add_tensor(target, key, pattern, stack if len(specs[key].shape) == 3 else stack[0])
        with about(sources[0][0]):
            try:
                converted = converter.convert(target, model=model, config=model.config)
            except (RuntimeError, ValueError, KeyError, IndexError) as error:
                raise Error(
                    f"the weights that make up {target} are not all there in 8 bits ({first_line(error)}); "
                    "download the model again, or dequantize it with `fp8linear convert --scheme bf16`"
                ) from None
            for name, value in converted.items():
                placed[name] = numbers.recipes(value[0] if isinstance(value, list) else value)
    return placed | {name: list(experts.values()) for name, experts in loose_experts.items()}
