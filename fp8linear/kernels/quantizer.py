"""Launches csrc/quantize/tokens.cu and csrc/quantize/rows.cu, and readies tokens for any kernel that reads them."""

import torch

from ..cuda import driver
from ..cuda.compiler import Source
from ..quant.activation import Activation
from ..quant.quantized import Quantized
from ..quant.schemes import BLOCK_K, CHANNEL, ceil_div, round_up
from .arguments import Quantization, RowArguments, Span, TokenArguments, Tokens
from .problem import Fused, Layout, Norm

C_TYPES = {
    torch.bfloat16: "bf16",
    torch.float16: "f16",
    torch.float32: "f32",
    torch.float8_e4m3fn: "e4m3",
    torch.int8: "s8",
    None: "none",
}

_WARPS, _TOKENS_PER_WARP, _FRAGMENT_LANES = 8, 4, 8
_BLOCKS = 128  # about one for each SM; narrow tokens share a block only if that leaves this many

WIDEST_NORM = 1024 // _FRAGMENT_LANES * BLOCK_K
"""The kernel that norms holds a whole token in the registers of one thread block."""

_WIDEST_SINGLE_FRAGMENTS = 4096  # wider tokens take two fragments a thread, so that an SM still holds several blocks

TokenScales = tuple[int, int, int]
"""An address, the stride between tokens and the stride between K blocks."""


def is_aligned(k: int, offset: int) -> bool:
    """Whether rows of this width can be read in vectors."""
    return k % 8 == 0 and offset % 8 == 0


def can_fuse_steps(layout: Layout) -> bool:
    """Whether the quantizer can do a norm or SwiGLU for this weight. It takes whole, aligned rows for that."""
    return not layout.offset and layout.inputs == layout.k and is_aligned(layout.k, layout.offset)


def readable(x: torch.Tensor, k: int, aligned: bool) -> tuple[torch.Tensor, int]:
    """`x`, or a copy if a kernel cannot read it as a matrix where it lies; and the stride of its rows."""
    stride = k
    if not x.is_contiguous():
        x = x.reshape(-1, k)
        stride = x.stride(0) if x.stride(1) == 1 else -1
    if stride < 0 or (aligned and (x.data_ptr() % 16 or stride % 8)):
        return x.clone(memory_format=torch.contiguous_format), k
    return x, stride


def activation_defines(activation: Activation, gated: bool) -> dict[str, int | str]:
    """The macros of csrc/common/activation.cuh."""
    return {"ACTIVATION": activation.function, "GATED": gated, "CLAMPED": activation.clamped}


def fragment_launch(kernel: driver.Kernel, m: int, k_blocks: int, dependent: bool) -> driver.Launch:
    """For a kernel whose warps each take one K block of four tokens."""
    jobs = ceil_div(m, _TOKENS_PER_WARP) * k_blocks
    return driver.Launch(kernel, (ceil_div(jobs, _WARPS), 1), 32 * _WARPS, dependent=dependent)


