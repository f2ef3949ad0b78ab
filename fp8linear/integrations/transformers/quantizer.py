"""The quantizer that `from_pretrained` and `save_pretrained` call.

Both ways in end alike. Before loading, the layers to replace are noted; after it, each is swapped for its 8-bit module.

- From 16 bits, transformers hands over each weight as it reads it, and gets an empty tensor back.
- From 8 bits, the weights are taken out of the model so that transformers never reads them, and we read them instead.
"""

import re
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.core_model_loading import ConversionOps
from transformers.quantizers import HfQuantizer
from transformers.quantizers.auto import (
    AUTO_QUANTIZATION_CONFIG_MAPPING,
    AUTO_QUANTIZER_MAPPING,
    register_quantization_config,
    register_quantizer,
)
from transformers.utils.quantization_config import QuantizationConfigMixin

from ... import policy
from ...checkpoint.dialects import ROTATED_METHOD, parse_dialect
from ...checkpoint.reader import Checkpoint, open_checkpoint
from ...errors import Error, UnquantizedWarning
from ...nn.experts import QuantExperts, quantize_experts, stores_transposed
from ...nn.linear import QuantLinear
from ...nn.replace import find_layers, replaceable_weights, replacement, warn_of_unknown_experts
from ...ops.functional import quantize_weight
from ...quant.quantized import Quantized
from ...quant.reencoding import logged_once
from ...quant.schemes import get_scheme
from .placement import place_weights
from .rows import Recipe, gather
from .state import checkpoint_state, default_conversions

METHOD = "fp8linear"


class Fp8LinearConfig(QuantizationConfigMixin):
    """Pass as `quantization_config` to `from_pretrained` to quantize a 16- or 32-bit checkpoint as it loads."""

    def __init__(self, scheme: str = "fp8-block", *, ignore: str | Iterable[str] = (), path: str = "auto") -> None:
        self.quant_method = METHOD
        self.scheme = get_scheme(scheme).name
        self.ignore = policy.as_patterns(ignore)
        self.path = path

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], return_unused_kwargs: bool = False, **kwargs: Any) -> Any:
        if config_dict.get("quant_method", METHOD) == METHOD:
            config = cls(**{key: config_dict[key] for key in ("scheme", "ignore", "path") if key in config_dict})
        else:
            config = cls(parse_dialect(config_dict).scheme.name)
        return (config, kwargs) if return_unused_kwargs else config


class LoadRequest(Fp8LinearConfig):
    """What `load_model` tells the quantizer besides. `device` is here because a `device_map` needs accelerate."""

    def __init__(self, options: Fp8LinearConfig, checkpoint: Checkpoint, device: torch.device) -> None:
        super().__init__(options.scheme, ignore=options.ignore, path=options.path)
        self.options, self.checkpoint, self.device = options, checkpoint, device

    def to_dict(self) -> dict[str, Any]:
        return self.options.to_dict()

    def __deepcopy__(self, memo: object) -> "LoadRequest":
        return self  # transformers copies configs freely, and a large model has 100,000 tensors


