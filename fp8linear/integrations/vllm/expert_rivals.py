"""Stock vLLM's layers of blockwise-FP8 experts, as `--moe-backend` builds them, for `fp8linear bench --experts`."""

import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...ops.functional import quantize_stack
from ...quant.schemes import FP8_BLOCK

with redirect_stdout(sys.stderr):  # vLLM logs to what it finds as standard output, where results go
    from vllm import distributed
    from vllm.config import DeviceConfig, VllmConfig, set_current_vllm_config
    from vllm.forward_context import set_forward_context
    from vllm.model_executor.layers.fused_moe import FusedMoEFactory
    from vllm.model_executor.layers.quantization.fp8 import Fp8Config
    from vllm.utils.system_utils import suppress_stdout
    from vllm.utils.torch_utils import set_default_torch_dtype
    from vllm.v1.worker import workspace

BACKENDS = {"triton": "triton", "deepgemm": "deep_gemm", "flashinfer": "flashinfer_cutlass"}
"""On Hopper stock vLLM takes the first, and with expert parallelism the last."""
USUAL = ("triton", "deepgemm")
"""FlashInfer would first build its library of CUTLASS kernels with nvcc, so it is timed only on request."""


def _build(config: Any, backend: str, up: Tensor, down: Tensor, top_k: int) -> Callable[..., Tensor]:
    (count, hidden, inner), registry = down.shape, config.compilation_config.static_forward_context
    config.kernel_config.moe_backend = backend
    try:
        with up.device, set_default_torch_dtype(up.dtype):
            layer = FusedMoEFactory(
                count,
                top_k,
                hidden,
                inner,
                params_dtype=up.dtype,
                quant_config=Fp8Config(weight_block_size=list(FP8_BLOCK.block)),
                prefix="model.layers.0.mlp.experts",
            ).routed_experts
    finally:
        registry.clear()  # it would keep the weights alive, and refuse a second layer of that name
    for name, values, parts in (("w13", up, 2), ("w2", down, 1)):
        stack = quantize_stack(values, parts, FP8_BLOCK)
        getattr(layer, f"{name}_weight").data.copy_(stack.codes)
        getattr(layer, f"{name}_weight_scale_inv").data.copy_(stack.scales)
    with torch.compiler.set_stance("force_eager"):  # or requantizing for DeepGEMM compiles for a minute
        layer.quant_method.process_weights_after_loading(layer)
    return lambda x, ids, weights: layer.forward_modular(x, weights, ids)


@contextmanager
def builders(device: str) -> Iterator[dict[str, Any]]:
    """For each rival, a function from BF16 weights and a top-k to a layer. It sets up what an engine's worker would."""
    os.environ.setdefault("VLLM_HOST_IP", "127.0.0.1")
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    config = VllmConfig(device_config=DeviceConfig(device))
    with ExitStack() as stack:
        stack.enter_context(set_current_vllm_config(config))
        if not distributed.model_parallel_is_initialized():
            store = f"file://{stack.enter_context(tempfile.TemporaryDirectory())}/store"
            with suppress_stdout():  # gloo announces itself there
                distributed.init_distributed_environment(1, 0, store, 0, backend="gloo")
            stack.callback(distributed.destroy_distributed_environment)
            distributed.initialize_model_parallel(1, backend="gloo")
            stack.callback(distributed.destroy_model_parallel)
        if not workspace.is_workspace_manager_initialized():
            workspace.init_workspace_manager(torch.device(device))
            stack.callback(workspace.reset_workspace_manager)
        stack.enter_context(set_forward_context(None, config))
        yield {name: partial(_build, config, backend) for name, backend in BACKENDS.items()}
