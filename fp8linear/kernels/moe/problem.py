"""What a layer of experts is asked to do: the layout of its packed weights, its types, and the calls that run it."""

import json
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from ...quant.activation import Activation
from ...quant.grid import Grid
from ...quant.schemes import SCHEMES, Scheme
from .router import Router

Which = Literal["up", "down"]


@dataclass(frozen=True)
class ExpertsLayout:
    """All that a path needs to know about packed experts besides their tensors."""

    path: str
    scheme: Scheme
    experts: int
    up: Grid
    down: Grid
    interleaved: bool = False  # see ExpertWeights
    batch_invariant: bool = False

    @property
    def hidden(self) -> int:
        return self.down.n

    @property
    def inner(self) -> int:
        return self.down.inputs

    @property
    def gated(self) -> bool:
        return self.up.n == 2 * self.inner

    def grid(self, which: Which) -> Grid:
        return self.up if which == "up" else self.down

    def halves(self, values: Tensor) -> tuple[Tensor, Tensor | None]:
        """The two arguments of the activation, from the results of the first projection."""
        if not self.gated:
            return values, None
        gate, up = values.unflatten(-1, (-1, 2)).unbind(-1) if self.interleaved else values.chunk(2, -1)
        return gate, up

    @cached_property
    def key(self) -> str:
        """The form that operators take, which therefore enters compiled graphs and their cache keys."""
        fields = self.path, self.scheme.name, self.experts, self.up, self.down, self.interleaved, self.batch_invariant
        return json.dumps(fields, separators=(",", ":"))


@cache
def parse_experts_layout(key: str) -> ExpertsLayout:
    path, scheme, experts, up, down, interleaved, batch_invariant = json.loads(key)
    up, down = (Grid._make(tuple(each) if isinstance(each, list) else each for each in grid) for grid in (up, down))
    return ExpertsLayout(path, SCHEMES[scheme], experts, up, down, interleaved, batch_invariant)


class Projection(NamedTuple):
    """One packed projection. Each tensor is contiguous and has a row for each expert."""

    codes: Tensor
    scales: Tensor
    bias: Tensor | None = None


class Choices(NamedTuple):
    """The router's output, contiguous. csrc/moe/routing.cuh explains it."""

    ids: Tensor  # M × top_k, of int32 or int64
    weights: Tensor | None  # M × top_k, of float32
    expert_map: Tensor | None  # of int32


class Logits(NamedTuple):
    """What a layer can choose the experts from itself, contiguous. csrc/moe/routing.cuh explains it."""

    values: Tensor  # M × known_ids
    correction: Tensor | None  # of float32, for each id
    padding: Tensor | None  # of bool, for each token
    expert_map: Tensor | None


class ExpertsSignature(NamedTuple):
    dtype: torch.dtype  # of the input, of the output and of all that lies between in memory
    top_k: int
    known_ids: int  # how many experts there are on all GPUs
    biases: tuple[bool, bool] = (False, False)
    activation: Activation | None = None  # None for a layer of which only `project` is called
    router: Router | None = None  # for `run_from_logits`


class ExpertsLayer(ABC):
    """One layout and signature on one device, ready to run. Arguments are already checked, and M is positive."""

    routed_batches: Sequence[int] = ()  # a number of tokens for each way in which `run_from_logits` runs, if it can

    def __init__(self, layout: ExpertsLayout, signature: ExpertsSignature) -> None:
        self.layout, self.signature = layout, signature

    @abstractmethod
    def project(self, which: Which, x: Tensor, choices: Choices, weight: Projection) -> Tensor:
        """One projection alone, of a matrix that has a row for each token ("up") or for each slot ("down").

        The result has a row for each slot, which is zero if the slot has no expert. If the choices have weights, it
        has a row for each token instead: the weighted sum of its slots.
        """

    def run(self, x: Tensor, choices: Choices, up: Projection, down: Projection, out: Tensor) -> None:
        """Write the whole layer's result for the M×H tokens `x` to the contiguous `out`, which may be `x`."""
        assert self.signature.activation
        values = self.project("up", x, choices._replace(weights=None), up)
        inner = self.signature.activation(*self.layout.halves(values.float())).to(x.dtype)
        out.copy_(self.project("down", inner, choices, down))

    def run_from_logits(self, x: Tensor, logits: Logits, up: Projection, down: Projection, out: Tensor) -> None:
        raise NotImplementedError

    def variants(self) -> dict[str, "ExpertsLayer"]:
        """This layer forced to each config, by name, if one shape's numbers of tokens may not reach them all."""
        return {}

    def prepare(self) -> None:  # noqa: B027
        """Compile whatever any number of tokens would need."""