class Fp8LinearQuantizer(HfQuantizer):
    def __init__(self, quantization_config: Fp8LinearConfig, pre_quantized: bool = True, **kwargs: Any) -> None:
        request = quantization_config if isinstance(quantization_config, LoadRequest) else None
        super().__init__(request.options if request else quantization_config, **kwargs)
        self._checkpoint = request.checkpoint if request and request.checkpoint.dialect else None
        self._device = request.device if request else None
        self._from_8_bits = pre_quantized or self._checkpoint is not None
        # transformers sees only unquantized tensors either way, and would not cast some of them if it knew otherwise.
        self.pre_quantized = False
        self._layers: dict[str, list[str]] = {}  # each module to replace, with all its names
        self._to_quantize: set[str] = set()
        self._quantized: dict[str, list[Quantized]] = {}
        self._faults: list[str] = []
        self._recipes: dict[str, list[Recipe]] = {}
        self._shapes: dict[str, torch.Size] = {}
        self._conversions: list[Any] | None = None
        self._compileable = True

    @property
    def is_trainable(self) -> bool:
        return True  # adapters are; the layers pass a gradient to their input

    @property
    def is_compileable(self) -> bool:
        return self._compileable

    def is_serializable(self) -> bool:
        return True

    def validate_environment(self, *args: Any, device_map: Any = None, **kwargs: Any) -> None:
        places = set(map(str, device_map.values())) if isinstance(device_map, dict) else set()
        if "disk" in places or ("cpu" in places and len(places) > 1):
            raise Error("8-bit layers cannot be offloaded; pass a device_map of GPUs only, or of the CPU only")

    def param_needs_quantization(self, model: Any, param_name: str, **kwargs: Any) -> bool:
        return param_name in self._to_quantize

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        return 1 if param_name in self._to_quantize else param.element_size()

    def get_quantize_ops(self) -> "_Quantize":
        return _Quantize(self)

    def get_state_dict_and_metadata(self, model: Any) -> tuple[dict[str, Tensor] | None, dict[str, str]]:
        if getattr(model, "_hf_peft_config_loaded", False):
            return None, {}  # only the adapter is saved
        if self._conversions is None:
            loaded_with = getattr(model, "_weight_conversions", None)
            self._conversions = default_conversions(model) if loaded_with is None else loaded_with
        state, model.config.quantization_config = checkpoint_state(model, self._conversions)
        return state, {}

    def _process_model_before_weight_loading(self, model: Any, checkpoint_files: Any = None, **kwargs: Any) -> None:
        if self._from_8_bits:
            self._take_out_weights(model, self._checkpoint or open_checkpoint(Path(checkpoint_files[0]).parent))
        else:
            ignore, tied = self.quantization_config.ignore, _tied(model)
            for aliases in find_layers(model, ignore):
                keys = {f"{aliases[0]}.{key}" for key in replaceable_weights(model.get_submodule(aliases[0]))}
                if not keys & tied:
                    self._layers[aliases[0]] = aliases
                    self._to_quantize |= keys
            if not self._layers:
                raise Error("the model has no linear layer to quantize; check `ignore`")
            warn_of_unknown_experts(model, ignore)
        self._shapes = {name: parameter.shape for name, parameter in model.named_parameters()}

    def _take_out_weights(self, model: Any, checkpoint: Checkpoint) -> None:
        self._recipes, tied = place_weights(model, checkpoint), _tied(model)
        for name in dict.fromkeys(key.rpartition(".")[0] for key in self._recipes):
            module = model.get_submodule(name)
            keys = {f"{name}.{key}": key for key in replaceable_weights(module)}
            if keys and keys.keys() <= self._recipes.keys() - tied:
                self._layers[name] = [name]
                for key in keys.values():  # as a plain attribute it is no longer state, but initializers still find it
                    setattr(module, key, module._parameters.pop(key).detach())
        ours = {re.sub(r"\d+", r"\\d+", re.escape(key.removesuffix("weight"))) for key in self._recipes}
        ours |= {r"experts\.\d+\.\w+\.", r"_scale(_inv|_rotated)?$"}
        model._keys_to_ignore_on_load_unexpected = {*(model._keys_to_ignore_on_load_unexpected or ()), *ours}

    @logged_once()
    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        if self._faults:
            raise Error(self._faults[0])
        self.validate_environment(device_map=getattr(model, "hf_device_map", None))
        for name, parameter in model.named_parameters():  # transformers 5.17 does not check when it has a quantizer
            if name not in self._to_quantize and self._shapes.get(name, parameter.shape) != parameter.shape:
                raise misshapen(name, tuple(parameter.shape), tuple(self._shapes[name]))
        for name, aliases in self._layers.items():
            module, device = model.get_submodule(name), self._device or _device_around(model, name)
            module.to(device)  # its bias
            weights = {
                key: self._matrices(f"{name}.{key}", self._shape_of(f"{name}.{key}", module, weight), device)
                for key, weight in replaceable_weights(module).items()
            }
            layer = replacement(module, weights, name=name, path=self.quantization_config.path)
            for alias in aliases:
                model.set_submodule(alias, layer)
        self._dequantize_the_rest(model)
        self._compileable = not any(isinstance(module, QuantExperts) for module in model.modules())
        self._checkpoint, self._layers, self._shapes = None, {}, {}
        return model

    def _shape_of(self, key: str, module: nn.Module, weight: Tensor) -> tuple[int, ...]:
        """N×K or E×N×K, as the model's config has it."""
        if key not in self._to_quantize:
            return tuple(weight.shape)
        shape = self._shapes[key]
        return (*shape[:-2], shape[-1], shape[-2]) if _holds_transposed(module) else tuple(shape)

    def _matrices(self, key: str, shape: tuple[int, ...], device: torch.device) -> Iterator[Quantized]:
        if key not in self._quantized and key not in self._recipes:
            raise Error(f"{key}: the checkpoint lacks this weight; load a checkpoint of the same architecture")
        items: list[Any] = self._quantized.pop(key) if key in self._quantized else self._recipes.pop(key)
        count = len(items)
        while items:
            item = items.pop(0)
            matrix = item if isinstance(item, Quantized) else gather(item).to(device)
            found = (count, *matrix.shape) if len(shape) == 3 or count > 1 else tuple(matrix.shape)
            if found != shape:
                raise misshapen(key, found, shape)
            yield matrix

    def _dequantize_the_rest(self, model: Any) -> None:
        """8-bit embeddings, tied weights and unknown kinds of module have no 8-bit module to go to."""
        if rest := list(self._recipes):
            warnings.warn(
                f"{rest[0]} and {len(rest) - 1} more are stored in 8 bits but belong to no plain linear layer, "
                "so they are held dequantized",
                UnquantizedWarning,
                stacklevel=1,
            )
        for key in rest:
            tensor = model.get_parameter_or_buffer(key).detach()
            tensor = tensor.mT if _holds_transposed(model.get_submodule(key.rpartition(".")[0])) else tensor
            matrices = self._matrices(key, tuple(tensor.shape), tensor.device)
            for place, matrix in zip(tensor if tensor.dim() == 3 else [tensor], matrices, strict=True):
                place.copy_(matrix.dequantize())


