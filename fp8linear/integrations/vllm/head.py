"""An output head in 8 bits: one that the `include` option names, or one that our converter has stored so."""

from collections.abc import Sequence
from typing import Any

from vllm.config import get_current_vllm_config

from ...quant.schemes import INT8_ROTATED
from .methods import CheckpointMethod, OffloadedMethod, Serving
from .shard import PartId, Storage, StoredShard


def head_method(config: Any, prefix: str, names: Sequence[str]) -> Any:
    """Our method for a `ParallelLMHead`, or None to leave it to vLLM. Every writer of ours rotates a head."""
    encoding = config.dialect and config.dialect.encoding_of(*names)
    is_stored = bool(encoding and encoding.scheme.rotated)
    is_wanted = is_stored or (config.policy.include.picks(*names) and not _is_anothers(config, names))
    if not is_wanted or config.policy.ignore.picks(*names) or prefix.rpartition(".")[2] != "lm_head":
        return None
    if reason := _why_16_bits(get_current_vllm_config()):
        return config.report.leave_head(reason)
    serving = Serving(config.options.path, False, config.report, [prefix])
    if is_stored:
        return StoredHeadMethod(serving, Storage(encoding, config.scale_name(encoding)))
    return OffloadedMethod(serving, INT8_ROTATED)


def _is_anothers(config: Any, names: Sequence[str]) -> bool:
    """Whether the checkpoint's config names the head as quantized in some other way."""
    groups = config.dialect.groups if config.dialect else ()
    return any(group.targets.picks(*names, "ParallelLMHead") for group in groups)


def _why_16_bits(engine: Any) -> str:
    """In each of these cases vLLM reads the head's weight itself."""
    model = engine.model_config
    reasons = {
        "it is tied to the embedding": any(
            getattr(each, "tie_word_embeddings", False) for each in (model.hf_config, model.hf_text_config)
        ),
        "the model does not sample tokens one by one": model.runner_type != "generate" or model.is_diffusion,
        "the model computes logits in another type": model.head_dtype != model.dtype,
        "LoRA is enabled": engine.lora_config is not None,
        "a draft model may read it": engine.speculative_config is not None,
    }
    return next((reason for reason, applies in reasons.items() if applies), "")


class HeadShard(StoredShard):
    """Rotated scales have a row for each token, so vLLM's loader cuts and pads them as it does the codes."""

    def _stored_rows(self, part: PartId) -> int:
        return self.layer.org_vocab_size


class StoredHeadMethod(CheckpointMethod):
    shard_class = HeadShard
