"""The `quantization_config` of each dialect, as its writers spell it. Keys that change nothing for us are let pass."""

from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, Field, ValidationError

from ..errors import Error

_Size = Annotated[int, Field(gt=0, strict=True)]


class NativeConfig(BaseModel):
    """`fp8`, `mxfp8` and `blockwise_int8`."""

    activation_scheme: Literal["dynamic", "static", "tensor"] = "dynamic"
    weight_block_size: tuple[_Size, _Size] | None = None
    fmt: str | None = None
    ignored_layers: list[str] | None = None
    modules_to_not_convert: list[str] | None = None
    store_dtype: str | None = None
    expert_dtype: str | None = None
    moe_quant_algo: str | None = None


class RotatedConfig(BaseModel):
    """Our own dialect for `int8-rotated`. Its version fixes the rotation and the blocks."""

    version: _Size
    ignored_layers: list[str] | None = None


class TensorArguments(BaseModel):
    num_bits: _Size = 8
    type: Literal["int", "float"] = "int"
    symmetric: bool = True
    strategy: str | None = None
    group_size: int | None = None
    block_structure: tuple[_Size, _Size] | None = None
    scale_dtype: str | None = None
    actorder: str | bool | None = None


class ConfigGroup(BaseModel):
    targets: list[str] = Field(min_length=1)
    weights: TensorArguments
    input_activations: TensorArguments | None = None
    format: str | None = None


class CompressedTensorsConfig(BaseModel):
    config_groups: dict[str, ConfigGroup] = Field(min_length=1)
    format: str | None = None
    ignore: list[str] | None = None
    transform_config: dict[str, Any] | None = None
    sparsity_config: dict[str, Any] | None = None


class ModelOptConfig(BaseModel):
    quant_algo: str
    group_size: _Size | None = None
    ignore: list[str] | None = None
    exclude_modules: list[str] | None = None
    moe_quant_algo: str | None = None


Schema = TypeVar("Schema", bound=BaseModel)


def validate(schema: type[Schema], data: object, cure: str) -> Schema:
    """`data` as a `schema`, or a one-line `Error` that names the first bad key."""
    try:
        return schema.model_validate(data)
    except ValidationError as error:
        fault = error.errors()[0]
        key = ".".join(map(str, fault["loc"])) or "the top level"
        found = "" if fault["type"] == "missing" else f", found {fault['input']!r:.60}"
        raise Error(f"{key}: {fault['msg'].lower()}{found}; {cure}") from None
