"""A layer of experts together with its router's last step, the top-k. That then seldom needs a launch of its own."""

from functools import cache, partial

import torch
from torch import Tensor

from ..errors import Error
from ..kernels.moe.problem import ExpertsLayer, Logits
from ..kernels.moe.router import Router
from ..paths import self_check
from ..paths.self_check.router import RouterProblem
from ..quant.schemes import check_float
from . import packed_experts
from .moe import check_devices, count_ids
from .packed_experts import PackedExperts

_checked: dict[tuple[ExpertsLayer, bool], bool] = {}


@cache
def _with_router(plain: ExpertsLayer, device: torch.device, router: Router) -> ExpertsLayer:
    check_float(router.dtype, "the router's output")
    layer = packed_experts.backend_of(plain.layout.key).bind(plain.signature._replace(router=router), device)
    layer.prepare()
    return layer


def bind(
    packed: PackedExperts, dtype: torch.dtype, top_k: int, known_ids: int, activation: str, router: Router
) -> ExpertsLayer:
    key, device = packed.layout.key, packed.up.codes.device
    return _with_router(
        packed_experts.bind(key, device, dtype, top_k, known_ids, packed.biases, activation), device, router
    )


def can_route(layer: ExpertsLayer, packed: PackedExperts, corrects: bool) -> bool:
    """Whether the path can choose by this layer's router, with or without a correction, and passes its self-check."""
    if layer.routed_batches and (layer, corrects) not in _checked:
        pose = partial(RouterProblem, packed.up, packed.down, layer.routed_batches, corrects)
        _checked[layer, corrects] = self_check.passes(pose, layer)
    return _checked.get((layer, corrects), False)


def run_from_logits(
    x: Tensor, logits: Logits, top_k: int, router: Router, packed: PackedExperts, activation: str
) -> Tensor:
    """As `run_experts`, for the ids and weights of `router.choose`."""
    (values, correction, padding, expert_map), layout, m = logits, packed.layout, len(x)
    known_ids = count_ids(layout, expert_map)
    layer = bind(packed, x.dtype, top_k, known_ids, activation, router)
    if not layer.routed_batches:
        raise Error(f"the path {layout.path} cannot choose {top_k} of {known_ids} by {router}; pass ids to `experts`")
    for name, tensor, shape, dtype in (
        ("input", x, (m, layout.hidden), x.dtype),
        ("logits", values, (m, known_ids), router.dtype),
        ("correction", correction, (known_ids,), torch.float32),
        ("padding", padding, (m,), torch.bool),
    ):
        if tensor is not None and (tensor.shape, tensor.dtype) != (shape, dtype):
            raise Error(f"`{name}` is {tuple(tensor.shape)} {tensor.dtype}; pass {shape} {dtype}")
    check_devices(packed.up.codes, x, *logits)
    out, others = x.new_empty(x.shape), (correction, padding, None if expert_map is None else expert_map.int())
    if m:
        logits = Logits(values.contiguous(), *(None if each is None else each.contiguous() for each in others))
        layer.run_from_logits(x, logits, packed.up, packed.down, out)
    return out
