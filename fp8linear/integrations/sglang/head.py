"""Gives a 16-bit output head an 8-bit copy, and has the model's `LogitsProcessor` take refined logits from it.

The head keeps SGLang's own method and weight, so it loads, ties and updates as without us.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...serving.decision import Rules
from ...serving.head import ServedHead, decline, is_wanted
from .engine import LogitsProcessor, VocabParallelEmbedding, get_exec


def refine(model: Any, rules: Rules) -> Callable[[], None] | None:
    """For a model that has loaded. It returns what renews the copy after an update."""
    options, report, processor = rules.options, rules.report, getattr(model, "logits_processor", None)
    table = getattr(getattr(model, "model", None), "embed_tokens", None)  # which is all that Gemma 2 has
    layer = getattr(model, "lm_head", table)
    if processor is None or not isinstance(layer, VocabParallelEmbedding) or rules.policy.ignore.picks("lm_head"):
        return None
    if "Unquantized" not in type(layer.quant_method).__name__ or not is_wanted(options, layer.weight):
        return None
    if reason := _why_not(processor):
        decline(options, report, reason)
        return None
    head = ServedHead(layer.weight, None, layer.shard_indices.num_org_elements, 1, options, report)
    processor._compute_lm_head = partial(_compute_lm_head, processor._compute_lm_head, head, layer)
    return lambda: head.renew(layer.weight)


def _why_not(processor: Any) -> str:
    settings = get_exec().deterministic
    if settings.enable_deterministic_inference or settings.rl_on_policy_target:
        return "results must not depend on the batch"
    if type(processor) is not LogitsProcessor or (processor.logit_scale or 1) < 0:
        return "the model computes logits in a way of its own"
    return "SGLang is to compute it in FP32" if processor.use_fp32_lm_head or processor.use_fp32_lm_head_output else ""


def _compute_lm_head(
    stock: Callable[..., Tensor],
    head: ServedHead,
    layer: Any,
    hidden_states: Tensor,
    lm_head: Any,
    embedding_bias: Tensor | None = None,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """SGLang expects logits of the head's type, which `is_draft` gives, unless they are bound for an FP32 buffer."""
    if lm_head is layer and not torch.compiler.is_compiling():  # a LoRA puts another module in its place
        is_fp32 = out is not None and out.dtype == torch.float32
        logits = head.logits(hidden_states, layer.weight, embedding_bias, is_draft=not is_fp32)
        if logits is not None:
            return logits
    return stock(hidden_states, lm_head, embedding_bias, out=out)
