"""What the sweep times: shapes, token counts and kinds of operands."""

import random
from itertools import product
from typing import NamedTuple

from fp8linear.kernels.problem import Fused
from fp8linear.kernels.sm90.widened import MOST_TOKENS_ON_MMA
from fp8linear.quant.schemes import MOST_TOKENS_BY_BLOCK

# N × K of linear layers as vLLM fuses them: qkv_proj, o_proj, gate_up_proj and down_proj, unless a comment differs.
FITTED = (
    *((6144, 4096), (4096, 4096), (24576, 4096), (4096, 12288)),  # Qwen3-8B
    *((2560, 8192), (8192, 2048), (14336, 8192), (8192, 7168)),  # Llama-3.1-70B, one of 4 ranks
    *((4096, 1024), (1024, 2048), (6144, 1024), (1024, 3072)),  # Qwen3-0.6B
    *((2112, 7168), (3072, 1536), (7168, 2048), (512, 7168), (7168, 256)),  # DeepSeek-V3's dense layers, one of 8 ranks
    (151936, 4096),  # Qwen3-8B's output head
    *((512, 512), (2048, 512), (512, 2048)),  # Whisper-base, whose q_proj, k_proj and v_proj stay apart
    *((1024, 1024), (1024, 4096), (256, 2048)),  # ViT-L's o_proj and fc2, and Qwen2.5-3B's k_proj
)
HELD_OUT = (
    *((5120, 5120), (5120, 4096), (25600, 5120), (5120, 12800)),  # Qwen3-32B, one of 2 ranks
    *((4096, 2560), (2560, 2048), (20480, 2560), (2560, 10240)),  # Gemma-3-4B
    *((2048, 1536), (1536, 1536), (17920, 1536), (1536, 8960)),  # Qwen2.5-1.5B
    (262144, 2560),  # Gemma-3-4B's output head
    *((640, 640), (640, 2560), (1280, 1280)),  # SDXL's to_q and the second layer of its MLP, and its deeper to_q
    (512, 3584),  # Qwen2.5-7B's k_proj
)
"""The fit never minimises over these, so they show how the models do on other layers."""

TOKENS = (
    1,
    8,
    16,
    24,
    32,
    48,
    64,
    76,
    96,
    128,
    140,
    180,
    200,
    256,
    270,
    310,
    384,
    430,
    512,
    570,
    720,
    1024,
    1300,
    2048,
    4096,
    11000,
    30000,
)

_MOST_VALUES = 2**27  # in an input or a result; an output head gets only the last token of each prompt


class Kind(NamedTuple):
    """A kind of operands, and the path that multiplies them. Inputs and outputs are BF16."""

    path: str
    scheme: str
    scale_rows: int  # weight rows that share a scale for each K block, or 0 for one scale a row
    fused: Fused = None
    share: int = 1  # how often its problems come up in a sweep that is cut short, relative to other kinds'
    dependent: bool = True  # if not, the `mma.sync` kernel is launched as on Ampere and Ada, whatever the GPU
    wgmma: bool = False  # `weight-only` runs on Hopper's swapped kernel

    @property
    def model(self) -> str:
        return "sm90" if self.path == "hopper" or self.wgmma else "mma"

    @property
    def fewest_tokens(self) -> int:
        """Fewer take another kind's kernels."""
        return 1 + (MOST_TOKENS_ON_MMA if self.wgmma else 0 if self.scale_rows else MOST_TOKENS_BY_BLOCK)


KINDS = {
    "hopper fp8": Kind("hopper", "fp8-block", 128, share=4),
    "ada fp8": Kind("ada", "fp8-block", 128, share=2),
    "ampere int8": Kind("ampere", "int8-block", 128, share=2),
    "ampere int8-rotated": Kind("ampere", "int8-rotated", 1),
    "ampere int8-rotated by row": Kind("ampere", "int8-rotated", 0),
    "ampere int8, no overlap": Kind("ampere", "int8-block", 128, share=2, dependent=False),
    "weight-only fp8": Kind("weight-only", "fp8-block", 128, share=2),
    "hopper fp8 after SwiGLU": Kind("hopper", "fp8-block", 128, "gate"),
    "hopper fp8 row scales": Kind("hopper", "fp8-block", 1),
    "hopper int8-rotated": Kind("hopper", "int8-rotated", 1),
    "hopper int8": Kind("hopper", "int8-block", 128),
    "hopper fp8 by row": Kind("hopper", "fp8-block", 0, share=2),
    "hopper int8-rotated by row": Kind("hopper", "int8-rotated", 0),
    "hopper weight-only fp8": Kind("weight-only", "fp8-block", 128, wgmma=True),
    "hopper weight-only mxfp8": Kind("weight-only", "mxfp8", 1, wgmma=True),
}


class Problem(NamedTuple):
    kind: str
    n: int
    k: int
    m: int


def problems(kinds: list[str]) -> list[Problem]:
    """All problems of these kinds, in a seeded random order, so that a sweep that is cut short is a fair sample."""
    draw = random.Random(0).random
    every = [Problem(kind, n, k, m) for kind, (n, k), m in product(kinds, FITTED + HELD_OUT, TOKENS)]
    every = [each for each in every if KINDS[each.kind].fewest_tokens <= each.m <= _MOST_VALUES // max(each.n, each.k)]
    return sorted(every, key=lambda problem: draw() / KINDS[problem.kind].share)
