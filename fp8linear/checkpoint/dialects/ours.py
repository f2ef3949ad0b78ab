"""The two dialects that docs/formats.md defines. No other engine has a method of these names."""

from collections.abc import Mapping
from typing import Any, Literal

from pydantic import BaseModel, Field

from ...errors import Error
from ...policy import Patterns, patterns
from ...quant.schemes import CHANNEL, INT8_ROTATED, get_block, get_scheme
from ..folder.configs import Size, validate
from .dialect import FIX_CONFIG, Dialect, Group, Items
from .encoding import blockwise

ROTATED_METHOD = "fp8linear_int8_rotated"
"""A model in `int8-rotated`, all in one block."""

MIXED_METHOD = "fp8linear_mixed"
"""A model in any schemes and blocks, for which no stock dialect is safe."""

_BY_BLOCK, _BY_ROW, VERSION = 1, 2, 3  # the first two imply the block, and have no guard axis


class _Versioned(BaseModel):
    version: Size
    ignored_layers: Items[str] | None = None


class _Blocked(BaseModel):
    block: tuple[Size, Size] | Literal["channel"]


class _MixedGroup(_Blocked):
    scheme: str
    weight_only: bool = False
    layers: Items[str] | None = Field(None, min_length=1)


class _Mixed(BaseModel):
    groups: Items[_MixedGroup] = Field(min_length=1)


def parse_rotated(method: str, data: Mapping[str, Any]) -> Dialect:
    config = _versioned(method, data)
    implied = {_BY_BLOCK: INT8_ROTATED.block, _BY_ROW: CHANNEL}
    block = implied.get(config.version) or get_block(validate(_Blocked, data, FIX_CONFIG).block)
    encoding = blockwise(INT8_ROTATED, block, INT8_ROTATED.scale_name)
    return Dialect(method, (Group(encoding),), Patterns(config.ignored_layers))


def parse_mixed(method: str, data: Mapping[str, Any]) -> Dialect:
    ignore = Patterns(_versioned(method, data).ignored_layers, patterns.exact)
    groups = []
    for group in validate(_Mixed, data, FIX_CONFIG).groups:
        scheme, block = get_scheme(group.scheme), get_block(group.block)
        if block == CHANNEL and CHANNEL not in scheme.blocks:
            raise Error(f"{scheme.name} has no scale a row; {FIX_CONFIG}")
        encoding = blockwise(scheme, block, scheme.scale_name, group.weight_only)
        groups.append(Group(encoding, Patterns(group.layers, patterns.exact)))
    return Dialect(method, tuple(groups), ignore)


def _versioned(method: str, data: Mapping[str, Any]) -> _Versioned:
    config = validate(_Versioned, data, FIX_CONFIG)
    if config.version > VERSION:
        raise Error(f"{method} has version {config.version}, and this release reads 1 to {VERSION}; upgrade fp8linear")
    return config
