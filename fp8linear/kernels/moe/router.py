"""How a router turns a token's logits into experts and their weights. csrc/moe/top_k.cuh does it on the GPU."""

from typing import NamedTuple

import torch
from torch import Tensor

from ...quant.schemes import ceil_div

MOST_IDS = 512
_LANES = 32  # one warp holds a token's logits, and then its choices


class Router(NamedTuple):
    """The ids are cut into equal `groups`, and a token chooses within its best `kept_groups`."""

    dtype: torch.dtype  # of the logits
    sigmoid: bool = False  # gives the scores, and not a softmax
    renormalize: bool = True  # a token's weights add up to `scale`
    scale: float = 1.0
    groups: int = 1
    kept_groups: int = 1

    def fits(self, ids: int, top_k: int) -> bool:
        """Whether the kernels can choose by this rule."""
        if not 0 < self.kept_groups <= self.groups <= _LANES or ids % self.groups:
            return False
        size = ids // self.groups
        return size > 1 and ids <= MOST_IDS and top_k <= min(_LANES, self.kept_groups * size)

    @property
    def lane_bits(self) -> int:
        """Two to this power lanes hold one group."""
        return (_LANES // self.groups).bit_length() - 1

    def ids_per_lane(self, ids: int) -> int:
        return ceil_div(ids // self.groups, 1 << self.lane_bits)

    def arguments(self, ids: int) -> tuple[float, ...]:
        """The fields of `RouterArguments` that follow its addresses."""
        groups = self.groups, self.kept_groups, ids // self.groups, self.lane_bits
        return self.scale, self.sigmoid, self.renormalize, *groups

    def choose(self, logits: Tensor, top_k: int, correction: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Each token's ids and their weights, in FP64. Of equal ones the lower wins."""
        logits = logits.double()
        scores = logits.sigmoid() if self.sigmoid else logits.softmax(1)
        ranks = (logits if correction is None else scores + correction).unflatten(1, (self.groups, -1))
        group_ranks = ranks.topk(1 if correction is None else 2).values.sum(2)
        dropped = group_ranks.argsort(dim=1, descending=True, stable=True).argsort(1) >= self.kept_groups
        ranks = ranks.masked_fill(dropped[:, :, None], -torch.inf).flatten(1)
        ids = ranks.argsort(dim=1, descending=True, stable=True)[:, :top_k]
        weights = scores.gather(1, ids)
        return ids, self.scale * (weights / weights.sum(1, keepdim=True) if self.renormalize else weights)
