"""Layers in a row, each after a SwiGLU, a residual norm or no step at all.

A step runs in the epilogue of the layer before it, where that is possible and faster. Otherwise the kernel that
quantizes its own layer's input does it.
"""

from collections.abc import Sequence
from functools import cache
from itertools import pairwise
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor

from ..errors import Error
from ..kernels.layout import Layout, parse_layout
from ..kernels.problem import Fused, Gemm, Input, Norm, Weighted
from ..kernels.quantizer import WIDEST_NORM, contiguous_and_aligned
from ..paths import PATHS
from ..quant.quantized import Quantized
from . import packed
from .linear import check_operands, run_linear


class Layer(NamedTuple):
    """A packed weight, and the step before it. The last three fields are a norm's."""

    codes: Tensor
    scales: Tensor
    bias: Tensor | None
    key: str
    step: Fused = None
    gains: Tensor | None = None
    epsilon: float = 0.0
    gain_offset: float = 0.0


class Kind(NamedTuple):
    """What a layer's kernels depend on."""

    key: str
    step: Fused = None
    bias: torch.dtype | None = None


class Way(NamedTuple):
    """How a layer runs on one form of input."""

    gemm: Gemm
    activates: bool = False  # `gemm.swiglu` may do the next step
    feeding: Gemm | None = None  # whose `feed` may do it


Ways = dict[type | None, Way]
"""By the type in which the layer before hands over this layer's step, or None if it leaves the step undone."""


def can_fuse(step: Fused, key: str, dtype: torch.dtype) -> bool:
    """Whether a weight with this layout, and inputs of this type, can take `step`."""
    layout = parse_layout(key)
    fits = step != "norm" or layout.k <= WIDEST_NORM
    return dtype in (torch.bfloat16, torch.float16) and fits and PATHS[layout.path].fuses(layout)


def can_follow(before: str, step: Fused, key: str, dtype: torch.dtype) -> bool:
    """Whether, with `step` between them, a layer of the layout `key` can follow one of the layout `before`."""
    return parse_layout(before).n == _width(step, parse_layout(key)) and can_fuse(step, key, dtype)


def run(
    x: Tensor, residual: Tensor | None, layers: Sequence[Layer], normed: Tensor | None = None
) -> tuple[Tensor, Tensor | None]:
    """The last layer's result, and the last norm's sum if there is one.

    If the first step is a norm, that is also written to `normed`, a new contiguous tensor like `x`.
    """
    kinds = tuple(Kind(layer.key, layer.step, None if layer.bias is None else layer.bias.dtype) for layer in layers)
    check_operands(
        x, layers[0].codes, layers[0].bias, layout := parse_layout(kinds[0].key), _width(kinds[0].step, layout)
    )
    all_ways, norms = bind(kinds, x.device, x.dtype, normed is not None), _norms(x, residual, layers, normed)
    total = next((norm.sum for norm in reversed(norms) if norm), None)
    if not x.numel():
        return x.new_empty((*x.shape[:-1], parse_layout(kinds[-1].key).n)), total

    tokens: Input = contiguous_and_aligned(x).view(-1, x.shape[-1])
    m = tokens.shape[0]
    form: type | None = None
    for index, (layer, ways, norm) in enumerate(zip(layers, all_ways, norms, strict=True)):
        (gemm, activates, feeding), weight = ways[form], layer[:3]
        handed: Input | None = None
        if activates:
            handed = gemm.swiglu(tokens, norm, *weight)
        elif feeding and feeding.pays(m) and (following := norms[index + 1]):
            handed = feeding.feed(tokens, following, *weight)
        if handed is not None:
            tokens, form = handed, Tensor if isinstance(handed, Tensor) else type(handed)
        elif isinstance(tokens, Tensor) and (form or not layer.step):
            tokens, form = run_linear(tokens, *layer[:4]), None
        else:
            out = x.new_empty((m, gemm.layout.n))
            if isinstance(tokens, Quantized):
                gemm.linear_quantized(tokens, *weight, out)
            else:
                gemm.linear_fused(tokens, norm, *weight, out)
            tokens, form = out, None
    assert isinstance(tokens, Tensor)
    return tokens.view(*x.shape[:-1], -1), total


