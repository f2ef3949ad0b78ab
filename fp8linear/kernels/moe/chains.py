"""The chains of launches in which a layer of experts can run, and how a kernel family chooses among them."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Generic

from ...cuda.targets import Target
from ...quant.schemes import Scheme, round_up
from ..family import Config, GemmKernel, Grouping
from ..layout import Layout
from ..problem import Signature
from ..shortlist import shortlist
from .load import Load
from .packing import Arrangement, Arrangements
from .problem import ExpertsLayout, ExpertsSignature


@dataclass(frozen=True)
class Chain:
    """The configs of the two GEMMs."""

    up: Any
    down: Any


class Unsorted(Chain):
    """Two launches, in which each slot reads its expert's weights for itself. The second's splits share out a token's
    slots."""


class Gathered(Chain):
    """Four launches: the slots are sorted, the GEMMs gather and quantize their tokens, and a last kernel adds up."""


class Prequantized(Chain):
    """As `Gathered`, but the tokens are quantized beforehand, and so is the activation's result."""


class GroupedFamily(ABC, Generic[Config]):
    """A kernel family's side of one layer of experts."""

    gathers = False  # the first GEMM of a `Prequantized` chain finds its tokens by their indices

    def __init__(
        self,
        layout: ExpertsLayout,
        signature: ExpertsSignature,
        arrangements: Arrangements,
        tokens: Scheme | None,
        target: Target,
    ) -> None:
        """`tokens` is the scheme that the GEMMs' inputs are quantized in, if they are."""
        self.layout, self.signature, self.arrangements = layout, signature, arrangements
        self.tokens, self.target = tokens, target

    @abstractmethod
    def chains(self, whole: bool) -> Sequence[Chain]:
        """All that `chain_for` can return."""

    @abstractmethod
    def chain_for(self, m: int, whole: bool) -> Chain:
        """For the `whole` layer, or else a `Prequantized` one whose GEMMs each serve one projection alone."""

    def all_chains(self) -> Sequence[Chain]:
        """For the self-check, if one shape's numbers of tokens may not reach them all."""
        return ()

    def can_activate(self, config: Config) -> bool:
        """Whether the first GEMM of a `Prequantized` chain can apply the activation and quantize the result."""
        return False

    @abstractmethod
    def kernel(self, config: Config, layout: Layout, signature: Signature, grouping: Grouping) -> GemmKernel[Any]:
        """`layout` and `signature` describe one expert's projection."""


class CostedFamily(GroupedFamily[Config]):
    """A family whose two GEMMs share one list of tiles, and so one config, which its dense cost model chooses."""

    allowed: Sequence[Config]

    @abstractmethod
    def dense_clocks(self, config: Config, matrix: Arrangement, rows: int, m: int) -> float:
        """For a dense layer like this projection that has so many weight rows."""

    def chains(self, whole: bool) -> Sequence[Chain]:
        return [Prequantized(config, config) for config in self._shortlist]

    def chain_for(self, m: int, whole: bool) -> Chain:
        config = min(self._shortlist, key=partial(self._clocks, m=m))
        return Prequantized(config, config)

    def all_chains(self) -> Sequence[Chain]:
        return [Prequantized(config, config) for config in self.allowed]

    @cached_property
    def _shortlist(self) -> tuple[Config, ...]:
        return shortlist(self.allowed, self._clocks, also=[1, 16384, 65536])

    def _clocks(self, config: Any, m: int) -> float:
        """As for dense layers that have the rows of all the touched experts, and the tokens of a busy one."""
        load = Load(m, self.signature.top_k, self.signature.known_ids, self.layout.experts)
        touched = max(1, round(load.touched))
        return sum(
            self.dense_clocks(config, matrix, touched * round_up(matrix.n, config.block_n), load.busy)
            for matrix in self.arrangements
        )
