"""The layers that stay unquantized by default, told from their dotted names."""

import re
from functools import lru_cache

HEAD, ROUTER, TOWER = "output head", "router", "vision or audio tower"

_HEADS = ("lm_head", "embed_out", "output_projection", "proj_out", "classifier", "score", "qa_outputs", "cls", "head")
_NESTED_HEADS = frozenset({"lm_head", "pooler", "shared_head"})  # under any prefix
_ROUTERS = ("gate", "router", "shared_expert_gate")
_TOWER = re.compile(
    r"(^|_)(vision|visual|projector)|(audio|whisper|speech|sound|image)_(tower|encoder|model)"
    r"|^(image_embed|audio_embed|embed_audio|audio_language_adapter|connector|aligner|resampler|mlp1|vpm|apm)$"
    r"|^(qformer|merger|resampler_model|perception|(acoustic|semantic)_tokenizer_encoder)$"
)


@lru_cache(maxsize=4096)  # a model has few distinct parts, however many layers it has
def _marks_tower(part: str) -> bool:
    return _TOWER.search(part) is not None


def tower_of(name: str) -> str | None:
    """The part of `name` that marks a vision or audio tower, or its projection into the language model."""
    return next(filter(_marks_tower, name.split(".")), None)


def sensitive_role(name: str) -> str | None:
    """Why the linear layer called `name` stays unquantized by default, or None if it does not."""
    return TOWER if tower_of(name) else head_or_router(name)


def head_or_router(name: str) -> str | None:
    """The role of a layer within its own model or tower."""
    parts = name.split(".")
    if parts[0] in _HEADS or not _NESTED_HEADS.isdisjoint(parts) or name in ("output", "language_model.output"):
        return HEAD
    if parts[-1] in _ROUTERS or "router" in parts or "gate" in parts:
        return ROUTER
    return None
