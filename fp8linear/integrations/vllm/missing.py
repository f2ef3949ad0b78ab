"""Which of a model's parameters a load has left unfilled, and which of those the model cannot do without.

A parameter is missing only if the model does not report it as loaded and its values have not changed: models misreport
names, and a stored value may equal the initial one. That stops the start, but for what stock vLLM leaves unfilled by
design: a table that this pipeline stage or a tied head does not use, and what a quantization method can do without.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

from ...errors import Error
from ...serving.missing import HOLD_NAN, NEEDED
from ...serving.report import listed
from .engine import (
    BaseKVCacheMethod,
    LinearBase,
    ParallelLMHead,
    QKVParallelLinear,
    RoutedExperts,
    VocabParallelEmbedding,
    get_pp_group,
)
from .identity import logger
from .weights import shards_plainly

_SAMPLES = 64
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


class Inventory:
    """Made when the model has been built, before it loads."""

    def __init__(self, model: nn.Module, model_config: Any) -> None:
        self._config = model_config
        # vLLM leaves these uninitialised, and memory that is used again may already hold the stored values.
        for module in model.modules():
            if isinstance(module, VocabParallelEmbedding) and hasattr(module, "weight"):  # heads too
                module.weight.data.zero_()
        for *_, value in _pieces(model):
            value.fill_(torch.nan)
        self._before = {name: _sample(parameter) for name, parameter in _watched(model).items()}

    def check(self, model: nn.Module, reported: Collection[str] | None) -> None:
        """`reported` are the names that the model says it has loaded. Some models do not say."""
        watched = _watched(model)
        aliases = defaultdict(list)  # a tied weight is loaded under any one of its names
        for name, parameter in watched.items():
            aliases[id(parameter)].append(name)

        def is_filled(name: str) -> bool:
            return reported is None or name in reported or self._before.get(name) != _sample(watched[name])

        missing = [names for names in aliases.values() if not any(map(is_filled, names))]
        optional = self._optional(model)
        fatal = [names[0] for names in missing if not optional.issuperset(names)]
        whole = {name for names in missing for name in names}
        fatal += [
            f"{piece} of {name}" for name, piece, value in _pieces(model) if name not in whole and value.float().isnan()
        ]
        if fatal:
            raise Error(
                f"the checkpoint lacks {listed(fatal)}; download or convert the model again, or, if the model does "
                """without, pass --model-loader-extra-config '{"enable_weights_track": false}'"""
            )
        if missing:
            logger.info("fp8linear: the checkpoint leaves out %s, as it may", listed([names[0] for names in missing]))

    def _optional(self, model: nn.Module) -> set[str]:
        modules = dict(model.named_modules(remove_duplicate=False))
        # vLLM itself demands every parameter of a 16-bit model, but for those in a module with a quantization method.
        optional = {
            name
            for prefix, module in modules.items()
            if getattr(module, "quant_method", None)
            for name, _ in module.named_parameters(prefix, remove_duplicate=False)
        }
        optional -= {
            name
            for prefix, module in modules.items()
            if isinstance(module, LinearBase | RoutedExperts)
            for name, _ in module.named_parameters(prefix, recurse=False, remove_duplicate=False)
            if NEEDED.search(name)
        }
        heads = {module: name for name, module in modules.items() if isinstance(module, ParallelLMHead)}
        tables = {
            each: name
            for name, each in modules.items()
            if isinstance(each, VocabParallelEmbedding) and each not in heads
        }
        # Models may build these on every pipeline stage, and a head that tying or pooling leaves unused.
        config, stage = self._config, get_pp_group()
        is_tied = any(getattr(each, "tie_word_embeddings", False) for each in (config.hf_config, config.hf_text_config))
        needs_head = stage.is_last_rank and config.runner_type == "generate" and not is_tied and len(heads) == 1
        used = [*(tables.values() if stage.is_first_rank else ()), *(heads.values() if needs_head else ())]
        return optional - {f"{name}.weight" for name in used}


def _pieces(model: nn.Module) -> Iterator[tuple[str, str, Tensor]]:
    """The first value of each stored tensor that vLLM's own methods join into one parameter, with both their names."""
    for prefix, layer in model.named_modules():
        for leaf, param in layer.named_parameters(recurse=False):
            is_ours = hasattr(layer, "fp8linear_weight") and leaf != "bias"
            if not is_ours and not param.is_meta and param.dtype in HOLD_NAN:
                yield from ((f"{prefix}.{leaf}", *piece) for piece in _pieces_of(layer, leaf, param.data))


def _pieces_of(layer: Any, leaf: str, data: Tensor) -> Iterator[tuple[str, Tensor]]:
    """Attention often has no bias for its keys."""
    if type(layer) is RoutedExperts and leaf in ("w13_weight", "w2_weight") and data.dim() == 3:
        moe = layer.moe_config
        if moe.intermediate_size_per_partition == moe.intermediate_size_per_partition_unpadded:
            parts = data.chunk(moe.w13_num_shards if leaf == "w13_weight" else 1, 1)
            yield from (
                (f"local expert {expert}", value) for part in parts for expert, value in enumerate(part[:, 0, 0])
            )
    elif leaf in ("weight", "bias") and shards_plainly(layer) and len(parts := getattr(layer, "shard_ids", ())) > 1:
        widths = layer.output_partition_sizes
        is_all_stored = isinstance(layer, QKVParallelLinear) or widths == [widths[0]] * 2  # other parts may be padding
        for part, start, width in zip(parts, accumulate(widths, initial=0), widths, strict=False):
            if is_all_stored and width and len(data) >= sum(widths) and (part, leaf) != ("k", "bias"):
                yield f"part {part}", data[(start, *[0] * (data.dim() - 1))]


def _watched(model: nn.Module) -> dict[str, Tensor]:
    """The parameters under all their names, but for those that our layers check and those that need not be stored."""
    found: dict[str, Tensor] = {}
    for prefix, module in model.named_modules(remove_duplicate=False):
        method = getattr(module, "quant_method", None)
        is_ours = hasattr(module, "fp8linear_weight")
        if isinstance(method, BaseKVCacheMethod) or (getattr(method, "uses_meta_device", False) and not is_ours):
            continue
        for name, parameter in module.named_parameters(prefix, recurse=False, remove_duplicate=False):
            if not is_ours or name.endswith("bias"):
                found[name] = parameter
    return {name: tensor for name, tensor in found.items() if not nn.parameter.is_lazy(tensor) and tensor.numel()}


def _sample(parameter: Tensor) -> list[int]:
    """A few values from all over the tensor. As bits, because fresh memory may hold NaNs."""
    if parameter.is_meta:
        return []
    bits = parameter.data.view(_INTEGERS.get(parameter.element_size(), torch.int64)).flatten()
    return bits[:: len(bits) // _SAMPLES + 1].tolist()
