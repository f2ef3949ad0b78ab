from collections.abc import Iterable

from ..ops.functional import quantize_stack
from ..quant.quantized import Quantized, stack

__all__ = ["quantize_stack"]
regrid, matrices_of = Quantized.regridded, Quantized.matrices


def stack_of(matrices: Quantized | Iterable[Quantized], parts: int) -> Quantized:
    return matrices if isinstance(matrices, Quantized) else stack(list(matrices), parts)
