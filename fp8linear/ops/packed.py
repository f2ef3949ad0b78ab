"""Packing a weight for a path, and binding it to that path's kernels."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from ..cuda.device import capability_of
from ..errors import Error, SlowPathWarning
from ..kernels.layout import Layout, parse_layout
from ..kernels.problem import Fused, Gemm, Signature
from ..paths import PATHS, Path, Selection, select_path
from ..quant import reencoding
from ..quant.quantized import Quantized, true_run
from ..quant.schemes import BLOCK_K, CHANNEL, INT8_ROTATED, SCHEMES, Block, Scheme, check_float


class Packed(NamedTuple):
    """A weight arranged for one path. Only that path can read the tensors."""

    codes: Tensor  # uint8
    scales: Tensor
    layout: Layout


def pack(
    weight: Quantized, *, path: str = "auto", batch_invariant: bool = False, exact: bool = False, rotate: bool = False
) -> Packed:
    """Choose the path for the weight's device, and arrange the weight for it.

    Unless `exact`, a path may re-encode the weight for its tensor cores: the layout tells what it then is. With
    `rotate`, such a path makes `int8-rotated` with a scale a row, which is faster and closer than `int8-block`.
    """
    check_multiplied(weight.scheme, weight.block)
    if weight.is_stack or 0 in weight.shape:
        raise Error(f"the weight has shape {tuple(weight.shape)}; pass a matrix whose N and K are at least 1")
    chosen, (weight,) = choose_path([weight], path, rotate and not exact)
    if exact:
        check_exact(chosen, weight.scheme)
    else:
        weight = chosen.adapt(weight)
    (n, k), run = weight.codes.shape, true_run(weight)
    layout = Layout(chosen.name, weight.scheme, n, k, weight.block, weight.offset, batch_invariant, weight.margins, run)
    return Packed(*chosen.pack(replace(weight, margins=(0, 0), run=run)), layout)


def check_multiplied(scheme: Scheme, block: Block) -> None:
    if block not in scheme.blocks:
        raise Error(f"{scheme.name} multiplies blocks of {scheme.blocks}, not {block}; quantize with one of them")


def check_exact(path: Path, scheme: Scheme) -> None:
    if path.folds(scheme):
        raise Error(f"the path {path.name!r} cannot multiply {scheme.name} exactly; use the path 'weight-only'")


def choose_path(weights: Sequence[Quantized], path: str, rotate: bool) -> tuple[Path, Sequence[Quantized]]:
    """The path for a layer's matrix or its stacks of experts, and the weights, rotated if `rotate` applies.

    It applies if the path would re-encode them, and is also chosen for rotated INT8, which has its own self-check.
    """
    first = weights[0]
    if rotate:
        chosen = _select(first, first.scheme, first.block if first.is_stack else None, path)
        if chosen.held_scheme(first.scheme) != first.scheme and _select(first, INT8_ROTATED, CHANNEL, path) is chosen:
            return chosen, [reencoding.as_rotated(weight) for weight in weights]
    block = (first.run, BLOCK_K) if not first.is_stack and true_run(first) > 1 else first.block
    return _select(first, first.scheme, block, path), weights


def _select(like: Quantized, scheme: Scheme, block: Block | None, path: str) -> Path:
    """For a weight on the same device and with as many axes."""
    return PATHS[select(scheme, block, like.device, path, like.is_stack).name]


def select(scheme: Scheme, block: Block | None, device: torch.device, path: str, is_stack: bool = False) -> Selection:
    """It warns if a GPU is left without kernels."""
    path, experts = "reference" if device.type == "meta" else path, is_stack and (block or True)
    selection = select_path(scheme, device=device, path=path, experts=experts, block=None if experts else block)
    if device.type == "cuda" and not (selection.has_kernels or selection.forced or selection.checks):
        message = f"{scheme.name} runs in plain PyTorch on this GPU, which is slow ({selection.reason})"
        warnings.warn(message, SlowPathWarning, stacklevel=1)
    return selection


def check_device(path: str, device: torch.device) -> None:
    if PATHS[path].has_kernels and capability_of(device) is None:
        raise Error(f"weights packed for {path!r} were moved to {device}; move the layer itself, with .to()")


def unpack(codes: Tensor, scales: Tensor, layout: Layout) -> Quantized:
    """The weight as a checkpoint holds it. FP32 scales may come as their bits, in int32, as modules hold them."""
    scales = scales.view(torch.float32) if scales.dtype == torch.int32 else scales
    weight = PATHS[layout.path].unpack(layout, codes, scales)
    return replace(weight, rotated=layout.scheme.rotated, margins=layout.margins, run=layout.run)


def prepare(
    layout: Layout,
    device: torch.device,
    dtype: torch.dtype,
    bias_dtype: torch.dtype | None = None,
    *,
    quantized_input: bool = False,
    per_token: bool = False,
) -> None:
    """Compile now all that `linear` (or `linear_quantized`) needs to return `dtype` for any number of tokens.

    `per_token` says that a quantized input will have one scale a token.
    """
    per_token = per_token and layout.takes_token_scales and layout.k > BLOCK_K
    source = SCHEMES[layout.scheme.activations].code_dtype if quantized_input else dtype
    # `bind` tells its calls apart by how their arguments are written, so these repeat the operators' own.
    others = (1, None, per_token) if quantized_input else ()
    bind(layout.key, device, source, dtype, bias_dtype, False, *others).prepare()


@cache
def bind(
    key: str,
    device: torch.device,
    source: torch.dtype,
    output: torch.dtype,
    bias: torch.dtype | None,
    accumulate: bool,
    scale_rows: int = 1,
    fused: Fused = None,
    per_token: bool = False,
    codes_out: bool = False,
    keeps_norm: bool = False,
) -> Gemm:
    """The GEMM for a packed weight's key and the fields of a `Signature`."""
    layout = parse_layout(key)
    check_float(output, "the input" if source == output else "the output")
    if bias is not None:
        check_float(bias, "the bias")
    check_device(layout.path, device)
    signature = Signature(source, output, bias, accumulate, scale_rows, fused, per_token, codes_out, keeps_norm)
    return PATHS[layout.path].bind(layout, signature, device)
