"""What `save_pretrained` has to tell the user about a quantized model."""

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...checkpoint.convert.advice import some
from ...checkpoint.convert.engines import transformers_reads_experts
from ...checkpoint.families import is_conv1d
from ...errors import Error
from ...nn.state import is_quantized, quantized_weights
from ...quant.schemes import WHOLE
from .registration import OWN_DIALECTS

_MISREAD = "transformers' own quantizers fail on such weights or misread them"


def warn_of_stock_readers(model: Any, state: Mapping[str, Tensor]) -> None:
    """A plain `from_pretrained` hands a stock dialect to transformers, which assumes whole blocks and no `Conv1D`."""
    method, config = model.config.quantization_config["quant_method"], model.config.to_dict()
    names, fused = [], any(tensor.dim() == 3 and tensor.itemsize == 1 for tensor in state.values())
    for name, held in quantized_weights(model).items() if method not in OWN_DIALECTS else ():
        layer = held.layers[0]
        sizes = zip(layer.weight.shape, layer.scheme.block, strict=True)
        is_ragged = layer.layout.block[1] != WHOLE and any(size > block and size % block for size, block in sizes)
        is_unread = held.stacked and not transformers_reads_experts(layer.scheme, layer.layout.block, fused)
        if is_ragged or is_conv1d(name, config) or (is_unread and method == "compressed-tensors"):
            names.append(name)
    if names:
        warnings.warn(
            f"{some(names)}: {_MISREAD}; load this model with fp8linear.load_model, "
            "or pass quantization_config=fp8linear.Fp8LinearConfig() to from_pretrained",
            stacklevel=1,
        )


def save_for_load_model(model: Any, folder: Path) -> None:
    """`save_pretrained` without that warning: the caller of `save_model` already knows the way back."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", f".*{_MISREAD}")
        model.save_pretrained(folder)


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
