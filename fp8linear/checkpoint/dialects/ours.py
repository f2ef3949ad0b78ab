"""The two dialects that docs/formats.md defines. No other engine has a method of these names."""

from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel, Field

from ...errors import Error
from ...policy import Patterns, patterns
from ...quant.schemes import INT8_ROTATED, get_scheme
from ..configs import Size, validate
from .dialect import FIX_CONFIG, Dialect, Group
from .encoding import blockwise

ROTATED_METHOD, ROTATED_VERSION = "fp8linear_int8_rotated", 1
"""A model in `int8-rotated`. The version fixes the rotation and the blocks."""

MIXED_METHOD, MIXED_VERSION = "fp8linear_mixed", 1
"""A model with `int8-rotated` layers beside layers in other schemes."""


class _Versioned(BaseModel):
    version: Size
    ignored_layers: list[str] | None = None


class _MixedGroup(BaseModel):
    scheme: str
    block: tuple[Size, Size]
    layers: list[str] | None = Field(None, min_length=1)


class _Mixed(BaseModel):
    groups: list[_MixedGroup] = Field(min_length=1)


def parse_rotated(method: str, data: Mapping[str, Any]) -> Dialect:
    ignore = Patterns(_ignored(method, data, ROTATED_VERSION))
    return Dialect(method, (Group(blockwise(INT8_ROTATED, INT8_ROTATED.block, INT8_ROTATED.scale_name)),), ignore)


def parse_mixed(method: str, data: Mapping[str, Any]) -> Dialect:
    ignore = Patterns(_ignored(method, data, MIXED_VERSION), patterns.exact)
    groups = []
    for group in validate(_Mixed, data, FIX_CONFIG).groups:
        scheme = get_scheme(group.scheme)
        groups.append(Group(blockwise(scheme, group.block, scheme.scale_name), Patterns(group.layers, patterns.exact)))
    return Dialect(method, tuple(groups), ignore)


def _ignored(method: str, data: Mapping[str, Any], known_version: int) -> list[str] | None:
    config = validate(_Versioned, data, FIX_CONFIG)
    if config.version != known_version:
        raise Error(f"{method} has version {config.version}, and this release reads {known_version}; upgrade fp8linear")
    return config.ignored_layers
