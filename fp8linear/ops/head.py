"""The operator of a refined output head, and the 8-bit copy of the weight that it takes.

    torch.ops.fp8linear.refined_logits(x, weight, codes, scales, bias, layout, vocabulary)

All logits come from the copy, in FP32. Each token's likeliest are then redone from `weight`, among its first
`vocabulary` rows. With too many tokens for that to pay, `weight` gives them all.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any, Protocol
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from ..errors import Error
from ..kernels import head
from ..kernels.gemm import KernelGemm
from ..kernels.layout import parse_layout
from ..kernels.problem import Gemm
from ..kernels.small import plain_product
from ..paths import PATHS, self_check
from ..paths.self_check.head import HeadProblem
from ..quant.schemes import BLOCK_K, CHANNEL, INT8_ROTATED, ceil_div, round_up
from . import packed
from .dequantize import target_of
from .functional import quantize
from .library import WEIGHT, define
from .linear import check_operands, empty_product

_FEWEST_REFINED = 16  # tokens; even a head that is too small to gain refines that many, if someone asks for it
_VALUES_AT_ONCE = 2**24
_LOGIT_BYTES = 9  # six more are moved, but an H100 takes as long for them as for nine of a weight
_LINK_SLOWNESS = 9  # an H100's DRAM over its NVLink


class CheckFailed(Error):
    """The kernels gave a wrong result for a head, or its weight is not finite."""


class Owner(Protocol):
    def _follow_weight(self) -> None:
        """Make the copy again if the weight has changed."""


owners: WeakValueDictionary[int, Owner] = WeakValueDictionary()
"""By the address of each copy's codes. Compiled code runs none of a module's Python, so the operator asks for it."""


def most_tokens(n: int, k: int, ranks: int = 1) -> int:
    """Up to which batch the refined head is faster than the plain one, for N×K weights on each of `ranks`.

    It saves a byte for each weight. For each token it writes and reads FP32 logits where the plain head writes 16-bit
    ones, and reads the candidates' rows. Ranks also gather logits that are twice as large, and copy them into order.
    """
    gathering = 0 if ranks == 1 else n * (2 * (ranks - 1) * _LINK_SLOWNESS + 4 * ranks)
    return max(_FEWEST_REFINED, n * k // (_LOGIT_BYTES * n + 2 * head.GROUPS * head.PICKS * k + gathering))


def copy_of(weight: Tensor, path: str = "auto", batch_invariant: bool = False) -> packed.Packed:
    """A row that is not finite gives a logit that is not, and spoils no other."""
    quantized = quantize(weight.detach(), INT8_ROTATED, block=CHANNEL)
    return packed.pack(quantized, path=path, batch_invariant=batch_invariant, exact=True)


def version_of(weight: Tensor) -> tuple[int, int]:
    """Changes when the weight is replaced or written, except through `.data` or by a kernel that PyTorch cannot see."""
    return weight.data_ptr(), 0 if weight.is_inference() else weight._version


def renew(copy: packed.Packed, weight: Tensor) -> None:
    """Make `copy` that of `weight`, in place. It takes a few rows at a time, since a running engine has no room."""
    layout, step = copy.layout, round_up(ceil_div(_VALUES_AT_ONCE, copy.layout.k), BLOCK_K)
    whole = layout.k // BLOCK_K if PATHS[layout.path].has_kernels else 0

    def by_row(each: packed.Packed) -> tuple[Tensor, ...]:
        """Its tensors as [K block][row][bytes] or the like; see kernels/packing.py."""
        n, codes = each.layout.n, each.codes.view(-1)
        blocks, tail = codes[: whole * n * BLOCK_K], codes[whole * n * BLOCK_K :]
        return blocks.view(whole, n, BLOCK_K), tail.view(1, n, len(tail) // n), each.scales.view(1, -1)[:, :n]

    with torch.inference_mode():  # which may write to tensors of any mode
        for first in range(0, layout.n, step):
            for old, new in zip(by_row(copy), by_row(copy_of(weight[first : first + step], layout.path)), strict=True):
                old[:, first : first + step] = new


def prepare(copy: packed.Packed, weight: Tensor, bias: Tensor | None) -> None:
    """Compile all that any number of tokens needs, and check it on this very head. Raises `CheckFailed`."""
    layout = copy.layout
    gemm, refiner, most = bind(layout.key, weight.device, weight.dtype, bias is not None, head.has_aligned_rows(weight))
    if not isinstance(gemm, KernelGemm):
        return
    gemm.prepare()
    if not self_check.is_on():
        return
    fewest = {gemm.plan_for(m).kernel.source: m for m in range(most, 0, -1)}
    quantized = packed.unpack(*copy)
    if not quantized.scales.isfinite().all():
        raise CheckFailed("its weight holds NaN or infinite values")
    problem = HeadProblem(PATHS[layout.path], quantized, copy[:2], weight, bias, sorted(fewest.values()))
    if mistake := problem.failure_of((gemm, refiner)):
        raise CheckFailed(f"the path {layout.path} gave a wrong result in its self-check ({mistake})")


@cache
def bind(
    key: str, device: torch.device, dtype: torch.dtype, has_bias: bool, aligned: bool
) -> tuple[Gemm, Callable[..., None], int]:
    """The GEMM, what refines its results, and the most tokens that they serve."""
    gemm = packed.bind(key, device, dtype, torch.float32, dtype if has_bias else None, False)
    most = most_tokens(gemm.layout.n, gemm.layout.k)
    if not isinstance(gemm, KernelGemm) or (target := target_of(device)) is None:
        return gemm, head.refine, most
    return gemm, head.Refiner(replace(target, dependent=gemm.routes[0].target.dependent), dtype, aligned), most


def plain_logits(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """From the unquantized weight alone, without rounding the FP32 sums."""
    return plain_product(x, weight, bias, torch.float32)


def _check(x: Tensor, weight: Tensor, codes: Tensor, bias: Tensor | None, key: str, vocabulary: int) -> None:
    layout = parse_layout(key)
    check_operands(x, codes, bias, layout, layout.k)
    if weight.shape != (layout.n, layout.k) or weight.device != x.device or not 0 <= vocabulary <= layout.n:
        raise Error("the weight or the vocabulary does not belong to this layout; pass a head's own")
    if x.dtype != weight.dtype or (bias is not None and bias.dtype != weight.dtype):
        raise Error(f"the input is {x.dtype} and the weight {weight.dtype}; give both, and any bias, the same type")


def run_refined_logits(
    x: Tensor, weight: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None, key: str, vocabulary: int
) -> Tensor:
    """The operator, for a copy that is known to be up to date."""
    _check(x, weight, codes, bias, key, vocabulary)
    weight, bias = weight.contiguous(), None if bias is None else bias.contiguous()
    gemm, refiner, most = bind(key, x.device, x.dtype, bias is not None, head.has_aligned_rows(weight))
    n, k = weight.shape
    m = x.numel() // k
    if not 0 < m <= most:
        return plain_logits(x, weight, bias)
    tokens, logits = x if x.dim() == 2 else x.reshape(m, k), x.new_empty((m, n), dtype=torch.float32)
    gemm.linear(tokens, codes, scales, bias, logits)
    refiner(logits, tokens, weight, bias, vocabulary)
    return logits if x.dim() == 2 else logits.view(*x.shape[:-1], n)


def _run_up_to_date(x: Tensor, weight: Tensor, codes: Tensor, *others: Any) -> Tensor:
    if (owner := owners.get(codes.data_ptr())) is not None:
        owner._follow_weight()
    return run_refined_logits(x, weight, codes, *others)


def _fake(
    x: Tensor, weight: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None, key: str, vocabulary: int
) -> Tensor:
    _check(x, weight, codes, bias, key, vocabulary)
    return empty_product(x, key, torch.float32)


define(f"refined_logits(Tensor x, Tensor weight, {WEIGHT}, int vocabulary) -> Tensor", _run_up_to_date, _fake)
