"""The prompts that `verify` sends, and how far two engines' answers lie apart."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from statistics import fmean
from typing import Any

from ...checkpoint.folder.files import file_errors
from ...errors import Error
from .server import CANDIDATES, Candidates

TOLERANCE = 3
"""A divergence grows with the square of an error, so this admits errors up to 1.7 times those of FP8 rounding."""

MOST_PROMPTS = 256

Prompt = dict[str, Any]
"""As vLLM's /tokenize takes it."""


@dataclass(frozen=True)
class Difference:
    """From stock's predictions, at the same positions of the same text."""

    tokens: int
    kl: float  # the flag's mean divergence, in nats a token
    expected_kl: float  # that of stock with FP8 rounding added
    top1_agreement: float
    expected_top1_agreement: float
    passed: bool


def difference(stock: Sequence[Candidates], flag: Sequence[Candidates], control: Sequence[Candidates]) -> Difference:
    pairs = [list(zip(stock, other, strict=True)) for other in (flag, control)]
    kl, expected = (fmean(divergence(*pair) for pair in each) for each in pairs)
    same, expected_same = (fmean(_likeliest(p) == _likeliest(q) for p, q in each) for each in pairs)
    return Difference(len(stock), kl, expected, same, expected_same, kl <= TOLERANCE * expected)


def divergence(stock: Candidates, other: Candidates) -> float:
    """A lower bound of KL(stock ‖ other), from the terms p·log(p/q) − p + q, none of which is negative.

    A token that the other did not list is at most as likely as its last candidate.
    """
    ceiling = sorted(other.values(), reverse=True)[:CANDIDATES][-1]
    pairs = ((p, other.get(token, min(p, ceiling))) for token, p in stock.items())
    return sum(math.exp(p) * (p - q - 1) + math.exp(q) for p, q in pairs)


def _likeliest(candidates: Candidates) -> int:
    return max(sorted(candidates), key=candidates.__getitem__)  # 16-bit logits often tie


def read_prompts(file: Path | None) -> list[Prompt]:
    """One a line: plain text, or in a .jsonl file an object with `prompt` or `messages`."""
    if file is None:
        sample = resources.files("fp8linear").joinpath("integrations/transformers/sample.txt")
        return [{"prompt": paragraph} for paragraph in sample.read_text(encoding="utf-8").strip().split("\n\n")]
    try:
        with file_errors(file):
            text = file.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise Error(f"{file}: byte {error.start} is not UTF-8; save the prompts as UTF-8") from None
    lines = {number: line for number, line in enumerate(text.split("\n"), 1) if line.strip()}
    if not 0 < len(lines) <= MOST_PROMPTS:
        raise Error(f"{file}: it has {len(lines)} prompts; give 1 to {MOST_PROMPTS}, one a line")
    if file.suffix.lower() != ".jsonl":
        return [{"prompt": line} for line in lines.values()]
    return [_parse(line, f"{file}, line {number}") for number, line in lines.items()]


def _parse(line: str, place: str) -> Prompt:
    cure = 'give {"prompt": "..."} or {"messages": [...]}'
    try:
        entry = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise Error(f"{place}: not JSON ({error}); {cure}") from None
    match entry:
        case {"messages": [_, *_] as messages}:
            return {"messages": messages}
        case {"prompt": str(text)} if text.strip():
            return {"prompt": text}
    raise Error(f"{place}: no prompt here; {cure}")
