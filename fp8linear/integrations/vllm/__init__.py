"""The vLLM plugin behind `--quantization fp8linear`. vLLM finds `register` by its entry point, in every process."""

import sys

from . import compatibility, engine
from .identity import NAME, logger

__all__ = ["NAME", "register"]


def register() -> None:
    """Make the flag known to vLLM. It starts no CUDA, and calling it again does no harm.

    It never raises, because vLLM would then fail to start for those who do not use the flag.
    """
    try:
        from .flag import Flag

        engine.register_quantization_config(NAME)(Flag)
    except Exception as error:  # vLLM will call the flag unknown, so tell those who gave it why
        asked = any(word.rpartition("=")[2] == NAME for word in sys.argv[1:])
        line = compatibility.refusal(sys.modules["vllm"].__version__, f"{type(error).__name__}: {error}")
        (logger.error if asked else logger.debug)(line)
