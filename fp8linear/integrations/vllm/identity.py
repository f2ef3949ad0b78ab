"""The plugin's name and its log. Nothing here imports vLLM."""

import logging

NAME = "fp8linear"
DROP_FLAG = f"without --quantization {NAME}"

logger = logging.getLogger("vllm.fp8linear")  # vLLM shows only what is logged under its own name
