"""Launches csrc/quantize/tokens.cu and csrc/quantize/rows.cu, and readies tokens for any kernel that reads them."""

from typing import NamedTuple

import torch

from ..cuda import driver
from ..cuda.compiler import Source
from ..cuda.targets import Target
from ..quant.activation import Activation
from ..quant.quantized import Quantized
from ..quant.schemes import BLOCK_K, CHANNEL, ceil_div, round_up
from .arguments import Quantization, RowArguments, TokenArguments, Tokens
from .layout import Layout
from .problem import Fused, Norm

C_TYPES = {
    torch.bfloat16: "bf16",
    torch.float16: "f16",
    torch.float32: "f32",
    torch.float8_e4m3fn: "e4m3",
    torch.int8: "s8",
    None: "none",
}

_MOST_WARPS, _TOKENS_PER_WARP, _FRAGMENT_LANES = 16, 4, 8
_BLOCKS = 396  # three for each SM, which fit beside a GEMM's; see `spread_over_sms` in csrc/ptx/grid.cuh

WIDEST_NORM = 1024 // _FRAGMENT_LANES * BLOCK_K
"""The kernel that norms holds a whole token in the registers of one thread block."""

_WIDEST_SINGLE_FRAGMENTS = 4096  # wider tokens take two fragments a thread, so that an SM still holds several blocks

TokenScales = tuple[int, int, int]
"""An address, the stride between tokens and the stride between K blocks."""


class NormAt(NamedTuple):
    """A `Norm` by its tensors' addresses."""

    residual: int
    gains: int
    sum: int
    normed: int
    epsilon: float
    gain_offset: float


def norm_at(norm: Norm | None) -> NormAt | None:
    if norm is None:
        return None
    addresses = norm.residual.data_ptr(), norm.gains.data_ptr(), norm.sum.data_ptr()
    return NormAt(*addresses, 0 if norm.normed is None else norm.normed.data_ptr(), norm.epsilon, norm.gain_offset)


def is_aligned(k: int, offset: int) -> bool:
    """Whether rows of this width can be read in vectors."""
    return k % 8 == 0 and offset % 8 == 0


def can_fuse_steps(layout: Layout) -> bool:
    """Whether the quantizer can do a norm or SwiGLU for this weight. It takes whole, aligned rows for that."""
    return not layout.offset and layout.inputs == layout.k and is_aligned(layout.k, layout.offset)


def readable(x: torch.Tensor, k: int, aligned: bool) -> tuple[torch.Tensor, int]:
    """`x`, or a copy if a kernel cannot read it where it lies, as rows that do not overlap; and their stride."""
    stride = k
    if not x.is_contiguous():
        x = x.reshape(-1, k)
        stride = x.stride(0) if x.stride(1) == 1 else -1
    if stride < k or (aligned and (x.data_ptr() % 16 or stride % 8)):
        return x.clone(memory_format=torch.contiguous_format), k
    return x, stride


