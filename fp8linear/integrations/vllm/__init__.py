"""The vLLM plugin behind `--quantization fp8linear`. vLLM finds `register` by its entry point, in every process."""

NAME = "fp8linear"


def register() -> None:
    """Make our quantization method known to vLLM. It starts no CUDA, and calling it again does no harm."""
    from vllm.model_executor.layers.quantization import register_quantization_config

    from .config import PluginConfig

    register_quantization_config(NAME)(PluginConfig)
