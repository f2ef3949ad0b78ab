"""SGLang's loader, made to build a claimed model on our config, and to see that it gets all of its tensors unharmed."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, partial, wraps
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from ...errors import Error, about
from ...nn.rounded import check_history
from ...serving.decision import Rules
from ...serving.intake import Intake
from ...serving.life import Roster
from ...serving.options import NAME
from ...serving.readers import weights_read
from ...serving.report import listed
from ...serving.stream import Tensors
from . import engine, missing
from .config import REFUSALS, PluginConfig
from .engine import INTERFACE, DefaultModelLoader, logger, run_weight_cache_daemon
from .fusion import fuse
from .head import refine
from .sources import GUARDED_READERS, study

_READ_CHECKPOINTS = ("auto", "pt", "safetensors", "instanttensor", "fastsafetensors", "runai_streamer", "dummy")


@cache
def install() -> None:
    """Called only in a process that meets our flag. Each hook leaves a model without a claim alone."""
    _wrap(engine.loader, "_get_quantization_config", _get_quantization_config)
    _wrap(engine.loader, "_initialize_model", _initialize_model)
    _wrap(DefaultModelLoader, "_get_all_weights", _get_all_weights)
    _wrap(engine.RunaiModelStreamerLoader, "_get_all_weights", _get_all_weights)
    _wrap(DefaultModelLoader, "load_weights_only", _load_weights_only)
    _wrap(DefaultModelLoader, "postprocess_weights", _postprocess_weights)
    _wrap(engine.WeightUpdater, "update_weights_from_disk", _update_weights_from_disk)
    for name in ("update_weights_from_disk", "update_weights_from_tensor"):
        _wrap(engine.WeightUpdater, name, partial(_answering, lambda reason: (False, reason)))
    _wrap(engine.WeightUpdater, "end_weight_update", partial(_answering, str))
    vars(inspect.getmodule(run_weight_cache_daemon))["run_weight_cache_daemon"] = _run_daemon_with_plugins


def _run_daemon_with_plugins(*arguments: Any) -> None:
    """The weight cache's process gets the engine's arguments but loads no plugin, so it would not know the flag."""
    engine.load_plugins()
    run_weight_cache_daemon(*arguments)


def _answering(answer: Callable[[str], Any], original: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
    """The trainer is told of our refusal, which as an exception would end the scheduler."""
    try:
        return original(*arguments, **named)
    except Error as error:
        return answer(str(error))


def _update_weights_from_disk(
    original: Callable[..., Any],
    updater: Any,
    model_path: str,
    load_format: str,
    weight_name_filter: Callable[[str], bool] | None = None,
    recapture_cuda_graph: bool = False,
) -> Any:
    """SGLang's rollback would read the last folder again, and so lose the updates by tensors since then."""
    if isinstance(loading := getattr(updater.get_model(), NAME, None), Loading):
        for file in Path(model_path).glob("*.safetensors"):
            with suppress(SafetensorError), safe_open(file, "pt") as stored:  # SGLang reports a broken file itself
                loading.intake.vet(
                    (name, stored.get_tensor(name)) for name in filter(weight_name_filter, stored.keys())
                )
    return original(updater, model_path, load_format, weight_name_filter, recapture_cuda_graph)


def _wrap(owner: Any, name: str, hook: Callable[..., Any]) -> None:
    """SGLang's own registry would drop a hook that comes after the plugins have loaded, if another has that target."""
    original = getattr(owner, name)

    @wraps(original)
    def hooked(*arguments: Any, **named: Any) -> Any:
        return hook(original, *arguments, **named)

    is_static = isinstance(inspect.getattr_static(owner, name), staticmethod)
    setattr(owner, name, staticmethod(hooked) if is_static else hooked)


def _get_quantization_config(original: Callable[..., Any], model_config: Any, load_config: Any) -> Any:
    if (claim := getattr(model_config, "fp8linear_claim", None)) is None:
        return original(model_config, load_config)
    load_format = getattr(load_config.load_format, "value", load_config.load_format)
    try:
        stock = original(model_config, load_config)
    except REFUSALS as refusal:
        logger.info("fp8linear: SGLang has no method of its own for this checkpoint here (%s)", refusal)
        stock = None

    rules, hf_config = Rules(claim.dialect(), claim.report()), model_config.hf_config
    rules.set_options(claim.options)
    if model_config.is_draft_model:  # which gets the target's options
        rules.report.warns_of_patterns = False
    else:
        rules.check_options(model_config.model_path)
    model_class, _ = engine.get_model_architecture(model_config)
    findings = study(model_class)
    if obstacle := findings.obstacle_for(hf_config):
        return _hand_over(stock, rules, f"this {model_class.__name__} may need SGLang's layout, since {obstacle}")
    if load_format not in _READ_CHECKPOINTS:
        return _hand_over(stock, rules, f"--load-format {load_format} needs SGLang's layout")
    if rules.dialect is None:
        with about(model_config.model_path):
            check_history(hf_config.to_dict())
    if (get_mapper := getattr(model_class, "get_hf_to_sglang_mapper", None)) is not None:
        mapper = get_mapper(hf_config)
    else:
        mapper = getattr(model_class, "hf_to_sglang_mapper", None)
    if mapper is not None:
        rules.renames.add(_as_renames_takes(mapper))
    return PluginConfig.around(stock, rules, findings, hf_config, is_dummy=load_format == "dummy")


