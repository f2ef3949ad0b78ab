"""The plugin's name, its log, and the versions of vLLM that it supports. Nothing here imports vLLM."""

import logging
import sys

from ...version import __version__

NAME = "fp8linear"
VLLM_VERSIONS = ("0.34", "0.35")
DROP_FLAG = f"without --quantization {NAME}"

logger = logging.getLogger("vllm.fp8linear")  # vLLM shows only what is logged under its own name


def vllm_version() -> str:
    return str(getattr(sys.modules.get("vllm"), "__version__", "of an unknown version"))


def unsupported(cause: BaseException | None = None) -> str:
    """One line for a vLLM that we cannot work with."""
    detail = "" if cause is None else f" ({type(cause).__name__}: {' '.join(str(cause).split())})"
    return (
        f"fp8linear {__version__} supports vLLM {' and '.join(VLLM_VERSIONS)}, and cannot use this vLLM "
        f"{vllm_version()}{detail}; install one of those, or serve {DROP_FLAG}"
    )