def contiguous_and_aligned(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_contiguous() and tensor.data_ptr() % 16 == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def activation_defines(activation: Activation, gated: bool) -> dict[str, int | str]:
    """The macros of csrc/common/activation.cuh."""
    return {"ACTIVATION": activation.function, "GATED": gated, "CLAMPED": activation.clamped}


def fragment_launch(kernel: driver.Kernel, m: int, k_blocks: int, dependent: bool) -> driver.Launch:
    """For a kernel whose warps each take one K block of four tokens."""
    jobs = ceil_div(m, _TOKENS_PER_WARP) * k_blocks
    warps = min(_MOST_WARPS, ceil_div(jobs, _BLOCKS))
    return driver.Launch(kernel, (ceil_div(jobs, warps), 1), 32 * warps, dependent=dependent)


class Quantizer:
    """Quantizes tokens of one type and width on one device."""

    def __init__(
        self,
        target: Target,
        source: torch.dtype,
        code: torch.dtype,
        k: int,
        offset: int,
        rotated: bool = False,
        mx: bool = False,
        fused: Fused = None,
        per_token: bool = False,
    ) -> None:
        """With `mx`, each scale that a launch writes is a word of four exponents. `per_token` writes one a token."""
        self._per_token, self._by_rows = per_token, per_token or fused == "norm"
        self._fragments = 2 if fused != "norm" and k > _WIDEST_SINGLE_FRAGMENTS else 1
        self._rotated, self._target, self._item = rotated, target, source.itemsize
        self._code, self._k, self._offset = code, k, offset
        self._k_blocks = ceil_div(offset + k, BLOCK_K)
        defines: dict[str, int | str] = {
            "INPUT": C_TYPES[source],
            "CODE": C_TYPES[code],
            "ALIGNED": is_aligned(k, offset),
            "ROTATED": rotated,
            "MX": mx,
            "INTERLEAVED": False,
            "WARPS": _MOST_WARPS,
            **(activation_defines(Activation("silu"), True) if fused == "gate" else {}),
        }
        if self._by_rows:
            defines |= {"NORMED": fused == "norm", "PER_TOKEN": per_token, "FRAGMENTS": self._fragments}
        self.source = Source.of("quantize_rows" if self._by_rows else "quantize_tokens", target.name, defines)

    def scratch_bytes(self, m: int) -> int:
        """For the codes, [m][K blocks × 128], and then the scales, [K blocks][m rounded up to 16 bytes]."""
        return round_up(m, 4) * self._k_blocks * (BLOCK_K + 4)

    def work(self, tokens: Tokens, scratch: int) -> Quantization:
        """For tokens whose codes and scales go to the address `scratch`."""
        scales = scratch + tokens.rows * self._k_blocks * BLOCK_K
        return Quantization(tokens, scratch, scales, k_blocks=self._k_blocks, scale_stride=round_up(tokens.rows, 4))

    def results(self, work: Quantization) -> tuple[Tokens, TokenScales]:
        """What a launch for this work writes, as a GEMM is told about it."""
        width = self._k_blocks * BLOCK_K
        tokens = Tokens(values=work.codes, stride=width, rows=work.tokens.rows, columns=width)
        return tokens, (work.scales, 1, 0 if self._per_token else work.scale_stride)

    def call(self, work: Quantization, norm: NormAt | None = None) -> driver.Call:
        (kernel,) = driver.load([self.source], self._target.index)
        m, dependent = work.tokens.rows, self._target.dependent
        up = work.tokens.values + self._k * self._item  # read only with a gate
        if not self._by_rows:
            return fragment_launch(kernel, m, self._k_blocks, dependent).with_arguments(TokenArguments(work, up))
        warps = ceil_div(_FRAGMENT_LANES * ceil_div(self._k_blocks, self._fragments), 32)  # that hold a token
        tokens = max(1, min(_MOST_WARPS // warps, ceil_div(m, _BLOCKS)))  # in a block
        launch = driver.Launch(kernel, (ceil_div(m, tokens), 1), 32 * warps * tokens, dependent=dependent)
        return launch.with_arguments(RowArguments(work, *(norm or (up,)), token_warps=warps, block_tokens=tokens))

    def __call__(self, x: torch.Tensor) -> Quantized:
        m, k, offset = len(x), self._k, self._offset
        x, stride = readable(x, k, is_aligned(k, offset))
        codes = x.new_empty((m, self._k_blocks * BLOCK_K), dtype=self._code)
        scales = x.new_empty((1 if self._per_token else self._k_blocks, m), dtype=torch.float32)
        work = self.work(Tokens(x.data_ptr(), stride, m, k, offset), codes.data_ptr())
        work.scales, work.scale_stride = scales.data_ptr(), m
        driver.queue([self.call(work)], self._target.index)
        block = CHANNEL if self._per_token else (1, BLOCK_K)
        return Quantized(codes[:, offset : offset + k], scales.T, block, offset, self._rotated)
