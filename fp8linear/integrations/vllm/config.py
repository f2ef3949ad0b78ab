"""The quantization config that a model sees under the flag.

Model code tests its config's class, reads its settings and edits its ignore list. So ours is the config that stock vLLM
would have made, with `PluginConfig` mixed in ahead of its class to choose each layer's method.
"""

import os
from collections.abc import Sequence
from functools import cache, cached_property
from typing import Any

import torch

from ...checkpoint.dialects import ACTIVATION_SCALE_NAMES, SCALE_NAMES, Dialect, parse_dialect
from ...errors import Error, about
from ...nn.rounded import check_history
from ...serving.decision import Rules, Stock
from ...serving.options import read_options
from ...serving.report import Report
from ...serving.stream import Stream
from . import choice, headers, loader, stock
from .engine import QuantizationConfig, UnquantizedLinearMethod, WeightsMapper, get_current_vllm_config_or_none
from .identity import DROP_FLAG, NAME, logger
from .quirks import Quirks, quirks_of

_ENVIRONMENT_PREFIX = "FP8LINEAR_"


class _ClaimedName(str):
    """Our name, which also equals the checkpoint's own method.

    vLLM keeps it as `ModelConfig.quantization`, finds our class by it, and compares it with `"fp8"` to choose routes
    that have nothing to do with linear layers, such as the all-to-all kernel for expert parallelism.
    """

    method = NAME

    def __eq__(self, other: object) -> bool:
        return isinstance(other, str) and str(other) in (NAME, self.method)

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = str.__hash__


def claim(settings: dict[str, Any], hf_config: Any = None) -> str:
    """The name under which a quantized checkpoint is served."""
    method = stock.method_name(settings, hf_config)
    if method != stock.method_name(settings):  # vLLM has a config for this one model, with a layout of its own
        options = read_options(hf_config, "vllm")
        Report("vLLM", logger, bool(options and options.strict)).hand_over_model(method)
        return method
    name = _ClaimedName(NAME)
    if method in ("fp8", "compressed-tensors"):  # for some others, vLLM would go on to read other files
        name.method = method
    return name


def create(settings: dict[str, Any] | None) -> "PluginConfig":
    """The config for a checkpoint with this `quantization_config`, or for a 16-bit one."""
    try:
        dialect = None if settings is None else parse_dialect(settings, partial=True)
    except Error as error:
        raise Error(f"{error}, or serve it {DROP_FLAG}") from None
    original = stock.stock_config(dialect)
    config = _blank(type(original))
    config.__dict__.update(vars(original))
    config.rules, config.shortlists = Rules(dialect, Report("vLLM", logger)), stock.Shortlists()
    config.environment = {name: value for name, value in os.environ.items() if name.startswith(_ENVIRONMENT_PREFIX)}
    loader.install()
    return config


