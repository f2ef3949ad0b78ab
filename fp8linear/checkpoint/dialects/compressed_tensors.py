"""compressed-tensors, which llm-compressor writes."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, Literal

from pydantic import BaseModel, Field

from ...errors import Error
from ...policy import Patterns, patterns
from ...quant.schemes import BLOCK_K, FP8_BLOCK, INT8_BLOCK, MXFP8
from ..folder.configs import Size, validate
from .dialect import FIX_CONFIG, Dialect, Group, Items, group
from .encoding import Encoding, UnreadableError, blockwise

_STORAGES = (None, "mixed-precision", "float-quantized", "int-quantized", "naive-quantized", "mxfp8-quantized")


class _Arguments(BaseModel):
    num_bits: Size = 8
    type: Literal["int", "float"] = "int"
    symmetric: bool = True
    strategy: str | None = None
    group_size: int | None = None
    block_structure: tuple[Size, Size] | None = None
    scale_dtype: str | None = None
    actorder: str | bool | None = None


class _Group(BaseModel):
    targets: Items[str] = Field(min_length=1)
    weights: _Arguments | None = None
    input_activations: _Arguments | None = None
    format: str | None = None


class _TransformUse(BaseModel):
    targets: Items[str] | str
    location: str


class _Transform(BaseModel):
    apply: Items[_TransformUse] = []


class _Transforms(BaseModel):
    config_groups: dict[str, _Transform] = {}


class _Config(BaseModel):
    config_groups: dict[str, _Group] | None = None
    format: str | None = None
    ignore: Items[str] | None = None
    transform_config: _Transforms | None = None
    sparsity_config: dict[str, Any] | None = None


def parse(method: str, data: Mapping[str, Any]) -> Dialect:
    config = validate(_Config, data, FIX_CONFIG)
    if (config.sparsity_config or {}).get("format", "dense") != "dense":
        raise UnreadableError("sparse storage")
    groups = []
    for entry in (config.config_groups or {}).values():
        encode = entry.weights and partial(_encoding, entry, entry.weights, entry.format or config.format)
        groups += [group(encode, targets) if encode else Group(None, targets) for targets in _targets(entry.targets)]
    # A rotation at `weight_input` or `weight_output` is already in the stored weights. Any other runs with the model.
    exceptions = tuple(
        Group(None, targets, f"a transform_config that rotates activations (at {use.location!r})")
        for transform in (config.transform_config or _Transforms()).config_groups.values()
        for use in transform.apply
        if use.location not in ("weight_input", "weight_output")
        for targets in _targets(patterns.as_patterns(use.targets))
    )
    return Dialect(method, tuple(groups), Patterns(config.ignore, patterns.exact), exceptions)


def _targets(targets: list[str]) -> Iterator[Patterns]:
    """The named layers, and then every linear layer if the class is among the targets."""
    if names := [target for target in targets if target != "Linear"]:
        yield Patterns(names, patterns.exact)
    if "Linear" in targets:
        yield Patterns()


def _encoding(entry: _Group, weights: _Arguments, storage: str | None) -> Encoding:
    if weights.num_bits != 8:
        raise UnreadableError(f"{'FP' if weights.type == 'float' else 'INT'}{weights.num_bits} weights")
    if storage not in _STORAGES:
        raise UnreadableError(f"the format {storage!r}")
    if not weights.symmetric:
        raise UnreadableError("asymmetric weights")
    scheme = FP8_BLOCK if weights.type == "float" else INT8_BLOCK
    weight_only = entry.input_activations is None
    strategy = weights.strategy or {None: "tensor", -1: "channel"}.get(weights.group_size, "group")
    if strategy in ("tensor", "channel"):
        return Encoding(scheme, "tensor" if strategy == "tensor" else "channel", None, "weight_scale", weight_only)
    if strategy not in ("block", "group"):
        raise UnreadableError(f"the strategy {strategy!r}")
    if weights.actorder in (True, "group", "dynamic"):
        raise UnreadableError("weights in GPTQ's activation order")
    block = weights.block_structure if strategy == "block" else (1, weights.group_size or 0)
    if block is None or block[1] <= 0:
        raise Error(f"the strategy {strategy!r} comes without its size; {FIX_CONFIG}")
    if scheme == FP8_BLOCK and (storage == "mxfp8-quantized" or weights.scale_dtype == "torch.uint8"):
        scheme = MXFP8 if block[1] < BLOCK_K else scheme
    return blockwise(scheme, block, "weight_scale", weight_only)
