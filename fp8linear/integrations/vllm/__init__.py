"""The vLLM plugin behind `--quantization fp8linear`. vLLM finds `register` by its entry point, in every process."""

import sys

from .identity import NAME, logger, unsupported

__all__ = ["NAME", "register"]


def register() -> None:
    """Make the flag known to vLLM. It starts no CUDA, and calling it again does no harm.

    It never raises, because vLLM would then fail to start for those who do not use the flag.
    """
    try:
        from vllm.model_executor.layers.quantization import register_quantization_config

        from .flag import Flag

        register_quantization_config(NAME)(Flag)
    except Exception as error:  # vLLM will call the flag unknown, so tell those who gave it why
        asked = any(word.rpartition("=")[2] == NAME for word in sys.argv[1:])
        (logger.error if asked else logger.debug)(unsupported(error))
