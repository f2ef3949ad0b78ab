"""What vLLM knows as `--quantization fp8linear`.

This module loads in every vLLM process, flag or no flag, so it needs one class from vLLM and nothing more. The rest of
the plugin is imported once the flag is seen.
"""

from functools import cache
from types import ModuleType
from typing import Any

from .engine import INTERFACE, QuantizationConfig
from .identity import NAME, logger


class Flag(QuantizationConfig):
    """vLLM calls `from_config` for a quantized checkpoint, and the class itself for any other. Both give a config."""

    def __new__(cls) -> Any:
        return _plugin().create(None)

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        return _plugin().create(config)

    @classmethod
    def override_quantization_method(cls, hf_quant_cfg: Any, user_quant: str | None, *more: Any, **others: Any) -> Any:
        """vLLM asks this of every quantized checkpoint, so claim one only under our flag."""
        if user_quant != NAME:
            return None
        return _plugin().claim(hf_quant_cfg, *more, **others)

    @classmethod
    def get_name(cls) -> str:
        return NAME

    @classmethod
    def get_config_filenames(cls) -> list[str]:
        return []


@cache
def _plugin() -> ModuleType:
    INTERFACE.demand(logger)
    from . import config

    return config