def _as_renames_takes(mapper: Any) -> Any:
    """A rule that leads to None drops a tensor, and so gives no layer a name."""
    prefixes, parts = (
        {old: new for old, new in rules.items() if new is not None}
        for rules in (mapper.orig_to_new_prefix, mapper.orig_to_new_substr)
    )
    return SimpleNamespace(
        map_name=lambda name: next(iter(mapper.apply_list([name])), None),
        orig_to_new_prefix=prefixes,
        orig_to_new_substr=parts,
        orig_to_new_suffix=mapper.orig_to_new_suffix,
        orig_to_new_regex=None,
        orig_to_new_renaming=None,
    )


def _hand_over(stock: Any, rules: Rules, reason: str) -> Any:
    if stock is None and rules.dialect is not None:
        raise Error(f"{reason}, and SGLang cannot serve this checkpoint itself; serve the 16-bit one, or use vLLM")
    rules.report.hand_over_model(f"{'16-bit layers' if stock is None else stock.get_name()} ({reason})")
    return stock


def _settings_that_need_stock(stock: Any) -> Iterator[str]:
    """Most of these move, cut or multiply by a layer's weight without its method."""
    if stock is None and not engine.get_moe_a2a_backend().is_none():  # DeepEP takes 16 bits only without any config
        yield "moe_a2a_backend"
    model, parallel, execution = engine.get_model(), engine.get_parallel(), engine.get_exec()
    if torch.version.hip or engine.get_device().device not in ("cuda", "cpu"):
        yield "device"
    yield from (name for name in ("cpu_offload_gb", "offload_group_size") if getattr(execution.offload, name) > 0)
    yield from (name for name in ("dwdp_size", "dense_dwdp_size") if (getattr(parallel, name) or 1) > 1)
    yield from ["shared_experts_dwdp_size"] * ((parallel.shared_experts_dwdp_size or 1) > 1)
    yield from (name for name in ("dcp_replicate_q_proj", "enable_cp_decode_attn_tp") if getattr(parallel, name))
    yield from ["enable_nvidia_megakernel"] * bool(execution.kernel.enable_nvidia_megakernel)
    writers = ("custom_weight_loader", "remote_instance_weight_loader_start_seed_via_transfer_engine")
    yield from (name for name in writers if getattr(model, name))
    yield from ["weight_cache_mode"] * (model.weight_cache_mode != "off")
    yield from ["startup_weight_load_mode"] * (model.startup_weight_load_mode == "overlap")


def _initialize_model(
    original: Callable[..., Any], model_config: Any, load_config: Any, quant_config: Any = None
) -> Any:
    if not isinstance(quant_config, PluginConfig):
        return original(model_config, load_config, quant_config)
    if setting := next(_settings_that_need_stock(quant_config.stock), None):
        reason = f"--{setting.replace('_', '-')} needs SGLang's layout"
        return original(model_config, load_config, _hand_over(quant_config.stock, quant_config.rules, reason))
    model = original(model_config, load_config, quant_config)
    model.fp8linear = Loading(model, quant_config, model_config)
    return model


def _get_all_weights(original: Callable[..., Tensors], loader: Any, model_config: Any, model: nn.Module) -> Tensors:
    read = partial(original, loader, model_config, model)
    if isinstance(loading := getattr(model, NAME, None), Loading) and not loading.has_started:
        loading.read = read
    return read()


def _load_weights_only(
    original: Callable[..., None], model: nn.Module, weights: Tensors, *more: Any, **named: Any
) -> None:
    loading = getattr(model, NAME, None)
    if isinstance(loading, Loading) and loading.read is not None:
        loading.load_first(lambda tensors: original(model, tensors, *more, **named))
    else:
        original(model, weights, *more, **named)


def _postprocess_weights(original: Callable[..., None], model: nn.Module, target_device: torch.device) -> None:
    original(model, target_device)
    if isinstance(loading := getattr(model, NAME, None), Loading):
        loading.finish()


