"""What a module's dotted name says: whether a pattern picks it, and whether it is best left unquantized."""

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase

from .errors import Error

_HEADS = ("lm_head", "embed_out", "output_projection", "proj_out", "classifier", "score", "qa_outputs", "cls", "head")
_ROUTERS = ("gate", "router", "shared_expert_gate")
_TOWER = re.compile(
    r"(^|_)(vision|visual|projector)|audio_(tower|encoder|model)"
    r"|^(image_embed|audio_embed|connector|aligner|resampler|mlp1|vpm)$"
)


def matches(pattern: str, name: str) -> bool:
    """Whether `pattern` picks the module `name` or a module that holds it.

    A pattern is a run of whole dotted parts, under any prefix: `mlp.gate` picks `model.layers.0.mlp.gate` and not
    `mlp.gate_proj`. It may hold `*` and `?`. After `re:` comes a regular expression, anchored at the start.
    """
    if pattern.startswith("re:"):
        try:
            return re.match(pattern[3:], name) is not None
        except re.error as error:
            raise Error(f"the pattern {pattern!r} is not a regular expression ({error}); correct it") from None
    parts = f".{pattern.strip('.')}."
    if "*" in parts or "?" in parts or "[" in parts:
        return fnmatchcase(f".{name}.", f"*{parts}*")
    return parts in f".{name}."


def as_patterns(patterns: str | Iterable[str]) -> list[str]:
    """A lone pattern need not come in a list."""
    return [patterns] if isinstance(patterns, str) else list(patterns)


def matches_any(patterns: Iterable[str], name: str) -> bool:
    return any(matches(pattern, name) for pattern in patterns)


def tower_of(name: str) -> str | None:
    """The part of `name` that marks a vision or audio tower, or its projection into the language model."""
    return next((part for part in name.split(".") if _TOWER.search(part)), None)


def sensitive_role(name: str) -> str | None:
    """Why the linear layer called `name` stays unquantized by default, or None if it does not."""
    parts = name.split(".")
    if tower_of(name):
        return "vision or audio tower"
    if parts[0] in _HEADS or "lm_head" in parts or "pooler" in parts or name in ("output", "language_model.output"):
        return "output head"
    if parts[-1] in _ROUTERS or "router" in parts or parts[-2:-1] == ["gate"]:
        return "router"
    return None
