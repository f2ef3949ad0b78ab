"""`load_weights` for a transformers model: what `from_pretrained` would put into it, under its own names."""

import re
from collections.abc import Callable, Iterator
from copy import copy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping

from ...checkpoint.modules.loading import Contents, unquantized_state
from ...checkpoint.read.reader import Checkpoint
from ...nn.state import transient_buffers
from .dtypes import kept_in_fp32, stored_dtype
from .placement import Placement
from .ties import ties_of


def contents_for(model: Any, checkpoint: Checkpoint) -> Contents:
    placement = Placement(model, checkpoint, get_model_conversion_mapping(model))
    weights, tensors, state = placement.weights(), placement.tensors(), unquantized_state(model)
    for pair in ties_of(model):  # a checkpoint holds a tied weight once, and a move to the meta device unties it
        for name, other in (pair, pair[::-1]):
            if other in tensors and name not in weights:
                tensors.setdefault(name, tensors[other])

    is_uncast = model.device.type == "meta" and model.dtype == torch.float32
    usual = stored_dtype(checkpoint) if is_uncast else model.dtype
    is_wide = kept_in_fp32(model, usual)
    dtypes = {
        name: torch.float32 if is_wide(name) else usual
        for name, tensor in state.items()
        if isinstance(tensor, nn.Parameter) and tensor.is_floating_point()
    }
    optional = model._keys_to_ignore_on_load_missing or ()
    absent = state.keys() - tensors.keys() - weights.keys()
    computed = {name: state[name] for name in absent if any(re.search(pattern, name) for pattern in optional)}
    return Contents(tensors | dict(_computed(model, computed | transient_buffers(model))), weights, dtypes)


def _computed(model: Any, tensors: dict[str, Tensor]) -> Iterator[tuple[str, Callable[[], Tensor]]]:
    """The tensors that no checkpoint holds, such as rotary frequencies. On the meta device they have no values yet."""
    twins: dict[str, tuple[nn.Module, dict[str, Tensor]]] = {}
    for name, tensor in tensors.items():
        path, _, key = name.rpartition(".")
        if not tensor.is_meta:
            yield name, tensor.detach
            continue
        if path not in twins:
            twins[path] = _twin(model.get_submodule(path)), {}
        twin, blanks = twins[path]
        blank = torch.empty_like(tensor, device="cpu")
        setattr(twin, key, nn.Parameter(blank, False) if isinstance(tensor, nn.Parameter) else blank)
        blanks[name] = getattr(twin, key)
    for path, (twin, blanks) in twins.items():
        parts = path.split(".")
        parents = (model.get_submodule(".".join(parts[:end])) for end in range(len(parts), -1, -1))
        with torch.no_grad():
            next(parent for parent in parents if isinstance(parent, PreTrainedModel))._init_weights(twin)
        for name, blank in blanks.items():
            value = getattr(twin, name.rpartition(".")[2])
            if value is not blank or value._version:  # one that the family leaves unwritten is reported as missing
                yield name, partial(value.detach)


def _twin(module: nn.Module) -> nn.Module:
    """A copy that can be given other tensors, so that the model does not change before all is read."""
    twin = copy(module)
    twin._parameters, twin._buffers = dict(module._parameters), dict(module._buffers)
    return twin
