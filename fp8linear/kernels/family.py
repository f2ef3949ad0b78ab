"""What a kernel family gives the hosts in gemm.py and moe/layer.py: its configs, their costs, and their geometry."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from ctypes import Structure
from functools import cached_property
from typing import Any, Generic, Literal, NamedTuple, TypeVar

import torch

from ..cuda import driver
from ..cuda.compiler import Source
from ..cuda.targets import Target
from ..quant.schemes import BLOCK_K, CHANNEL, MOST_TOKENS_BY_BLOCK, ceil_div
from .arguments import Problem
from .layout import Layout
from .problem import ANY_TOKENS, Signature
from .quantizer import C_TYPES, activation_defines

Config = TypeVar("Config")
Defines = dict[str, int | str]

MOST_TOKENS_TO_PREFETCH = 512
"""More tokens keep DRAM busy by themselves while they are quantized."""

NO_MAP = driver.TensorMap()
"""In place of a tensor map that a kernel will not use."""


class Grouping(NamedTuple):
    """What makes a GEMM one of a layer of experts. csrc/moe/schedulers.cuh and sm90/weights.cuh explain the fields."""

    experts: int
    factors: bool
    interleaved: bool
    gated: bool
    schedule: Literal["SORTED", "SLOTS", "SLOT_SUM"] = "SORTED"
    gathers: bool = False
    logits: tuple[torch.dtype, int] | None = None  # their type and how many a token has, if the kernel picks experts

    def defines(self) -> Defines:
        defines: Defines = {"SCHEDULE": self.schedule, "FACTORS": self.factors}
        defines |= {name: True for name, on in (("INTERLEAVED", self.interleaved), ("GATHERS", self.gathers)) if on}
        if self.logits:
            defines |= {"LOGITS": C_TYPES[self.logits[0]], "LOGITS_PER_LANE": ceil_div(self.logits[1], 32)}
        return defines


class Geometry(NamedTuple):
    """How a kernel covers one number of tokens. csrc/common/problem.cuh explains the fields that it shares."""

    grid: tuple[int, int]
    band_bits: int = 0
    prefetch_k_blocks: int = 0
    prefetched_before: tuple[int, int] = (0, 0)  # bytes of weights and of their scales, by the quantizer
    workspace_bytes: int = 0


class GemmKernel(ABC, Generic[Config]):
    """One config, compiled for one kind of operands. N and K are arguments, so layers of all shapes share its code."""

    name: str
    threads: int
    shared: int
    cluster = 1
    block_m: int  # the tokens in a tile
    quantizes = False  # it quantizes its tokens itself, after any fused step
    copies_scales = False  # it loads a K block's scales of many tokens at once, so they must lie side by side
    writes_codes = False  # its epilogue quantizes the activation's result

    def __init__(
        self, config: Config, layout: Layout, signature: Signature, target: Target, grouping: Grouping | None = None
    ) -> None:
        self.config, self.layout, self.signature = config, layout, signature
        self.target, self.grouping = target, grouping

    @abstractmethod
    def defines(self) -> Defines:
        """The macros that are the family's own."""

    @abstractmethod
    def dense(self, m: int) -> Geometry: ...

    @abstractmethod
    def grouped(self, token_tiles: int) -> Geometry:
        """For at most that many tiles of tokens."""

    @abstractmethod
    def arguments(self, problem: Problem, out_rows: int) -> Structure:
        """The problem, with all else that the kernel takes, such as its tensor maps."""

    @property
    def source(self) -> Source:
        signature, grouping = self.signature, self.grouping
        defines: Defines = {
            "OUTPUT": C_TYPES[signature.output],
            "BIAS": C_TYPES[signature.bias],
            "ACCUMULATE": signature.accumulate,
            "FACTORS": self.layout.block == CHANNEL,
            **(
                activation_defines(signature.activation, not grouping or grouping.gated) if signature.activation else {}
            ),
            **self.defines(),
            **(grouping.defines() if grouping else {}),
        }
        return Source.of(self.name, self.target.name, defines)

    def launcher(self, geometry: Geometry, out_rows: int) -> Callable[[Problem], driver.Call]:
        (kernel,) = driver.load([self.source], self.target.index)
        launch = driver.Launch(kernel, geometry.grid, self.threads, self.shared, self.cluster, self.target.dependent)

        def call(problem: Problem) -> driver.Call:
            problem.band_bits, problem.prefetch_k_blocks = geometry.band_bits, geometry.prefetch_k_blocks
            return launch.with_arguments(self.arguments(problem, out_rows))

        return call

    @cached_property
    def resident_clusters(self) -> int:
        """How many of its clusters the device runs at once."""
        (kernel,) = driver.load([self.source], self.target.index)
        return kernel.resident_clusters(self.threads, self.shared, self.cluster)

    def out_vector(self, columns: int) -> int:
        """The macro OUT_VECTOR, if a thread holds that many neighbouring columns."""
        return columns if self.layout.n % columns == 0 else 1

    def tail_map(self, problem: Problem, box_rows: int) -> driver.TensorMap:
        """Describes the last, short K block of the packed codes, if there is one."""
        if not (width := problem.tail_bytes):
            return NO_MAP
        start = problem.weights + problem.whole_k_blocks * problem.n * BLOCK_K
        stack = (self.grouping.experts, problem.experts.weight_stride) if self.grouping else (0, 0)
        return driver.tensor_map(self.target.index, start, 1, problem.n, width, width, box_rows, BLOCK_K, stack)

    def token_map(self, problem: Problem, box_rows: int, item: int = 1) -> driver.TensorMap:
        """Describes the tokens, whose values have `item` bytes, in boxes whose rows have 128 bytes."""
        x, index = problem.tokens, self.target.index
        return driver.tensor_map(index, x.values, item, x.rows, x.columns, x.stride * item, box_rows, BLOCK_K // item)

    def out_map(self, problem: Problem, rows: int, box: tuple[int, int], item: int = 2) -> driver.TensorMap:
        width = problem.n // 2 if self.signature.activation else problem.n
        return driver.tensor_map(self.target.index, problem.out, item, rows, width, width * item, *box)


class Route(ABC, Generic[Config]):
    """How a family serves one dense layer for a range of token counts."""

    widened: torch.dtype | None = None  # the tokens' type, if the kernels multiply in 16 bits and not in codes
    mx_tokens = True  # against MXFP8 weights, the tokens are MXFP8 too
    takes_any_codes = True  # its kernels read codes that start inside a K block, or that share scales between tokens
    can_feed = False  # there is also such a route for the signature that `feeds`
    fed_tokens = range(0)  # for which there is one that takes `Weighted` tokens in place of the signature's norm
    scale_stride: int  # of the packed weight scales

    def __init__(self, layout: Layout, signature: Signature, target: Target, tokens: range) -> None:
        """The signature is `per_token` also if it is our own quantizer that gives each token one scale."""
        self.layout, self.signature, self.target, self.tokens = layout, signature, target, tokens
        self.k_blocks = ceil_div(layout.offset + layout.k, BLOCK_K)

    @abstractmethod
    def shortlist(self) -> Sequence[Config]:
        """All that `config_for` can return."""

    @abstractmethod
    def config_for(self, m: int) -> Config: ...

    @abstractmethod
    def suited_to(self, m: int) -> Iterable[Config]:
        """For the self-check: each config in which some layer could run about `m` tokens."""

    @abstractmethod
    def accepts(self, config: Any) -> bool:
        """Whether a config of any family can be forced on this route."""

    @abstractmethod
    def kernel(self, config: Config) -> GemmKernel[Any]: ...

    def epilogue_pays(self, m: int) -> bool:
        """Whether the next layer's step is faster in this signature's epilogue than in that layer's quantizer."""
        return True


Family = Callable[[Layout, Signature], Sequence[Route[Any]]]
"""Gives a layer's routes, for ever more tokens. It gives none for an activation that its epilogues cannot apply."""


def by_token_scales(layout: Layout, signature: Signature) -> list[tuple[Signature, range]]:
    """The ranges of token counts that are quantized alike: with a scale for each K block, or one for each token."""
    if signature.input.itemsize == 1 or not layout.takes_token_scales:
        return [(signature, ANY_TOKENS)]
    few, many = ANY_TOKENS[:MOST_TOKENS_BY_BLOCK], ANY_TOKENS[MOST_TOKENS_BY_BLOCK:]
    return [(signature, few), (signature._replace(per_token=True), many)]


def plain_scale_stride(layout: Layout) -> int:
    """Of scales that are packed as packing.py has them."""
    return 0 if layout.block == CHANNEL else ceil_div(layout.n, layout.block[0])
