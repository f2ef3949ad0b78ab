"""Fusion for model code that the compiler never sees.

Once a model has loaded, single modules of it get a method of ours in place of their class's. The classes stay as they
are, and each of our methods calls the class's own whenever it cannot do that call's work.
"""

from collections.abc import Iterator
from typing import Any

from torch import nn

from ....serving.options import Options
from ..engine import CompilationMode
from ..identity import logger
from ..small import serves_small_layers, small_layer_of, take_routers
from .mlp import fuse_mlp
from .norms import fuse_norms, take_small_layer


def fuse(model: nn.Module, vllm_config: Any, options: Options) -> None:
    if not options.fuse_steps or vllm_config.lora_config is not None:  # an adapter reads its layer's input too
        return
    is_compiled = vllm_config.compilation_config.mode == CompilationMode.STOCK_TORCH_COMPILE
    modules = dict.fromkeys(_outside_the_compiler(model, is_compiled))
    if serves_small_layers(vllm_config, options):
        take_routers(model, modules)
        for module in modules:
            take_small_layer(module)
        if count := sum(small_layer_of(module) is not None for module in model.modules()):
            logger.info("fp8linear: %d small layers, such as routers, run in 16 bits on our kernel", count)
    mlps = sum(map(fuse_mlp, modules))
    norms = sum(map(fuse_norms, modules))  # last, since a norm may join its MLP or a small layer
    if mlps or norms:
        logger.info("fp8linear: fused without the compiler: %d norms, %d MLPs", norms, mlps)


def _outside_the_compiler(module: nn.Module, is_compiled: bool) -> Iterator[nn.Module]:
    """Even in a compiled model, vLLM calls the shared experts from inside an opaque operator."""
    is_compiled |= not vars(module).get("do_not_compile", True)
    is_compiled &= type(module).__name__ != "SharedExperts"
    if not is_compiled:
        yield module
    for child in module.children():
        yield from _outside_the_compiler(child, is_compiled)
