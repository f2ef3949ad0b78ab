"""What each 8-bit checkpoint dialect means in our schemes. Every reader of checkpoints goes through here.

dialect = find_dialect(config)                  # a whole config.json; None for an unquantized model
dialect = parse_dialect(quantization_config)
encoding = dialect.encoding_of("model.layers.0.mlp.up_proj")    # None: the config leaves it unquantized
weight = encoding.decode(codes, scales)         # a Quantized with exactly the stored values
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NoReturn

import torch

from .. import policy
from ..errors import Error, about
from ..quant.quantized import Quantized, scale_grid, scale_values
from ..quant.schemes import BLOCK_K, FP8_BLOCK, INT8_BLOCK, INT8_ROTATED, MXFP8, Block, Scheme, ceil_div
from .configs import CompressedTensorsConfig, ConfigGroup, ModelOptConfig, NativeConfig, RotatedConfig, validate

SCALE_NAMES = ("weight_scale_inv", "weight_scale", "qscale_weight", INT8_ROTATED.scale_name)
"""What a weight's scales may be called, in any dialect. All of them multiply."""

ACTIVATION_SCALE_NAMES = ("input_scale", "activation_scale", "qscale_act")
"""Static scales of a layer's input. We scale inputs dynamically, so they go unused."""

ROTATED_METHOD, ROTATED_VERSION = "fp8linear_int8_rotated", 1
"""The dialect that docs/paths.md defines. No other engine has a method of this name."""

_FIX_CONFIG = "correct the config, or download the model again"


@dataclass(frozen=True)
class Encoding:
    """How one layer's weight is stored."""

    scheme: Scheme
    granularity: Literal["block", "channel", "tensor"]
    stored_block: Block | None  # what one stored scale covers, for "block"
    scale_name: str  # the name that this dialect's writers use, one of SCALE_NAMES
    weight_only: bool = False  # the checkpoint was made for unquantized activations
    four_dimensional: bool = False  # ModelOpt stores a grid as [rows, 1, columns, 1]

    @property
    def block(self) -> Block:
        """The block of the `Quantized` that `decode` returns."""
        if self.scheme == MXFP8:
            return MXFP8.block
        by_row = self.granularity == "channel" or (self.stored_block is not None and self.stored_block[0] == 1)
        return (1, BLOCK_K) if by_row else (BLOCK_K, BLOCK_K)

    def scale_shapes(self, n: int, k: int) -> tuple[tuple[int, ...], ...]:
        """The shapes that the stored scales of an N×K weight may have, the usual one first."""
        if self.stored_block is None:
            return ((n, 1), (n,)) if self.granularity == "channel" else ((), (1,), (1, 1))
        down, across = scale_grid((n, k), self.stored_block)
        return ((down, 1, across, 1), (down, across)) if self.four_dimensional else ((down, across),)

    def check(
        self, code_dtype: torch.dtype, shape: tuple[int, ...], scale_dtype: torch.dtype, scale_shape: tuple[int, ...]
    ) -> None:
        """Raise unless tensors of these types and shapes are a weight in this encoding."""
        cure = "the config and the weights disagree, so download or convert the model again"
        if code_dtype != self.scheme.code_dtype:
            raise Error(f"the weight is stored as {code_dtype}, not {self.scheme.code_dtype}; {cure}")
        if len(shape) != 2 or 0 in shape:
            raise Error(f"the weight has shape {shape}, which is no N×K matrix; {cure}")
        floats = () if self.scheme == MXFP8 else (torch.float32, torch.bfloat16, torch.float16)
        if scale_dtype not in (*floats, torch.uint8, torch.float8_e8m0fnu):
            raise Error(f"the scales are stored as {scale_dtype}, which {self.scheme.name} cannot use; {cure}")
        allowed = self.scale_shapes(*shape)
        if scale_shape not in allowed:
            raise Error(f"the scales have shape {scale_shape}, and a {shape} weight needs {allowed[0]}; {cure}")

    def check_scale_name(self, name: str) -> None:
        """Rotated and plain codes look alike, so the name of their scales must agree with the config."""
        if name.endswith(INT8_ROTATED.scale_name.removeprefix("weight")) != self.scheme.rotated:
            raise Error(
                f"the config says {self.scheme.name}, but the scales are {name}; restore the model's own config"
            )

    def decode(self, codes: torch.Tensor, scales: torch.Tensor) -> Quantized:
        """A whole stored weight, exactly. Scales that cover more than our block are repeated."""
        self.check(codes.dtype, tuple(codes.shape), scales.dtype, tuple(scales.shape))
        if self.scheme == MXFP8:
            return Quantized(codes, scales.view(torch.uint8), self.block)
        values = scale_values(scales)
        grid = scale_grid(codes.shape, self.block)
        if self.stored_block is None:
            values = values.reshape(-1, 1).expand(grid)
        else:
            values = values.reshape(grid[0], -1)
            if (repeats := ceil_div(min(self.stored_block[1], codes.shape[1]), BLOCK_K)) > 1:
                values = values.repeat_interleave(repeats, dim=1)[:, : grid[1]]
        return Quantized(codes, values.contiguous(), self.block, rotated=self.scheme.rotated)

    def describe(self) -> str:
        cover = self.granularity if self.stored_block is None else "{}×{} block".format(*self.stored_block)
        return f"{self.scheme.name}, one scale a {cover}"


