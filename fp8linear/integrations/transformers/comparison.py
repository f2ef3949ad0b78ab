"""How far a quantized language model's predictions lie from the original's."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Any

import torch

from ...checkpoint.devices import choose_device
from ...checkpoint.files import Source, file_errors
from ...errors import Error
from ...nn.linear import QuantLinear
from .loading import load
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


def load_for_comparison(folder: Source, device: str) -> Any:
    """In BF16 on a GPU. In FP32 on a CPU, most of which multiply BF16 far more slowly."""
    place = choose_device(device)
    return load(folder, place, torch.float32 if place.type == "cpu" else torch.bfloat16, "auto", None, ())


@torch.no_grad()
def compare_models(
    original: Any, others: Sequence[Any], tokens: list[int], progress: Callable[[int, int], None] | None = None
) -> list[Comparison]:
    """Each of `others` against `original`, on the same tokens."""
    if len(tokens) < 2:
        raise Error(f"the text has {len(tokens)} tokens; pass a longer one")
    ids, count, size = torch.tensor(tokens), len(tokens) - 1, WINDOW
    for model in (original, *others):
        if not model.can_generate() or model.config.is_encoder_decoder:
            raise Error(f"a {type(model).__name__} does not predict next tokens; compare causal language models")
        check_tokens(model, ids)
        size = min(size, context_length(model) or size)
    sums = torch.zeros(len(others), 4, dtype=torch.float64)
    for start in range(0, count, size):
        targets = ids[start + 1 : start + 1 + size]
        window = ids[None, start : start + len(targets)]
        logits = (model(window.to(model.device), use_cache=False).logits[0] for model in (original, *others))
        expected = next(logits)
        for total, actual in zip(sums, logits, strict=True):
            if actual.shape != expected.shape:
                raise Error("the models differ in the size of their vocabulary; pass two forms of one model")
            parts = (tensor.to(expected.device).split(_POSITIONS_AT_ONCE) for tensor in (expected, actual, targets))
            for piece in zip(*parts, strict=True):
                total += _sums(*piece).cpu()
        if progress is not None:
            progress(start + len(targets), count)
    if not sums.isfinite().all():
        raise Error("a model's predictions hold NaN or infinity; `fp8linear convert` names any NaN weight")
    sums /= count
    sums[:, 2:].exp_()
    return [
        Comparison(count, kl, agreement, before, after, paths_of(model))
        for (kl, agreement, before, after), model in zip(sums.tolist(), others, strict=True)
    ]


def _sums(original: torch.Tensor, quantized: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    p, q = original.float().log_softmax(-1), quantized.float().log_softmax(-1)
    kl = torch.where(p == -math.inf, 0.0, p.exp() * (p - q)).sum(-1)
    losses = (-log_probabilities.gather(1, targets[:, None])[:, 0] for log_probabilities in (p, q))
    return torch.stack([kl, (p.argmax(-1) == q.argmax(-1)).float(), *losses]).double().sum(1)
