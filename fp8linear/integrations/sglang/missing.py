"""The parameters that a load has left unfilled, among those that our own layers do not check.

SGLang's models report nothing of what they load. So the first value of each stored tensor is made NaN beforehand.
"""

from collections.abc import Iterator
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

from ...errors import Error
from ...serving.missing import HOLD_NAN, NEEDED
from ...serving.report import listed
from .engine import FusedMoE, ParallelLMHead, VocabParallelEmbedding, get_parallel
from .sources import study

_NEVER_STORED = ("whisper", "part 1 of ", "bias")  # its keys have none


def mark(model: nn.Module, model_config: Any) -> None:
    for _, value in _first_values(model, model_config):
        value.fill_(torch.nan)


def check(model: nn.Module, model_config: Any) -> None:
    if missing := [name for name, value in _first_values(model, model_config) if value.float().isnan()]:
        raise Error(f"the checkpoint lacks {listed(missing)}; download or convert the model again")


def _first_values(model: nn.Module, model_config: Any) -> Iterator[tuple[str, Tensor]]:
    kind: type = type(model)
    unused = study(kind).unused
    for prefix, module in model.named_modules():
        for leaf, param in module.named_parameters(recurse=False):
            is_ours = hasattr(module, "fp8linear_weight") and leaf != "bias"
            is_optional = getattr(module, "quant_method", None) is not None and not NEEDED.search(leaf)
            holds_nan = param.dtype in HOLD_NAN and param.numel() > 0
            is_idle = prefix.rpartition(".")[2] in unused or not _is_used(module, model_config)
            if holds_nan and not (is_ours or is_optional or is_idle):
                for piece, place in _pieces(module, leaf, param):
                    if (model_config.hf_config.model_type, piece, leaf) != _NEVER_STORED:
                        yield f"{piece}{prefix}.{leaf}", param.data[(*place, *[0] * (param.dim() - len(place)))]


def _is_used(module: nn.Module, model_config: Any) -> bool:
    """Models may build these on every pipeline stage, and a head that tying or pooling leaves unused."""
    stage = get_parallel().pp_group
    if isinstance(module, ParallelLMHead):
        is_tied = getattr(model_config.hf_config, "tie_word_embeddings", False)
        return stage.is_last_rank and model_config.is_generation and not is_tied
    return stage.is_first_rank or not isinstance(module, VocabParallelEmbedding)


def _pieces(module: Any, leaf: str, param: Tensor) -> list[tuple[str, tuple[int, ...]]]:
    """Where each stored tensor that SGLang joins into the parameter starts."""
    if isinstance(module, FusedMoE) and param.dim() == 3:
        rows = (0, param.shape[1] // 2) if leaf.startswith("w13") else (0,)
        return [(f"local expert {expert} of ", (expert, row)) for expert in range(len(param)) for row in rows]
    widths = getattr(module, "output_partition_sizes", ())
    if len(widths) > 1 and param.dim() and len(param) == sum(widths):
        return [(f"part {part} of ", (row,)) for part, row in enumerate(accumulate(widths[:-1], initial=0))]
    return [("", ())]
