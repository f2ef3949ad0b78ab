"""The product of two matrices that no layer holds."""

import os
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache, partial

import torch
from torch.nn.functional import pad

from ..errors import Error
from ..kernels.gemm import MOST_PLANS
from ..kernels.layout import Layout
from ..kernels.packer import Packer
from ..paths import PATHS
from ..quant.grid import Grid
from ..quant.quantized import Quantized
from ..quant.schemes import BLOCK_K, CHANNEL, MXFP8, Scheme
from . import packed
from .dequantize import target_of
from .functional import check_matrix
from .library import is_observed
from .linear import check_input_scheme, run_linear_into, takes_mx_input


def matmul(
    a: Quantized | torch.Tensor,
    b: Quantized,
    *,
    bias: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
    accumulate: bool = False,
    out_dtype: torch.dtype = torch.bfloat16,
    path: str = "auto",
    batch_invariant: bool = False,
) -> torch.Tensor:
    """`a @ b.T + bias` for `a` M×K and `b` N×K. A plain tensor `a` is treated as a layer's input would be.

    Either operand may be a transposed view (`Quantized.T`), as long as its scale blocks then run along K. The result
    goes to `out`, in its type, if given; `accumulate` adds to an FP32 `out`. `b` is packed on every call, so use a
    layer for a matrix that multiplies more than once. No path re-encodes an operand.
    """
    if not isinstance(b, Quantized):
        raise Error(f"b is a {type(b).__name__}; pass fp8linear.quantize(b, scheme)")
    if b.is_stack:
        raise Error(f"b has shape {tuple(b.shape)}; pass one expert's matrix, from .expert(index)")
    is_mx_pair = isinstance(a, Quantized) and a.scheme == b.scheme == MXFP8
    if isinstance(a, Quantized):
        _check_pair(a, b)
        x, x_scales = a.codes, (a if a.block[0] == BLOCK_K else a.per_row()).scales
    else:
        check_matrix(a)
        if a.shape[1] != b.shape[1]:
            raise Error(f"a is {tuple(a.shape)} and b is {tuple(b.shape)}; a @ b.T needs the same K")
        x, x_scales = pad(a.detach(), b.margins) if any(b.margins) else a.detach(), None
    if out is None:
        if accumulate:
            raise Error("accumulate=True has nothing to add to; pass an FP32 `out`")
        out = x.new_empty((x.shape[0], b.codes.shape[0]), dtype=out_dtype)
    if not b.codes.numel():
        product = out.new_zeros(len(a), len(b), dtype=torch.float32) + (0 if bias is None else bias.detach())
        return out.add_(product) if accumulate else out.copy_(product)
    facts = b.scheme, b.grid, b.device, is_mx_pair, path, batch_invariant
    if is_observed(b.codes) or is_observed(x):
        layout = _layout_for(*facts)
        codes, scales = _pack_in_steps(layout, b)
        torch.ops.fp8linear.linear_quantized_into(x, x_scales, codes, scales, bias, layout.key, out, accumulate)
    else:
        pack, key = bind(*facts, forced=os.environ.get("FP8LINEAR_PATH"))
        codes, scales = pack(b)
        run_linear_into(x, x_scales, codes, scales, bias, key, out, accumulate)
    return out


def _layout_for(
    scheme: Scheme, grid: Grid, device: torch.device, is_mx_pair: bool, path: str, batch_invariant: bool
) -> Layout:
    packed.check_multiplied(scheme, grid.block)
    selection = packed.select(scheme, grid.block, device, path)
    path_changes_b = PATHS[selection.name].folds(scheme) or PATHS[selection.name].held_scheme(scheme) != scheme
    if (path_changes_b or (is_mx_pair and not takes_mx_input(selection.name))) and not selection.forced:
        selection = packed.select(scheme, grid.block, device, "weight-only")
    packed.check_exact(PATHS[selection.name], scheme)
    return Layout(selection.name, scheme, grid.n, grid.k, grid.block, grid.offset, batch_invariant, grid.margins)


def _pack_in_steps(layout: Layout, b: Quantized) -> tuple[torch.Tensor, torch.Tensor]:
    return PATHS[layout.path].pack(replace(b, margins=(0, 0), run=1))


@lru_cache(MOST_PLANS)
def bind(
    scheme: Scheme,
    grid: Grid,
    device: torch.device,
    is_mx_pair: bool,
    path: str,
    batch_invariant: bool,
    forced: str | None,
) -> tuple[Callable[[Quantized], tuple[torch.Tensor, torch.Tensor]], str]:
    """What packs such a matrix, and its layout's key. Selection reads `forced` from the environment for itself."""
    layout, target = _layout_for(scheme, grid, device, is_mx_pair, path, batch_invariant), target_of(device)
    if target and (places := PATHS[layout.path].scale_places(layout)):
        return Packer(target, layout, places), layout.key
    return partial(_pack_in_steps, layout), layout.key


def _check_pair(a: Quantized, b: Quantized) -> None:
    if a.shape[1] != b.shape[1] or (a.offset != b.offset and a.block != CHANNEL):
        raise Error(
            f"a is {tuple(a.shape)} at offset {a.offset} and b is {tuple(b.shape)} at offset {b.offset}; "
            "a @ b.T needs the same K and offset"
        )
    if a.block[1] != BLOCK_K and a.block not in (MXFP8.block, CHANNEL):
        raise Error(
            f"a has blocks of {a.block}; quantize it along its rows, or along its columns before transposing it"
        )
    check_input_scheme(a.scheme, b.scheme)
    if any(a.margins) or any(b.margins):  # the margins of two shards would multiply each other
        raise Error("a rotated operand is cut inside a block; pass a unquantized, or cut at multiples of 128")
