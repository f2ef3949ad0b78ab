"""The Hadamard rotation of `int8-rotated`, which spreads an outlier over its K block so that one scale fits all.

It is part of the stored format, and csrc/quantize/token_fragment.cuh repeats it bit for bit: change neither.
"""

import torch

from .schemes import BLOCK_K


def rotate(matrix: torch.Tensor) -> torch.Tensor:
    """Multiply each 128 columns by Sylvester's Hadamard matrix over √128, in the matrix's own type.

    Columns left over are cut into powers of two, the longest first, each with the matrix of its own size. The whole
    is symmetric and orthogonal: it is its own inverse, and rotating both operands leaves `a @ b.T` as it was.
    """
    runs, start, size = [matrix[:, :0]], 0, BLOCK_K
    while size:
        if width := (matrix.shape[1] - start) // size * size:
            runs.append(_transform(matrix[:, start : start + width], size))
        start, size = start + width, size // 2
    return runs[1] if len(runs) == 2 else torch.cat(runs, dim=1)


def _transform(columns: torch.Tensor, size: int) -> torch.Tensor:
    values, distance = columns * size**-0.5, 1
    while distance < size:
        first, second = values.unflatten(1, (-1, 2, distance)).unbind(2)
        values = torch.stack((first + second, first - second), dim=2).flatten(1)
        distance *= 2
    return values
