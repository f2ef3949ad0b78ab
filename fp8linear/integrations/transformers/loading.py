"""`load_model`: a transformers model from a checkpoint, with none of the model's own code run."""

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import safe_open

from ...checkpoint.devices import choose_device
from ...checkpoint.folder import files, sources
from ...checkpoint.modules.layers import check_shape
from ...checkpoint.read.reader import Checkpoint
from ...checkpoint.write.formats import without_quantization
from ...errors import Error
from ...nn.choice import choose_layers, replaceable_weights
from ...nn.rounded import CHANGED, HISTORY, has_changed
from ...paths import select_path
from ...quant.schemes import check_float
from .config import Fp8LinearConfig
from .dtypes import stored_dtype
from .incoming import reencoded_block
from .quantizer import LoadRequest

_NOT_FOR_US = {
    "quantization_config": "pass its options, such as `scheme`, directly",
    "trust_remote_code": "call from_pretrained with quantization_config=Fp8LinearConfig()",
    "output_loading_info": "a tensor that is missing or misshapen raises an error",
    "state_dict": "call load_state_dict on the model",
    "variant": "call from_pretrained with quantization_config=Fp8LinearConfig()",
    "gguf_file": "pass a model that is saved as safetensors",
    "tp_plan": "use a device_map, or vLLM for tensor parallelism",
    "tp_size": "use a device_map, or vLLM for tensor parallelism",
    "distributed_config": "use a device_map, or vLLM for tensor parallelism",
}
"""Arguments of `from_pretrained` that `load_model` refuses, each with what to do instead."""


def load(
    source: files.Source,
    checkpoint: Checkpoint,
    options: Fp8LinearConfig,
    device: torch.device | None,
    dtype: torch.dtype | None,
    **arguments: Any,
) -> Any:
    """With no `device`, the `device_map` in `arguments` decides. With no `dtype`, the checkpoint does."""
    quantizes = _check_options(options, checkpoint)
    if quantizes and device is not None:
        schemes = {weight.encoding.scheme.name for weight in checkpoint.weights.values()}
        for scheme in [options.scheme] if options.names_scheme and options.scheme not in schemes else schemes:
            select_path(scheme, device=device, path=options.path)
    given = list(arguments)
    config, arguments = _config(checkpoint, arguments)
    if has_changed(checkpoint.config, checkpoint.folder):  # transformers is not told the folder
        setattr(config, HISTORY, CHANGED)
    model_class = _model_class(config)
    if arguments.get("generation_config") is None:
        arguments["generation_config"] = _generation_config(checkpoint, config)
    accepts_mismatch = arguments.pop("ignore_mismatched_sizes", False)
    with _lazy_tensors(checkpoint) as tensors, _blaming(source, device, given):
        model, report = model_class.from_pretrained(
            None,
            config=config,
            state_dict=tensors,
            quantization_config=LoadRequest(options, checkpoint, device) if quantizes else None,
            dtype=dtype or stored_dtype(checkpoint),
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # so that the report below, not a log, names the tensor
            **arguments,
        )
        if device is not None:
            model.to(device)
    for name, found, wanted in [] if accepts_mismatch else sorted(report["mismatched_keys"]):
        check_shape(name, found, wanted)
    for name in sorted(report["missing_keys"]):
        raise Error(
            f"{name}: {model_class.__name__} needs this tensor, and {source} lacks it; download the model again"
        )
    model.name_or_path = model.config.name_or_path = str(source)
    if (adapter := checkpoint.folder / files.ADAPTER_CONFIG).exists():  # which `from_pretrained` would apply too
        with _blaming(adapter, device, []):
            model.load_adapter(str(checkpoint.folder))
    return model


def check_arguments(
    device: torch.device | str, dtype: torch.dtype | str, arguments: dict[str, Any]
) -> tuple[torch.device | None, torch.dtype | None]:
    """The device and the type for `load`, checked before anything is downloaded. Unset arguments are removed."""
    for name, cure in _NOT_FOR_US.items():
        if arguments.pop(name, None):
            raise Error(f"load_model does not take `{name}`; {cure}")
    dtype = arguments.pop("torch_dtype", None) or dtype
    chosen: Any = None if dtype == "auto" else getattr(torch, dtype, dtype) if isinstance(dtype, str) else dtype
    if dtype != "auto":
        check_float(chosen, "the model")
    if arguments.get("device_map") is None:
        return choose_device(device), chosen
    if device != "auto":
        raise Error("both `device` and `device_map` are given; pass one of them")
    return None, chosen


def read_config(folder: Path) -> Any:
    """The transformers config in a folder, with no dialect in it."""
    return _parse_config(files.read_json(folder / files.CONFIG), folder / files.CONFIG, {})[0]


def layer_shapes(source: files.Source) -> list[tuple[int, int]]:
    """The distinct N×K of the weights that would be quantized in a model, from its config alone."""
    config = read_config(sources.locate(source, weights=False))
    with torch.device("meta"), _blaming(source, None, []):
        model = _model_class(config)(config)
    weights = (replaceable_weights(model.get_submodule(choice.names[0])).values() for choice in choose_layers(model))
    return list(dict.fromkeys((weight.shape[-2], weight.shape[-1]) for held in weights for weight in held))


