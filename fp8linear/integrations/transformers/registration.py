"""Attaching to transformers. Every process that imports both libraries runs this, so the real work is imported later.

transformers has extension points for a new `quant_method`, but none for taking over a checkpoint that has a stock one,
for saving a model whose layers were replaced after it was loaded, or for casting a quantized one. So a few of its
functions are wrapped. They behave as before unless they are given an `Fp8LinearConfig`, a checkpoint that only we
read, or a model that has or had our layers.
"""

from collections.abc import Callable, Mapping
from functools import wraps
from pathlib import Path
from typing import Any

from torch import distributed, nn
from transformers import modeling_utils
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING, AUTO_QUANTIZER_MAPPING

from ...errors import Error
from ...nn.choice import replaceable_weights
from ...nn.rounded import CHANGED, HISTORY, ROWS, has_changed, history_of, note_dequantized, noted_history, sample_rows
from ...nn.state import is_quantized
from .config import METHOD, Fp8LinearConfig

OWN_DIALECTS = ("blockwise_int8", "fp8linear_int8_rotated", "fp8linear_mixed")
"""transformers has no reader for these."""


class _OnDemand(HfQuantizer):
    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        from .quantizer import Fp8LinearQuantizer

        return Fp8LinearQuantizer(*args, **kwargs)


def register() -> None:
    if METHOD in AUTO_QUANTIZER_MAPPING:
        return
    register_quantizer(METHOD)(_OnDemand)
    for method in (METHOD, *OWN_DIALECTS):
        if method not in AUTO_QUANTIZATION_CONFIG_MAPPING:
            register_quantization_config(method)(Fp8LinearConfig)
    modeling_utils.get_hf_quantizer = _taking_over(modeling_utils.get_hf_quantizer)
    modeling_utils.PreTrainedModel.save_pretrained = _marking(modeling_utils.PreTrainedModel.save_pretrained)
    loader = vars(modeling_utils.PreTrainedModel)["from_pretrained"].__func__
    modeling_utils.PreTrainedModel.from_pretrained = classmethod(_sampling(loader))
    for name in ("half", "float"):
        setattr(modeling_utils.PreTrainedModel, name, _casting(getattr(modeling_utils.PreTrainedModel, name)))


def _taking_over(get_hf_quantizer: Callable[..., Any]) -> Callable[..., Any]:
    """Hide the checkpoint's dialect from transformers if ours is the config that the caller passed."""

    @wraps(get_hf_quantizer)
    def wrapper(config: Any, quantization_config: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(quantization_config, Mapping) and quantization_config.get("quant_method") == METHOD:
            quantization_config = Fp8LinearConfig.from_dict(dict(quantization_config))
        if quantization_config is None and _is_left_to_us(config):
            quantization_config = Fp8LinearConfig()
        if not isinstance(quantization_config, Fp8LinearConfig):
            return get_hf_quantizer(config, quantization_config, *args, **kwargs)
        from ...checkpoint.dialects import parse_dialect

        holders = (config, config.get_text_config(decoder=True))
        stored = [vars(holder).pop("quantization_config", None) for holder in holders]
        dialects = [entry for entry in stored if isinstance(entry, Mapping) and entry.get("quant_method") != METHOD]
        for dialect in filter(None, dialects):
            parse_dialect(dialect)  # a format that we cannot read is refused before it is downloaded
        if getattr(config, "distributed_config", None) is not None:
            raise Error("transformers cannot shard 8-bit layers; use a device_map, or vLLM for tensor parallelism")
        quantizer, *rest = get_hf_quantizer(config, quantization_config, *args, **kwargs)
        quantizer.has_dialect = any(dialects)
        return quantizer, *rest

    return wrapper


def _is_left_to_us(config: Any) -> bool:
    """Whether we wrote this checkpoint in a stock dialect, and barred transformers' own reader from it."""
    stored = getattr(config, "quantization_config", None)
    if not isinstance(stored, Mapping):
        return False
    from ...checkpoint.write.formats import is_barred_from_transformers

    return is_barred_from_transformers(stored)


def _casting(cast: Callable[..., Any]) -> Callable[..., Any]:
    """transformers refuses to cast any quantized model, but a cast leaves our codes and scales as they are."""

    @wraps(cast)
    def wrapper(self: Any, *args: Any) -> Any:
        return (getattr(nn.Module, cast.__name__) if is_quantized(self) else cast)(self, *args)

    return wrapper


def _sampling(from_pretrained: Callable[..., Any]) -> Callable[..., Any]:
    """Note the values of a checkpoint that was dequantized, so that any change to them shows later."""

    @wraps(from_pretrained)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        result = from_pretrained(*args, **kwargs)
        model = result[0] if isinstance(result, tuple) else result
        if not noted_history(model):
            return result
        if has_changed(vars(model.config)):
            setattr(model.config, HISTORY, CHANGED)
        for module in model.modules():
            if weights := replaceable_weights(module):
                note_dequantized(module, weights)
        return result

    return wrapper


def _marking(save_pretrained: Callable[..., Any]) -> Callable[..., Any]:
    """Bring the config up to date: the model may have been quantized part by part, or dequantized and changed."""

    @wraps(save_pretrained)
    def wrapper(self: Any, save_directory: Any, *args: Any, **kwargs: Any) -> Any:
        if is_quantized(self) or getattr(self.config, "_is_quantized", False):
            from .quantizer import update_marks
            from .saving import check_save

            update_marks(self)
            check_save(self, save_directory, kwargs.get("state_dict"))
        if is_quantized(self) or not (history := history_of(self)):
            return save_pretrained(self, save_directory, *args, **kwargs)
        setattr(self.config, HISTORY, history)
        result = save_pretrained(self, save_directory, *args, **kwargs)
        is_main = kwargs.get("is_main_process", True) and not (distributed.is_initialized() and distributed.get_rank())
        if is_main and (path := Path(save_directory, "config.json")).exists():
            setattr(self.config, ROWS, sample_rows(path.parent))  # of the files, which rename some weights
            self.config.to_json_file(path)
        return result

    return wrapper
