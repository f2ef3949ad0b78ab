"""The routes of a dense layer on the Hopper kernels."""

from collections.abc import Sequence
from functools import partial
from math import isfinite
from typing import Any

import torch

from ...cuda import rates
from ...cuda.targets import Target
from ...quant.schemes import BLOCK_K, MOST_TOKENS_BY_BLOCK
from ..family import GemmKernel, Route, by_token_scales
from ..gemm import KernelGemm
from ..layout import Layout
from ..problem import Signature
from . import cost, heuristics, weight_scales
from .configs import CONFIGS, SWIGLU_CONFIGS, Config, Decode
from .cost import Card
from .kernel import TARGET, can_load_by_tma, can_store_by_tma, is_fed, kernel_of, operands_of

_MOST_TOKENS_NORMED = 8  # see csrc/sm90/norm.cuh; half as many if they are rotated too

_FEWEST_TOKENS_FED = 129
"""Fewer only read the weights. Tiles of a whole K block then leave SMs idle, which costs more than a norm's launch."""

_TIE = 1.03
"""Two configs' estimates this close say nothing, whereas what SwiGLU saves in an epilogue is certain."""


class Sm90Route(Route[Config]):
    mx_tokens = takes_any_codes = False

    def __init__(self, layout: Layout, signature: Signature, index: int, tokens: range, norms: bool = False) -> None:
        super().__init__(layout, signature, Target(TARGET, index), tokens)
        self.scale_stride = weight_scales.stride(layout.n, weight_scales.rows_of(layout))
        self.layer = heuristics.Layer(
            layout.n,
            self.k_blocks,
            torch.cuda.get_device_properties(index).multi_processor_count,
            layout.batch_invariant,
            operands_of(layout, signature, norms),
            card=Card.of(rates.of(index)),
            tokens=(tokens[0], tokens[-1]),
            swiglu=None if not signature.activation else "codes" if signature.codes_out else "values",
            stores_by_tma=can_store_by_tma(layout, signature),
            loads_by_tma=can_load_by_tma(layout, signature),
            feeds=signature.feeds,
            is_fed=is_fed(signature),
        )
        rounds_freely = not layout.batch_invariant
        self.can_feed = rounds_freely and layout.n % BLOCK_K == 0 and signature.fused != "norm"
        norms_apart = signature.fused == "norm" and not (norms or signature.keeps_norm or signature.per_token)
        if rounds_freely and norms_apart and layout.k % BLOCK_K == 0:
            self.fed_tokens = range(max(tokens.start, _FEWEST_TOKENS_FED), tokens.stop)

    def shortlist(self) -> Sequence[Config]:
        return heuristics.configs_for(self.layer)

    def config_for(self, m: int) -> Config:
        return heuristics.config_for(m, self.layer)

    def suited_to(self, m: int) -> list[Config]:
        def suits(config: Config) -> bool:
            fills = (m > 8) == (config.tile[0] > 8) and m <= MOST_TOKENS_BY_BLOCK
            return fills or not isinstance(config, Decode)

        configs = filter(suits, dict.fromkeys(CONFIGS + SWIGLU_CONFIGS))
        return [config for config in configs if isfinite(heuristics.estimate(config, m, self.layer))]

    def accepts(self, config: Any) -> bool:
        return isinstance(config, Config) and heuristics.can_run(config, self.layer)

    def kernel(self, config: Config) -> GemmKernel[Any]:
        return kernel_of(config, self.layout, self.signature, self.target.index, norms=self.layer.operands.norms)

    def epilogue_pays(self, m: int) -> bool:
        """A GEMM with a plain one has more configs to choose from."""
        plain = self.layer._replace(swiglu=None, feeds=False)
        own, apart, constants = heuristics.time(m, self.layer), heuristics.time(m, plain), self.layer.constants
        if self.layer.feeds:
            return own <= apart + cost.separate_norm(m * self.layer.n, constants)
        return own <= _TIE * apart + cost.separate_swiglu(m * self.layer.n // 2, constants)


def routes(index: int, layout: Layout, signature: Signature) -> list[Sm90Route]:
    # SwiGLU in the epilogue serves only some batches, and rounds otherwise than a separate one.
    has_tail = layout.k % BLOCK_K or layout.offset or layout.inputs != layout.k
    if signature.activation and (has_tail or layout.batch_invariant):
        return []
    (first, tokens), *others = by_token_scales(layout, signature)
    found = []
    if signature.fused == "norm" and not (layout.batch_invariant or signature.keeps_norm or is_fed(signature)):
        most = _MOST_TOKENS_NORMED >> layout.scheme.rotated
        normed = Sm90Route(layout, first, index, tokens[:most], norms=True)
        if normed.accepts(normed.config_for(1)):
            found, tokens = [normed], tokens[most:]
    met = signature.tokens
    spans = (
        (each, range(max(met.start, span.start), min(met.stop, span.stop))) for each, span in ((first, tokens), *others)
    )
    return found + [Sm90Route(layout, each, index, span) for each, span in spans if span]


def sm90_gemm(layout: Layout, signature: Signature, index: int, config: Config | None = None) -> KernelGemm:
    return KernelGemm(layout, signature, partial(routes, index), config)
