"""What a scheme is: the type of its codes and scales, and how many weights share a scale."""

from dataclasses import dataclass

import torch

from ..errors import Error

Block = tuple[int, int]

BLOCK_K = 128
"""Elements along K that share one activation scale; partial sums are promoted to FP32 this often."""

WHOLE = 1 << 30
"""As a block's height or width: all that there is."""

CHANNEL: Block = (1, WHOLE)
"""One scale for each row: for each output channel of a weight, or for each token of an input."""

TENSOR: Block = (WHOLE, WHOLE)
"""One scale for a whole matrix. Experts keep that, and a linear layer repeats it for each row."""

WIDEST_TOKEN = 32768
"""The most values of a token that may share one scale. The kernel that finds that scale holds them in registers."""

MOST_TOKENS_BY_BLOCK = 32
"""Up to this many tokens are quantized in blocks of 1×128, whatever the weight."""

FLOAT_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
"""What layers take and return."""


@dataclass(frozen=True)
class Scheme:
    name: str
    code_dtype: torch.dtype
    scale_dtype: torch.dtype  # FP32 values, or E8M0 exponents held as uint8
    blocks: tuple[Block, ...]  # the weight blocks that a layer accepts, the default first
    scale_name: str  # the scales' key beside "weight" in a state dict
    activations: str  # the scheme that quantizes the layer's input
    rotated: bool = False  # weights and inputs pass through `rotation.rotate` before they are quantized

    @property
    def block(self) -> Block:
        return self.blocks[0]

    @property
    def stored_blocks(self) -> tuple[Block, ...]:
        """The blocks that stored weights can have."""
        return (*self.blocks, TENSOR) if CHANNEL in self.blocks else self.blocks

    @property
    def largest_code(self) -> float:
        return 127.0 if self.code_dtype == torch.int8 else 448.0

    def __setstate__(self, state: dict[str, object]) -> None:
        """A pickle means the scheme of its name, which may have gained blocks since."""
        known = SCHEMES.get(str(state["name"]))
        vars(self).update(vars(known) if known else state)


_BY_ROW = ((1, BLOCK_K), CHANNEL)
_BLOCKWISE = ((BLOCK_K, BLOCK_K), *_BY_ROW)
FP8_BLOCK = Scheme("fp8-block", torch.float8_e4m3fn, torch.float32, _BLOCKWISE, "weight_scale_inv", "fp8-block")
INT8_BLOCK = Scheme("int8-block", torch.int8, torch.float32, _BLOCKWISE, "weight_scale_inv", "int8-block")
MXFP8 = Scheme("mxfp8", torch.float8_e4m3fn, torch.uint8, ((1, 32),), "weight_scale", "fp8-block")
# Its scales have a name of their own, so that nothing loads them as plain INT8's.
INT8_ROTATED = Scheme(
    "int8-rotated", torch.int8, torch.float32, _BY_ROW, "weight_scale_rotated", "int8-rotated", rotated=True
)
SCHEMES = {scheme.name: scheme for scheme in (FP8_BLOCK, INT8_BLOCK, INT8_ROTATED, MXFP8)}


def get_scheme(scheme: str | Scheme) -> Scheme:
    if isinstance(scheme, Scheme):
        return scheme
    if not isinstance(scheme, str) or scheme not in SCHEMES:
        raise Error(f"unknown scheme {scheme!r}; choose one of {', '.join(SCHEMES)}")
    return SCHEMES[scheme]


def get_block(block: Block | str) -> Block:
    """A block from any of the ways to write one: a pair of sizes, or "channel"."""
    if isinstance(block, str) and block == "channel":
        return CHANNEL
    sizes = tuple(block) if isinstance(block, (tuple, list)) else ()
    if len(sizes) != 2 or not all(isinstance(size, int) and size > 0 for size in sizes):
        raise Error(
            f"the block is {block!r:.60}; pass a tuple of two positive integers, such as (1, 128), or 'channel'"
        )
    return sizes[0], sizes[1]


def block_argument(block: Block) -> str:
    """A block as a user would write it."""
    return repr("channel" if block == CHANNEL else block)


def block_name(block: Block) -> str:
    return {CHANNEL: "channel", TENSOR: "tensor"}.get(block, f"{block[0]}×{block[1]}")


def token_block(weight_block: Block, m: int, k: int, batch_invariant: bool = False) -> Block:
    """How a layer quantizes `m` tokens of width `k`.

    With one scale for each token and one for each weight row, a GEMM's main loop has nothing to scale. That only pays
    when arithmetic sets the time. Few tokens are quantized inside the GEMM instead, one K block at a time.
    """
    many = m > MOST_TOKENS_BY_BLOCK and not batch_invariant
    return CHANNEL if weight_block == CHANNEL and many and k <= WIDEST_TOKEN else (1, BLOCK_K)


def check_float(dtype: torch.dtype, what: str) -> None:
    if dtype not in FLOAT_DTYPES:
        raise Error(f"{what} has dtype {dtype}; cast it to torch.bfloat16, torch.float16 or torch.float32")


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def round_up(count: int, size: int) -> int:
    return ceil_div(count, size) * size
