"""Launches csrc/small: a 16-bit linear layer with few rows, and the residual sum and RMS norm before it.

The more tokens there are, the less it pays to repeat work in every block. So there are three ways:

    one launch      the norm and the product together
    two launches    the norm, and then the product
    PyTorch's GEMM  after the norm's launch, once each SM would take in over 200 KB
"""

from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from ..cuda import driver
from ..cuda.compiler import Source
from ..cuda.targets import Target
from ..quant.schemes import ceil_div
from .arguments import SmallArguments, Stream
from .gemm import MOST_CALLS, MOST_PLANS
from .problem import Norm
from .quantizer import C_TYPES

MOST_ROWS, MOST_COLUMNS = 512, 8192
THREADS, DEPTH = 256, 4
_SHARES_BESIDE = 4

# From timing each way on an H100. A time is given as the bytes that one SM takes in meanwhile, about 35 KB a µs.
_LAUNCH = 45e3  # of the norm alone
_PYTORCH = 200e3  # cuBLAS, with the break in the chain of dependent launches
_JOINED = 1.3  # how much longer a byte takes in the kernel that does the norm too


class Tiling(NamedTuple):
    """csrc/small/linear.cu explains the fields."""

    slice_bits: int
    across: int
    tiles: int

    @classmethod
    def of(cls, m: int, n: int, slice_bits: int) -> "Tiling":
        across = ceil_div(n, 16 >> slice_bits)
        return cls(slice_bits, across, across * ceil_div(m, 8 >> slice_bits))


class Way(NamedTuple):
    tiling: Tiling | None  # none for PyTorch's GEMM
    joined: bool = False  # the product's launch does the norm too


def source_for(target: str, dtype: torch.dtype, k: int, out: torch.dtype | None, norms: bool = False) -> Source:
    """The product's kernel, or without `out` the norm's."""
    defines: dict[str, int | str] = {"INPUT": C_TYPES[dtype], "THREADS": THREADS}
    defines["NORM_LOADS"] = ceil_div(k, 8 * THREADS) if norms or out is None else 1
    if out is None:
        return Source.of("small_norm", target, defines)
    return Source.of("small_linear", target, {**defines, "OUTPUT": C_TYPES[out], "NORMS": norms, "DEPTH": DEPTH})


def plain_product(x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    """By PyTorch. If `dtype` is FP32, the sums are not rounded."""
    with torch.autocast(x.device.type, enabled=False):
        if dtype == x.dtype or not x.is_cuda:
            return torch.nn.functional.linear(x.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype))
        out = torch.mm(x.reshape(-1, x.shape[-1]), weight.T, out_dtype=dtype)
        return (out if bias is None else out.add_(bias)).view(*x.shape[:-1], len(weight))


class SmallGemm:
    """One shape and pair of types on one device. Its tensors are contiguous and aligned, and M is positive."""

    def __init__(
        self, target: Target, dtype: torch.dtype, out: torch.dtype, n: int, k: int, norms: bool, beside: bool
    ) -> None:
        """Making it compiles its kernels. If it `norms`, every call has a norm. If it runs `beside` a large GEMM, on
        another stream, it keeps to a share of the SMs, since its blocks delay that GEMM's."""
        self.target, self.dtype, self.out, self.n, self.k, self.norms = target, dtype, out, n, k, norms
        sms = torch.cuda.get_device_properties(target.index).multi_processor_count
        self._sms = ceil_div(sms, _SHARES_BESIDE) if beside else sms
        self._can_join = norms and dtype == torch.bfloat16
        sources = {"product": source_for(target.name, dtype, k, out)}
        if norms:
            sources["norm"] = source_for(target.name, dtype, k, None)
        if self._can_join:
            sources["joined"] = source_for(target.name, dtype, k, out, True)
        self._kernels = dict(zip(sources, driver.load(sources.values(), target.index), strict=True))
        self.way_for = lru_cache(MOST_PLANS)(self._fastest)

    def ways(self, m: int) -> list[Way]:
        tilings = [Tiling.of(m, self.n, bits) for bits in range(4)]
        return [Way(None), *(Way(each, joined) for joined in sorted({False, self._can_join}) for each in tilings)]

    def _fastest(self, m: int) -> Way:
        def time(way: Way) -> float:
            norm = _LAUNCH if self.norms and not way.joined else 0
            if way.tiling is None:
                return norm + _PYTORCH
            tokens = 8 >> way.tiling.slice_bits
            rows = _JOINED * (4 * tokens + 1) if way.joined else 3 * tokens
            return norm + ceil_div(way.tiling.tiles, self._sms) * rows * 2 * self.k

        return min(self.ways(m), key=time)

    def __call__(
        self, x: Tensor, norm: Norm | None, weight: Tensor, bias: Tensor | None, way: Way | None = None
    ) -> Tensor:
        """`way` overrides the choice, for the self-check and for tuning."""
        m = x.numel() // self.k
        tokens, way = x, way or self.way_for(m)
        stream: tuple[float, ...] = (x.data_ptr(),)
        if norm is not None:
            assert norm.normed is not None
            tokens, tensors = norm.normed, (x, norm.residual, norm.gains, norm.sum, norm.normed)
            stream = *map(Tensor.data_ptr, tensors), norm.epsilon, norm.gain_offset
        if way.tiling is None:
            driver.queue(_calls(self, way, m, stream), self.target.index)
            return plain_product(tokens, weight, bias, self.out)
        out = x.new_empty((*x.shape[:-1], self.n), dtype=self.out)
        at = weight.data_ptr(), 0 if bias is None else bias.data_ptr(), out.data_ptr()
        driver.queue(_calls(self, way, m, stream, *at), self.target.index)
        return out

    def launch(self, name: str, blocks: int) -> driver.Launch:
        return driver.Launch(self._kernels[name], (blocks, 1), THREADS, dependent=self.target.dependent)


@lru_cache(MOST_CALLS)
def _calls(gemm: SmallGemm, way: Way, m: int, fields: tuple[float, ...], *at: int) -> tuple[driver.Call, ...]:
    stream, calls = Stream(*fields, m=m, k=gemm.k), []
    if gemm.norms and not way.joined:
        calls.append(gemm.launch("norm", m).with_arguments(stream))
        stream = Stream(stream.normed, m=m, k=gemm.k)
    if way.tiling:
        launch = gemm.launch("joined" if way.joined else "product", way.tiling.tiles + m * way.joined)
        calls.append(launch.with_arguments(SmallArguments(stream, *at, gemm.n, *way.tiling)))
    return tuple(calls)
