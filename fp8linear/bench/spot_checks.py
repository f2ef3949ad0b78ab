"""An engine checks some kernels on each model's own layers, and keeps no verdict. Here they get random weights.

Each check gives None where no engine would run those kernels.
"""

import torch
from torch import Tensor

from ..kernels.gemm import KernelGemm
from ..kernels.moe.router import Router
from ..ops import head, router, small
from ..ops.functional import quantize_stack
from ..ops.packed_experts import pack_experts
from ..paths.selection import is_timed
from ..paths.self_check import Verdict
from ..paths.self_check.router import RouterProblem
from ..paths.self_check.small import SmallProblem
from ..quant.experts import ExpertWeights
from ..quant.schemes import FP8_BLOCK
from . import shapes

HEAD, ROUTER = "refined head", "router"
_DTYPE = torch.bfloat16


def check_head(device: torch.device) -> Verdict | None:
    weight = _random(device, *shapes.DOCTOR_HEAD)
    copy = head.copy_of(weight)
    if not isinstance(head.bind(copy.layout.key, weight.device, _DTYPE, False, True)[0], KernelGemm):
        return None
    try:
        head.prepare(copy, weight, None)
    except head.CheckFailed as failure:
        return Verdict(copy.layout.path, "wrong", str(failure), HEAD)
    return Verdict(copy.layout.path, "passed", "a random {}×{} weight".format(*weight.shape), HEAD)


def check_router(device: torch.device) -> Verdict | None:
    """Its small layer, with the norm and without, and then the top-k."""
    if not is_timed(device):
        return None
    count, top_k, hidden, inner, _ = shapes.DOCTOR_ROUTER
    up = quantize_stack(_random(device, count, 2 * inner, hidden), 2, FP8_BLOCK, FP8_BLOCK.block)
    down = quantize_stack(_random(device, count, hidden, inner), 1, FP8_BLOCK, FP8_BLOCK.block)
    packed = pack_experts(ExpertWeights(up, down))
    layer = router.bind(packed, _DTYPE, top_k, count, "silu", Router(_DTYPE))
    if not layer.routed_batches:
        return None
    gemms = [small.bind(device, _DTYPE, _DTYPE, count, hidden, norms) for norms in (False, True)]
    mistakes = [SmallProblem(gemm, device).failure_of(gemm) for gemm in gemms]
    mistakes.append(RouterProblem(packed.up, packed.down, layer.routed_batches, False).failure_of(layer))
    if mistake := next(filter(None, mistakes), None):
        return Verdict(packed.layout.path, "wrong", mistake, ROUTER)
    return Verdict(packed.layout.path, "passed", f"{top_k} of {count} random experts", ROUTER)


def _random(device: torch.device, *size: int) -> Tensor:
    return torch.randn(size, generator=torch.Generator().manual_seed(0)).to(device, _DTYPE)
