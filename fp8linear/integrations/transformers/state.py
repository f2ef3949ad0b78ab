"""A quantized model's tensors under the names that its family's checkpoints use."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import PrefixChange, revert_weight_conversion
from transformers.modeling_utils import remove_tied_weights_from_state_dict

from ...checkpoint.formats import quantization_config
from ...checkpoint.roles import companion_name
from ...checkpoint.shards import Spec
from ...errors import Error, about
from ...nn.experts import QuantExperts
from ...nn.linear import QuantLinear
from ...quant.quantized import Quantized
from .placement import transposes
from .rows import RowNumbers, gather, is_upright


def default_conversions(model: Any) -> list[Any]:
    """What transformers reverses when it saves a model that it did not load."""
    conversions = get_model_conversion_mapping(model, add_legacy=False)
    return [conversion for conversion in conversions if not isinstance(conversion, PrefixChange)]


def checkpoint_state(model: Any, conversions: list[Any]) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors to save, and the `quantization_config` that describes them."""
    schemes = {module.scheme for module in model.modules() if isinstance(module, QuantLinear)}
    if len(schemes) != 1:
        found = " and ".join(sorted(scheme.name for scheme in schemes)) or "no quantized"
        raise Error(f"the model has {found} layers, and a checkpoint holds one scheme; quantize it in one scheme")
    (scheme,) = schemes

    plain: dict[str, Tensor] = {}
    numbered: dict[str, Tensor] = {}
    numbers = RowNumbers()
    _collect(model, "", plain, numbered, numbers)
    for key in model._keys_to_ignore_on_save or ():
        plain.pop(key, None)
    state = _revert(model, conversions, remove_tied_weights_from_state_dict(plain, model))

    weights = {}
    for name, value in _revert(model, [c for c in conversions if not transposes(c)], numbered).items():
        with about(name):
            if name in state:
                raise Error("checkpoints hold this as one tensor, but only part of it is quantized; change `ignore`")
            transposed = value.dim() == 3 and not is_upright(value)
            matrices = [gather(recipe) for recipe in numbers.recipes(value.mT if transposed else value)]
        weights[name] = matrices, value.dim() == 3, transposed
    by_row = any(matrix.block != scheme.block for matrices, _, _ in weights.values() for matrix in matrices)
    for name in list(weights):
        matrices, stacked, transposed = weights.pop(name)
        matrices = [matrix.per_row() if by_row else matrix for matrix in matrices]
        matrices = [matrix.T if transposed else matrix for matrix in matrices]
        codes = torch.stack([matrix.codes.view(torch.uint8) for matrix in matrices]).view(scheme.code_dtype)
        scales = torch.stack([matrix.scales for matrix in matrices])
        state[name] = codes if stacked else codes[0]
        state[companion_name(name, scheme.scale_name)] = scales if stacked else scales[0]
    specs = {name: Spec(tensor.dtype, tuple(tensor.shape)) for name, tensor in state.items()}
    return state, quantization_config(scheme, specs, scheme.blocks[-1] if by_row else scheme.block)


def _collect(
    module: nn.Module, prefix: str, plain: dict[str, Tensor], numbered: dict[str, Tensor], numbers: RowNumbers
) -> None:
    """As `state_dict`, but a quantized weight is not unpacked yet: it goes to `numbered` as its rows' numbers."""
    children = {name: child for name, child in module._modules.items() if child is not None}
    if isinstance(module, QuantLinear):
        numbered[f"{prefix}weight"] = numbers.assign([partial(_unpack, module)], module.out_features)[0]
        plain.update({} if module.bias is None else {f"{prefix}bias": module.bias.detach()})
        return
    if isinstance(module, QuantExperts):
        for name, layers in module.layers().items():
            stack = numbers.assign([partial(_unpack, layer) for layer in layers], layers[0].out_features)
            numbered[prefix + name] = stack.mT if module.is_transposed else stack
        del children["up"], children["down"]
    module._save_to_state_dict(plain, prefix, False)
    for name, child in children.items():
        _collect(child, f"{prefix}{name}.", plain, numbered, numbers)


def _unpack(layer: QuantLinear) -> Quantized:
    return layer.quantized().to("cpu")


def _revert(model: Any, conversions: list[Any], tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    model._weight_conversions = conversions
    try:
        return revert_weight_conversion(model, tensors)
    finally:
        model._weight_conversions = []  # so that save_pretrained, which comes next, renames nothing again