class _Quantize(ConversionOps):
    def __init__(self, quantizer: Fp8LinearQuantizer) -> None:
        self._quantizer = quantizer

    def convert(self, input_dict: dict[str, Any], model: Any = None, **kwargs: Any) -> dict[str, Tensor]:
        quantizer = self._quantizer
        scheme = get_scheme(quantizer.quantization_config.scheme)
        results = {key: value[0] if isinstance(value, list) else value for key, value in input_dict.items()}
        for key in results.keys() & quantizer._to_quantize:
            name, _, parameter = key.rpartition(".")
            module = model.get_submodule(name)
            weight = results[key].to(quantizer._device)
            weight = weight.mT if _holds_transposed(module) else weight
            try:
                if weight.dim() == 3:
                    quantizer._quantized[key] = quantize_experts(module, parameter, weight, scheme)
                else:
                    quantizer._quantized[key] = [quantize_weight(weight, scheme)]
            except Error as error:  # raised here, it would reach the user as a failed conversion with no name
                quantizer._faults.append(f"{key}: {error}")
            results[key] = results[key].new_empty((0,) * weight.dim(), dtype=getattr(module, parameter).dtype)
        return results


def make_saveable(model: nn.Module) -> None:
    """Let `save_pretrained` write a proper checkpoint of a model that `quantize_model` has changed."""
    for module in model.modules():
        is_ready = isinstance(getattr(module, "hf_quantizer", None), Fp8LinearQuantizer)
        if isinstance(module, PreTrainedModel) and not is_ready:
            layer = next((layer for layer in module.modules() if isinstance(layer, QuantLinear)), None)
            if layer is not None:
                quantizer = Fp8LinearQuantizer(Fp8LinearConfig(layer.scheme.name), pre_quantized=False)
                quantizer._compileable = not any(isinstance(part, QuantExperts) for part in module.modules())
                module.hf_quantizer = quantizer


def _holds_transposed(module: nn.Module) -> bool:
    return stores_transposed(module) or type(module).__name__ == "Conv1D"


def _tied(model: Any) -> set[str]:
    return {*model.all_tied_weights_keys.keys(), *model.all_tied_weights_keys.values()}


def _device_around(model: nn.Module, name: str) -> torch.device:
    """Where the nearest loaded parameter lies."""
    while True:
        nearest = next((tensor for tensor in model.get_submodule(name).parameters() if not tensor.is_meta), None)
        if nearest is not None or not name:
            return torch.device("cpu") if nearest is None else nearest.device
        name = name.rpartition(".")[0]


def misshapen(name: str, found: tuple[int, ...], wanted: tuple[int, ...]) -> Error:
    return Error(
        f"{name}: stored with shape {found}, but the config makes it {wanted}; use the model's own config.json"
    )


# transformers has no reader of its own for the INT8 dialects, and would load their codes without their scales.
for _method in (METHOD, "blockwise_int8", ROTATED_METHOD):
    if _method not in AUTO_QUANTIZATION_CONFIG_MAPPING:
        register_quantization_config(_method)(Fp8LinearConfig)
if METHOD not in AUTO_QUANTIZER_MAPPING:
    register_quantizer(METHOD)(Fp8LinearQuantizer)
