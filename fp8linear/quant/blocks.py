"""A weight's block: choosing one, naming it, and changing it without changing a value."""

from ..errors import Error
from .quantized import Quantized
from .schemes import CHANNEL, Block, Scheme, block_argument, get_block


def weight_block(scheme: Scheme, block: Block | str | None) -> Block:
    """The block that a user's `block` argument asks for in a layer of `scheme`."""
    chosen = scheme.block if block is None else get_block(block)
    if chosen not in scheme.blocks:
        known = ", ".join(map(block_argument, scheme.blocks))
        raise Error(f"{scheme.name} has no block {block_argument(chosen)} for weights; choose one of {known}")
    return chosen


def as_channel(weight: Quantized) -> Quantized:
    """The same values with a scale a row, or `weight` itself if its scales differ along a row."""
    if CHANNEL not in weight.scheme.blocks:
        return weight
    return weight.regridded(weight.grid._replace(block=CHANNEL, parts=1, row_offset=0, offset=0))
