"""torchao's float8 weights in safetensors, where `X.weight` is stored as `X._weight_qdata` and `X._weight_scale`."""

import re
from collections.abc import Mapping
from functools import partial
from typing import Any

from pydantic import BaseModel, Field

from ...errors import Error
from ...policy import Patterns, patterns
from ...quant.schemes import FP8_BLOCK
from ..folder.configs import Size, validate
from .dialect import FIX_CONFIG, Dialect, Group, Items, group
from .encoding import Encoding, UnreadableError, blockwise

_FLATTENED = re.compile(r"(?P<module>.+)\._(?P<parameter>\w+?)_(?P<part>qdata|scale)")
_WEIGHT_ONLY, _DYNAMIC = "Float8WeightOnlyConfig", "Float8DynamicActivationFloat8WeightConfig"


class _Object(BaseModel):
    """torchao's JSON for one of its classes."""

    type: str = Field(alias="_type")
    data: dict[str, Any] = Field({}, alias="_data")


class _Config(BaseModel):
    quant_type: dict[str, _Object]
    modules_to_not_convert: Items[str] | None = None


class _ByName(BaseModel):
    fqn_to_config: dict[str, _Object | None] = {}
    module_fqn_to_config: dict[str, _Object | None] = {}


class _Float8(BaseModel):
    granularity: _Object | tuple[_Object, _Object] | None = None  # a pair is the activations', then the weights'


class _Granularity(BaseModel):
    dim: int = -1
    group_size: Size | None = None
    block_size: tuple[Size, Size] | None = None


def parse(method: str, data: Mapping[str, Any]) -> Dialect:
    config = validate(_Config, data, FIX_CONFIG)
    if (top := config.quant_type.get("default")) is None:
        raise Error(f'quant_type has no "default"; {FIX_CONFIG}')
    entries: dict[str, _Object | None] = {"_default": top}
    if top.type in ("FqnToConfig", "ModuleFqnToConfig"):
        by_name = validate(_ByName, top.data, FIX_CONFIG)
        entries = by_name.module_fqn_to_config | by_name.fqn_to_config
    groups = []
    for name, entry in entries.items():
        targets = Patterns(None if name == "_default" else _module_pattern(name), patterns.exact)
        groups.append(group(partial(_encoding, entry), targets) if entry else Group(None, targets))
    return Dialect(method, tuple(groups), Patterns(config.modules_to_not_convert, patterns.prefix_or_suffix))


def _module_pattern(name: str) -> str:
    """torchao takes a module's name or its weight's, and a regular expression must match all of it."""
    if name.startswith("re:"):
        return "re:(?:{})$".format(name[3:].removesuffix("$").removesuffix("\\.weight").removesuffix(".weight"))
    return name.removesuffix(".weight")


def usual_name(stored: str) -> str:
    """What other dialects call one of torchao's tensors."""
    if match := _FLATTENED.fullmatch(stored):
        return f"{match['module']}.{match['parameter']}{'_scale' * (match['part'] == 'scale')}"
    return stored


def _encoding(entry: _Object) -> Encoding:
    if entry.type not in (_WEIGHT_ONLY, _DYNAMIC):
        raise UnreadableError(f"torchao's {entry.type}")
    weight_only = entry.type == _WEIGHT_ONLY
    given = validate(_Float8, entry.data, FIX_CONFIG).granularity
    granularity = given[1] if isinstance(given, tuple) else given
    kind = granularity.type if granularity else "PerRow" if weight_only else "PerTensor"
    sizes = validate(_Granularity, granularity.data if granularity else {}, FIX_CONFIG)
    if kind == "PerTensor":
        return Encoding(FP8_BLOCK, "tensor", None, "weight_scale", weight_only)
    if kind == "PerRow" and sizes.dim == -1:
        return Encoding(FP8_BLOCK, "channel", None, "weight_scale", weight_only)
    if block := sizes.block_size or (sizes.group_size and (1, sizes.group_size)):
        return blockwise(FP8_BLOCK, block, "weight_scale", weight_only)
    raise UnreadableError(f"torchao's {kind} along dimension {sizes.dim}")
