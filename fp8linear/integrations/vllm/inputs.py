"""How a stored layer's inputs are rounded: never more coarsely than stock vLLM rounds them for the same checkpoint."""

from contextlib import suppress
from typing import Any

import torch

from ...checkpoint.dialects import Encoding
from ...errors import Error
from ...paths import select_path
from ...quant.schemes import Block

_UNROUNDED = "weight-only"


def path_for(config: Any, encoding: Encoding, experts: bool | Block = False) -> str:
    """The `path` option, but that a W8A16 checkpoint keeps its 16-bit inputs unless some other path is forced."""
    path, default = config.options.path, torch.get_default_device()
    if not encoding.weight_only or path != "auto":
        return path
    device = None if default.type == "meta" else default  # where vLLM builds a model whose weights another process has
    with suppress(Error):  # no GPU, or one that cannot run that path
        block = None if experts else encoding.block
        select_path(encoding.scheme, device=device, path=_UNROUNDED, experts=experts, block=block)
        if not select_path(encoding.scheme, device=device).forced:
            config.report.keep_inputs(_UNROUNDED)
            return _UNROUNDED
    return path


def has_zero_points(layer: Any) -> bool:
    """Whether the scheme that vLLM has just given the layer is asymmetric, and so finer than our one scale a token."""
    return not getattr(getattr(layer, "scheme", None), "input_symmetric", True)
