"""The SGLang plugin behind `--quantization fp8linear`. SGLang finds `register` by its entry point, in every process."""

from collections.abc import Callable
from functools import cache
from types import ModuleType
from typing import Any

from ...serving.options import NAME
from . import engine
from .engine import INTERFACE, logger

__all__ = ["NAME", "register"]


@cache
def register() -> None:
    """Make the flag known to SGLang. The rest of the plugin is imported once the flag is seen."""
    engine.add_quantization_method_choices([NAME])
    target = f"{INTERFACE.homes['ModelConfig']}.ModelConfig._verify_quantization"
    engine.HookRegistry.register(target, _verify_quantization, engine.HookType.AROUND)


def _verify_quantization(verify: Callable[[Any], None], model_config: Any) -> None:
    if model_config.quantization == NAME:
        _plugin().claim(model_config, verify)
    else:
        verify(model_config)


@cache
def _plugin() -> ModuleType:
    INTERFACE.demand(logger)
    from . import claim

    return claim
