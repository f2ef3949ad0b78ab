"""The quantization config: which checkpoints we claim, and which method serves each layer.

This module loads in every vLLM process, flag or no flag, so it imports vLLM's layers only when it meets them.
"""

from typing import Any

import torch
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig

from ... import policy
from ...checkpoint.dialects import ACTIVATION_SCALE_NAMES, SCALE_NAMES, Dialect, Encoding, parse_dialect
from ...errors import Error, about
from ...quant.schemes import FLOAT_DTYPES, FP8_BLOCK, INT8_ROTATED, Scheme, get_scheme
from . import NAME, stock
from .naming import Renames, parts_of
from .options import Options, read_options
from .report import Report


class PluginConfig(QuantizationConfig):
    """vLLM calls `from_config` for a quantized checkpoint, and the class itself, without arguments, for any other."""

    def __init__(self, dialect: Dialect | None = None, stock_config: Any = None) -> None:
        QuantizationConfig.__init__(self)
        self.dialect = dialect
        self.stock = stock_config
        self.options = Options()
        self.renames = Renames()
        self.report = Report()
        _check_loads()

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A worker gets its config by pickle, before it chooses a loader."""
        self.__dict__.update(state)
        _check_loads()

    @classmethod
    def get_name(cls) -> str:
        return NAME

    @classmethod
    def get_supported_act_dtypes(cls) -> list[torch.dtype]:
        return list(FLOAT_DTYPES)

    @classmethod
    def get_min_capability(cls) -> int:
        return 0  # some path runs on every GPU

    @classmethod
    def get_config_filenames(cls) -> list[str]:
        return []

    @classmethod
    def override_quantization_method(
        cls, hf_quant_cfg: dict[str, Any], user_quant: str | None, hf_config: Any = None
    ) -> str | None:
        """vLLM asks this of every quantized checkpoint, so claim one only under our flag."""
        if user_quant != NAME:
            return None
        model_type = getattr(hf_config, "model_type", "")
        if model_type.startswith("deepseek_v4"):
            raise Error(f"{model_type} models need vLLM's own kernels; serve this one without --quantization {NAME}")
        return NAME

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "PluginConfig":
        try:
            dialect = parse_dialect(config)
        except Error as error:
            raise Error(f"{error}, or serve it without --quantization {NAME}") from None
        stock_config = stock.stock_config(dialect)
        if dialect.method == "fp8" and stock_config is not None:
            from .fp8_config import PluginFp8Config

            return PluginFp8Config(dialect, stock_config)
        return PluginConfig(dialect, stock_config)

    def maybe_update_config(self, model_name: str, hf_config: Any = None, revision: str | None = None) -> None:
        if self.online_quantization_config is not None:
            raise Error(f"--quantization-config would displace {NAME}'s layers; pass options in --hf-overrides")
        self.options = read_options(hf_config)
        if self.dialect is not None and self.options.scheme not in (None, self.dialect.scheme.name):
            raise Error(
                f"{model_name} is already quantized as {self.dialect.scheme.name}, not {self.options.scheme}; "
                "drop the scheme option, or serve the 16-bit checkpoint"
            )

    def apply_vllm_mapper(self, hf_to_vllm_mapper: Any) -> None:
        self.renames.add(hf_to_vllm_mapper)
        if self.stock is not None:
            self.stock.apply_vllm_mapper(hf_to_vllm_mapper)

    def get_cache_scale_mapper(self) -> Any:
        return (self.stock or QuantizationConfig).get_cache_scale_mapper()

    def get_checkpoint_weight_mapper(self) -> Any:
        """Writers of one dialect disagree on what scales are called; give them the names that the layers have."""
        from vllm.model_executor.models.utils import WeightsMapper

        mapper = (self.stock or QuantizationConfig).get_checkpoint_weight_mapper()
        if self.dialect is None:
            return mapper
        suffixes = {f".{name}": f".{stock.scale_name(self.dialect)}" for name in SCALE_NAMES}
        # Rotated and plain codes look alike, so a config that confuses them must not find its scales.
        rotated = f".{INT8_ROTATED.scale_name}"
        suffixes = {old: new for old, new in suffixes.items() if rotated not in (old, new)}
        suffixes |= {f".{name}": ".input_scale" for name in ACTIVATION_SCALE_NAMES}
        return mapper | WeightsMapper(orig_to_new_suffix=suffixes)

    @property
    def kv_cache_scheme(self) -> Any:
        """Attention layers read this to learn that a compressed-tensors checkpoint has KV-cache scales."""
        return getattr(self.stock, "kv_cache_scheme", None)

    def has_blocked_weights(self) -> bool:
        """True makes vLLM quantize with its CUDA kernel, which its compiler passes know how to fuse."""
        return bool(self.options.fuse_inputs) or getattr(self.stock, "has_blocked_weights", bool)()

    @property
    def scheme(self) -> Scheme:
        return get_scheme(self.options.scheme or FP8_BLOCK) if self.dialect is None else self.dialect.scheme

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        from vllm.model_executor.layers.fused_moe import RoutedExperts
        from vllm.model_executor.layers.linear import LinearBase

        known_as = [prefix, *parts_of(prefix, self.packed_modules_mapping)]
        for pattern in (*self.options.ignore, *self.options.fuse_inputs):
            self.report.tried(pattern, self.renames.match([pattern], known_as))
        with about(prefix):
            if isinstance(layer, LinearBase):
                return self._linear_method(prefix)
            if isinstance(layer, RoutedExperts):
                method = self._experts_method(layer, prefix)
                self.report.hand_over("experts", method)
                return method
            method = self._stock_method(layer, prefix)
            if method is not None:
                self.report.hand_over("KV-cache scales" if "KVCache" in type(method).__name__ else prefix, method)
            return method

    def _linear_method(self, prefix: str) -> Any:
        from vllm.config import get_current_vllm_config
        from vllm.model_executor.layers.linear import UnquantizedLinearMethod

        from . import fusion
        from .methods import CheckedUnquantizedMethod, CheckpointMethod, OnLoadMethod

        parts = parts_of(prefix, self.packed_modules_mapping)
        choices = {self._choose(part, prefix) for part in parts}
        if len(choices) > 1:
            raise Error(
                f"vLLM fuses {', '.join(part.rpartition('.')[2] for part in parts)} into this layer, and they are "
                "not quantized alike; ignore all of them or none"
            )
        (choice,) = choices
        if choice is None or self._model_skips(prefix):
            return UnquantizedLinearMethod() if self.dialect is None else CheckedUnquantizedMethod()
        fusion.install(get_current_vllm_config())  # if our loader has not
        fuse_input = self.renames.match(self.options.fuse_inputs, [prefix, *parts])
        if isinstance(choice, Scheme):
            return OnLoadMethod(self.options.path, fuse_input, self.report, parts, choice)
        assert self.dialect is not None
        return CheckpointMethod(
            self.options.path, fuse_input, self.report, parts, choice, stock.scale_name(self.dialect)
        )

    def _choose(self, *layer: str) -> Encoding | Scheme | None:
        """How the layer with these names is stored, or the scheme to quantize it in; None leaves it unquantized."""
        if self.renames.match(self.options.ignore, layer):
            return None
        if self.dialect is None:
            aliases = (alias for name in layer for alias in self.renames.aliases(name))
            return policy.Policy().scheme_for(self.scheme, *aliases)
        if self.renames.match(self.dialect.ignore, layer):
            return None
        groups = (group for group in self.dialect.groups if self.renames.match(group.targets or ("*",), layer))
        return next((group.encoding for group in groups), None)

    def _model_skips(self, prefix: str) -> bool:
        """Whether the model's own code has asked for this layer to stay unquantized."""
        return False

    def _experts_method(self, layer: Any, prefix: str) -> Any:
        choice = self._choose(prefix, f"{prefix}.0.down_proj", f"{prefix}.down_proj", f"{prefix}.0.w2")
        if choice is None:
            return None
        if isinstance(choice, Scheme):
            if method := stock.on_load_experts(choice, layer):
                return method
            cure = 'choose fp8-block, or leave them out with "ignore": ["experts"]'
            raise Error(f"vLLM has no method for {choice.name} experts; {cure}")
        if self.stock is None or choice.scheme.code_dtype == torch.int8:
            raise Error(
                f"vLLM has no method for these {choice.scheme.name} experts; "
                "convert the model to fp8-block, or with --ignore experts"
            )
        return self._stock_method(layer, prefix)

    def _stock_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        if self.stock is None:
            return None
        self.stock.packed_modules_mapping = self.packed_modules_mapping
        return self.stock.get_quant_method(layer, prefix)  # never wrapped: vLLM's loaders look at its class name


def _check_loads() -> None:
    from .loader import take_over_default_format

    take_over_default_format()
