"""What a path must know about a packed weight besides its tensors."""

from dataclasses import dataclass, replace
from functools import cache, cached_property

from ..quant.schemes import BLOCK_K, CHANNEL, FP8_BLOCK, SCHEMES, WHOLE, Block, Scheme, token_block


@dataclass(frozen=True)
class Layout:
    """All that a path needs to know about a packed weight besides its two tensors."""

    path: str
    scheme: Scheme
    n: int
    k: int  # with the margins
    block: Block
    offset: int = 0
    batch_invariant: bool = False  # sum in an order that does not depend on the number of tokens
    margins: tuple[int, int] = (0, 0)  # of a rotated shard; the operators fill them, and paths never see them
    run: int = 1  # with scales for every row and K block: how many rows at a time are known to have the same

    @cached_property
    def inputs(self) -> int:
        """The width of the layer's input."""
        return self.k - sum(self.margins)

    def token_block(self, m: int) -> Block:
        """The values that share a scale when `m` tokens are quantized for this weight."""
        return token_block(self.block, m, self.k, self.batch_invariant)

    @property
    def takes_token_scales(self) -> bool:
        """Whether enough tokens get one scale each."""
        return self.token_block(WHOLE) == CHANNEL

    @property
    def blockwise(self) -> "Layout":
        """Of a folded MXFP8 weight, as the kernels see it."""
        return replace(self, scheme=FP8_BLOCK, block=(1, BLOCK_K))

    @property
    def key(self) -> str:
        """The form that operators take, which therefore enters compiled graphs and their cache keys."""
        numbers = (self.n, self.k, *self.block, self.offset, int(self.batch_invariant), *self.margins, self.run)
        return ":".join((self.path, self.scheme.name, *map(str, numbers)))


@cache
def parse_layout(key: str) -> Layout:
    path, scheme, *numbers = key.split(":")
    n, k, height, width, offset, batch_invariant, before, after, run = map(int, numbers)
    return Layout(path, SCHEMES[scheme], n, k, (height, width), offset, bool(batch_invariant), (before, after), run)
