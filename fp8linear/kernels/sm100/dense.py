"""The routes of a dense layer on the `tcgen05` kernel."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from ...cuda.targets import Target
from ...quant.schemes import CHANNEL, MOST_TOKENS_BY_BLOCK, MXFP8
from ..family import Route, by_token_scales, plain_scale_stride
from ..gemm import KernelGemm
from ..layout import Layout
from ..mma.configs import Chip
from ..problem import Signature
from . import heuristics
from .configs import GATED, Config
from .kernel import Sm100Kernel, can_gate


class Sm100Route(Route[Config]):
    def __init__(self, layout: Layout, signature: Signature, chip: Chip, index: int, tokens: range) -> None:
        super().__init__(layout, signature, Target(chip.target, index), tokens)
        self.scale_stride, self._chip = plain_scale_stride(layout), chip
        self._layer = heuristics.Layer(layout.n, self.k_blocks, chip.sms, chip.dram_bytes, layout.batch_invariant)

    def shortlist(self) -> Sequence[Config]:
        if self.signature.activation or self.tokens[-1] <= MOST_TOKENS_BY_BLOCK:
            return list(dict.fromkeys(map(self.config_for, self.tokens[:MOST_TOKENS_BY_BLOCK])))
        return heuristics.configs_for(self._layer)

    def config_for(self, m: int) -> Config:
        return GATED if self.signature.activation else heuristics.config_for(m, self._layer)

    def suited_to(self, m: int) -> list[Config]:
        return heuristics.suited_to(m, self.k_blocks, self.layout.batch_invariant)

    def accepts(self, config: Any) -> bool:
        return config == GATED or not self.signature.activation

    def kernel(self, config: Config) -> Sm100Kernel:
        return Sm100Kernel(config, self.layout, self.signature, self._chip, self.target.index)

    def epilogue_pays(self, m: int) -> bool:
        return heuristics.gate_pays(m, self._layer)


def routes(chip: Chip, index: int, layout: Layout, signature: Signature) -> list[Sm100Route]:
    # SwiGLU in the epilogue serves only some batches, and rounds otherwise than a separate one.
    if signature.activation and (layout.batch_invariant or not can_gate(layout.n, signature.output)):
        return []
    if layout.scheme == MXFP8 or layout.block == CHANNEL:  # the next layer wants other scales than the epilogue's
        signature = signature._replace(codes_out=False)
    return [Sm100Route(layout, each, chip, index, tokens) for each, tokens in by_token_scales(layout, signature)]


def sm100_gemm(
    layout: Layout, signature: Signature, chip: Chip, index: int, config: Config | None = None
) -> KernelGemm:
    return KernelGemm(layout, signature, partial(routes, chip, index), config)