def _check_options(options: Fp8LinearConfig, checkpoint: Checkpoint) -> bool:
    """Whether the model will have 8-bit layers."""
    reencodes = checkpoint.dialect is not None and reencoded_block(options, checkpoint) is not None
    if checkpoint.dialect is not None or not options.names_scheme:
        for name in ("ignore", "include") if reencodes else ("ignore", "include", "block"):
            if getattr(options, name):
                raise Error(f"`{name}` applies only when `scheme` quantizes an unquantized model; leave it out")
    return checkpoint.dialect is not None or options.names_scheme


@contextmanager
def _lazy_tensors(checkpoint: Checkpoint) -> Iterator[dict[str, Any]]:
    """Tensors that transformers reads as it needs them. We read the 8-bit ones, so it gets only their shapes."""
    with ExitStack() as stack:
        shards = {file: stack.enter_context(safe_open(file, framework="pt")) for file in checkpoint.shards}
        blank = torch.zeros((), dtype=torch.uint8, device="cpu")
        yield {
            name: blank.expand(tensor.shape)
            if name in checkpoint.weights
            else shards[tensor.file].get_slice(tensor.key)
            for name, tensor in checkpoint.tensors.items()
            if name not in checkpoint.companions
        }


@contextmanager
def _blaming(source: files.Source, device: torch.device | None, arguments: list[str]) -> Iterator[None]:
    """Turn whatever transformers raises into an `Error` that says where to look."""
    try:
        yield
    except torch.OutOfMemoryError:
        where = f"on {device}" if device else "its device_map"
        raise Error(f"{source}: the model does not fit {where}; free some memory or choose other devices") from None
    except Error:
        raise
    except Exception as error:  # each family fails in its own way, assertions included
        given = [f"`{name}`" for name in arguments]
        cure = f"{', '.join(given)} and " * bool(given) + f"that {files.CONFIG} is sound and belongs to these weights"
        raise Error(f"{source}: transformers could not load it ({files.first_line(error)}); check {cure}") from error


def _config(checkpoint: Checkpoint, arguments: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The config, changed by the arguments that name one of its settings, and the other arguments."""
    config = arguments.pop("config", None)
    if config is None:
        file = checkpoint.folder / files.CONFIG
        if not file.is_file():
            cure = "build the model yourself and fill it with load_weights, or serve it with vLLM"
            raise Error(f"{checkpoint.folder}: transformers needs a {files.CONFIG} beside the weights; {cure}")
        return _parse_config(checkpoint.config, file, arguments)
    if not isinstance(config, transformers.PreTrainedConfig):
        raise Error(f"`config` is a {type(config).__name__}; pass a config object, such as AutoConfig makes")
    config = copy.deepcopy(config)
    for holder in (config, config.get_text_config()):
        vars(holder).pop("quantization_config", None)
    return config, arguments


def _parse_config(stored: dict[str, Any], file: Path, arguments: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    data = without_quantization(stored)
    names = data.get("architectures") or []
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise Error(f"{file}: `architectures` is {names!r:.60}; make it a list of class names")
    for key, value in data.items():
        if key in ("text_config", "vision_config", "audio_config") and not isinstance(value, dict | None):
            raise Error(f"{file}: `{key}` is {value!r:.60}; make it an object, or remove it")
    family, named = data.get("model_type"), _named_class(names)
    if isinstance(family, str) and family in transformers.CONFIG_MAPPING:
        config_class = transformers.CONFIG_MAPPING[family]
    elif isinstance(family, str) and named is not None:  # a known architecture under a name of its own, as Kimi-K2 is
        config_class = named.config_class
        del data["model_type"]
    elif family is None and ("_class_name" in data or not data.keys() - {"_layer_dtypes"}):
        raise Error(f"{file}: this is no transformers model; build the module yourself and fill it with load_weights")
    else:
        raise Error(
            f"{file}: transformers {transformers.__version__} does not know the model_type {family!r}; "
            "upgrade transformers, or serve the model with vLLM"
        )
    try:
        return config_class.from_dict(config_class._decode_special_floats(data), return_unused_kwargs=True, **arguments)
    except Exception as error:  # each family validates in its own way
        cure = "correct it" + ", or the arguments that change it" * bool(arguments)
        raise Error(f"{file}: transformers rejects it ({' '.join(str(error).split())[:200]}); {cure}") from None


def _named_class(names: list[str] | None) -> Any:
    classes = (getattr(transformers, name, None) for name in names or ())
    return next((c for c in classes if isinstance(c, type) and issubclass(c, transformers.PreTrainedModel)), None)


def _model_class(config: Any) -> Any:
    if named := _named_class(config.architectures):
        return named
    for mapping in (transformers.MODEL_FOR_CAUSAL_LM_MAPPING, transformers.MODEL_MAPPING):
        if type(config) in mapping:
            return mapping[type(config)]
    raise Error(f"{files.CONFIG} names no model class that transformers has; correct its `architectures`")


def _generation_config(checkpoint: Checkpoint, config: Any) -> Any:
    file = checkpoint.folder / files.GENERATION_CONFIG
    data = files.read_json(file) if file.exists() else None
    try:
        if data is None:
            return transformers.GenerationConfig.from_model_config(config)
        return transformers.GenerationConfig.from_dict(data)
    except Exception as error:
        culprit = file.with_name(files.CONFIG) if data is None else file
        raise Error(f"{culprit}: transformers rejects it ({files.first_line(error)}); correct it") from None
