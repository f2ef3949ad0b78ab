"""Weights that were dequantized, and so still lie on the points to which they were rounded.

A small change to such weights, as merging an adapter makes, rounds back to the same points when they are quantized
again. So a dequantized module keeps a sample of its values, and is refused if they have changed. The sample is plain
data, which survives copies and pickles without fp8linear. In a checkpoint, the key `HISTORY` of the config stands in.
Other programs copy that key as it is, so `ROWS` beside it has checksums by which their changes show.
"""

import re
import zlib
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from ..errors import Error
from ..quant.schemes import FLOAT_DTYPES
from .weight_view import HOW_TO_MERGE

SAMPLES = "_dequantized_samples"
HISTORY, UNCHANGED, CHANGED = "_fp8linear_dequantized", "unchanged", "changed"
ROWS = "_fp8linear_dequantized_rows"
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


def check_history(config: Mapping[str, Any], folder: Path | None = None) -> None:
    """Before the 16-bit weights that belong to this config are quantized."""
    if has_changed(config, folder):
        raise Error(f"the model was {_WOULD_BE_LOST}. {IF_TRAINED_LONG}")


def has_changed(config: Mapping[str, Any], folder: Path | None = None) -> bool:
    """`folder` holds the weights. By default it is the one that transformers read the config from."""
    rows, place = config.get(ROWS), folder or config.get("_name_or_path")
    if config.get(HISTORY) != UNCHANGED or not isinstance(rows, Mapping) or not place:
        return config.get(HISTORY) == CHANGED
    return any(_checksum(matrix) != rows[name] for name, matrix in _matrices(Path(place)).items() if name in rows)


def sample_rows(folder: Path) -> dict[str, int]:
    """The value of `ROWS`: it covers three of each kind of matrix that a model's layers have."""
    matrices, kinds = _matrices(folder), defaultdict(list)
    for name in sorted(matrices, key=lambda name: (len(name), name)):
        if (kind := re.sub(r"\.\d+\.", "..", name)) != name:
            kinds[kind].append(name)
    chosen = (names[place] for names in kinds.values() for place in (0, len(names) // 2, -1))
    return {name: _checksum(matrices[name]) for name in chosen}


def _matrices(folder: Path) -> dict[str, Any]:
    """The unquantized ones. Nothing is read until one of them is sliced."""
    found: dict[str, Any] = {}
    for path in filter(Path.is_file, sorted(folder.glob("*.safetensors"))):
        with suppress(SafetensorError):  # a loader that needs this file says what is wrong with it
            file = safe_open(path, "pt")
            found |= {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
    plain = {name: tensor for name, tensor in found.items() if tensor.get_dtype() in ("BF16", "F16", "F32")}
    return {name: tensor for name, tensor in plain.items() if len(tensor.get_shape()) == 2 and all(tensor.get_shape())}


def _checksum(matrix: Any) -> int:
    """Of the first row, rounded so that saving the model in another type does not change it."""
    return zlib.crc32(bytes(matrix[:1].bfloat16().half().view(torch.uint8).flatten().tolist()))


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
