"""A refined output head in an engine. The engine keeps and loads its 16-bit head, and this holds an 8-bit copy."""

import torch
from torch import Tensor

from ..ops import Packed, head
from ..paths.selection import is_timed
from .options import Options
from .report import Report

FEWEST_WEIGHTS = 2**26
"""On one rank. A smaller head saves less time on the GPU than its extra launches take on the host."""

MEMORY_SHARE = 0.03
"""The most that `auto` gives the copy, of the memory that the card has beside the weights."""


def is_wanted(options: Options, weight: Tensor) -> bool:
    """Whether to refine a head with this weight on each rank. All ranks of an engine give the same answer."""
    pays = is_timed(weight.device) and weight.numel() >= FEWEST_WEIGHTS
    return options.head == "refined" or (options.head == "auto" and pays)


def decline(options: Options, report: Report, reason: str) -> None:
    """A wanted head cannot be refined. That falls short only if the operator asked for it."""
    (report.leave_head if options.head == "refined" else report.pass_over_head)(reason)


def spare_bytes(device: torch.device) -> int:
    """Once the weights have loaded."""
    return torch.cuda.get_device_properties(device).total_memory - torch.cuda.memory_allocated(device)


class ServedHead:
    """One rank's rows. Ranks gather their logits, so one that can have no copy still gives them in FP32."""

    def __init__(
        self, weight: Tensor, bias: Tensor | None, vocabulary: int, ranks: int, options: Options, report: Report
    ) -> None:
        """The rows from `vocabulary` on are padding."""
        self.vocabulary, self.has_bias = vocabulary, bias is not None
        self.copy = _checked_copy(weight, bias, options, report)
        self._key = self.copy.layout.key if self.copy else ""
        self._copied: tuple[int, int] | None = head.version_of(weight)
        self.most_tokens = head.most_tokens(len(weight), weight.shape[1], ranks) if self.copy or ranks > 1 else 0
        if self.copy:
            report.refine_head(self.copy, self.most_tokens)

    def outdate(self) -> None:
        """The weight may be changing. The copy follows before the next logits."""
        self._copied = None

    def renew(self, weight: Tensor) -> None:
        """In place, since a draft's CUDA graphs hold the copy's address."""
        if self.copy:
            head.renew(self.copy, weight)
        self._copied = head.version_of(weight)

    def logits(self, x: Tensor, weight: Tensor, bias: Tensor | None, is_draft: bool = False) -> Tensor | None:
        """None if the engine's own head should serve this call.

        A draft's logits are rounded to the input's type, which an engine's buffers for them have. That takes one more
        pass over them, and changes only which tokens are proposed.
        """
        if self._copied != head.version_of(weight):
            self.renew(weight)
        most = self.most_tokens // 2 if is_draft else self.most_tokens
        fits = x.dtype == weight.dtype and (bias is None or bias.dtype == x.dtype) and self.has_bias != (bias is None)
        if not (fits and 0 < x.numel() <= most * weight.shape[1]):
            return None
        if self.copy is None:
            logits = head.plain_logits(x, weight, bias)
        else:
            logits = head.run_refined_logits(x, weight, *self.copy[:2], bias, self._key, self.vocabulary)
        return logits.to(x.dtype) if is_draft else logits


def _checked_copy(weight: Tensor, bias: Tensor | None, options: Options, report: Report) -> Packed | None:
    if options.head == "auto" and weight.numel() > MEMORY_SHARE * spare_bytes(weight.device):
        report.pass_over_head(f"its 8-bit copy would take over {MEMORY_SHARE:.0%} of the memory beside the weights")
        return None
    copy = head.copy_of(weight, options.path)
    if options.head == "auto" and copy.layout.path != "hopper":
        report.pass_over_head(f"we have not timed its 8-bit copy on the path {copy.layout.path}")
        return None
    try:
        head.prepare(copy, weight, bias)
    except head.CheckFailed as failure:
        report.leave_head(str(failure))
        return None
    return copy
