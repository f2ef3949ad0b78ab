"""A head that is tied to the embedding has no tensor. To quantize it, the converter reads the embedding twice."""

from dataclasses import replace

from ...policy import Policy
from ...quant.schemes import FLOAT_DTYPES
from ..architecture import families
from ..read.reader import Checkpoint

_EMBEDDINGS = (
    *("model.embed_tokens", "model.language_model.embed_tokens", "model.decoder.embed_tokens"),
    *("transformer.wte", "wte", "transformer.word_embeddings", "word_embeddings", "backbone.embeddings"),
    *("shared", "model.shared"),
)
_HEADS = dict.fromkeys(_EMBEDDINGS, "lm_head") | {"language_model.model.embed_tokens": "language_model.lm_head"}


def with_tied_head(checkpoint: Checkpoint, policy: Policy) -> Checkpoint:
    """The checkpoint with the embedding under the head's name too, if the head is tied and `policy` includes it."""
    if not _ties_an_lm_head(checkpoint.config) or any(
        f"{head}.weight" in checkpoint.tensors for head in _HEADS.values()
    ):
        return checkpoint
    for embedding, head in _HEADS.items():
        source = checkpoint.tensors.get(f"{embedding}.weight")
        names = head, f"{head}.weight"
        if source and source.dtype in FLOAT_DTYPES and policy.include.picks(*names) and not policy.ignore.picks(*names):
            return replace(checkpoint, tensors=checkpoint.tensors | {names[1]: replace(source, name=names[1])})
    return checkpoint


def head_beside(embedding: str) -> str | None:
    """The name that the head's weight has in a checkpoint with this embedding."""
    head = _HEADS.get(embedding.removesuffix(".weight"))
    return head and f"{head}.weight"


def _ties_an_lm_head(config: families.Config) -> bool:
    """transformers leaves the setting out of a config where it is true by default. Whisper's head is a `proj_out`."""
    key = "tie_word_embeddings"
    is_tied = config.get(key, families.text_config(config).get(key, True))
    return families.generates(config) and bool(is_tied) and not families.is_family(config, "whisper", "moonshine")
