"""What `save_pretrained` would lose of a quantized model or of the folder, checked before it writes."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...checkpoint.folder.publishing import Destination
from ...errors import Error
from ...nn.state import is_quantized


def check_save(model: Any, folder: Any, given: Mapping[str, Tensor] | None) -> None:
    if not is_quantized(model) or getattr(model, "_hf_peft_config_loaded", False):  # then only the adapter is saved
        return
    if given is not None:
        _check_state_dict(model, given)
    if Path(folder).is_dir() and (name := Destination(Path(folder)).unquantized_weights()):
        raise Error(
            f"{Path(folder) / name}: these weights may be the unquantized original; choose another folder, "
            "or replace its model with fp8linear.save_model(model, folder, force=True)"
        )


def _check_state_dict(model: Any, given: Mapping[str, Tensor]) -> None:
    """transformers saves the tensors that a quantizer gives it, and would drop the caller's without a word."""
    own = model.state_dict()
    for name, tensor in given.items():
        if name not in own or not _same_bits(tensor, own[name]):
            raise Error(
                f"{name}: the `state_dict` differs from the quantized model's own, which is all that can be saved; "
                "call load_state_dict first, and leave the argument out"
            )


def _same_bits(first: Tensor, second: Tensor) -> bool:
    return torch.equal(*(tensor.reshape(-1).contiguous().view(torch.uint8).cpu() for tensor in (first, second)))