class Quantizer:
    """Quantizes tokens of one type and width on one device."""

    def __init__(
        self,
        target: str,
        source: torch.dtype,
        code: torch.dtype,
        k: int,
        offset: int,
        index: int,
        rotated: bool = False,
        dependent: bool = True,
        mx: bool = False,
        fused: Fused = None,
        per_token: bool = False,
    ) -> None:
        """With `mx`, each scale that a launch writes is a word of four exponents. `per_token` writes one a token."""
        self._per_token, self._by_rows = per_token, per_token or fused == "norm"
        self._fragments = 2 if fused != "norm" and k > _WIDEST_SINGLE_FRAGMENTS else 1
        self._rotated, self._dependent, self._fused = rotated, dependent, fused
        self._code, self._k, self._offset, self._index = code, k, offset, index
        self._k_blocks = ceil_div(offset + k, BLOCK_K)
        defines: dict[str, int | str] = {
            "INPUT": C_TYPES[source],
            "CODE": C_TYPES[code],
            "ALIGNED": is_aligned(k, offset),
            "ROTATED": rotated,
            "MX": mx,
            "INTERLEAVED": False,
            "WARPS": _WARPS,
            **(activation_defines(Activation("silu"), True) if fused == "gate" else {}),
        }
        if self._by_rows:
            defines |= {"NORMED": fused == "norm", "PER_TOKEN": per_token, "FRAGMENTS": self._fragments}
        self.source = Source.of("quantize_rows" if self._by_rows else "quantize_tokens", target, defines)

    def launch_for(self, m: int) -> driver.Launch:
        (kernel,) = driver.load([self.source], self._index)
        if self._by_rows:
            warps, tokens = self._rows_shape(m)
            return driver.Launch(kernel, (ceil_div(m, tokens), 1), 32 * warps * tokens, dependent=self._dependent)
        return fragment_launch(kernel, m, self._k_blocks, self._dependent)

    def _rows_shape(self, m: int) -> tuple[int, int]:
        """The warps that hold a token, and the tokens in a block."""
        warps = ceil_div(_FRAGMENT_LANES * ceil_div(self._k_blocks, self._fragments), 32)
        return warps, max(1, min(_WARPS // warps, m // _BLOCKS))

    def scratch_bytes(self, m: int) -> int:
        """For the codes, [m][K blocks × 128], and then the scales, [K blocks][m rounded up to 16 bytes]."""
        return round_up(m, 4) * self._k_blocks * (BLOCK_K + 4)

    def arguments(self, x: int, stride: int, m: int, scratch: int) -> Quantization:
        """For `m` tokens at the address `x`, whose codes and scales go to the address `scratch`."""
        return Quantization(
            tokens=Tokens(values=x, stride=stride, rows=m, columns=self._k, offset=self._offset),
            codes=scratch,
            scales=scratch + m * self._k_blocks * BLOCK_K,
            k_blocks=self._k_blocks,
            scale_stride=round_up(m, 4),
        )

    def results(self, work: Quantization, m: int) -> tuple[Tokens, TokenScales]:
        """What a launch with these arguments writes, as a GEMM is told about it."""
        width = self._k_blocks * BLOCK_K
        tokens = Tokens(values=work.codes, stride=width, rows=m, columns=width)
        return tokens, (work.scales, 1, 0 if self._per_token else work.scale_stride)

    def run(
        self,
        launch: driver.Launch,
        x: torch.Tensor,
        stride: int,
        scratch: torch.Tensor,
        m: int,
        norm: Norm | None = None,
        prefetch: tuple[Span, Span] | None = None,
    ) -> tuple[Tokens, TokenScales]:
        """Quantize `m` tokens into `scratch_bytes(m)` of `scratch`. `prefetch` is of weights and of their scales."""
        work = self.arguments(x.data_ptr(), stride, m, scratch.data_ptr())
        if prefetch:
            work.weights, work.weight_scales = prefetch
        self._launch(launch, work, x, norm)
        return self.results(work, m)

    def _launch(self, launch: driver.Launch, work: Quantization, x: torch.Tensor, norm: Norm | None) -> None:
        up = x.data_ptr() + self._k * x.element_size()  # read only with a gate
        if not self._by_rows:
            return launch(TokenArguments(work, up))
        if norm:
            normed = None if norm.normed is None else norm.normed.data_ptr()
            tensors = norm.residual.data_ptr(), norm.gains.data_ptr(), norm.sum.data_ptr(), normed
            arguments = RowArguments(work, *tensors, norm.epsilon, norm.gain_offset)
        else:
            arguments = RowArguments(work, up)
        arguments.token_warps, arguments.block_tokens = self._rows_shape(work.tokens.rows)
        return launch(arguments)

    def __call__(self, x: torch.Tensor) -> Quantized:
        m, k, offset = len(x), self._k, self._offset
        x, stride = readable(x, k, is_aligned(k, offset))
        codes = x.new_empty((m, self._k_blocks * BLOCK_K), dtype=self._code)
        scales = x.new_empty((1 if self._per_token else self._k_blocks, m), dtype=torch.float32)
        work = self.arguments(x.data_ptr(), stride, m, codes.data_ptr())
        work.scales, work.scale_stride = scales.data_ptr(), m
        self._launch(self.launch_for(m), work, x, None)
        block = CHANNEL if self._per_token else (1, BLOCK_K)
        return Quantized(codes[:, offset : offset + k], scales.T, block, offset, self._rotated)
