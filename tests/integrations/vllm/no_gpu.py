"""With `CUDA_VISIBLE_DEVICES=-1` and `pytest -p` for this module, vLLM sees no GPU, and builds models on the CPU.

That variable alone hides a GPU from PyTorch, but vLLM asks the driver. If it were empty, vLLM would still use Triton.
"""

import importlib.util
import os

if os.environ.get("CUDA_VISIBLE_DEVICES") == "-1" and importlib.util.find_spec("vllm"):
    from vllm import platforms

    platforms.builtin_platform_plugins["cuda"] = lambda: None
