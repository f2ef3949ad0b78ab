"""The dialects with one flat config: `fp8` (also in Mistral's words), `mxfp8`, `blockwise_int8` and `fbgemm_fp8`."""

from collections.abc import Mapping
from typing import Any, Literal

from pydantic import BaseModel

from ...policy import Patterns, patterns
from ...quant.schemes import FP8_BLOCK, INT8_BLOCK, MXFP8
from ..folder.configs import Size, validate
from .dialect import FIX_CONFIG, Dialect, Group, Items, special_experts
from .encoding import Encoding, UnreadableError, blockwise


class _Config(BaseModel):
    activation_scheme: Literal["dynamic", "static", "tensor"] = "dynamic"
    weight_block_size: tuple[Size, Size] | None = None
    fmt: str | None = None
    ignored_layers: Items[str] | None = None
    modules_to_not_convert: Items[str] | None = None
    store_dtype: str | None = None
    expert_dtype: str | None = None
    moe_quant_algo: str | None = None

    @property
    def ignore(self) -> list[str]:
        return [*(self.ignored_layers or ()), *(self.modules_to_not_convert or ())]


class _Mistral(BaseModel):
    qformat_weight: str
    qscheme_act: str | None = None
    qscheme_weight: str | None = None
    block_size_out: Size | None = None
    block_size_in: Size | None = None


def parse(method: str, data: Mapping[str, Any]) -> Dialect:
    config = validate(_Config, data, FIX_CONFIG)
    # No engine reads `fmt`, and writers spell it freely. The tensors' type is checked in any case.
    if method != "blockwise_int8" and any(other in (config.fmt or "").lower() for other in ("e5m2", "fnuz")):
        raise UnreadableError(f"the format {config.fmt!r}")
    if method == "fp8" and config.weight_block_size is None:
        encoding = Encoding(FP8_BLOCK, "tensor", None, "weight_scale")
    else:
        scheme = {"fp8": FP8_BLOCK, "mxfp8": MXFP8, "blockwise_int8": INT8_BLOCK}[method]
        encoding = blockwise(scheme, config.weight_block_size or scheme.block, "weight_scale_inv")
    ignore = Patterns(config.ignore, patterns.prefix_or_suffix if method == "fp8" else patterns.whole_parts)
    experts = special_experts(**config.model_dump(include={"store_dtype", "expert_dtype", "moe_quant_algo"}))
    return Dialect(method, (Group(encoding),), ignore, experts)


def parse_fbgemm(method: str, data: Mapping[str, Any]) -> Dialect:
    ignore = Patterns(validate(_Config, data, FIX_CONFIG).ignore, patterns.prefix_or_suffix)
    return Dialect(method, (Group(Encoding(FP8_BLOCK, "channel", None, "weight_scale")),), ignore)


def from_mistral(data: Mapping[str, Any]) -> dict[str, Any]:
    """The `fp8` config that says the same as the `quantization` entry of a params.json."""
    config = validate(_Mistral, data, FIX_CONFIG)
    if config.qformat_weight != "fp8_e4m3":
        raise UnreadableError(f"the format {config.qformat_weight!r}")
    return {
        "quant_method": "fp8",
        "activation_scheme": "dynamic" if config.qscheme_act in ("NO_SCALES", "BLOCK") else "static",
        "weight_block_size": [config.block_size_out, config.block_size_in]
        if config.qscheme_weight == "BLOCK"
        else None,
    }
