"""The functions on whole models. They import transformers when they need it, and no sooner."""

import os
import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, TypeVar, cast

import torch

from .errors import Error
from .integrations import diffusers, peft
from .nn.packed import check_run_options
from .nn.replace import Settings, check_model, replace_layers
from .nn.restore import restore_layers
from .nn.state import is_quantized
from .policy import Policy
from .quant.schemes import Block, get_scheme

if TYPE_CHECKING:
    from .checkpoint.modules.loading import Contents

Model = TypeVar("Model", bound=torch.nn.Module)
Source = str | os.PathLike[str]
Names = str | Iterable[str] | None

_HUB_ARGUMENTS = ("revision", "subfolder", "token", "cache_dir", "local_files_only", "force_download")


def quantize_model(
    model: Model,
    scheme: str = "fp8-block",
    *,
    ignore: Names = (),
    include: Names = (),
    path: str = "auto",
    block: Block | str | None = None,
    batch_invariant: bool = False,
) -> Model:
    """Replace the model's `nn.Linear`, `Conv1D` and fused experts in place, one at a time, and return the model.

    Output heads, routers and vision or audio towers are left alone unless `include` names them. Adapters, tied weights,
    layers that are already quantized and whatever `ignore` names are always left. Every layer is checked before the
    first is replaced, so bad input changes nothing. A layer's forward and backward hooks pass to its replacement.

    `block="channel"` gives each weight row one scale. An included head always gets that, in `int8-rotated`.
    """
    settings, policy = Settings(get_scheme(scheme), path, block, batch_invariant), Policy(ignore, include)
    check_model(model)
    replace_layers(model, settings, policy, peft.base_names(model))
    return _tell_libraries(model)


def dequantize_model(model: Model) -> Model:
    """Put back, in place, the kind of module that each quantized layer replaced. Its weights keep their rounding."""
    check_model(model)
    restore_layers(model)
    return _tell_libraries(model)


def load_model(
    source: Source,
    *,
    device: torch.device | str = "auto",
    device_map: Any = None,
    dtype: torch.dtype | str = torch.bfloat16,
    path: str = "auto",
    scheme: str | None = None,
    ignore: Names = (),
    include: Names = (),
    block: Block | str | None = None,
    batch_invariant: bool = False,
    revision: str | None = None,
    subfolder: str | None = None,
    **arguments: Any,
) -> Any:
    """A transformers model from a folder or a Hub id, with its 8-bit weights exactly as they are stored.

    An unquantized checkpoint is quantized as it loads if `scheme` is given; otherwise it loads as it is. An 8-bit one
    is re-encoded only for `scheme="int8-rotated"`. `dtype` is the type of activations and of all other weights, and
    "auto" takes the checkpoint's. Further arguments are those of `from_pretrained`, such as `attn_implementation`.
    """
    from .checkpoint.read.reader import open_checkpoint
    from .integrations.transformers import Fp8LinearConfig, loading

    options = Fp8LinearConfig(
        scheme, ignore=ignore, include=include, path=path, block=block, batch_invariant=batch_invariant
    )
    hub = {name: arguments.pop(name) for name in _HUB_ARGUMENTS if name in arguments}
    arguments |= {} if device_map is None else {"device_map": device_map}
    place, chosen = loading.check_arguments(device, dtype, arguments)
    checkpoint = open_checkpoint(source, extras=False, revision=revision, subfolder=subfolder, **hub)
    return loading.load(source, checkpoint, options, place, chosen, **arguments)


def save_model(model: torch.nn.Module, folder: Source, *, force: bool = False) -> None:
    """Write any quantized module in the format that `fp8linear convert` writes.

    An earlier quantized model in the folder is replaced; unquantized weights are only with `force`. Every other file
    stays, and no loader ever finds a mix of the two models.
    """
    from .checkpoint.folder.staging import saving
    from .checkpoint.modules.saving import save_module

    check_model(model)
    if not is_quantized(model):
        raise Error("the model has no quantized layer; call quantize_model first, or save its state_dict()")
    model = _unwrapped(model)
    if _has_family_names(model):
        with saving(folder, force) as new:
            cast(Any, model).save_pretrained(new)
    else:
        save_module(model, folder, force)


def load_weights(
    module: Model,
    source: Source,
    *,
    device: torch.device | str = "auto",
    path: str = "auto",
    batch_invariant: bool = False,
    **hub: Any,
) -> Model:
    """Fill any module from a checkpoint, in place, and return it. Layers that are stored in 8 bits become 8-bit layers.

    The module may be on the meta device, so that it never exists in 16 bits. With `device="auto"` such a module goes to
    the current GPU, if there is one, and any other stays where it is. `hub` takes `revision`, `subfolder`, `token`,
    `cache_dir`, `local_files_only` and `force_download`.
    """
    from .checkpoint.devices import choose_device
    from .checkpoint.modules.loading import fill

    check_model(module)
    check_run_options(path, batch_invariant)
    choose_device(device)
    for name in hub.keys() - _HUB_ARGUMENTS:
        raise Error(f"load_weights does not take `{name}`; for the Hub it takes {', '.join(_HUB_ARGUMENTS)}")
    inner = _unwrapped(module)
    filled = fill(inner, _contents(inner, source, hub), device, path, batch_invariant)
    if inner is not module and filled is not inner:
        raise Error("a lone layer cannot be replaced inside a wrapper; load it first, and wrap the result")
    return _tell_libraries(cast(Model, filled) if inner is module else module)


def _contents(module: torch.nn.Module, source: Source, hub: dict[str, Any]) -> "Contents":
    from .checkpoint.folder.sources import locate
    from .checkpoint.modules.loading import Contents
    from .checkpoint.read.reader import open_checkpoint

    place = locate(source, extras=False, **hub)
    if (contents := Contents.of_state_dict_file(place)) is not None:
        return contents
    checkpoint = open_checkpoint(place)
    if _has_family_names(module) and "model_type" in checkpoint.config:
        from .integrations.transformers.filling import contents_for

        return contents_for(module, checkpoint)
    return Contents.of_checkpoint(checkpoint)


def _unwrapped(model: torch.nn.Module) -> torch.nn.Module:
    """The model inside `torch.compile` and data parallelism, whose prefixes belong in no checkpoint."""
    if isinstance(model, torch.nn.DataParallel | torch.nn.parallel.DistributedDataParallel):
        return _unwrapped(model.module)
    compiled = model._modules.get("_orig_mod")
    return model if compiled is None else _unwrapped(compiled)


def _has_family_names(model: torch.nn.Module) -> bool:
    """Whether this is a transformers model, whose checkpoints name its tensors in a way of their own."""
    library = sys.modules.get("transformers.modeling_utils")
    return library is not None and isinstance(model, library.PreTrainedModel) and not peft.has_adapters(model)


def _tell_libraries(model: Model) -> Model:
    """Bring what PEFT, diffusers and transformers have noted about the model's layers up to date."""
    peft.match_orientation(model)
    diffusers.forget_dialect(model)
    if sys.modules.get("transformers.modeling_utils") is not None:
        from .integrations.transformers.quantizer import update_marks

        update_marks(model)
    return model
