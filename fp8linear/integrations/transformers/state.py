"""A quantized model's tensors under the names that its family's checkpoints use."""

from functools import partial
from typing import Any

from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import PrefixChange, revert_weight_conversion
from transformers.modeling_utils import remove_tied_weights_from_state_dict

from ...checkpoint.folder.kinds import FolderKind
from ...checkpoint.modules.layers import Fetch
from ...checkpoint.modules.saving import Unpacked, add_weights, unpack
from ...errors import Error, about
from ...nn.state import plain_state, quantized_weights
from .placement import transposes
from .rows import RowNumbers, gather, is_upright


def default_conversions(model: Any) -> list[Any]:
    """What transformers reverses when it saves a model that it did not load."""
    conversions = get_model_conversion_mapping(model, add_legacy=False)
    return [conversion for conversion in conversions if not isinstance(conversion, PrefixChange)]


def checkpoint_state(model: Any, conversions: list[Any]) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors to save, and the `quantization_config` that describes them."""
    plain = plain_state(model)
    for key in model._keys_to_ignore_on_save or ():
        plain.pop(key, None)
    state = _revert(model, conversions, remove_tied_weights_from_state_dict(plain, model))

    numbers, numbered = RowNumbers(), {}
    weight_only: set[Fetch] = set()
    for name, held in quantized_weights(model).items():  # still packed: only its rows' numbers are converted
        fetches = [partial(unpack, layer) for layer in held.layers]
        weight_only.update(fetches if held.layers[0].weight_only else ())
        stack = numbers.assign(fetches, held.layers[0].out_features)
        numbered[name] = stack.mT if held.transposed else stack if held.stacked else stack[0]
    weights = {}
    for name, value in _revert(model, [c for c in conversions if not transposes(c)], numbered).items():
        with about(name):
            if name in state:
                raise Error("checkpoints hold this as one tensor, but only part of it is quantized; change `ignore`")
            transposed = value.dim() == 3 and not is_upright(value)
            recipes = numbers.recipes(value.mT if transposed else value)
            matrices = [*map(gather, recipes)]
        is_weight_only = any(run.fetch in weight_only for recipe in recipes for run in recipe)
        weights[name] = Unpacked(matrices, value.dim() == 3, is_weight_only, transposed)
    return add_weights(state, weights, model.config.to_dict(), FolderKind.TRANSFORMERS)


def _revert(model: Any, conversions: list[Any], tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    model._weight_conversions = conversions
    try:
        return revert_weight_conversion(model, tensors)
    finally:
        model._weight_conversions = []  # so that save_pretrained, which comes next, renames nothing again
