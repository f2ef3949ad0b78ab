"""How far a quantized language model's predictions lie from the original's."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Any

import torch

from ...checkpoint.files import file_errors
from ...errors import Error
from ...linear import QuantLinear
from .text import check_tokens, context_length

WINDOW = 512
"""The text is cut into windows of at most this many tokens, and each is predicted with no memory of the last."""

_TEXT_LIMIT = 100_000_000
_POSITIONS_AT_ONCE = 64  # bounds the FP32 log-probabilities, which have a column for every word of the vocabulary


@dataclass(frozen=True)
class Comparison:
    tokens: int  # the predictions that were compared
    kl: float  # mean KL(original ‖ quantized), in nats a token
    top1_agreement: float
    original_perplexity: float
    quantized_perplexity: float
    path: str  # on which the quantized model ran


def read_text(file: Path | None) -> str:
    """A text file's content, or the built-in sample."""
    if file is None:
        return resources.files(__package__).joinpath("sample.txt").read_text(encoding="utf-8")
    with file_errors(file), file.open("rb") as stream:
        data = stream.read(_TEXT_LIMIT + 1)
    if len(data) > _TEXT_LIMIT:
        raise Error(f"{file}: past the limit of {_TEXT_LIMIT:,} bytes for a text; pass a part of it")
    try:
        text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise Error(f"{file}: byte {error.start} is not UTF-8; save the text as UTF-8") from None
    return text.replace("\r\n", "\n")


def paths_of(model: torch.nn.Module) -> str:
    paths = {module.path for module in model.modules() if isinstance(module, QuantLinear)}
    return ", ".join(sorted(paths)) or "unquantized"


@torch.no_grad()
def compare_models(
    original: Any, quantized: Any, tokens: list[int], progress: Callable[[int, int], None] | None = None
) -> Comparison:
    for model in (original, quantized):
        if not model.can_generate() or model.config.is_encoder_decoder:
            raise Error(f"a {type(model).__name__} does not predict next tokens; compare causal language models")
    if len(tokens) < 2:
        raise Error(f"the text has {len(tokens)} tokens; pass a longer one")
    ids = torch.tensor(tokens)
    check_tokens(original, ids)
    check_tokens(quantized, ids)
    size = min(WINDOW, context_length(original) or WINDOW, context_length(quantized) or WINDOW)
    sums = torch.zeros(4, dtype=torch.float64)
    for start in range(0, len(ids) - 1, size):
        targets = ids[start + 1 : start + 1 + size]
        window = ids[None, start : start + len(targets)]
        ours, theirs = (model(window.to(model.device), use_cache=False).logits[0] for model in (original, quantized))
        if ours.shape != theirs.shape:
            raise Error(f"the models have {ours.shape[1]} and {theirs.shape[1]} words; pass two forms of one model")
        for piece in zip(*(tensor.split(_POSITIONS_AT_ONCE) for tensor in (ours, theirs, targets)), strict=True):
            sums += _sums(*(tensor.to(ours.device) for tensor in piece)).cpu()
        if progress is not None:
            progress(start + len(targets), len(ids) - 1)
    if not sums.isfinite().all():
        raise Error("a model's predictions hold NaN or infinity; look for a NaN weight with `fp8linear convert`")
    kl, agreement, original_loss, quantized_loss = (sums / (len(ids) - 1)).tolist()
    perplexities = (math.exp(min(loss, 700)) for loss in (original_loss, quantized_loss))
    return Comparison(len(ids) - 1, kl, agreement, next(perplexities), next(perplexities), paths_of(quantized))


def _sums(original: torch.Tensor, quantized: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    p, q = original.float().log_softmax(-1), quantized.float().log_softmax(-1)
    kl = torch.where(p == -math.inf, 0.0, p.exp() * (p - q)).sum(-1)
    losses = (-log_probabilities.gather(1, targets[:, None])[:, 0] for log_probabilities in (p, q))
    return torch.stack([kl, (p.argmax(-1) == q.argmax(-1)).float(), *losses]).double().sum(1)
