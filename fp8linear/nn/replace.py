"""Swapping a model's linear layers for quantized ones."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ..errors import Error, about
from ..ops.functional import check_finite_weight, quantize_stack, quantize_weight
from ..paths import PREFER_WEIGHT_ONLY, select_path
from ..policy import Policy
from ..quant.blocks import weight_block
from ..quant.quantized import Quantized
from ..quant.reencoding import logged_once
from ..quant.schemes import CHANNEL, Block, Scheme, check_float
from .choice import (
    BaseNames,
    Choice,
    choose_layers,
    nothing_to_quantize,
    output_heads,
    replaceable_weights,
    warn_of_unknown_experts,
)
from .experts import QuantExperts
from .experts.source import parts_of
from .hooks import check_hooks, hand_over_hooks
from .inputs import check_bias
from .linear import QuantLinear, float_weight, layer_class
from .packed import PackedModule, check_run_options
from .restore import remember_original
from .rounded import HISTORY, check_history, check_not_merged, noted_history


@dataclass(frozen=True)
class Settings:
    """How chosen layers are quantized and run."""

    scheme: Scheme
    path: str = "auto"
    block: Block | str | None = None
    batch_invariant: bool = False

    def check(self) -> None:
        """Raise now whatever these settings would raise at the first layer, the device's limits aside."""
        check_run_options(self.path, self.batch_invariant)
        weight_block(self.scheme, self.block)

    def block_for(self, choice: Choice) -> Block:
        return CHANNEL if choice.is_head else weight_block(self.scheme, self.block)


def check_model(model: nn.Module) -> None:
    if not isinstance(model, nn.Module):
        cure = "pass a torch.nn.Module, such as a pipeline's `transformer` or `model`"
        raise Error(f"the model is a {type(model).__name__}; {cure}")
    if isinstance(model, torch.jit.ScriptModule):
        raise Error("the layers of a TorchScript model cannot be replaced; pass the module that it was made from")


@logged_once()
def replace_layers(model: nn.Module, settings: Settings, policy: Policy, base_names: BaseNames | None = None) -> None:
    """The work of `quantize_model`."""
    if float_weight(model) is not None:
        cure = f"use {layer_class(settings.scheme).__name__}.from_linear(layer)"
        raise Error(f"a lone layer cannot be replaced in place; {cure}")
    choices = choose_layers(model, settings.scheme, policy, base_names=base_names)
    with about(choices[0].names[0] if choices else ""):
        settings.check()
    for choice in choices:
        with about(choice.names[0]):
            _check_layer(model.get_submodule(choice.names[0]), choice, settings.path)
    for part in model.modules() if choices else ():
        check_history({HISTORY: noted_history(part)})
    if not choices:
        _check_already_done(model, settings, policy, base_names)
    warn_of_unknown_experts(model, policy, base_names)
    for choice in choices:
        quantize_in_place(model, choice, settings)
    disable_fused_paths(model)


def quantize_in_place(model: nn.Module, choice: Choice, settings: Settings) -> None:
    name, scheme, block = choice.names[0], choice.scheme, settings.block_for(choice)
    module = model.get_submodule(name)
    with about(name):
        weights = {
            key: quantize_stack(each, parts_of(module, key), scheme, block)
            if each.dim() == 3
            else quantize_weight(each, scheme, block)
            for key, each in replaceable_weights(module).items()
        }
    layer = replacement(module, weights, name=name, path=settings.path, batch_invariant=settings.batch_invariant)
    install(model, choice.names, module, layer)


def replacement(
    module: nn.Module,
    weights: Mapping[str, Quantized | Iterable[Quantized]],
    *,
    name: str,
    path: str,
    batch_invariant: bool = False,
    dtype: torch.dtype | None = None,
) -> PackedModule:
    """What stands in for `module`, given each of its `replaceable_weights` quantized, whole or as its matrices."""
    dtype = dtype or next(iter(replaceable_weights(module).values())).dtype
    options: Any = {"name": name, "path": path, "dtype": dtype, "batch_invariant": batch_invariant}
    if "weight" not in weights:
        return QuantExperts.replacing(module, weights, **options).train(module.training)
    (weight,) = [given] if isinstance(given := weights["weight"], Quantized) else given
    return layer_class(weight.scheme)(weight, getattr(module, "bias", None), **options).train(module.training)


def install(model: nn.Module, names: Iterable[str], module: nn.Module, layer: nn.Module) -> None:
    """Put `layer` in the place of the unquantized `module`."""
    remember_original(module, layer)
    hand_over_hooks(module, layer, replaceable_weights(module))
    for name in filter(None, names):
        model.set_submodule(name, layer)


def disable_fused_paths(model: nn.Module) -> None:
    """In inference, PyTorch's encoder hands its layers' weights to one fused operator and never calls the layers."""
    for module in model.modules():
        is_encoder = isinstance(module, nn.TransformerEncoder | nn.TransformerEncoderLayer)
        if is_encoder and any(isinstance(part, QuantLinear) for part in module.modules()):
            if isinstance(module, nn.TransformerEncoder):
                module.use_nested_tensor = False
            else:
                vars(module)["activation_relu_or_gelu"] = 0  # only the fused operator reads this, and 0 rules it out


def _check_layer(module: nn.Module, choice: Choice, path: str) -> None:
    weights = replaceable_weights(module)
    check_hooks(module, weights)
    for key, weight in weights.items():
        if weight.is_meta:
            raise Error(
                "the weight is on the meta device; load the model onto a CPU or GPU, without offloading, "
                "or fill it from a quantized checkpoint with load_weights"
            )
        check_finite_weight(weight)
        if not weight.numel():
            raise Error(f"the weight has shape {tuple(weight.shape)}; leave this layer out with `ignore`")
        select_path(choice.scheme, device=weight.device, path=path, experts=weight.dim() == 3)
        if key == "weight":
            check_bias(getattr(module, "bias", None), weight.shape[:1], weight.device)
        elif (bias := getattr(module, f"{key}_bias", None)) is not None:
            check_float(bias.dtype, "the bias")
    if not choice.is_tied:  # a head that was tied again has the embedding's own weight
        check_not_merged(module)


def _check_already_done(model: nn.Module, settings: Settings, policy: Policy, base_names: BaseNames | None) -> None:
    """With no layer left, a repeated call is harmless, but other settings would have no effect."""
    layers = {name: module for name, module in model.named_modules() if isinstance(module, PackedModule)}
    if not layers:
        raise nothing_to_quantize(policy)
    heads = output_heads(model, base_names)
    for name, layer in layers.items():
        select_path(settings.scheme, device=layer._codes.device, path=settings.path)
        is_head = layer.layout.scheme.rotated and layer in heads  # which has that scheme whatever was asked
        if not policy.ignore.picks(name) and not is_head:
            for difference in _differences(layer, settings):
                raise Error(
                    f"{name}: already quantized {difference}, and no other layer is left to quantize; "
                    "start from the unquantized model"
                )


def _differences(layer: PackedModule, settings: Settings) -> Iterator[str]:
    if settings.scheme not in (layer.layout.scheme, layer.reencoded_from):
        yield f"as {layer.layout.scheme.name}"
    if settings.path not in ("auto", PREFER_WEIGHT_ONLY, layer.path):
        yield f"for the path {layer.path!r}"
    if settings.batch_invariant and not layer.batch_invariant:
        yield "without batch_invariant"
    block = layer._grids()[0].block
    if (
        settings.block is not None
        and not layer.reencoded_from
        and weight_block(settings.scheme, settings.block) != block
    ):
        yield "with a scale a row" if block == CHANNEL else f"in blocks of {block}"
