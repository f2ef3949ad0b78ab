"""Checking the `state_dict` that `save_pretrained` is given for a quantized model."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ...errors import Error
from ...nn.state import is_quantized


def check_state_dict(model: Any, given: Mapping[str, Tensor] | None) -> None:
    """transformers saves the tensors that a quantizer gives it, and would drop the caller's without a word."""
    if given is None or not is_quantized(model) or getattr(model, "_hf_peft_config_loaded", False):
        return
    own = model.state_dict()
    for name, tensor in given.items():
        if name not in own or not _same_bits(tensor, own[name]):
            raise Error(
                f"{name}: the `state_dict` differs from the quantized model's own, which is all that can be saved; "
                "call load_state_dict first, and leave the argument out"
            )


def _same_bits(first: Tensor, second: Tensor) -> bool:
    return torch.equal(*(tensor.reshape(-1).contiguous().view(torch.uint8).cpu() for tensor in (first, second)))
