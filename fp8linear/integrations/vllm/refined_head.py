"""Gives a 16-bit output head an 8-bit copy, and has the model's `LogitsProcessor` take refined logits from it.

The head keeps vLLM's own method and weight. So it loads, ties and reloads as in stock vLLM, and any code that
multiplies by it in another way runs as written. The copy goes with the head's module, which a draft may borrow.
"""

import inspect
from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor, nn

from ...serving.head import ServedHead, decline, is_wanted
from .engine import LogitsProcessor, envs
from .head import find_head, why_16_bits, why_no_copy


def refine(model: nn.Module, config: Any, engine: Any, is_draft: bool) -> None:
    """For a model that has loaded. A draft may have no config of ours, and then gets its target's."""
    processors: list[Any] = [module for module in model.modules() if _is_known(module)]
    keeps_head = not is_draft or _keeps_its_head(model, engine)
    is_refined = keeps_head and _refine_own(model, config, engine, bool(processors))
    for processor in processors if is_refined or is_draft else ():
        processor._apply_head = partial(_apply_head, processor, processor._apply_head, is_draft)


def _is_known(module: Any) -> bool:
    """Whether it is vLLM's plain processor, as we have read it."""
    if type(module) is not LogitsProcessor or not {"_apply_head", "head_dtype", "scale"} <= set(dir(module)):
        return False
    return list(inspect.signature(module._apply_head).parameters) == ["lm_head", "hidden_states", "embedding_bias"]


def _keeps_its_head(draft: nn.Module, engine: Any) -> bool:
    """vLLM is about to replace any other draft's head with the target's."""
    method = getattr(engine.speculative_config, "method", "draft_model")
    return method == "draft_model" or bool(getattr(draft, "has_own_lm_head", False))


def _refine_own(model: Any, config: Any, engine: Any, has_processor: bool) -> bool:
    options, report = config.rules.options, config.rules.report
    layer, names = find_head(model, config, engine)
    if layer is None or config.rules.policy.ignore.picks(*names) or not is_wanted(options, layer.weight):
        return False
    reasons = {
        "results must not depend on the batch": envs.VLLM_BATCH_INVARIANT,
        "the model computes logits in a way of its own": config.quirks.has_own_logits or not has_processor,
    }
    own_reason = next((reason for reason, applies in reasons.items() if applies), "")
    if reason := why_16_bits(engine, config) or why_no_copy(engine) or own_reason:
        decline(options, report, reason)
        return False
    bias, rows = getattr(layer, "bias", None), layer.num_org_embeddings_per_partition
    layer.fp8linear_head = head = ServedHead(layer.weight, bias, rows, layer.tp_size, options, report)
    earlier = getattr(layer, "process_weights_after_loading", None)
    layer.process_weights_after_loading = partial(_renew, layer, earlier)  # which ends each of vLLM's updates
    load_weights = model.load_weights

    @wraps(load_weights)
    def outdating(*arguments: Any, **named: Any) -> Any:
        """A trainer may call this and nothing else."""
        head.outdate()
        return load_weights(*arguments, **named)

    model.load_weights = outdating
    return True


def _renew(layer: Any, earlier: Callable[[], None] | None) -> None:
    if earlier:
        earlier()
    layer.fp8linear_head.renew(layer.weight)


def _apply_head(
    processor: Any, stock: Any, is_draft: bool, lm_head: Any, hidden_states: Tensor, embedding_bias: Tensor | None
) -> Tensor:
    """A graph that vLLM compiles serves every batch, so it could not choose by the number of tokens."""
    head: ServedHead | None = getattr(lm_head, "fp8linear_head", None)
    is_plain = processor.head_dtype in (None, hidden_states.dtype) and processor.scale > 0
    if head is not None and is_plain and not torch.compiler.is_compiling():
        logits = head.logits(hidden_states, lm_head.weight, embedding_bias, is_draft)
        if logits is not None:
            return logits
    return stock(lm_head, hidden_states, embedding_bias)