@cache
def bind(kinds: tuple[Kind, ...], device: torch.device, dtype: torch.dtype, keeps_norm: bool = False) -> list[Ways]:
    """Compiles every way that some number of tokens takes. In an engine the first call is the warm-up."""
    for key, step, _ in kinds:
        if step and not can_fuse(step, key, dtype):
            raise Error(
                f"no kernel fuses a {step} of {dtype} into the layout {key}; compute it first, then call `linear`"
            )
    for before, (key, step, _) in pairwise(kinds):
        if not step or not can_follow(before.key, step, key, dtype):
            raise Error(f"no kernel joins the layouts {before.key} and {key} by a {step}; call `linear` for each")

    def gemm_of(index: int, source: torch.dtype = dtype, step: Fused = None) -> Gemm:
        (key, _, bias), keeps = kinds[index], keeps_norm and index == 0
        codes_out = index + 1 < len(kinds) and _takes_swiglu_codes(kinds[index], kinds[index + 1])
        return packed.bind(key, device, source, dtype, bias, False, fused=step, codes_out=codes_out, keeps_norm=keeps)

    own = [gemm_of(index, step=kind.step) for index, kind in enumerate(kinds)]
    all_ways: list[Ways] = []
    gemms: dict[type | None, Gemm] = {None: own[0]}
    for index, (kind, following) in enumerate(pairwise(kinds), start=1):
        layout, later = parse_layout(kind.key), parse_layout(following.key)
        joins = kind.step != following.step and layout.inputs == layout.k and not later.batch_invariant
        fed = own[index].fed if joins and _quantize_alike(layout, later) else None
        ways: Ways = {
            form: Way(gemm, joins and following.step == "gate" and bool(gemm.with_swiglu), fed and gemm.feeding(fed))
            for form, gemm in gemms.items()
        }
        all_ways.append(ways)
        gemms = {None: own[index]}
        if any(way.activates for way in ways.values()):
            gemms[Tensor] = gemm_of(index)
            if _takes_swiglu_codes(kind, following):
                gemms[Quantized] = gemm_of(index, layout.scheme.code_dtype)
        if fed and any(way.feeding for way in ways.values()):
            gemms[Weighted] = fed
    all_ways.append({form: Way(gemm) for form, gemm in gemms.items()})

    for gemm, activates, feeding in (way for ways in all_ways for way in ways.values()):
        for each in filter(None, (gemm, gemm.with_swiglu if activates else None, feeding)):
            each.prepare()
    return all_ways


def _width(step: Fused, layout: Layout) -> int:
    """Of what a step takes."""
    return 2 * layout.k if step == "gate" else layout.inputs


def _takes_swiglu_codes(up: Kind, down: Kind) -> bool:
    """SwiGLU's epilogue writes codes of its own GEMM's type, and rotates none."""
    later = parse_layout(down.key)
    tokens = PATHS[later.path].token_scheme(later.scheme) if down.step == "gate" else None
    return tokens is not None and tokens.name == parse_layout(up.key).scheme.activations and not tokens.rotated


def _quantize_alike(first: Layout, second: Layout) -> bool:
    path = PATHS[first.path]
    return first.path == second.path and path.token_scheme(first.scheme) == path.token_scheme(second.scheme)


def _norms(x: Tensor, residual: Tensor | None, layers: Sequence[Layer], normed: Tensor | None) -> list[Norm | None]:
    """Each layer's, if it has one. Each adds to the sum of the one before."""
    norms: list[Norm | None] = []
    for layer in layers:
        layout = parse_layout(layer.key)
        if norms:  # the first layer's input has been checked
            check_operands(x, layer.codes, layer.bias, layout, x.shape[-1])
        if layer.step != "norm":
            norms.append(None)
            continue
        shape = (*x.shape[:-1], layout.k)
        if norms and residual is not None and (residual.shape[-1:], residual.numel()) == (shape[-1:], prod(shape)):
            shape = residual.shape  # a model may reshape its tokens between two layers
        given, gains = _checked("residual", residual, shape, x), _checked("gains", layer.gains, shape[-1:], x)
        residual = x.new_empty(shape)
        norms.append(Norm(given, residual, gains, layer.epsilon, layer.gain_offset, None if norms else normed))
    return norms


def _checked(name: str, tensor: Tensor | None, shape: tuple[int, ...], like: Tensor) -> Tensor:
    if tensor is None or (tensor.shape, tensor.dtype, tensor.device) != (shape, like.dtype, like.device):
        given = "missing" if tensor is None else f"{tuple(tensor.shape)} {tensor.dtype} on {tensor.device}"
        raise Error(f"`{name}` is {given}; pass {shape} {like.dtype} on {like.device}")
    return contiguous_and_aligned(tensor)
