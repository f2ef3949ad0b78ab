"""Which of a model's parameters a load has left unfilled, and which of those the model cannot do without.

A parameter is missing only if the model does not report it as loaded and its values have not changed: models misreport
names, and a stored value may equal the initial one. Good checkpoints lack some parameters, which the model has
initialised itself or never uses. So only norms, the embedding and the head stop a load, and the rest get a warning.
"""

from collections import defaultdict
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn

from ...errors import Error
from .engine import BaseKVCacheMethod, ParallelLMHead, VocabParallelEmbedding, get_pp_group
from .identity import logger
from .report import listed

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
        self._before = {name: _sample(parameter) for name, parameter in _watched(model).items()}

    def check(self, model: nn.Module, reported: Collection[str]) -> None:
        watched = _watched(model)
        aliases = defaultdict(list)  # a tied weight is loaded under any one of its names
        for name, parameter in watched.items():
            aliases[id(parameter)].append(name)

        def is_filled(name: str) -> bool:
            return name in reported or self._before.get(name) != _sample(watched[name])

        missing = [names for names in aliases.values() if not any(map(is_filled, names))]
        essential = self._essential(model)
        if fatal := [names[0] for names in missing if essential.intersection(names)]:
            raise Error(
                f"the checkpoint lacks {listed(fatal)}; download or convert the model again, or, if the model does "
                """without, pass --model-loader-extra-config '{"enable_weights_track": false}'"""
            )
        if missing:
            logger.warning(
                "fp8linear: the checkpoint did not fill %s; if the model answers badly, download or convert it again",
                listed([names[0] for names in missing]),
            )

    def _essential(self, model: nn.Module) -> set[str]:
        modules = dict(model.named_modules())
        norms = [name for name, module in modules.items() if type(module).__name__.endswith("Norm")]
        # vLLM demands the norms of a 16-bit model too, but for those inside a module that has a quantization method.
        exempt = tuple(f"{name}." for name, module in modules.items() if getattr(module, "quant_method", None))
        norms = [name for name in norms if not name.startswith(exempt)]
        heads = [name for name, module in modules.items() if isinstance(module, ParallelLMHead)]
        tables = [name for name, module in modules.items() if isinstance(module, VocabParallelEmbedding)]
        tables = [name for name in tables if name not in heads]
        # Models may build these on every pipeline stage, and a head that tying or pooling leaves unused.
        config, stage = self._config, get_pp_group()
        is_tied = any(getattr(each, "tie_word_embeddings", False) for each in (config.hf_config, config.hf_text_config))
        needs_table = stage.is_first_rank and len(tables) == 1
        needs_head = stage.is_last_rank and len(heads) == 1 and config.runner_type == "generate" and not is_tied
        owners = norms + (tables if needs_table else []) + (heads if needs_head else [])
        return {f"{name}.weight" for name in owners} | {f"{name}.bias" for name in norms}


def _watched(model: nn.Module) -> dict[str, Tensor]:
    """The parameters under all their names, but for those that our layers check and those that need not be stored."""
    found: dict[str, Tensor] = {}
    for prefix, module in model.named_modules(remove_duplicate=False):
        method = getattr(module, "quant_method", None)
        is_ours = hasattr(module, "fp8linear_shard")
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
