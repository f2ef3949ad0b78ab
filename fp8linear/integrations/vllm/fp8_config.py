"""The config for `quant_method: fp8`, which several of vLLM's models recognise by its class, then read and edit."""

from typing import Any

import torch
from vllm.model_executor.layers.quantization.fp8 import Fp8Config
from vllm.model_executor.layers.quantization.utils.quant_utils import is_layer_skipped

from ...checkpoint.dialects import Dialect
from .config import PluginConfig


class PluginFp8Config(PluginConfig, Fp8Config):
    """Holds the stock config's settings as its own, so that a model's edits reach the methods that we delegate to."""

    def __init__(self, dialect: Dialect, stock_config: Fp8Config) -> None:
        super().__init__(dialect, stock_config)
        for name, value in vars(stock_config).items():
            setattr(self, name, value)

    def apply_vllm_mapper(self, hf_to_vllm_mapper: Any) -> None:
        self.renames.add(hf_to_vllm_mapper)
        Fp8Config.apply_vllm_mapper(self, hf_to_vllm_mapper)

    def _model_skips(self, prefix: str) -> bool:
        return is_layer_skipped(
            prefix, self.ignored_layers, self.packed_modules_mapping, match_mode=self.ignored_layers_match_mode
        )

    def _stock_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        return Fp8Config.get_quant_method(self, layer, prefix)
