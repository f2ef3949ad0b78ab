"""The tensors that lie beside an 8-bit weight, and what each of them means. Every loader asks here.

A companion is the weight's scales, is known to change nothing, or must have a place of its own in the model. Any
other may change what the layer computes, as AWQ's `pre_quant_scale` does, so it is refused.
"""

import re
from collections import defaultdict
from collections.abc import Iterable
from enum import Enum, auto
from typing import NamedTuple

from torch import Tensor

from ...errors import Error
from ..architecture import roles
from ..dialects import ACTIVATION_SCALE_NAMES, SCALE_NAMES

_CURE = "start from the model's 16-bit checkpoint"


class Meaning(Enum):
    SCALES = auto()
    ZERO_POINT = auto()  # harmless if `check_zero_point` passes
    UNUSED = auto()  # describes a rounding of activations, or only records what calibration saw
    OWN = auto()  # a tensor of the model's, such as a bias or a scale of the KV cache
    UNKNOWN = auto()


_UNUSED = (
    *ACTIVATION_SCALE_NAMES,
    *("input_scale_ub", "input_global_scale", "input_zero_point", "output_scale", "output_zero_point", "weight_shape"),
    *(f"{side}{end}" for side in ("input", "weight", "output") for end in ("_amax", "_quantizer._amax")),
)
_MEANINGS = (
    dict.fromkeys(SCALE_NAMES, Meaning.SCALES)
    | dict.fromkeys(_UNUSED, Meaning.UNUSED)
    | dict.fromkeys(("bias", "e_score_correction_bias"), Meaning.OWN)
    | {"weight_zero_point": Meaning.ZERO_POINT}
)
_JOINT = re.compile("[._]")


class Companion(NamedTuple):
    weights: list[str]  # several for the shards of a table, which share their scale
    leaf: str  # what it would be called beside a `weight`
    meaning: Meaning


class Companions:
    """Finds the weight that a tensor belongs to, by the names alone."""

    def __init__(self, weights: Iterable[str]) -> None:
        self._weights: dict[str, list[str]] = defaultdict(list)
        for weight in weights:
            for owner in roles.owner_names(weight):
                self._weights[owner].append(weight)

    def find(self, name: str) -> Companion | None:
        """None if the tensor lies beside none of the weights.

        `up_proj.weight` has `up_proj.weight_scale`. Fused experts have no `.weight`, and their writers differ:
        `down_proj` has `down_proj_scale`, `down_proj_weight_scale` or `down_proj.weight_scale`.
        """
        for joint in reversed([*_JOINT.finditer(name)]):
            stem, leaf = name[: joint.start()], name[joint.end() :]
            if joint[0] == ".":
                weights = self._weights.get(f"{stem}.weight") or self._weights.get(stem)
            else:
                weights = None if stem.endswith(".weight") else self._weights.get(stem)
                leaf = leaf if leaf in _MEANINGS else f"weight_{leaf}"
            if weights and weights != [name]:
                # A table is looked up and not multiplied, and its module holds tensors of its own.
                is_own = roles.is_cache_scale(name) or (leaf not in _MEANINGS and roles.table_of(weights[0]))
                return Companion(weights, leaf, Meaning.OWN if is_own else _MEANINGS.get(leaf, Meaning.UNKNOWN))
        return None


def is_unused(name: str) -> bool:
    """Whether a tensor of this name changes nothing for us, whichever weight it belongs to."""
    return name.endswith(_UNUSED)


def unknown_companion(name: str) -> Error:
    return Error(
        f"{name}: this tensor lies beside an 8-bit weight and may change what the layer computes, "
        f"but fp8linear cannot apply it; {_CURE}"
    )


def check_zero_point(name: str, values: Tensor) -> None:
    if values.float().any():
        raise Error(f"{name}: the zero point is not zero, and fp8linear cannot read asymmetric weights; {_CURE}")
