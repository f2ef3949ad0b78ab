"""The functions on whole models. They import transformers when they need it, and no sooner."""

import os
import sys
from collections.abc import Iterable
from typing import Any, TypeVar

import torch

from .nn.replace import replace_layers
from .quant.schemes import Block

Model = TypeVar("Model", bound=torch.nn.Module)


def quantize_model(
    model: Model,
    scheme: str = "fp8-block",
    *,
    ignore: str | Iterable[str] = (),
    path: str = "auto",
    block: Block | None = None,
    batch_invariant: bool = False,
) -> Model:
    """Replace the model's `nn.Linear`, `Conv1D` and fused experts in place, one at a time, and return the model.

    Output heads, routers, vision towers and tied weights are left alone, as is whatever `ignore` matches (see
    `names.matches`). Every layer is checked before the first is replaced, so bad input changes nothing. A layer's
    forward and backward hooks pass to its replacement.
    """
    replace_layers(model, scheme, ignore=ignore, path=path, block=block, batch_invariant=batch_invariant)
    if "transformers.modeling_utils" in sys.modules:
        from .integrations.transformers.quantizer import make_saveable

        make_saveable(model)
    return model


def load_model(
    source: str | os.PathLike[str],
    *,
    device: torch.device | str = "auto",
    dtype: torch.dtype = torch.bfloat16,
    path: str = "auto",
    scheme: str | None = None,
    ignore: str | Iterable[str] = (),
) -> Any:
    """A transformers model from a folder or a Hub id, with its 8-bit weights exactly as they are stored.

    An unquantized checkpoint is quantized as it loads if `scheme` is given, but for what `ignore` matches; otherwise
    it loads as it is. `dtype` is the type of activations and of all other weights.
    """
    from .integrations.transformers.loading import load

    return load(source, device, dtype, path, scheme, ignore)


def save_model(model: torch.nn.Module, folder: str | os.PathLike[str]) -> None:
    """Write a quantized transformers model in the dialect that `fp8linear convert` writes.

    The folder appears whole or not at all. An earlier model in it is replaced; its tokenizer and other files stay.
    """
    from .integrations.transformers.loading import save

    save(model, folder)
