"""Software twins of Blackwell's new instructions, so that the rest of its kernels can run on an H100 or a CPU."""

import hashlib
import struct
from functools import cache
from pathlib import Path

import torch

from fp8linear.cuda import compiler, driver
from fp8linear.kernels import mx_quantizer
from fp8linear.paths import PATHS
from fp8linear.quant.quantized import Quantized

FOLDER = Path(__file__).parent
FILES = compiler._files() | {file.relative_to(FOLDER).as_posix(): file.read_bytes() for file in FOLDER.rglob("*.cuh")}
"""csrc/, with the twins in place of the headers that they stand for."""

_DIGEST = hashlib.sha256(repr(FILES).encode()).hexdigest()
_stock_product, _Kernel = torch._scaled_mm, driver.Kernel

POOL_MARK = struct.pack("Q", 0x7E57AB1E5107500)
"""Where a cubin holds the address of the twins' tensor memory; see ptx/tcgen05.cuh."""

_POOL_BYTES = 320 * 260 * 1024


def scaled_mm(a, b, a_scales, b_scales, *arguments, **options):
    """PyTorch's MXFP8 product, with the demands that it makes on a Blackwell card."""
    if a_scales.dtype != torch.float8_e8m0fnu:
        return _stock_product(a, b, a_scales, b_scales, *arguments, **options)
    (bias,), out = arguments, options["out"]
    assert (a.is_contiguous(), b.T.is_contiguous(), b.shape[0] % 32, b.shape[1] % 16) == (True, True, 0, 0)
    assert (out.is_contiguous(), out.shape, out.dtype) == (True, (len(a), b.shape[1]), options["out_dtype"])
    assert bias is None or bias.dtype == out.dtype != torch.float32

    def values(codes, scales):
        grid = mx_quantizer.unswizzle(scales.view(torch.uint8), len(codes), codes.shape[1] // 32)
        return Quantized(codes, grid, (1, 32)).dequantize(torch.float64)

    return out.copy_(values(a, a_scales) @ values(b.T, b_scales).T + (0 if bias is None else bias))


def compile_with_twins(monkeypatch):
    monkeypatch.setattr(compiler, "_files", lambda: FILES)
    monkeypatch.setattr(compiler, "files_digest", lambda: _DIGEST)


@cache
def _pool(index):
    """It comes from the driver, so that tests which count PyTorch's memory do not see it."""
    with driver._on_device(index):
        address = driver._call("cuMemAlloc", _POOL_BYTES)
        driver._call("cuMemsetD8", address, 0, _POOL_BYTES)
        driver._call("cuCtxSynchronize")
    return struct.pack("Q", int(address))


def _kernel_with_pool(source, cubin, index, *others):
    assert cubin.count(POOL_MARK) == 1 or source.name != "sm100_gemm"
    return _Kernel(source, cubin.replace(POOL_MARK, _pool(index)), index, *others)


def lend_to_hopper(monkeypatch):
    """Lets an H100 run the Blackwell paths. A child process would not have the twins, so nothing checks itself."""
    compile_with_twins(monkeypatch)
    _pool(torch.cuda.current_device())  # now, because a test may load kernels while it captures a graph
    monkeypatch.setattr(driver, "Kernel", _kernel_with_pool)
    monkeypatch.setattr(torch, "_scaled_mm", scaled_mm)
    monkeypatch.setenv("FP8LINEAR_SELF_CHECK", "off")
    for name, chip in (("blackwell", (10, 0)), ("blackwell-rtx", (12, 0)), ("cublaslt", (10, 0))):
        real = type(PATHS[name])().refusal
        monkeypatch.setattr(
            PATHS[name], "refusal", lambda scheme, _, nvrtc, real=real, chip=chip: real(scheme, chip, nvrtc)
        )
        monkeypatch.setattr(PATHS[name], "target", lambda capability, nvrtc: "sm_90")