class Loading:
    """One model's first load, and its updates."""

    read: Callable[[], Tensors] | None = None  # the checkpoint, until it has been loaded
    has_started = False
    renew_head: Callable[[], None] | None = None

    def __init__(self, model: Any, config: PluginConfig, model_config: Any) -> None:
        self.model, self.rules, self.model_config = model, config.rules, model_config
        layers = [layer for layer in model.modules() if hasattr(layer, "fp8linear_weight")]
        names = {layer: layer.fp8linear_weight.name for layer in layers}
        for layer, reader in weights_read(model, names, GUARDED_READERS).items():
            raise Error(f'{reader} reads the weight of {names[layer]}; name it in the "ignore" option')
        if not layers:
            logger.warning("fp8linear: no layer of %s here is ours", model_config.model_path)
        for layer in layers:
            layer._direct_weight_update_error = "fp8linear packs its weights, so update them without load_format direct"
            layer._weight_export_error = "fp8linear packs its weights, so export them from an engine without the flag"
            # With this, an update by IPC ends as all others do. Without it, SGLang only logs an error at its end.
            layer.quant_method._stages_deepgemm_scales = lambda: True
        self.roster = Roster([layer.fp8linear_weight for layer in layers], self._abandon_update)
        self.stream = config.new_stream(model_config.dtype)
        model.load_weights = _on_this_thread(model.load_weights)
        self.intake = Intake(model, self.rules, self.stream, self.roster)
        model.load_weights = self._vetted(model.load_weights)
        if config.is_dummy and layers:  # whose loader has no step after it has packed the layers
            method = layers[-1].quant_method
            method.process_weights_after_loading = _followed(method.process_weights_after_loading, self._start)

    def load_first(self, load: Callable[[Tensors], None]) -> None:
        assert self.read is not None
        checkpoint, self.read = self.read, None

        def read() -> Tensors:
            """A model that joins two tensors may still hold one from an earlier reading."""
            getattr(self.model, "discard_pending_weight_halves", list)()
            return checkpoint()

        is_whole = not self.model_config.is_draft_model  # a draft borrows tensors after it has loaded
        if is_whole:
            missing.mark(self.model, self.model_config)
        self.intake.run_first(lambda: load(self.intake.announce(read())), read)
        self._check_pairs("download or convert the model again")
        if is_whole:
            missing.check(self.model, self.model_config)

    def _vetted(self, load_weights: Callable[..., Any]) -> Callable[..., Any]:
        """An update by tensors comes as lists, so each can be checked before any of it is loaded."""

        @wraps(load_weights)
        def load(weights: Tensors, *more: Any, **named: Any) -> Any:
            if isinstance(weights, list):
                self.intake.vet(weights)
            return load_weights(weights, *more, **named)

        return load

    def finish(self) -> None:
        """Every layer has been told that a load is over. If this returns, SGLang lets the model serve."""
        try:
            self._check_pairs("send each weight together with its scales")
        except Error as error:
            self.roster.refuse(error)
            raise
        if self.renew_head is not None:
            self.renew_head()
        self._start()
        self.roster.check()

    def _check_pairs(self, cure: str) -> None:
        if self.stream is not None and (alone := sorted({*self.stream.codes, *self.stream.scales})):
            self.stream.forget_halves()
            raise Error(f"only the codes or only the scales of {listed(alone)} arrived; {cure}")

    def _start(self) -> None:
        if self.has_started:
            return
        self.has_started = True
        self.roster.start()
        if not self.model_config.is_draft_model and self.model_config.is_generation:
            self.renew_head = refine(self.model, self.rules)
        verdict = INTERFACE.verdict()  # the code around a layer is known only in the versions that we have read
        if self.rules.options.fuse_steps and verdict and verdict.is_tested:
            fuse(self.model)

    def _abandon_update(self) -> None:
        """SGLang reads this attribute before every step, which a captured graph could not do."""
        self.model._weights_invalid_error = "the last weight update failed; send a whole, good update, or restart"
        for weight in self.roster.weights:
            weight._abandon_update()


def _on_this_thread(load_weights: Callable[..., Any]) -> Callable[..., Any]:
    """Some models copy tensors on a pool of threads, where we could not follow them, but for tensors with this mark."""

    def marked(tensors: Tensors) -> Iterator[tuple[str, Tensor]]:
        for name, tensor in tensors:
            view: Any = tensor.detach()
            view._sglang_runai_streamer_tensor = True
            yield name, view

    @wraps(load_weights)
    def load(weights: Tensors, *more: Any, **named: Any) -> Any:
        return load_weights(marked(weights), *more, **named)

    return load


def _followed(first: Callable[[Any], None], then: Callable[[], None]) -> Callable[[Any], None]:
    def both(layer: Any) -> None:
        first(layer)
        then()

    return both