@dataclass(frozen=True)
class Group:
    """Layers that share an encoding."""

    encoding: Encoding
    targets: tuple[str, ...] = ()  # patterns for `names.matches`; none means every linear layer


@dataclass(frozen=True)
class Dialect:
    method: str  # the config's `quant_method`
    groups: tuple[Group, ...]  # those with targets come first
    ignore: tuple[str, ...] = ()  # patterns for `names.matches`
    config: Mapping[str, Any] = field(default_factory=dict, compare=False, repr=False)  # as it was given

    @property
    def encoding(self) -> Encoding:
        """The encoding of most layers. Only compressed-tensors can have others."""
        return self.groups[-1].encoding

    @property
    def scheme(self) -> Scheme:
        return self.encoding.scheme

    def ignores(self, layer: str) -> bool:
        return policy.matches_any(self.ignore, layer)

    def encoding_of(self, layer: str) -> Encoding | None:
        """How the config says that the linear layer called `layer` is stored; None means unquantized."""
        if not self.ignores(layer):
            for group in self.groups:
                if not group.targets or policy.matches_any(group.targets, layer):
                    return group.encoding
        return None


def find_dialect(config: Mapping[str, Any], hf_quant_config: Mapping[str, Any] | None = None) -> Dialect | None:
    """The dialect of a model, from its config.json and ModelOpt's hf_quant_config.json; None if it is unquantized."""
    holders = [holder for holder in (config, config.get("text_config")) if isinstance(holder, Mapping)]
    found = [holder.get(key) for holder in holders for key in ("quantization_config", "compression_config")]
    chosen = next((entry for entry in (*found, hf_quant_config) if entry), None)
    if chosen is None:
        return None
    for holder in holders:
        _refuse_special_experts(expert_dtype=holder.get("expert_dtype"))
    return parse_dialect(chosen)


def parse_dialect(config: Mapping[str, Any]) -> Dialect:
    """The dialect that a `quantization_config` describes. One that we cannot read is refused by name."""
    with about("quantization_config"):
        if not isinstance(config, Mapping):
            raise Error(f"it is a {type(config).__name__}, not an object; {_FIX_CONFIG}")
        method = config.get("quant_method")
        if method is None and ("quant_algo" in config or "quantization" in config):
            method = "modelopt"
        if not isinstance(method, str):
            raise Error(f"it names no quant_method; {_FIX_CONFIG}")
        method = method.lower().replace("compressed_tensors", "compressed-tensors")
        if method not in _PARSERS:
            _refuse(f"the method {method!r}")
        groups, ignore = _PARSERS[method](method, config)
        for pattern in (*ignore, *(target for group in groups for target in group.targets)):
            policy.matches(pattern, "")  # a broken regular expression raises here and not in the middle of a load
        return Dialect(method, tuple(groups), tuple(dict.fromkeys(ignore)), config)


_Parsed = tuple[list[Group], list[str]]


def _parse_native(method: str, data: Mapping[str, Any]) -> _Parsed:
    config = validate(NativeConfig, data, _FIX_CONFIG)
    _refuse_special_experts(
        store_dtype=config.store_dtype, expert_dtype=config.expert_dtype, moe_quant_algo=config.moe_quant_algo
    )
    if config.fmt not in (None, "e4m3") and method != "blockwise_int8":
        _refuse(f"the format {config.fmt!r}")
    if method == "fp8" and config.weight_block_size is None:
        encoding = Encoding(FP8_BLOCK, "tensor", None, "weight_scale")
    else:
        scheme = {"fp8": FP8_BLOCK, "mxfp8": MXFP8, "blockwise_int8": INT8_BLOCK}[method]
        block = _check_block(scheme, config.weight_block_size or scheme.block)
        encoding = Encoding(scheme, "block", block, "weight_scale_inv")
    return [Group(encoding)], [*(config.ignored_layers or ()), *(config.modules_to_not_convert or ())]


def _parse_rotated(method: str, data: Mapping[str, Any]) -> _Parsed:
    config = validate(RotatedConfig, data, _FIX_CONFIG)
    if config.version != ROTATED_VERSION:
        raise Error(
            f"{method} has version {config.version}, and this release reads {ROTATED_VERSION}; upgrade fp8linear"
        )
    return [
        Group(Encoding(INT8_ROTATED, "block", INT8_ROTATED.block, INT8_ROTATED.scale_name))
    ], config.ignored_layers or []


