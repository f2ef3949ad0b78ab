"""MXFP8 quantization along either axis, with scales in plain order or as Blackwell's tensor cores read them."""

from dataclasses import dataclass

import torch

from .. import migrations
from ..cuda.device import capability_of
from ..errors import Error
from ..kernels import mx_quantizer
from ..paths import select_quantizer
from ..quant import reference
from ..quant.grid import scale_grid
from ..quant.quantized import Quantized, pickled_fields, unpickled_fields
from ..quant.schemes import MXFP8, Block
from .functional import check_matrix

_ALONG_ROWS = MXFP8.block


@dataclass(frozen=True, eq=False)
class Swizzled:
    """MXFP8 codes whose scales are one run of bytes, in zero-filled tiles of 128 lines by 4 scales.

    A line is a row for blocks of 1×32 and a column for 32×1. With T tiles across, scale c of line r is byte
    `((r // 128) * T + c // 4) * 512 + r % 32 * 16 + r % 128 // 32 * 4 + c % 4`.
    """

    codes: torch.Tensor
    scales: torch.Tensor
    block: Block

    @property
    def T(self) -> "Swizzled":
        return Swizzled(self.codes.T, self.scales, (self.block[1], self.block[0]))

    def plain(self) -> Quantized:
        """The same matrix with its scales in a grid."""
        if self.block != _ALONG_ROWS:
            return self.T.plain().T
        grid = mx_quantizer.unswizzle(self.scales, *scale_grid(self.codes.shape, self.block))
        return Quantized(self.codes, grid, self.block)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return self.plain().dequantize(dtype)

    def __getstate__(self) -> migrations.State:
        return pickled_fields(self)

    def __setstate__(self, state: migrations.State) -> None:
        vars(self).update(unpickled_fields(state))


Result = Quantized | Swizzled | None


def quantize_mxfp8(
    x: torch.Tensor,
    *,
    rows: bool = True,
    columns: bool = False,
    rounding: reference.Rounding = "up",
    swizzled: bool = False,
) -> tuple[Result, Result]:
    """`x` in blocks of 1×32 if `rows`, and in blocks of 32×1 if `columns`.

    Both keep the shape of `x`. Column-wise codes are stored column by column, so their `.T` is ready for a GEMM.
    Scales rounded "up" never clip a value; "down" is the OCP rule, which clips by up to an eighth.
    """
    check_matrix(x)
    if rounding not in ("up", "down"):
        raise Error(f"rounding is {rounding!r}; pass 'up' or 'down'")
    if not (rows or columns):
        raise Error("rows and columns are both False; ask for at least one")
    if target := _kernel_target(x):
        by_rows, by_columns = mx_quantizer.quantize(x, target, bool(rows), bool(columns), rounding == "up", swizzled)
    else:
        by_rows = _by_reference(x, rounding, swizzled) if rows else None
        by_columns = _by_reference(x.T, rounding, swizzled) if columns else None
    kind = Swizzled if swizzled else Quantized
    return kind(*by_rows, _ALONG_ROWS) if by_rows else None, kind(*by_columns, _ALONG_ROWS).T if by_columns else None


def _kernel_target(x: torch.Tensor) -> str | None:
    """The kernel runs wherever FP8 tensor cores do, since those chips also convert to FP8."""
    if not x.is_cuda or not x.numel() or type(x) is not torch.Tensor or torch.compiler.is_compiling():
        return None
    return select_quantizer(MXFP8, x.device).target if (capability_of(x.device) or (0, 0)) >= (8, 9) else None


def _by_reference(x: torch.Tensor, rounding: reference.Rounding, swizzled: bool) -> mx_quantizer.Lines:
    result = reference.quantize(x, MXFP8, _ALONG_ROWS, rounding=rounding)
    return result.codes, mx_quantizer.swizzle(result.scales) if swizzled else result.scales