class PluginConfig(QuantizationConfig):
    """Its instances also belong to vLLM's class for the checkpoint's dialect, or else to `stock.NoReader`."""

    rules: Rules
    shortlists: stock.Shortlists
    environment: dict[str, str]
    model_type = source = ""
    gate_ends_inside_block = False

    def __reduce__(self) -> tuple[Any, ...]:
        return _blank, (type(self).__bases__[1],), vars(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A worker gets its config by pickle before it chooses a loader. Ray does not pass it our variables."""
        self.__dict__.update(state)
        for name, value in self.environment.items():
            os.environ.setdefault(name, value)
        loader.install()

    get_supported_act_dtypes = stock.NoReader.get_supported_act_dtypes
    get_min_capability = stock.NoReader.get_min_capability

    def maybe_update_config(self, model_name: str, hf_config: Any = None, revision: str | None = None) -> None:
        super().maybe_update_config(model_name, hf_config=hf_config, revision=revision)
        self.model_type, self.source = getattr(hf_config, "model_type", ""), model_name
        if self.dialect is None and hf_config is not None:
            with about(model_name):
                check_history(hf_config.to_dict())
        if self.quirks.has_one_scale_a_table and hasattr(self, "ignored_layers"):
            self.ignored_layers: list[str] = [*self.ignored_layers, *headers.tables_with_block_scales(model_name)]
        options, target = (
            read_options(hf_config, "vllm"),
            getattr(get_current_vllm_config_or_none(), "quant_config", None),
        )
        if options is None and isinstance(target, PluginConfig):  # vLLM gives a draft model no overrides
            self.rules.set_options(target.rules.options)
            self.rules.report.warns_of_patterns = False
        elif options is not None:
            self.rules.set_options(options)
            self.rules.check_options(model_name)

    @property
    def dialect(self) -> Dialect | None:
        return self.rules.dialect

    @property
    def quirks(self) -> Quirks:
        return quirks_of(self.model_type)

    @cached_property
    def stores_16_bit_experts(self) -> bool:
        return headers.has_only_16_bit_experts(self.source)

    def apply_vllm_mapper(self, hf_to_vllm_mapper: Any) -> None:
        self.rules.renames.add(hf_to_vllm_mapper)
        super().apply_vllm_mapper(hf_to_vllm_mapper)

    def get_checkpoint_weight_mapper(self) -> Any:
        """Writers of one dialect disagree on what scales are called, and some models rename them again."""
        mapper = super().get_checkpoint_weight_mapper()
        if self.dialect is None:
            return mapper
        suffixes = {f".{name}": ".input_scale" for name in ACTIVATION_SCALE_NAMES}
        wanted, *others = {self.scale_name(encoding) for encoding in self.dialect.encodings}
        if not others and not any(group.unreadable for group in (*self.dialect.groups, *self.dialect.exceptions)):
            # An FP8 embedding table has a `weight_scale` of its own, whatever the linear layers call theirs.
            known = {"weight_scale_inv", "qscale_weight", self.dialect.encoding.scale_name}
            known.add(self.rules.renames.forward(f"layer.{wanted}").rpartition(".")[2])
            if self.quirks.permutes_rows_by_name:  # too late: `Stream` renames them before it permutes their rows
                known.clear()
            suffixes |= {f".{name}": f".{wanted}" for name in SCALE_NAMES if name in known and name != wanted}
        return mapper | WeightsMapper(orig_to_new_suffix=suffixes)

    def scale_name(self, encoding: Any) -> str:
        """What a layer calls its scales: the same as stock vLLM's, since models rename tensors to suit those.

        Where stock has no reader, scales with a row for each weight row are a `weight_scale`, as in stock's other
        dialects. Model code that reorders a weight's rows knows to reorder those with them.
        """
        by_row = encoding.block[0] == 1 and encoding.granularity != "tensor"
        is_stocks = not isinstance(self, stock.NoReader) and not self.quirks.permutes_rows_by_name
        if encoding.scheme.scale_dtype == torch.uint8 or (
            (by_row or self.quirks.knows_one_scale_name) and not is_stocks
        ):
            return "weight_scale"
        return encoding.scale_name if encoding.scale_name in SCALE_NAMES else "weight_scale"

    def new_stream(self, dtype: torch.dtype) -> Stream | None:
        if self.dialect is None:
            return None
        stream = Stream(self.dialect, self.scale_name, self.model_type, dtype)
        stream.gate_ends_inside_block = self.gate_ends_inside_block
        stream.dots_stacked_scales = self.quirks.dots_stacked_scales
        return stream

    def has_blocked_weights(self) -> bool:
        """True makes vLLM quantize with its CUDA kernel, which its compiler passes know how to fuse."""
        return bool(self.rules.fuse_inputs) or getattr(super(), "has_blocked_weights", bool)()

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        with about(prefix):
            return choice.choose_method(self, layer, prefix)

    def stock_method(self, layer: torch.nn.Module, prefix: str, names: Sequence[str]) -> Any:
        """What stock vLLM would give the layer. `names` are those that it may look up for it."""
        with self.shortlists.applied(self, [prefix, *names, type(layer).__name__]):
            return super().get_quant_method(layer, prefix)

    def ask_stock(self, layer: torch.nn.Module, prefix: str, names: Sequence[str]) -> Stock:
        try:
            method = self.stock_method(layer, prefix, names)
        except stock.REFUSALS as refusal:
            return Stock(refusal=refusal)
        has_zero_points = not getattr(getattr(layer, "scheme", None), "input_symmetric", True)
        return Stock(method, isinstance(method, UnquantizedLinearMethod), None, has_zero_points)


@cache
def _mixed_class(stock_class: type) -> type:
    return type(f"Plugin{stock_class.__name__}", (PluginConfig, stock_class), {"__module__": __name__})


def _blank(stock_class: type) -> PluginConfig:
    return object.__new__(_mixed_class(stock_class))
