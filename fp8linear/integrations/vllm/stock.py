"""vLLM's own config for a checkpoint's dialect, and how to consult it cheaply."""

import copy
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, get_args

import torch

from ...checkpoint.dialects import Dialect
from ...policy import Patterns
from ...quant.schemes import FLOAT_DTYPES
from .engine import (
    Attention,
    Fp8Config,
    Fp8KVCacheMethod,
    QuantizationConfig,
    QuantizationMethods,
    get_quantization_config,
)
from .identity import NAME

REFUSALS = (ValueError, RuntimeError, AssertionError)
"""How vLLM's configs say that they lack a scheme, a shape or a GPU. Any other error may be a changed API."""

_LONG = 64
_LAYER_NUMBER = re.compile(r"\.(\d+)(?=\.)")


class NoReader(QuantizationConfig):
    """Stands in for vLLM's config where it has none: for a 16-bit checkpoint, and for dialects that it cannot read."""

    def __init__(self, is_quantized: bool) -> None:
        super().__init__()
        self.is_quantized = is_quantized

    @classmethod
    def get_name(cls) -> str:
        return NAME

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "NoReader":
        return cls(is_quantized=bool(config))

    @classmethod
    def get_config_filenames(cls) -> list[str]:
        return []

    @classmethod
    def get_supported_act_dtypes(cls) -> list[torch.dtype]:
        return list(FLOAT_DTYPES)

    @classmethod
    def get_min_capability(cls) -> int:
        return 0  # some path runs on every GPU

    def get_cache_scale_mapper(self) -> Any:
        return Fp8Config.get_cache_scale_mapper()

    def get_quant_method(self, layer: Any, prefix: str) -> Any:
        """A checkpoint's KV-cache scales are for an E4M3 cache. vLLM's method for them would forbid an E5M2 one."""
        has_scales = self.is_quantized and isinstance(layer, Attention) and layer.kv_cache_dtype in ("fp8", "fp8_e4m3")
        return Fp8KVCacheMethod(self) if has_scales else None


def method_name(settings: Any, hf_config: Any = None) -> str:
    """The method that vLLM would choose for this `quantization_config` without our flag."""
    classes = dict.fromkeys(map(get_quantization_config, get_args(QuantizationMethods)))
    claims = (each.override_quantization_method(settings, None, hf_config=hf_config) for each in classes)
    return next(filter(None, claims), settings.get("quant_method", ""))


def stock_config(dialect: Dialect | None) -> Any:
    """The config that vLLM would have made without our flag."""
    if dialect is not None and dialect.method != "torchao":  # whose reader needs torchao's own tensor classes
        settings = copy.deepcopy(dict(dialect.config))  # some readers edit what they are given
        if dialect.method == "fp8":
            settings.setdefault("activation_scheme", "dynamic")
        try:
            return get_quantization_config(method_name(settings)).from_config(settings)
        except (KeyError, ValueError):
            pass
    return NoReader.from_config({} if dialect is None else dict(dialect.config))


class Shortlists:
    """vLLM's configs try every entry of an ignore list on every layer, which takes minutes for 50,000 entries.

    So while vLLM looks at one layer, each long list of names in its config holds only the entries that could concern
    that layer. Whether they do remains for vLLM to say, in its own syntax and after any edits by the model.
    """

    def __init__(self) -> None:
        self._indices: dict[str, _Index] = {}

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Shortlists, ()

    @contextmanager
    def applied(self, config: Any, names: Sequence[str]) -> Iterator[None]:
        holders = [vars(config), getattr(config, "quant_config", None)]  # Quark keeps its lists in a dictionary
        whole = [
            (holder, key, value)
            for holder in holders
            if isinstance(holder, dict)
            for key, value in holder.items()
            if key in ("ignored_layers", "ignore", "ignore_list", "exclude", "exclude_modules", "target_scheme_map")
            and len(value or ()) > _LONG
        ]
        for holder, key, value in whole:
            if key not in self._indices or not self._indices[key].describes(value):
                self._indices[key] = _Index(value)
            entries = self._indices[key].candidates(names)
            holder[key] = {entry: value[entry] for entry in entries} if isinstance(value, dict) else entries
        try:
            yield
        finally:
            for holder, key, value in whole:
                holder[key] = value


class _Index:
    """An entry with a layer's number in it can only concern names with that number, in any of vLLM's syntaxes."""

    def __init__(self, entries: Collection[str]) -> None:
        self._entries, self._count = entries, len(entries)
        self._places = {entry: place for place, entry in enumerate(entries)}
        self._expressions = Patterns([entry for entry in entries if entry.startswith("re:")])
        self._by_number: dict[str | None, list[str]] = defaultdict(list)
        for entry in entries:
            if not entry.startswith("re:"):
                number = _LAYER_NUMBER.search(entry)
                self._by_number[number and number[1]].append(entry)

    def describes(self, entries: Collection[str]) -> bool:
        return entries is self._entries and len(entries) == self._count

    def candidates(self, names: Sequence[str]) -> list[str]:
        """In their original order. The first name is the layer's own."""
        numbers = [None, *_LAYER_NUMBER.findall(f".{names[0]}.")]
        found = {entry for number in numbers for entry in self._by_number.get(number, ())}
        return sorted(found.union(self._expressions.matching(*names)), key=self._places.__getitem__)
