"""How one weight's codes and scales are stored, and what they mean in our schemes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch

from ...errors import Error
from ...quant.grid import scale_grid
from ...quant.quantized import Quantized, scale_values
from ...quant.schemes import BLOCK_K, CHANNEL, INT8_ROTATED, MXFP8, Block, Scheme, ceil_div

SCALE_NAMES = ("weight_scale_inv", "weight_scale", "qscale_weight", INT8_ROTATED.scale_name)
"""What a weight's scales may be called, in any dialect. All of them multiply."""

ACTIVATION_SCALE_NAMES = ("input_scale", "activation_scale", "qscale_act")
"""Static scales of a layer's input. We scale inputs dynamically, so they go unused."""


CODE_DTYPES = (torch.float8_e4m3fn, torch.float8_e5m2, torch.int8)


def is_guarded(dtype: torch.dtype, shape: Sequence[int]) -> bool:
    """Whether these are codes with the last axis of length 1 that keeps other loaders from taking them for weights."""
    return dtype in CODE_DTYPES and len(shape) in (3, 4) and shape[-1] == 1


def unguarded(tensor: torch.Tensor) -> torch.Tensor:
    """Codes without that axis, as a view. Any other tensor is returned as it is."""
    return tensor.squeeze(-1) if is_guarded(tensor.dtype, tensor.shape) else tensor


class UnreadableError(Error):
    """The checkpoint is sound, and stores `what` in a way that we cannot read."""

    def __init__(self, what: str) -> None:
        super().__init__(what)
        self.what = what
        self.args = (f"fp8linear cannot read {what}; start from the model's 16-bit, FP8, MXFP8 or INT8 checkpoint",)


@dataclass(frozen=True)
class Encoding:
    """How one layer's weight is stored."""

    scheme: Scheme
    granularity: Literal["block", "channel", "tensor"]
    stored_block: Block | None  # what one stored scale covers, for "block"
    scale_name: str  # the name that this dialect's writers use, one of SCALE_NAMES
    weight_only: bool = False  # the checkpoint was made for unquantized activations
    four_dimensional: bool = False  # ModelOpt stores a grid as [rows, 1, columns, 1]

    @property
    def block(self) -> Block:
        """The block of the `Quantized` that `decode` returns."""
        if self.stored_block is None:
            return CHANNEL
        return self.stored_block[0], min(self.stored_block[1], BLOCK_K)

    def scale_shapes(self, n: int, k: int) -> tuple[tuple[int, ...], ...]:
        """The shapes that the stored scales of an N×K weight may have, the usual one first."""
        if self.stored_block is None:
            return ((n, 1), (n,)) if self.granularity == "channel" else ((), (1,), (1, 1))
        down, across = scale_grid((n, k), self.stored_block)
        return ((down, 1, across, 1), (down, across)) if self.four_dimensional else ((down, across),)

    def check(
        self, code_dtype: torch.dtype, shape: tuple[int, ...], scale_dtype: torch.dtype, scale_shape: tuple[int, ...]
    ) -> None:
        """Raise unless tensors of these types and shapes are a weight in this encoding."""
        cure = "the config and the weights disagree, so restore the config that the model was published with"
        if code_dtype != self.scheme.code_dtype:
            raise Error(f"the weight is stored as {code_dtype}, not {self.scheme.code_dtype}; {cure}")
        if len(shape) != 2 or 0 in shape:
            raise Error(f"the weight has shape {shape}, which is no N×K matrix; {cure}")
        floats = () if self.scheme == MXFP8 else (torch.float32, torch.bfloat16, torch.float16)
        if scale_dtype not in (*floats, torch.uint8, torch.float8_e8m0fnu):
            raise Error(f"the scales are stored as {scale_dtype}, which {self.scheme.name} cannot use; {cure}")
        allowed = self.scale_shapes(*shape)
        if scale_shape not in allowed:
            raise Error(f"the scales have shape {scale_shape}, and a {shape} weight needs {allowed[0]}; {cure}")

    def check_scale_name(self, name: str) -> None:
        """Rotated and plain codes look alike, so the name of their scales must agree with the config."""
        if name.endswith(INT8_ROTATED.scale_name.removeprefix("weight")) != self.scheme.rotated:
            raise Error(
                f"the config says {self.scheme.name}, but the scales are {name}; restore the model's own config"
            )

    def decode(self, codes: torch.Tensor, scales: torch.Tensor) -> Quantized:
        """A whole stored weight, exactly. A tensor's scale goes to each row, and a wide group's to each K block."""
        codes = unguarded(codes)
        self.check(codes.dtype, tuple(codes.shape), scales.dtype, tuple(scales.shape))
        if self.scheme == MXFP8:
            return Quantized(codes, scales.view(torch.uint8), self.block)
        values = scale_values(scales)
        grid = scale_grid(codes.shape, self.block)
        if self.stored_block is None:
            values = values.reshape(-1, 1).expand(grid)
        else:
            values = values.reshape(grid[0], -1)
            if (repeats := ceil_div(min(self.stored_block[1], codes.shape[1]), BLOCK_K)) > 1:
                values = values.repeat_interleave(repeats, dim=1)[:, : grid[1]]
        return Quantized(codes, values.contiguous(), self.block, rotated=self.scheme.rotated)

    def describe(self) -> str:
        cover = self.granularity if self.stored_block is None else "{}×{} block".format(*self.stored_block)
        return f"{self.scheme.name}, one scale a {cover}"


def blockwise(scheme: Scheme, block: Block, scale_name: str, weight_only: bool = False) -> Encoding:
    """The encoding with one scale for each `block`, if our layers can run it exactly."""
    if block == CHANNEL and block in scheme.blocks:
        return Encoding(scheme, "channel", None, scale_name, weight_only)
    wide_rows = scheme != MXFP8 and block[0] == 1 and block[1] % BLOCK_K == 0
    if block not in scheme.blocks and not wide_rows:
        raise UnreadableError(f"{scheme.name} in blocks of {block[0]}×{block[1]}")
    return Encoding(scheme, "block", block, scale_name, weight_only)
