"""vLLM's loaders, made to see that a model under our flag gets all of its checkpoint, and gets it unharmed."""

import logging
from collections.abc import Callable, Iterator
from functools import cache, partial, wraps
from typing import Any, get_args

import torch
from torch import Tensor, nn

from ...serving.intake import Intake
from ...serving.life import Roster
from ...serving.readers import weights_read
from . import eager, engine, fusion, lora, refined_head
from .engine import (
    DefaultModelLoader,
    DummyModelLoader,
    LoadConfig,
    LoadFormats,
    RunaiModelStreamerLoader,
    initialize_online_processing,
    register_model_loader,
)
from .head import adopt_head, has_no_room_for_head
from .identity import DROP_FLAG, logger
from .methods import OnLoadMethod, PackedMethod
from .missing import Inventory
from .weights import abandon_update

_STEPS = ("load_model", "create_model", "load_weights", "get_all_weights", "track_weights_loading")


class Watcher:
    """Stands in for some methods of one of vLLM's loaders. It leaves a model without our flag alone.

    The loader keeps its class, since the weight transfer `sparse_disk` refuses a subclass.
    """

    def __init__(self, loader: Any) -> None:
        self.loader, self.stock = loader, type(loader)
        self._intake: Intake | None = None  # between building a model and the end of its first load
        self._inventory: Inventory | None = None
        self._reported: set[str] | None = None
        for step in _STEPS:
            if hasattr(loader, step):
                setattr(loader, step, getattr(self, step))

    def load_model(self, vllm_config: Any, model_config: Any, prefix: str = "") -> nn.Module:
        """What can be fused depends on how each layer was packed, so that comes last."""
        model = self.stock.load_model(self.loader, vllm_config=vllm_config, model_config=model_config, prefix=prefix)
        if (config := _plugin_config(model, vllm_config, model_config)) is not None:
            model.fp8linear_roster.start()
            eager.fuse(model, vllm_config, config.rules.options)
            lora.expect_adapters(model, vllm_config, config.rules.options)
        if _is_ours(config := config or vllm_config.quant_config):
            refined_head.refine(model, config, vllm_config, _is_draft(vllm_config, model_config))
        return model

    def create_model(self, vllm_config: Any, model_config: Any, prefix: str = "") -> nn.Module:
        fusion.install(vllm_config)  # the Transformers back end sets up its compiler before it builds any of our layers
        model = self.stock.create_model(self.loader, vllm_config, model_config, prefix)
        if (config := _plugin_config(model, vllm_config, model_config)) is None:
            return model
        adopt_head(model, config, vllm_config)
        model.fp8linear_roster = roster = _enrol(model, config, model_config)
        if (stream := config.new_stream(model_config.dtype)) is not None:
            stream.drops_head = has_no_room_for_head(model, config, vllm_config)
        intake = Intake(model, config.rules, stream, roster)
        if self.stock is DummyModelLoader:
            return model
        self._intake = intake
        # A draft borrows tensors after it has loaded. A user who has set vLLM's own check gets that, or none.
        is_draft = _is_draft(vllm_config, model_config)
        if not is_draft and self.stock is DefaultModelLoader and self.loader.enable_weights_track is None:
            self._inventory = Inventory(model, model_config)
        return model

    def load_weights(self, model: nn.Module, model_config: Any) -> None:
        load, inventory = partial(self.stock.load_weights, self.loader, model, model_config), self._inventory
        if self._intake is None:
            return load()
        if inventory is not None:
            self.loader.enable_weights_track = True  # so that vLLM passes on the names that the model has loaded
        try:
            self._intake.run_first(load, lambda: self.get_all_weights(model_config, model))
        finally:
            self._intake = self._inventory = None
            if inventory is not None:
                self.loader.enable_weights_track = None
        if inventory is not None:
            inventory.check(model, self._reported)

    def get_all_weights(self, model_config: Any, model: nn.Module) -> Iterator[tuple[str, Tensor]]:
        tensors = self.stock.get_all_weights(self.loader, model_config, model)
        return tensors if self._intake is None else self._intake.announce(tensors)

    def track_weights_loading(self, model: nn.Module, loaded_weights: Any, *more: Any, **others: Any) -> None:
        if self._inventory is None:
            self.stock.track_weights_loading(self.loader, model, loaded_weights, *more, **others)
        else:
            self._reported = loaded_weights


