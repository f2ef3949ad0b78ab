"""The quantizer that `from_pretrained`, `save_pretrained` and `dequantize` call, and the marks that come with it."""

from copy import copy
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.quantizers import HfQuantizer

from ...checkpoint.read.reader import Checkpoint
from ...errors import Error
from ...nn.experts import QuantExperts
from ...nn.restore import restore_layers
from ...nn.state import is_quantized, quantized_weights
from ...paths import PATHS
from ...quant.schemes import check_float
from .. import peft
from .config import Fp8LinearConfig
from .incoming import Incoming, stored_checkpoint
from .state import checkpoint_state, default_conversions
from .ties import retie, untie


class LoadRequest(Fp8LinearConfig):
    """What `load_model` tells the quantizer besides. `device` is here because a `device_map` needs accelerate."""

    def __init__(self, options: Fp8LinearConfig, checkpoint: Checkpoint, device: torch.device | None) -> None:
        self.__dict__.update(vars(options))
        self.options, self.checkpoint, self.device = options, checkpoint, device

    def to_dict(self) -> dict[str, Any]:
        return self.options.to_dict()

    def __deepcopy__(self, memo: object) -> "LoadRequest":
        return self  # transformers copies configs freely, and a large model has 100,000 tensors


class Fp8LinearQuantizer(HfQuantizer):
    _incoming: Incoming | None = None  # only while the model loads

    def __init__(self, quantization_config: Fp8LinearConfig, **kwargs: Any) -> None:
        self._request = quantization_config if isinstance(quantization_config, LoadRequest) else None
        self.has_dialect = kwargs.get("pre_quantized", True)
        # transformers sees only unquantized tensors either way, and would not cast some of them if it knew otherwise.
        kwargs["pre_quantized"] = False
        super().__init__(copy(self._request.options if self._request else quantization_config), **kwargs)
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
            raise Error(
                "the device_map offloads a part of the model, which 8-bit layers do not allow; "
                "give it GPUs with room for all of the model, or only the CPU"
            )

    def update_dtype(self, dtype: torch.dtype) -> torch.dtype:
        check_float(dtype, "the model")
        return dtype

    def _process_model_before_weight_loading(self, model: Any, checkpoint_files: Any = None, **kwargs: Any) -> None:
        request, self._request = self._request, None
        if request is None:
            checkpoint, device = stored_checkpoint(checkpoint_files, model.name_or_path, self.has_dialect), None
        else:
            checkpoint, device = request.checkpoint, request.device
        self._incoming = Incoming(model, self.quantization_config, checkpoint, device)

    def update_weight_conversions(self, weight_conversions: list[Any], *args: Any, **kwargs: Any) -> list[Any]:
        """The first call that tells how the checkpoint's names become the model's, a `key_mapping` included."""
        if self._incoming is not None:
            self._incoming.prepare(weight_conversions)
        return weight_conversions

    def param_needs_quantization(self, model: Any, param_name: str, **kwargs: Any) -> bool:
        return self._incoming is not None and param_name in self._incoming.to_quantize

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        sizes = {} if self._incoming is None else self._incoming.element_sizes
        return sizes.get(param_name, param.element_size())

    def get_quantize_ops(self) -> Incoming | None:
        return self._incoming

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        incoming, self._incoming = self._incoming, None
        assert incoming is not None
        incoming.finish()
        self._conversions = getattr(model, "_weight_conversions", None)  # load_adapter overwrites the model's list
        update_marks(model)
        return model

    def get_state_dict_and_metadata(self, model: Any) -> tuple[dict[str, Tensor] | None, dict[str, str]]:
        if getattr(model, "_hf_peft_config_loaded", False):
            return None, {}  # only the adapter is saved
        if peft.has_adapters(model):
            raise Error(
                "the model's layers are wrapped in adapters, which from_pretrained could not load; save the adapter "
                "with the PeftModel's save_pretrained, and the base model after the PeftModel's unload()"
            )
        if self._conversions is None:
            self._conversions = default_conversions(model)
        state, model.config.quantization_config = checkpoint_state(model, self._conversions)
        return state, {}

    def dequantize(self, model: Any, dtype: torch.dtype | None = None) -> Any:
        if dtype is not None:
            check_float(dtype, "the model")
        restore_layers(model)
        peft.match_orientation(model)
        update_marks(model)
        return model if dtype is None else model.to(dtype)


def update_marks(model: nn.Module) -> None:
    """Make each transformers model inside `model` say whether it is quantized, as `from_pretrained` would have it."""
    retie(model)
    untie(model)
    parts: list[Any] = [part for part in model.modules() if isinstance(part, PreTrainedModel)]
    quantized = [part for part in parts if is_quantized(part)]
    for part in parts:
        if _has_our_quantizer(part) and part not in quantized:
            part.hf_quantizer.remove_quantization_config(part)
            for config in _configs(part):
                vars(config).pop("_is_quantized", None)
    for part in quantized:
        if not _has_our_quantizer(part):
            scheme = next(iter(quantized_weights(part).values())).layers[0].scheme
            part.hf_quantizer = Fp8LinearQuantizer(Fp8LinearConfig(scheme.name))
            part.hf_quantizer._conversions = getattr(part, "_weight_conversions", None)
        part.is_quantized = True  # so that Trainer asks for an adapter
        part.hf_quantizer._compileable = not any(map(_reads_routing_on_host, part.modules()))
        for config in _configs(part):
            config._is_quantized = True  # Jamba and others then call their layers, and do not multiply by the weights


def _reads_routing_on_host(module: nn.Module) -> bool:
    """Which the CUDA graphs that `generate` compiles cannot capture."""
    return isinstance(module, QuantExperts) and not PATHS[module.path].has_kernels and next(module.buffers()).is_cuda


def _has_our_quantizer(model: Any) -> bool:
    return isinstance(getattr(model, "hf_quantizer", None), Fp8LinearQuantizer)


def _configs(model: nn.Module) -> list[Any]:
    return [part.config for part in model.modules() if isinstance(part, PreTrainedModel)]
