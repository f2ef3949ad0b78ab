"""Weights that were dequantized, and so still lie on the points to which they were rounded.

A small change to such weights, as merging an adapter makes, rounds back to the same points when they are quantized
again. So a dequantized module keeps a sample of its values, and is refused if they have changed. The sample is plain
data, which survives copies and pickles without fp8linear.
"""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from ..errors import Error
from ..quant.schemes import FLOAT_DTYPES
from .weight_view import HOW_TO_MERGE

SAMPLES = "_dequantized_samples"
_SAMPLE_SIZE = 4096


def note_dequantized(module: nn.Module, weight_names: Iterable[str]) -> None:
    weights = {name: getattr(module, name) for name in weight_names}
    vars(module)[SAMPLES] = {name: _sample(weight) for name, weight in weights.items() if not weight.is_meta}


def check_not_merged(module: nn.Module) -> None:
    for name, before in vars(module).get(SAMPLES, {}).items():
        now, before = _sample(getattr(module, name)), before.cpu()
        casts = (before.to(first).to(now.dtype) for first in FLOAT_DTYPES)  # casting the module is no such change
        if now.shape == before.shape and not any(torch.equal(now, cast) for cast in casts):
            raise Error(
                f"its {name} was dequantized and then changed, and quantizing it again would round a small change "
                f"away; {HOW_TO_MERGE}. If the weights are wholly new, load the state_dict into a newly built model"
            )


def _sample(weight: Tensor) -> Tensor:
    step = weight.numel() // _SAMPLE_SIZE | 1  # odd, so that it does not stay in a few columns
    return weight.detach().flatten()[::step].to("cpu", copy=True)