def _enrol(model: Any, config: Any, model_config: Any) -> Roster:
    """Settle what only the whole model shows of its layers, and guard its outputs against a failed update."""
    layers = {
        layer: method
        for layer in model.modules()
        if isinstance(method := getattr(layer, "quant_method", None), PackedMethod)
    }
    linear = {layer for layer in layers if isinstance(layer, engine.LinearBase)}
    for layer, reader in weights_read(model, linear, config.quirks.guarded_readers).items():
        layers.pop(layer).served.build_in_16_bits()
        config.rules.report.leave_linear(f"the model's {reader} reads their weights")
    for layer, method in layers.items():
        if isinstance(method, OnLoadMethod):
            initialize_online_processing(layer)  # again, since the model may have replaced the weight's loader
        method.served.reclaim_scales()

    served = (getattr(getattr(layer, "quant_method", None), "served", None) for layer in model.modules())
    roster = Roster(list(dict.fromkeys(filter(None, served))), partial(abandon_update, model, model_config))
    if not roster.weights:
        logger.warning("fp8linear: no layer of %s here is ours; it runs the same %s", model_config.model, DROP_FLAG)
    # These run outside any captured graph, once in every step.
    for name in ("compute_logits", "compute_logits_local"):
        if hasattr(model, name):
            setattr(model, name, _after(roster.check, getattr(model, name)))
    if isinstance(pooler := getattr(model, "pooler", None), nn.Module):
        pooler.forward = _after(roster.check, pooler.forward)
    return roster


def _after(check: Callable[[], None], function: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(function)
    def checked(*arguments: Any, **named: Any) -> Any:
        if not torch.compiler.is_compiling():
            check()
        return function(*arguments, **named)

    return checked


@cache
def install() -> None:
    """Called only in a process that meets our flag. Another plugin's loader keeps its place."""
    log = logging.getLogger(register_model_loader.__module__)
    was_disabled, log.disabled = log.disabled, True  # vLLM would log two lines for each of eight formats
    try:
        for load_format in get_args(LoadFormats):
            if (stock := loader_class(load_format)) in (DefaultModelLoader, RunaiModelStreamerLoader, DummyModelLoader):
                register_model_loader(load_format)(watched(stock))
    finally:
        log.disabled = was_disabled


@cache
def watched(stock: type) -> type:
    """A class to register, which makes loaders of the class `stock` with a `Watcher` each."""
    return type(f"Watched{stock.__name__}", (stock,), {"__new__": lambda _, config: Watcher(stock(config)).loader})


def loader_class(load_format: str) -> type:
    if not engine.has("get_model_loader_cls"):  # vLLM 0.34 offers no public way to ask
        return engine._LOAD_FORMAT_TO_MODEL_LOADER[load_format]
    return engine.get_model_loader_cls(LoadConfig(load_format=load_format))


def _plugin_config(model: nn.Module, vllm_config: Any, model_config: Any) -> Any:
    """The model's config if it is ours. A draft may have one of its own, or none, while the engine has ours."""
    configs = [getattr(module, "quant_config", None) for module in model.modules()]
    if model_config is vllm_config.model_config:
        configs.append(vllm_config.quant_config)
    return next(filter(_is_ours, configs), None)


def _is_ours(config: Any) -> bool:
    return hasattr(config, "new_stream")


def _is_draft(vllm_config: Any, model_config: Any) -> bool:
    return model_config.runner_type == "draft" or model_config is not vllm_config.model_config
