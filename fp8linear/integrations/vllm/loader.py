"""vLLM's loaders, made to see that a model under our flag gets all of its checkpoint, and gets it unharmed."""

import logging
from collections.abc import Callable, Iterator
from contextlib import nullcontext, suppress
from functools import cache, wraps
from typing import Any, get_args

from torch import Tensor, nn

from ...checkpoint.roles import expert_block
from ...errors import Error
from . import eager, engine, fusion
from .engine import (
    DefaultModelLoader,
    DummyModelLoader,
    LoadConfig,
    LoadFormats,
    RunaiModelStreamerLoader,
    initialize_online_processing,
    record_metadata_for_reloading,
    register_model_loader,
)
from .experts import ExpertsMethod
from .head import adopt_head, has_no_room_for_head
from .identity import DROP_FLAG, logger
from .methods import CheckpointMethod, OnLoadMethod, PackedMethod
from .missing import Inventory
from .report import listed
from .stream import Stream, Tensors, weight_of
from .tracing import Trace


class _Fusing:
    """Mixed into a loader. What can be fused depends on how each layer was packed, so that comes last."""

    def load_model(self, vllm_config: Any, model_config: Any, prefix: str = "") -> nn.Module:
        model = super().load_model(vllm_config=vllm_config, model_config=model_config, prefix=prefix)  # type: ignore[misc]
        if (config := _plugin_config(model, vllm_config, model_config)) is not None:
            eager.fuse(model, vllm_config, config.options)
        return model


class _Checking(_Fusing):
    """Mixed into a loader that streams a checkpoint's tensors. It leaves a model without our flag alone."""

    enable_weights_track: bool | None
    _first_load: "_FirstLoad | None" = None

    def create_model(self: Any, vllm_config: Any, model_config: Any, prefix: str = "") -> nn.Module:
        fusion.install(vllm_config)  # the Transformers back end sets up its compiler before it builds any of our layers
        model = super().create_model(vllm_config, model_config, prefix)  # type: ignore[misc]
        if vllm_config.weight_transfer_config is not None:  # its sparse_disk engine refuses a subclass
            _register(vllm_config.load_config.load_format, type(self).__bases__[1])
        if (config := _plugin_config(model, vllm_config, model_config)) is None:
            return model
        adopt_head(model, config, vllm_config)
        methods = [(module, getattr(module, "quant_method", None)) for module in model.modules()]
        for layer in (layer for layer, method in methods if isinstance(method, OnLoadMethod)):
            initialize_online_processing(layer)  # again, since the model may have replaced the weight's loader
        for layer in (layer for layer, method in methods if isinstance(method, CheckpointMethod)):
            if layer.fp8linear_shard.reclaim_scales():
                record_metadata_for_reloading(layer)
        if not any(isinstance(method, PackedMethod | ExpertsMethod) for _, method in methods):
            logger.warning("fp8linear: no layer of %s here is ours; it runs the same %s", model_config.model, DROP_FLAG)
        if (stream := config.new_stream(model_config.dtype)) is not None:
            stream.drops_head = has_no_room_for_head(model, config, vllm_config)
        self._first_load = _FirstLoad(model, stream)
        # A draft borrows tensors after it has loaded. A user who has set vLLM's own check gets that, or none.
        is_draft = model_config.runner_type == "draft" or model_config is not vllm_config.model_config
        if not is_draft and getattr(self, "enable_weights_track", False) is None:
            self._first_load.inventory = Inventory(model, model_config)
        return model

    def load_weights(self: Any, model: nn.Module, model_config: Any) -> None:
        load, first = super().load_weights, self._first_load  # type: ignore[misc]
        if first is None:
            return load(model, model_config)
        if first.inventory is not None:
            self.enable_weights_track = True  # so that vLLM passes on the names that the model says it has loaded
        try:
            first.run(lambda: load(model, model_config), lambda: self.get_all_weights(model_config, model))
        finally:
            self._first_load = None
            if first.inventory is not None:
                self.enable_weights_track = None
        if first.inventory is not None and first.reported is not None:  # some models do not say
            first.inventory.check(model, first.reported)

    def get_all_weights(self: Any, model_config: Any, model: nn.Module) -> Iterator[tuple[str, Tensor]]:
        tensors = super().get_all_weights(model_config, model)  # type: ignore[misc]
        return tensors if self._first_load is None else self._first_load.announce(tensors)

    def track_weights_loading(self: Any, model: nn.Module, loaded_weights: Any, *more: Any, **others: Any) -> None:
        if self._first_load is None or self._first_load.inventory is None:
            super().track_weights_loading(model, loaded_weights, *more, **others)  # type: ignore[misc]
        else:
            self._first_load.reported = loaded_weights


class CheckingLoader(_Checking, DefaultModelLoader):
    pass


class CheckingStreamer(_Checking, RunaiModelStreamerLoader):
    pass


