"""Packing a layer of experts for a path, and binding it to that path's kernels."""

from dataclasses import replace
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from ..errors import Error
from ..kernels.moe.problem import ExpertsLayer, ExpertsLayout, ExpertsSignature, Projection, Which, parse_experts_layout
from ..paths import PATHS
from ..paths.experts import ExpertsBackend
from ..quant.activation import Activation, parse_activation
from ..quant.experts import ExpertWeights
from ..quant.quantized import Quantized
from ..quant.schemes import check_float
from .packed import check_device, choose_path


class PackedExperts(NamedTuple):
    """Experts arranged for one path. Only that path can read the tensors, each of which has a row for each expert."""

    up: Projection
    down: Projection
    layout: ExpertsLayout

    @property
    def biases(self) -> tuple[bool, bool]:
        return self.up.bias is not None, self.down.bias is not None


def pack_experts(
    weights: ExpertWeights,
    up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    *,
    path: str = "auto",
    batch_invariant: bool = False,
    rotate: bool = False,
) -> PackedExperts:
    """Choose the path for the weights' device, and arrange them for it. It may re-encode them, as `pack` may."""
    chosen, (up, down) = choose_path([weights.up, weights.down], path, rotate)
    weights, layout = chosen.adapt_experts(replace(weights, up=up, down=down), batch_invariant)
    backend = backend_of(layout.key)
    return PackedExperts(
        backend.pack("up", weights.up)._replace(bias=pack_bias(up_bias, layout.key, "up")),
        backend.pack("down", weights.down)._replace(bias=pack_bias(down_bias, layout.key, "down")),
        layout,
    )


def pack_bias(bias: Tensor | None, key: str, which: Which) -> Tensor | None:
    """From E×N biases in the order of the stored rows. Gradients pass through."""
    if bias is None:
        return None
    layout = parse_experts_layout(key)
    check_float(bias.dtype, "the bias")
    if bias.shape != (shape := (layout.experts, layout.grid(which).n)):
        raise Error(f"the {which} projection's bias has shape {tuple(bias.shape)}; pass one of shape {shape}")
    return backend_of(key).pack_bias(which, bias)


def unpack_experts(packed: PackedExperts) -> ExpertWeights:
    """The weights as a checkpoint holds them."""
    backend = backend_of(packed.layout.key)
    return ExpertWeights(
        backend.unpack("up", packed.up), backend.unpack("down", packed.down), packed.layout.interleaved
    )


def unpack_expert(codes: Tensor, scales: Tensor, key: str, which: Which, expert: int) -> Quantized:
    """A stack of that one expert."""
    return backend_of(key).unpack(which, Projection(codes[expert : expert + 1], scales[expert : expert + 1]))


def prepare_experts(
    packed: PackedExperts, dtype: torch.dtype, top_k: int, activation: Activation | None, known_ids: int | None = None
) -> None:
    """Compile now what `experts` needs for any number of tokens, or without `activation` what `expert_linear` does."""
    facts = packed.layout.key, packed.up.codes.device, dtype, top_k, known_ids or packed.layout.experts
    if activation:
        bind(*facts, packed.biases, activation.key)
    else:
        for biased in packed.biases:
            bind(*facts, (biased, biased), None)


@cache
def backend_of(key: str) -> ExpertsBackend:
    layout = parse_experts_layout(key)
    return PATHS[layout.path].experts(layout)


@cache
def bind(
    key: str,
    device: torch.device,
    dtype: torch.dtype,
    top_k: int,
    known_ids: int,
    biases: tuple[bool, bool],
    activation: str | None,
) -> ExpertsLayer:
    """The layer for a layout's key and the fields of an `ExpertsSignature`, with all its kernels loaded."""
    backend = backend_of(key)
    check_float(dtype, "the input")
    check_device(backend.layout.path, device)
    signature = ExpertsSignature(dtype, top_k, known_ids, biases, parse_activation(activation) if activation else None)
    layer = backend.bind(signature, device)
    layer.prepare()
    return layer