def _parse_compressed_tensors(method: str, data: Mapping[str, Any]) -> _Parsed:
    config = validate(CompressedTensorsConfig, data, _FIX_CONFIG)
    if config.transform_config:
        _refuse("a transform_config (rotated weights)")
    if (config.sparsity_config or {}).get("format", "dense") != "dense":
        _refuse("sparse storage")
    groups = []
    for group in config.config_groups.values():
        targets = () if "Linear" in group.targets else tuple(group.targets)
        groups.append(Group(_group_encoding(group, group.format or config.format), targets))
    return sorted(groups, key=lambda group: not group.targets), config.ignore or []


def _group_encoding(group: ConfigGroup, storage: str | None) -> Encoding:
    weights = group.weights
    if weights.num_bits != 8:
        _refuse(f"{'FP' if weights.type == 'float' else 'INT'}{weights.num_bits} weights")
    if storage not in (None, "float-quantized", "int-quantized", "naive-quantized", "mxfp8-quantized"):
        _refuse(f"the format {storage!r}")
    if not weights.symmetric:
        _refuse("asymmetric weights")
    if weights.actorder in (True, "group", "dynamic"):
        _refuse("weights in GPTQ's activation order")
    scheme = FP8_BLOCK if weights.type == "float" else INT8_BLOCK
    weight_only = group.input_activations is None
    strategy = weights.strategy or {None: "tensor", -1: "channel"}.get(weights.group_size, "group")
    if strategy == "tensor":
        return Encoding(scheme, "tensor", None, "weight_scale", weight_only)
    if strategy == "channel":
        return Encoding(scheme, "channel", None, "weight_scale", weight_only)
    if strategy not in ("block", "group"):
        _refuse(f"the strategy {strategy!r}")
    block = weights.block_structure if strategy == "block" else (1, weights.group_size or 0)
    if block is None or block[1] <= 0:
        raise Error(f"the strategy {strategy!r} comes without its size; {_FIX_CONFIG}")
    if scheme == FP8_BLOCK and (storage == "mxfp8-quantized" or weights.scale_dtype == "torch.uint8"):
        scheme = MXFP8 if block[1] < BLOCK_K else scheme
    return Encoding(scheme, "block", _check_block(scheme, block), "weight_scale", weight_only)


def _parse_modelopt(method: str, data: Mapping[str, Any]) -> _Parsed:
    config = validate(ModelOptConfig, data.get("quantization", data), _FIX_CONFIG)
    _refuse_special_experts(moe_quant_algo=config.moe_quant_algo)
    algorithm = config.quant_algo.upper()
    if algorithm == "FP8":
        encoding = Encoding(FP8_BLOCK, "tensor", None, "weight_scale")
    elif algorithm == "FP8_PER_CHANNEL_PER_TOKEN":
        encoding = Encoding(FP8_BLOCK, "channel", None, "weight_scale")
    elif algorithm == "FP8_PB_WO":
        encoding = Encoding(FP8_BLOCK, "block", FP8_BLOCK.block, "weight_scale", True, four_dimensional=True)
    elif algorithm == "MXFP8":
        encoding = Encoding(MXFP8, "block", MXFP8.block, "weight_scale")
    elif algorithm == "INT8_PB_WO":
        block = _check_block(INT8_BLOCK, (1, config.group_size or BLOCK_K))
        encoding = Encoding(INT8_BLOCK, "block", block, "weight_scale", True)
    else:
        _refuse(f"ModelOpt's {config.quant_algo}")
    return [Group(encoding)], [*(config.ignore or ()), *(config.exclude_modules or ())]


_PARSERS: dict[str, Callable[[str, Mapping[str, Any]], _Parsed]] = {
    "fp8": _parse_native,
    "mxfp8": _parse_native,
    "blockwise_int8": _parse_native,
    ROTATED_METHOD: _parse_rotated,
    "compressed-tensors": _parse_compressed_tensors,
    "modelopt": _parse_modelopt,
}


def _check_block(scheme: Scheme, block: Block) -> Block:
    wide_rows = scheme != MXFP8 and block[0] == 1 and block[1] % BLOCK_K == 0
    if block not in scheme.blocks and not wide_rows:
        _refuse(f"{scheme.name} in blocks of {block[0]}×{block[1]}")
    return block


def _refuse_special_experts(**settings: object) -> None:
    for key, value in settings.items():
        if value is not None and str(value).lower() != "fp8":
            _refuse(f"{key} {value!r}")


def _refuse(what: str) -> NoReturn:
    raise Error(f"fp8linear cannot read {what}; start from the model's 16-bit, FP8, MXFP8 or INT8 checkpoint")
