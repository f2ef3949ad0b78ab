"""What importing fp8linear adds to other libraries. None of it acts on a model that has never been quantized."""

from collections.abc import Callable
from functools import wraps
from importlib import import_module
from typing import Any

from torch import nn

from ..errors import Error
from ..nn.packed import PackedModule
from ..nn.state import is_quantized
from . import accelerate, diffusers, peft
from .imports import when_imported

_THE_WAY = "save it with fp8linear.save_model(model, folder), and load it with fp8linear.load_weights(model, folder)"


def attach() -> None:
    when_imported("transformers.modeling_utils", lambda _: import_module(".transformers", __package__))
    when_imported("accelerate.hooks", accelerate.follow_placement)
    when_imported("peft.utils.other", peft.make_copies_trainable)
    when_imported("peft.tuners.tuners_utils", peft.prepare_injection)
    when_imported("diffusers.models.modeling_utils", lambda module: _guard(module.ModelMixin, "save_pretrained"))
    when_imported("diffusers.pipelines.pipeline_utils", _guard_pipelines)
    when_imported("huggingface_hub.hub_mixin", lambda module: _guard(module.PyTorchModelHubMixin, "save_pretrained"))
    when_imported("sentence_transformers", _guard_sentence_transformers)


def _refuse_quantized(model: Any) -> None:
    if isinstance(model, nn.Module) and is_quantized(model):
        raise Error(
            f"this {type(model).__name__} is quantized, and from_pretrained could not read its 8-bit weights; "
            f"{_THE_WAY}"
        )


def _guard(owner: type, method: str, check: Callable[[Any], None] = _refuse_quantized) -> None:
    """Have a method that saves a model call `check` before it writes anything."""
    save = getattr(owner, method)

    @wraps(save)
    def guarded(self: Any, *args: Any, **kwargs: Any) -> Any:
        check(self)
        return save(self, *args, **kwargs)

    setattr(owner, method, guarded)


def _guard_pipelines(library: Any) -> None:
    """A pipeline saves one part after another, so the refusal of a part would leave half a folder."""

    def check(pipeline: Any) -> None:
        for part in diffusers.models_among(vars(pipeline).values()):
            _refuse_quantized(part)

    _guard(library.DiffusionPipeline, "save_pretrained", check)


def _guard_sentence_transformers(library: Any) -> None:
    for name in ("SentenceTransformer", "CrossEncoder", "SparseEncoder"):
        if hasattr(library, name):
            _guard(getattr(library, name), "save", _refuse_quantized_parts)


def _refuse_quantized_parts(model: nn.Module) -> None:
    """sentence-transformers leaves its transformers models to save themselves. Other parts, like `Dense`, it saves."""
    inner = tuple(f"{name}." for name, part in model.named_modules() if name and hasattr(part, "save_pretrained"))
    for name, layer in model.named_modules():
        if isinstance(layer, PackedModule) and not name.startswith(inner):
            raise Error(
                f"{name}: sentence-transformers could not load this quantized layer again; "
                f"quantize the model with ignore={name!r}, or {_THE_WAY}"
            )
