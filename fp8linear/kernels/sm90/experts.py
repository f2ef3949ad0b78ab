"""A layer of experts on the Hopper kernels."""

from collections.abc import Sequence
from typing import Any

import torch

from ...cuda import rates
from ...cuda.targets import Target
from ..family import GemmKernel, Grouping
from ..layout import Layout
from ..moe.chains import Chain, GroupedFamily
from ..moe.layer import GroupedLayer
from ..moe.packing import arrange
from ..moe.problem import ExpertsLayout, ExpertsSignature
from ..problem import Signature
from . import expert_heuristics as heuristics
from .configs import Config
from .cost import Card
from .kernel import TARGET, kernel_of


class _Family(GroupedFamily[Config]):
    def __init__(self, layout: ExpertsLayout, signature: ExpertsSignature, index: int) -> None:
        super().__init__(layout, signature, arrange(layout, True), layout.scheme, Target(TARGET, index))
        (up, down), sms = self.arrangements, torch.cuda.get_device_properties(index).multi_processor_count
        routing, card = (layout.experts, signature.known_ids, signature.top_k), Card.of(rates.of(index))
        self._layer = heuristics.Layer(*routing, up.n, down.n, down.k, sms, layout.batch_invariant, card)
        self.gathers = heuristics.gathers(self._layer, up.scale_rows)

    def chains(self, whole: bool) -> Sequence[Chain]:
        return heuristics.chains_for(self._layer) if whole else [heuristics.PLAIN]

    def chain_for(self, m: int, whole: bool) -> Chain:
        return heuristics.chain_for(m, self._layer) if whole else heuristics.PLAIN

    def can_activate(self, config: Config) -> bool:
        return True

    def kernel(self, config: Config, layout: Layout, signature: Signature, grouping: Grouping) -> GemmKernel[Any]:
        return kernel_of(config, layout, signature, self.target.index, grouping)


def sm90_experts(layout: ExpertsLayout, signature: ExpertsSignature, index: int) -> GroupedLayer:
    return GroupedLayer(_Family(layout, signature, index))
