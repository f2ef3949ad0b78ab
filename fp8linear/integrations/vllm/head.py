"""An output head in 8 bits: one that the `include` option names, or one that our converter has stored so."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ... import ops
from ...errors import about
from ...ops.head import copy_of, renew
from ...paths import select_path
from ...quant.schemes import CHANNEL, INT8_ROTATED
from ...serving.decision import OnLoad, Stored
from ...serving.report import Report
from .engine import (
    OnlineLinearBase,
    ParallelLMHead,
    UnquantizedEmbeddingMethod,
    UnquantizedLinearMethod,
    VocabParallelEmbedding,
    direct_reload_enabled,
    envs,
    get_current_vllm_config,
    get_pp_group,
)
from .methods import PackedMethod, bias_dtype

_HEAD = "lm_head"
_SAMPLING = ("generate", "draft")  # kinds of runner


def head_method(config: Any, prefix: str, names: Sequence[str]) -> Any:
    """Our method for a `ParallelLMHead`, or None to leave it to vLLM."""
    if not _is_wanted(config, names) or prefix.rpartition(".")[2] != _HEAD:
        return None
    engine = get_current_vllm_config()
    rules, path = config.rules, config.rules.options.path
    if reason := why_16_bits(engine, config):
        return rules.report.leave_head(reason)
    # A draft may compare the weight with its own, quantize it, or multiply by it.
    needs_16_bits = _is_tied(engine) or config.quirks.reads_head_type or engine.speculative_config is not None
    if _is_stored(config, names) and not needs_16_bits:
        encoding = config.dialect.encoding_of(*names)
        return HeadMethod(Stored(encoding, path, config.scale_name(encoding)), rules.report, [prefix])
    if needs_16_bits or _must_reload_directly(engine):
        return _copy_method(path, rules.report, engine)
    return OnLoadHeadMethod(OnLoad(INT8_ROTATED, CHANNEL, path), rules.report, [prefix])


def find_head(model: nn.Module, config: Any, engine: Any) -> tuple[Any, Sequence[str]]:
    """A built model's one head and its names, if vLLM's own method serves it in 16 bits. It may be the embedding."""
    modules = dict(model.named_modules())
    has_head = any(isinstance(module, ParallelLMHead) for module in modules.values())
    leaf = "embed_tokens" if _was_tied(engine) and not has_head else _HEAD
    tables = [
        module
        for name, module in modules.items()
        if isinstance(module, VocabParallelEmbedding)
        and type(module.quant_method) in (UnquantizedEmbeddingMethod, UnquantizedLinearMethod)
        and name.rpartition(".")[2] == leaf
    ]
    if len(tables) != 1 or not get_pp_group().is_last_rank:
        return None, ()
    owners = (name for name, module in modules.items() if hasattr(module, "logits_processor"))
    return tables[0], config.rules.note(_HEAD, *(f"{owner}.{_HEAD}" for owner in owners if owner))


def adopt_head(model: nn.Module, config: Any, engine: Any) -> None:
    """For a built model that has not offered its head: it keeps the config from it, or uses its embedding instead."""
    head, names = find_head(model, config, engine)
    if head is None or not _is_wanted(config, names):
        return
    if reason := why_16_bits(engine, config):
        config.rules.report.leave_head(reason)
    elif method := _copy_method(config.rules.options.path, config.rules.report, engine):
        head.quant_method = method
        method.attach(head)


def has_no_room_for_head(model: nn.Module, config: Any, engine: Any) -> bool:
    """Whether the converter has stored a tied head that this model insists on sharing. Its copy is then made anew."""
    tables = [module for module in model.modules() if isinstance(module, VocabParallelEmbedding)]
    heads = [module for module in tables if isinstance(module, ParallelLMHead)]
    shared = {id(getattr(module, "weight", module)) for module in tables if module not in heads}
    is_shared = all(id(getattr(head, "weight", head)) in shared for head in heads)
    return is_shared and _was_tied(engine) and _is_stored(config, [_HEAD])


def _must_reload_directly(engine: Any) -> bool:
    """A direct reload writes new 16-bit weights over the old ones. Only an engine that depends on it keeps those."""
    is_asked_for = envs.VLLM_RELOAD_MODE == "direct" or engine.weight_transfer_config is not None
    return is_asked_for and direct_reload_enabled()


def _is_stored(config: Any, names: Sequence[str]) -> bool:
    """Every writer of ours rotates a head."""
    encoding = config.dialect and config.dialect.encoding_of(*names)
    return bool(encoding and encoding.scheme.rotated)


def _is_wanted(config: Any, names: Sequence[str]) -> bool:
    is_included = config.rules.policy.include.picks(*names) and not _is_anothers(config, names)
    return (is_included or _is_stored(config, names)) and not config.rules.policy.ignore.picks(*names)


def why_no_copy(engine: Any) -> str:
    """Every other way to update weights ends in the layers' hooks."""
    is_elastic = engine.parallel_config.enable_elastic_ep
    return "elastic expert parallelism would not tell its 8-bit copy of new weights" if is_elastic else ""


