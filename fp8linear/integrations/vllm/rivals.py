"""The 8-bit kernels that stock vLLM can use, each as a whole layer, for `fp8linear bench`."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...errors import Error
from ...ops.functional import quantize
from ...quant.schemes import BLOCK_K, CHANNEL, Block

with redirect_stdout(sys.stderr):  # vLLM logs to what it finds as standard output, where results go
    import vllm
    from vllm import _custom_ops
    from vllm.config import VllmConfig, set_current_vllm_config
    from vllm.model_executor.layers.quantization.utils import fp8_utils
    from vllm.utils import flashinfer

VERSION: str = vllm.__version__
BLOCKWISE = ("deepgemm", "flashinfer", "cutlass", "cublaslt", "triton")

_tokens = partial(fp8_utils.per_token_group_quant_fp8, group_size=BLOCK_K, use_ue8m0=False)


def _deepgemm(codes: Tensor, scales: Tensor, x: Tensor) -> Tensor:
    from vllm.third_party import deep_gemm

    deep_gemm.set_pdl(True)
    out = x.new_empty((len(x), len(codes)))
    deep_gemm.fp8_gemm_nt(_tokens(x, column_major_scales=True, tma_aligned_scales=True), (codes, scales), out)
    return out


def _flashinfer(codes: Tensor, scales: Tensor, x: Tensor) -> Tensor:
    """It takes BF16 tokens, and quantizes them itself."""
    if not flashinfer.has_flashinfer_fp8_blockscale_gemm():
        raise Error("it needs a Hopper GPU, flashinfer-python, and nvcc and ninja to compile it")
    if not flashinfer.should_use_flashinfer_for_blockscale_fp8_gemm(True, x.dtype, x.dtype, codes.dtype, codes.shape):
        raise Error("N must be a multiple of 64, and K of 128")
    return flashinfer.flashinfer_fp8_blockscale_gemm(input=x, weight=codes, weight_scale=scales, out_dtype=x.dtype)


def _cutlass(codes: Tensor, scales: Tensor, x: Tensor) -> Tensor:
    x_codes, x_scales = _tokens(x, column_major_scales=True)
    return _custom_ops.cutlass_scaled_mm(x_codes, codes.T, x_scales, scales.T, x.dtype)


def _cublaslt(codes: Tensor, scales: Tensor, x: Tensor) -> Tensor:
    if scales.shape[1] % 4:  # it takes each row of scales to be padded to four, and `_scaled_mm` does not check
        raise Error(f"K must be a multiple of {4 * BLOCK_K}, or its result is wrong")
    x_codes, x_scales = _tokens(x, column_major_scales=True)
    return torch._scaled_mm(x_codes, codes.T, x_scales, scales.T, out_dtype=x.dtype)


def _triton(codes: Tensor, scales: Tensor, x: Tensor) -> Tensor:
    x_codes, x_scales = _tokens(x)
    return fp8_utils.w8a8_triton_block_scaled_mm(x_codes, codes, x_scales, scales, [BLOCK_K, BLOCK_K], x.dtype)


def _cutlass_channel(codes: Tensor, scales: Tensor, x: Tensor) -> Tensor:
    x_codes, x_scales = _custom_ops.scaled_fp8_quant(x, use_per_token_if_dynamic=True)
    return _custom_ops.cutlass_scaled_mm(x_codes, codes.T, x_scales, scales, x.dtype)


def _cutlass_channel_int8(codes: Tensor, scales: Tensor, x: Tensor) -> Tensor:
    x_codes, x_scales, _ = _custom_ops.scaled_int8_quant(x)
    return _custom_ops.cutlass_scaled_mm(x_codes, codes.T, x_scales, scales, x.dtype)


def _humming(weight: Tensor) -> Callable[[Tensor], Tensor]:
    """MXFP8 weights, which stock vLLM multiplies by 16-bit tokens on Hopper."""
    from vllm.model_executor.kernels.linear.mxfp8 import humming

    supported, reason = humming.HummingMxfp8LinearKernel.is_supported()
    if not supported:
        raise Error(reason)
    (n, k), stored, layer = weight.shape, quantize(weight, "mxfp8"), torch.nn.Module()
    for name, tensor in (("weight", stored.codes), ("weight_scale", stored.scales)):
        layer.register_parameter(name, torch.nn.Parameter(tensor, requires_grad=False))
    vars(layer).update(input_size_per_partition=k, output_size_per_partition=n, output_partition_sizes=[n])
    vars(layer).update(params_dtype=weight.dtype, orig_dtype=weight.dtype, has_bias=False)
    kernel = humming.HummingMxfp8LinearKernel(humming.Mxfp8LinearLayerConfig(weight_shape=(n, k)))
    kernel.process_weights_after_loading(layer)
    return partial(kernel.apply_weights, layer)


def _build(
    multiply: Callable[[Tensor, Tensor, Tensor], Tensor], scheme: str, block: Block | None, weight: Tensor
) -> Callable[[Tensor], Tensor]:
    stored = quantize(weight, scheme, block=block)
    return partial(multiply, stored.codes, stored.scales)


@contextmanager
def builders() -> Iterator[dict[str, Any]]:
    """For each rival, a function from a BF16 weight to a layer. All but FlashInfer and Humming use vLLM's quantizer."""
    blockwise = zip(BLOCKWISE, (_deepgemm, _flashinfer, _cutlass, _cublaslt, _triton), strict=True)
    with set_current_vllm_config(VllmConfig()):
        yield {
            **{name: partial(_build, multiply, "fp8-block", None) for name, multiply in blockwise},
            "humming": _humming,
            "cutlass_channel": partial(_build, _cutlass_channel, "fp8-block", CHANNEL),
            "cutlass_channel_int8": partial(_build, _cutlass_channel_int8, "int8-block", CHANNEL),
        }
