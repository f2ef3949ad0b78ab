"""Weights that were dequantized, and so still lie on the points to which they were rounded.

A small change to such weights, as merging an adapter makes, rounds back to the same points when they are quantized
again. So a dequantized module keeps a sample of its values, and is refused if they have changed. The sample is plain
data, which survives copies and pickles without fp8linear. In a checkpoint, the key `HISTORY` of the config stands in.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import Error
from ..quant.schemes import FLOAT_DTYPES
from .weight_view import HOW_TO_MERGE

SAMPLES = "_dequantized_samples"
HISTORY, UNCHANGED, CHANGED = "_fp8linear_dequantized", "unchanged", "changed"
IF_TRAINED_LONG = f"If the weights have moved by several 8-bit steps since, delete {HISTORY} from the config"

_SAMPLE_SIZE = 4096
_WOULD_BE_LOST = (
    f"dequantized and then changed, and quantizing it again would round a small change away; {HOW_TO_MERGE}"
)


def note_dequantized(module: nn.Module, weight_names: Iterable[str]) -> None:
    samples = {name: _sample(getattr(module, name)) for name in weight_names}
    vars(module)[SAMPLES] = {name: sample for name, sample in samples.items() if sample is not None}


def check_not_merged(module: nn.Module) -> None:
    if name := _changed_weight(module):
        cure = "If the weights are wholly new, load the state_dict into a newly built model"
        raise Error(f"its {name} was {_WOULD_BE_LOST}. {cure}")


def history_of(model: nn.Module) -> str | None:
    """What the config of `model` should say when it is saved. None if it has no module that was dequantized."""
    sampled = [module for module in model.modules() if SAMPLES in vars(module)]
    if not sampled:
        return None
    return CHANGED if noted_history(model) == CHANGED or any(map(_changed_weight, sampled)) else UNCHANGED


def noted_history(model: nn.Module) -> Any:
    """What the config of a model of transformers said when it was loaded."""
    return getattr(vars(model).get("config"), HISTORY, None)


def check_history(config: Mapping[str, Any]) -> None:
    """Before the 16-bit weights that belong to this config are quantized."""
    if config.get(HISTORY) == CHANGED:
        raise Error(f"the model was {_WOULD_BE_LOST}. {IF_TRAINED_LONG}")


def _changed_weight(module: nn.Module) -> str | None:
    for name, before in vars(module).get(SAMPLES, {}).items():
        now, before = _sample(getattr(module, name)), before.cpu()
        if now is not None and now.shape == before.shape:
            casts = (before.to(first).to(now.dtype) for first in FLOAT_DTYPES)  # casting the module is no such change
            if not any(torch.equal(now, cast) for cast in casts):
                return name
    return None


def _sample(weight: Tensor) -> Tensor | None:
    """None if the values are elsewhere: offloaded, or spread over ranks."""
    if weight.is_meta or type(weight.detach()) is not Tensor:
        return None
    step = weight.numel() // _SAMPLE_SIZE | 1  # odd, so that it does not stay in a few columns
    return weight.detach().flatten()[::step].to("cpu", copy=True)