class AdaptingDummyLoader(_Fusing, DummyModelLoader):
    """So that random weights are served as real ones would be."""

    def create_model(self, vllm_config: Any, model_config: Any, prefix: str = "") -> nn.Module:
        fusion.install(vllm_config)
        model = super().create_model(vllm_config, model_config, prefix)
        if (config := _plugin_config(model, vllm_config, model_config)) is not None:
            adopt_head(model, config, vllm_config)
        return model


class _FirstLoad:
    """The load with which a model starts. It finds the 8-bit weights that the model holds in 16 bits."""

    def __init__(self, model: Any, stream: Stream | None) -> None:
        self.stream = stream
        self.inventory: Inventory | None = None
        self.reported: set[str] | None = None
        self._trace: Trace | None = None
        self._arriving: tuple[str, tuple[int, ...]] | None = None
        if stream is not None:
            load_weights = model.load_weights

            @wraps(load_weights)
            def adapted(weights: Tensors, *more: Any, **others: Any) -> Any:
                weights = stream.adapt(weights)
                return load_weights(weights if self._trace is None else self._trace.follow(weights), *more, **others)

            # On this model alone, and not in the loader, because trainers pass their updates straight to it.
            self._load_weights = model.load_weights = adapted

    def run(self, load: Callable[[], None], read: Callable[[], Tensors]) -> None:
        """A checkpoint that loads as it would in stock vLLM is read once. Any other gets a dry run and a second try."""
        try:
            return self._attempt(load)
        except Exception:  # a scale without a parameter is a KeyError, ValueError or AttributeError, by model
            if self.stream is None or not (widened := self._find_widened(read)):
                raise
        self.stream.widen(widened)
        self._attempt(load)
        if self.stream.codes:
            raise Error(
                f"the checkpoint lacks the scales of {listed(sorted(self.stream.codes))}; "
                "download or convert the model again"
            )
        logger.warning("fp8linear: dequantized, because vLLM builds them in 16 bits: %s", listed(sorted(widened)))

    def announce(self, tensors: Tensors) -> Iterator[tuple[str, Tensor]]:
        for name, tensor in tensors:
            self._arriving = name, tuple(tensor.shape)
            yield name, tensor
            self._arriving = None

    def _attempt(self, load: Callable[[], None]) -> None:
        self._trace = trace = None if self.stream is None else Trace()
        try:
            with trace or nullcontext():
                load()
        except (AssertionError, RuntimeError, KeyError, ValueError) as error:
            if self._arriving is None or isinstance(error, Error) or not (cure := _cure(self._arriving[0], error)):
                raise
            name, shape = self._arriving
            cause = str(error) or "it does not fit the model"
            raise Error(f"vLLM stopped at {name}, of shape {shape}: {cause}; {cure}") from error
        finally:
            self._trace = None
        if trace is not None:
            trace.check_scales_were_read()

    def _find_widened(self, read: Callable[[], Tensors]) -> set[str]:
        self._trace = trace = Trace(dry_run=True)
        with trace, suppress(Exception):  # a model may well object, at the end, to a load that has only codes
            self._load_weights(read())
        self._trace = None
        return trace.widened


def _cure(tensor: str, error: Exception) -> str:
    """What to do about an error that vLLM raised as this tensor arrived. Empty if the tensor may not be its cause."""
    is_misfit = isinstance(error, AssertionError) or "must match the size" in str(error)
    if weight_of(tensor) and (is_misfit or isinstance(error, KeyError | ValueError)):
        layers = '"experts"' if expert_block(tensor) else "the layer"
        return (
            "if the config belongs to these weights, vLLM's code for this model cannot load such scales, "
            f'so name {layers} in the "ignore" option to serve 16 bits there'
        )
    return "check that the config belongs to these weights" if is_misfit else ""


@cache
def install() -> None:
    """Called only in a process that meets our flag. Another plugin's loader keeps its place."""
    replacements = {
        DefaultModelLoader: CheckingLoader,
        RunaiModelStreamerLoader: CheckingStreamer,
        DummyModelLoader: AdaptingDummyLoader,
    }
    for load_format in get_args(LoadFormats):
        if ours := replacements.get(loader_class(load_format)):
            _register(load_format, ours)


def loader_class(load_format: str) -> type:
    if not engine.has("get_model_loader_cls"):  # vLLM 0.34 offers no public way to ask
        return engine._LOAD_FORMAT_TO_MODEL_LOADER[load_format]
    return engine.get_model_loader_cls(LoadConfig(load_format=load_format))


def _register(load_format: str, loader: type) -> None:
    """Quietly, since vLLM would log two lines for each of eight formats."""
    log = logging.getLogger(register_model_loader.__module__)
    was_disabled, log.disabled = log.disabled, True
    try:
        register_model_loader(load_format)(loader)
    finally:
        log.disabled = was_disabled


def _plugin_config(model: nn.Module, vllm_config: Any, model_config: Any) -> Any:
    """The model's config if it is ours. A draft may have one of its own, or none, while the engine has ours."""
    configs = [getattr(module, "quant_config", None) for module in model.modules()]
    if model_config is vllm_config.model_config:
        configs.append(vllm_config.quant_config)
    return next((config for config in configs if hasattr(config, "new_stream")), None)