def _copy_method(path: str, report: Report, engine: Any) -> Any:
    if reason := why_no_copy(engine):
        return report.leave_head(reason)
    return CopiedHeadMethod(path, report)


def _is_anothers(config: Any, names: Sequence[str]) -> bool:
    """Whether the checkpoint's config names the head as quantized in some other way."""
    groups = config.dialect.groups if config.dialect else ()
    return any(group.targets.picks(*names, "ParallelLMHead") for group in groups)


def _is_tied(engine: Any) -> bool:
    model = engine.model_config
    return any(getattr(each, "tie_word_embeddings", False) for each in (model.hf_config, model.hf_text_config))


def _was_tied(engine: Any) -> bool:
    """For a model that makes logits. vLLM unties the config if the checkpoint has a head, but some tie anyway."""
    model = engine.model_config
    is_tied = _is_tied(engine) or getattr(model, "word_embeddings_untied_by_checkpoint", False)
    return is_tied and model.runner_type in _SAMPLING


def _may_be_adapted(lora: Any) -> bool:
    """The head, or an embedding that serves as one. vLLM 0.34 wraps both unless it is given targets."""
    if lora is None or lora.target_modules is None:
        return lora is not None and getattr(lora, "enable_embedding_modules", True)
    return any(_HEAD in name or "embed" in name for name in lora.target_modules)


def why_16_bits(engine: Any, config: Any) -> str:
    """In each of these cases vLLM multiplies by the head's weight itself."""
    model = engine.model_config
    reasons = {
        "the model does not sample tokens one by one": model.runner_type not in _SAMPLING or model.is_diffusion,
        "the model computes logits in another type": model.head_dtype != model.dtype,
        "the model scales logits in a GEMM of its own": getattr(model.hf_text_config, config.quirks.logits_scale, None),
        "it can take a LoRA": _may_be_adapted(engine.lora_config),
    }
    return next((reason for reason, applies in reasons.items() if applies), "")


def _logits(x: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None, key: str) -> Tensor:
    """The head runs outside the CUDA graph, where the dispatcher would cost more host time than the launch."""
    linear = torch.ops.fp8linear.linear if torch.compiler.is_compiling() else ops.run_linear
    return linear(x, codes, scales, bias, key)


class HeadMethod(PackedMethod):
    """Rotated scales have a row for each token, so vLLM's loader cuts and pads them as it does the codes."""

    def tie_weights(self, layer: Any, embed_tokens: Any) -> Any:
        """LFM2 ties its head whatever the config says. Packing that weight would ruin the embedding."""
        self.served.withdraw()
        if method := _copy_method(self.source.path, self.report, get_current_vllm_config()):
            method.attach(layer)
        layer.quant_method = method or UnquantizedEmbeddingMethod()
        return layer.quant_method.tie_weights(layer, embed_tokens)

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return _logits(x, *self.operands(layer, bias))


class OnLoadHeadMethod(HeadMethod, OnlineLinearBase):
    """Its last base class tells vLLM to reload the model layer by layer."""

    uses_meta_device = False


class CopiedHeadMethod(UnquantizedEmbeddingMethod):
    """Multiplies by an 8-bit copy of a weight that must stay in 16 bits, such as a tied embedding table.

    The layer loads and reloads as in stock vLLM. The copy is no parameter: it is made again after every load.
    """

    packed: ops.Packed | None = None

    def __init__(self, path: str, report: Report) -> None:
        super().__init__()
        self.path, self.report = path, report

    def create_weights(self, layer: Any, *sizes: Any, **others: Any) -> None:
        super().create_weights(layer, *sizes, **others)
        self.attach(layer)

    def attach(self, layer: Any) -> None:
        # A reload passes over the method of a layer that gets no tensor of its own, but calls this hook of every layer.
        layer.process_weights_after_loading = partial(self._copy, layer)
        self.report.expect(layer)

    def process_weights_after_loading(self, layer: Any) -> None:
        if self.packed is None:
            self._copy(layer)

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        assert self.packed
        return _logits(x, self.packed.codes, self.packed.scales, bias, self.key)

    def _copy(self, layer: Any) -> None:
        """The weight need not be finite: nothing fills that of a draft which will borrow its target's head."""
        table = layer.weight.data
        if self.packed is not None:  # in place, in case a graph has captured the head
            return renew(self.packed, table)
        with about(layer.prefix or _HEAD):
            packed = copy_of(table, self.path, bool(envs.VLLM_BATCH_INVARIANT))
        self.packed, self.key = packed, packed.layout.key
        ops.prepare(packed.layout, table.device, table.dtype, bias_dtype(layer))
        self.report.add_copy(layer, packed, select_path(INT8_ROTATED, device=table.device, path=self.path).reason)
        self.report.log_if_complete()
