"""Models of diffusers. The library itself is imported only if the program has already done so."""

import sys
from typing import Any

from torch import nn

from ..nn.state import is_quantized

_OUR_KEYS = ("quantization_config", "_layer_dtypes")


def models_among(parts: Any) -> list[Any]:
    library = sys.modules.get("diffusers.models.modeling_utils")
    return [] if library is None else [part for part in parts if isinstance(part, library.ModelMixin)]


def forget_dialect(model: nn.Module) -> None:
    """A model built from an 8-bit checkpoint's config would save that dialect with its dequantized weights."""
    for part in models_among(model.modules()):
        config = vars(part).get("_internal_dict", {})
        if (
            not is_quantized(part)
            and not getattr(part, "hf_quantizer", None)
            and any(key in config for key in _OUR_KEYS)
        ):
            part._internal_dict = type(config)({key: value for key, value in config.items() if key not in _OUR_KEYS})
