"""`load_model` and `save_model`."""

from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError, safe_open

from ... import policy
from ...checkpoint import files
from ...checkpoint.devices import choose_device
from ...checkpoint.formats import without_quantization
from ...checkpoint.reader import Checkpoint, open_checkpoint
from ...checkpoint.staging import saving
from ...errors import Error
from ...nn.linear import QuantLinear
from ...nn.replace import find_layers, replaceable_weights
from ...paths import select_path
from ...quant.schemes import check_float, get_scheme
from .quantizer import Fp8LinearConfig, LoadRequest, make_saveable, misshapen

_GENERATION_CONFIG = "generation_config.json"


def load(
    source: files.Source,
    device: torch.device | str,
    dtype: torch.dtype,
    path: str,
    scheme: str | None,
    ignore: str | Iterable[str],
) -> Any:
    place = choose_device(device)
    check_float(dtype, "the model")
    checkpoint = open_checkpoint(source)
    quantization = _quantization(checkpoint, path, scheme, policy.as_patterns(ignore))
    if quantization is not None:
        select_path(quantization.scheme, device=place, path=path)
    config = read_config(checkpoint.folder)
    model_class = _model_class(config)
    with ExitStack() as stack:
        shards = {file: stack.enter_context(safe_open(file, framework="pt")) for file in checkpoint.shards}
        tensors = (tensor for name, tensor in checkpoint.tensors.items() if name not in checkpoint.companions)
        try:
            model, report = model_class.from_pretrained(
                None,
                config=config,
                state_dict={tensor.name: shards[tensor.file].get_slice(tensor.name) for tensor in tensors},
                generation_config=_generation_config(checkpoint, config),
                quantization_config=None if quantization is None else LoadRequest(quantization, checkpoint, place),
                dtype=dtype,
                output_loading_info=True,
                ignore_mismatched_sizes=True,  # so that the report below, not a log, names the tensor
            )
            model.to(place)
        except torch.OutOfMemoryError:
            raise Error(f"{source}: the model does not fit on {place}; free some memory or choose another") from None
        except (RuntimeError, ValueError, TypeError, ArithmeticError, LookupError, ImportError) as error:
            raise Error(
                f"{source}: transformers could not load it ({files.first_line(error)}); "
                f"check that {files.CONFIG} belongs to these weights"
            ) from error
    for name, found, wanted in sorted(report["mismatched_keys"]):
        raise misshapen(name, tuple(found), tuple(wanted))
    for name in sorted(report["missing_keys"]):
        raise Error(
            f"{name}: {model_class.__name__} needs this tensor, and {source} lacks it; download the model again"
        )
    model.name_or_path = model.config.name_or_path = str(source)
    return model


def save(model: torch.nn.Module, folder: files.Source) -> None:
    if not isinstance(model, transformers.PreTrainedModel):
        raise Error(f"a {type(model).__name__} is not a transformers model; save its state_dict() instead")
    if not any(isinstance(module, QuantLinear) for module in model.modules()):
        raise Error("the model has no quantized layer; call quantize_model first, or use save_pretrained")
    make_saveable(model)
    with saving(folder) as new:
        try:
            model.save_pretrained(new)
        except SafetensorError as error:
            raise OSError(files.first_line(error)) from None


def read_config(folder: Path) -> Any:
    """The transformers config, with no dialect in it. No code of the model's own is ever run."""
    file = folder / files.CONFIG
    data = without_quantization(files.read_json(file))
    family = data.get("model_type")
    if not isinstance(family, str) or family not in transformers.CONFIG_MAPPING:
        raise Error(
            f"{file}: transformers {transformers.__version__} does not know the model_type {family!r}; "
            "upgrade transformers, or serve the model with vLLM"
        )
    try:
        config_class = transformers.CONFIG_MAPPING[family]
        return config_class.from_dict(config_class._decode_special_floats(data))
    except Exception as error:  # each family validates in its own way
        raise Error(f"{file}: transformers rejects it ({' '.join(str(error).split())[:200]}); correct it") from None


def layer_shapes(source: files.Source) -> list[tuple[int, int]]:
    """The distinct N×K of the weights that would be quantized in a model, from its config alone."""
    config = read_config(files.locate(source, weights=False))
    with torch.device("meta"):
        model = _model_class(config)(config)
    weights = (replaceable_weights(model.get_submodule(aliases[0])).values() for aliases in find_layers(model))
    return list(dict.fromkeys((weight.shape[-2], weight.shape[-1]) for held in weights for weight in held))


def _quantization(checkpoint: Checkpoint, path: str, scheme: str | None, ignore: list[str]) -> Fp8LinearConfig | None:
    if ignore and (scheme is None or checkpoint.dialect is not None):
        raise Error("`ignore` applies only when `scheme` quantizes an unquantized model; leave it out")
    if checkpoint.dialect is None:
        return None if scheme is None else Fp8LinearConfig(scheme, ignore=ignore, path=path)
    if scheme is not None and get_scheme(scheme) != checkpoint.dialect.scheme:
        raise Error(
            f"{checkpoint.folder}: already quantized as {checkpoint.dialect.scheme.name}; "
            f"leave out the scheme, or make a copy with `fp8linear convert --scheme {scheme}`"
        )
    return Fp8LinearConfig(checkpoint.dialect.scheme.name, path=path)


def _model_class(config: Any) -> Any:
    for name in config.architectures or ():
        named = getattr(transformers, name, None) if isinstance(name, str) else None
        if isinstance(named, type) and issubclass(named, transformers.PreTrainedModel):
            return named
    for mapping in (transformers.MODEL_FOR_CAUSAL_LM_MAPPING, transformers.MODEL_MAPPING):
        if type(config) in mapping:
            return mapping[type(config)]
    raise Error(f"{files.CONFIG} names no model class that transformers has; correct its `architectures`")


def _generation_config(checkpoint: Checkpoint, config: Any) -> Any:
    file = checkpoint.folder / _GENERATION_CONFIG
    if not file.exists():
        return transformers.GenerationConfig.from_model_config(config)
    return transformers.GenerationConfig.from_dict(files.read_json(file))
