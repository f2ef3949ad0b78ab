"""Launches csrc/head/refine.cu, which redoes the likeliest logits of an 8-bit head; and the same in plain PyTorch."""

from ctypes import Structure, c_int32, c_int64, c_void_p
from functools import lru_cache

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..cuda import driver
from ..cuda.compiler import Source
from ..cuda.targets import Target
from .gemm import MOST_CALLS
from .quantizer import C_TYPES, is_aligned, readable

GROUPS, PICKS = 8, 6
"""A token's ids fall into that many groups, and that many of each group are redone."""

THREADS, RUN, KEPT = 512, 32, 2  # of a block; the neighbouring ids of one group; the ids that a thread keeps

_NOT_PICKED = torch.iinfo(torch.int64).min


class RefineArguments(Structure):
    """csrc/head/refine.cu."""

    __slots__ = ()
    _fields_ = [
        *((name, c_void_p) for name in ("logits", "tokens", "weight", "bias")),
        ("stride", c_int64),
        *((name, c_int32) for name in ("n", "k", "vocabulary")),
    ]


def source_for(target: str, dtype: torch.dtype, aligned: bool) -> Source:
    sizes = {"GROUPS": GROUPS, "THREADS": THREADS, "PICKS": PICKS}
    return Source.of("head_refine", target, {"VALUE": C_TYPES[dtype], "ALIGNED": aligned, **sizes})


def candidates(logits: Tensor) -> Tensor:
    """The ids that the kernel picks from M×N FP32 logits, M×(GROUPS·PICKS). A place that stays empty holds -1."""
    (m, n), stride = logits.shape, GROUPS * THREADS
    logits = pad(logits, (0, -n % stride + stride), value=-torch.inf)
    bits = (logits + 0.0).view(torch.int32).long()
    ranks = torch.where(bits < 0, -(bits & 0x7FFFFFFF), bits)
    keys = ranks * 2**32 + (2**31 - torch.arange(logits.shape[1], device=logits.device))
    kept = keys.where(logits > -torch.inf, _NOT_PICKED).view(m, -1, stride).topk(KEPT, dim=1).values
    picked = kept.view(m, -1, GROUPS, RUN).transpose(1, 2).flatten(2).topk(PICKS).values.flatten(1)
    return (2**31 - picked % 2**32).where(picked != _NOT_PICKED, -1)


def redone(ids: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """The logits of each token's own `ids`, in FP64."""
    sums = torch.stack([weight[own].double() @ token.double() for own, token in zip(ids, x, strict=True)])
    return sums if bias is None else sums + bias[ids]


def refine(logits: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, vocabulary: int) -> None:
    """What the kernel does to the M×N `logits` of the M×K `x`, but for the order of each sum."""
    ids = candidates(logits[:, :vocabulary])
    tokens, places = (ids >= 0).nonzero(as_tuple=True)
    logits[tokens, ids[tokens, places]] = redone(ids, x, weight, bias)[tokens, places].float()


class Refiner:
    """`refine` by the kernel, for one type on one device. All its tensors but `x` are contiguous."""

    def __init__(self, target: Target, dtype: torch.dtype, aligned: bool) -> None:
        self._target, self._aligned = target, aligned
        (self._kernel,) = driver.load([source_for(target.name, dtype, aligned)], target.index)

    def __call__(self, logits: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, vocabulary: int) -> None:
        n, k = weight.shape
        x, stride = readable(x, k, self._aligned)
        at = logits.data_ptr(), x.data_ptr(), weight.data_ptr(), 0 if bias is None else bias.data_ptr()
        driver.queue(_calls(self, len(logits), *at, stride, n, k, vocabulary), self._target.index)


def has_aligned_rows(weight: Tensor) -> bool:
    return is_aligned(weight.shape[1], 0) and weight.data_ptr() % 16 == 0


@lru_cache(MOST_CALLS)
def _calls(refiner: Refiner, m: int, *arguments: int) -> tuple[driver.Call]:
    launch = driver.Launch(refiner._kernel, (GROUPS, m), THREADS, dependent=refiner._target.dependent)
    return (launch.with_arguments(RefineArguments(*arguments)),)
