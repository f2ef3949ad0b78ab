"""The routes of a dense layer whose tokens keep their 16 bits, on Hopper."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from ...quant.schemes import BLOCK_K, MXFP8
from ..family import GemmKernel, Route, plain_scale_stride
from ..gemm import KernelGemm
from ..layout import Layout
from ..mma import dense as mma
from ..mma.configs import Chip
from ..problem import ANY_TOKENS, Signature
from .configs import Config, Swapped
from .dense import Sm90Route
from .kernel import WidenedKernel, can_store_by_tma, widened_operands

MOST_TOKENS_ON_MMA = 16
"""So few only read the weights, and the `mma.sync` kernel spreads that over more SMs."""


class WidenedRoute(Sm90Route):
    takes_any_codes = True

    def __init__(self, layout: Layout, signature: Signature, index: int, tokens: range) -> None:
        super().__init__(layout, signature, index, tokens)
        self.widened, self.scale_stride = signature.input, plain_scale_stride(layout)
        self.layer = self.layer._replace(operands=widened_operands(layout))
        self.can_feed, self.fed_tokens = False, range(0)

    def kernel(self, config: Config) -> GemmKernel[Any]:
        assert isinstance(config, Swapped)
        return WidenedKernel(config, self.layout, self.signature, self.target.index)


def _has_wgmma(layout: Layout, signature: Signature) -> bool:
    """Rotated tokens have 32 bits, and FP16 is too narrow for MXFP8's values."""
    types = (torch.bfloat16,) if layout.scheme == MXFP8 else (torch.bfloat16, torch.float16)
    plain = not (layout.scheme.rotated or layout.batch_invariant or signature.activation) and layout.k > BLOCK_K
    return plain and signature.input in types and can_store_by_tma(layout, signature)


def routes(chip: Chip, index: int, layout: Layout, signature: Signature) -> Sequence[Route[Any]]:
    if not _has_wgmma(layout, signature):
        return mma.routes(True, chip, index, layout, signature)
    few, many = ANY_TOKENS[:MOST_TOKENS_ON_MMA], ANY_TOKENS[MOST_TOKENS_ON_MMA:]
    return [mma.MmaRoute(layout, signature, True, chip, index, few), WidenedRoute(layout, signature, index, many)]


def widened_gemm(layout: Layout, signature: Signature, chip: Chip, index: int, config: Any = None) -> KernelGemm:
    return KernelGemm(layout, signature, partial(routes, chip, index), config)
