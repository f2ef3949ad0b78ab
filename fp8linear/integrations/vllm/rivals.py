"""The blockwise-FP8 kernels that stock vLLM can use, each as a whole layer, for `fp8linear bench`."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...ops.functional import quantize
from ...quant.schemes import BLOCK_K

with redirect_stdout(sys.stderr):  # vLLM logs to what it finds as standard output, where results go
    import vllm
    from vllm import _custom_ops
    from vllm.config import VllmConfig, set_current_vllm_config
    from vllm.model_executor.layers.quantization.utils import fp8_utils

VERSION: str = vllm.__version__

_tokens = partial(fp8_utils.per_token_group_quant_fp8, group_size=BLOCK_K, use_ue8m0=False)


def _deepgemm(codes: Tensor, scales: Tensor, x: Tensor) -> Tensor:
    from vllm.third_party import deep_gemm

    deep_gemm.set_pdl(True)
    out = x.new_empty((len(x), len(codes)))
    deep_gemm.fp8_gemm_nt(_tokens(x, column_major_scales=True, tma_aligned_scales=True), (codes, scales), out)
    return out


def _cutlass(codes: Tensor, scales: Tensor, x: Tensor) -> Tensor:
    x_codes, x_scales = _tokens(x, column_major_scales=True)
    return _custom_ops.cutlass_scaled_mm(x_codes, codes.T, x_scales, scales.T, x.dtype)


def _cublaslt(codes: Tensor, scales: Tensor, x: Tensor) -> Tensor:
    x_codes, x_scales = _tokens(x, column_major_scales=True)
    return torch._scaled_mm(x_codes, codes.T, x_scales, scales.T, out_dtype=x.dtype)


def _triton(codes: Tensor, scales: Tensor, x: Tensor) -> Tensor:
    x_codes, x_scales = _tokens(x)
    return fp8_utils.w8a8_triton_block_scaled_mm(x_codes, codes, x_scales, scales, [BLOCK_K, BLOCK_K], x.dtype)


def _build(multiply: Callable[[Tensor, Tensor, Tensor], Tensor], weight: Tensor) -> Callable[[Tensor], Tensor]:
    stored = quantize(weight, "fp8-block")
    return partial(multiply, stored.codes, stored.scales)


@contextmanager
def builders() -> Iterator[dict[str, Any]]:
    """For each rival, a function from a BF16 weight to a layer. All quantize tokens with vLLM's kernel."""
    kernels = {"deepgemm": _deepgemm, "cutlass": _cutlass, "cublaslt": _cublaslt, "triton": _triton}
    with set_current_vllm_config(VllmConfig()):
        yield {name: partial(_build, multiply) for name, multiply in kernels.items()}
