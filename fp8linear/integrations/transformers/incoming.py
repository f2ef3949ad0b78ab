"""One model on its way through `from_pretrained`.

Both ways in end alike. Before loading, the layers to replace are noted; after it, each is swapped for its 8-bit module.

- From 16 bits, transformers hands over each weight as it reads it, and gets an empty tensor back.
- From 8 bits, the weights are taken out of the model so that transformers never reads them, and we read them instead.
"""

import re
import warnings
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers.core_model_loading import ConversionOps

from ...checkpoint.dialects import CODE_DTYPES, Dialect
from ...checkpoint.folder import files, sources
from ...checkpoint.folder.shards import read_header
from ...checkpoint.modules.layers import (
    Matrices,
    Weight,
    check_shape,
    holds_transposed,
    install_layer,
    warn_of_dequantized,
)
from ...checkpoint.read.reader import Checkpoint, open_checkpoint
from ...errors import Error
from ...nn.choice import Choice, choose_layers, nothing_to_quantize, replaceable_weights, warn_of_unknown_experts
from ...nn.experts import quantize_experts
from ...nn.replace import disable_fused_paths, quantize_in_place
from ...nn.rounded import check_history
from ...ops.functional import quantize_weight
from ...quant.blocks import weight_block
from ...quant.reencoding import logged_once
from ...quant.schemes import INT8_ROTATED, Block
from .config import Fp8LinearConfig
from .dtypes import kept_in_fp32
from .placement import Placement
from .ties import tied_names, untie

_STAND_IN = "_8_bit_weights"
"""A one-element buffer in each module whose weights we read ourselves. A `device_map` counts it at the size of those
weights, and then puts it on the device where they belong."""


class Incoming(ConversionOps):
    def __init__(
        self, model: Any, options: Fp8LinearConfig, checkpoint: Checkpoint | None, device: torch.device | None
    ) -> None:
        self._model, self._options, self._device = model, options, device
        self._checkpoint = checkpoint if checkpoint and checkpoint.dialect else None
        self._settings = options.settings()
        self._layers: dict[str, list[str]] = {}  # each module to replace, with all its names
        self._tied_heads: list[Choice] = []
        self._weights: dict[str, Weight] = {}  # by parameter name
        self._reencoded_block: Block | None = None
        self._faults: list[str] = []
        self._shapes = {name: parameter.shape for name, parameter in model.named_parameters()}
        self.to_quantize: dict[str, Choice] = {}  # by parameter name
        self.element_sizes: dict[str, int] = {}

    def prepare(self, conversions: list[Any]) -> None:
        if self._checkpoint is None or self._checkpoint.dialect is None:
            self._choose_weights()
        else:
            self._reencoded_block = reencoded_block(self._options, self._checkpoint)
            self._adopt_stored_scheme(self._checkpoint.folder, self._checkpoint.dialect)
            self._take_out_weights(self._checkpoint, conversions)

    def _adopt_stored_scheme(self, folder: Path, dialect: Dialect) -> None:
        options, reencodes = self._options, self._reencoded_block is not None
        if options.ignore or options.include or (options.block is not None and not reencodes):
            message = f"{folder} is already quantized, so `ignore`, `include` and `block` have no effect"
            warnings.warn(message, stacklevel=1)
        if not reencodes:
            options.scheme = dialect.scheme.name

    def _choose_weights(self) -> None:
        model, policy, tied = self._model, self._options.policy(), tied_names(self._model)
        choices = choose_layers(model, self._settings.scheme, policy, tied=tied)
        if not choices:
            raise nothing_to_quantize(policy)
        check_history(vars(model.config))
        for choice in choices:
            name = choice.names[0]
            keys = self._weight_names(name)
            if tied.isdisjoint(keys):
                self._note_layer(choice.names)
                self.to_quantize |= dict.fromkeys(keys, choice)
                self.element_sizes |= dict.fromkeys(keys, 1)
            else:  # its weight arrives as the embedding's
                self._tied_heads.append(choice)
        warn_of_unknown_experts(model, policy)

    def _take_out_weights(self, checkpoint: Checkpoint, conversions: list[Any]) -> None:
        model = self._model
        self._weights = Placement(model, checkpoint, conversions).weights()
        self._untie_stored_head(checkpoint)
        available = self._weights.keys() - tied_names(model)
        for name in dict.fromkeys(key.rpartition(".")[0] for key in self._weights):
            if (keys := self._weight_names(name)) and available.issuperset(keys):
                self._note_layer([name])
                module = model.get_submodule(name)
                weights = replaceable_weights(module)
                for key in weights:  # as a plain attribute it is no longer state, but initializers still find it
                    setattr(module, key, module._parameters.pop(key).detach())
                module.register_buffer(_STAND_IN, torch.empty(1, device="meta"), persistent=False)
                self.element_sizes[f"{name}.{_STAND_IN}"] = sum(weight.numel() for weight in weights.values())
        ours = {re.sub(r"\d+", r"\\d+", re.escape(key.removesuffix("weight"))) for key in self._weights}
        ours |= {r"experts\.\d+\.\w+\.", r"_scale(_inv|_rotated)?$"}
        model._keys_to_ignore_on_load_unexpected = {*(model._keys_to_ignore_on_load_unexpected or ()), *ours}

    def _untie_stored_head(self, checkpoint: Checkpoint) -> None:
        """A tied head is a layer of its own if it is stored in 8 bits beside an unquantized embedding."""
        head = self._model.get_output_embeddings()
        name = next((name for name, module in self._model.named_modules() if module is head), None)
        if f"{name}.weight" in self._weights:
            plain = (tensor for key, tensor in checkpoint.tensors.items() if key not in checkpoint.weights)
            if any(tensor.shape == head.weight.shape for tensor in plain):
                untie(self._model, lambda module: module is head)

    def _weight_names(self, name: str) -> list[str]:
        return [f"{name}.{key}" for key in replaceable_weights(self._model.get_submodule(name))]

    def _note_layer(self, names: list[str]) -> None:
        self._layers[names[0]] = names
        if any(map(kept_in_fp32(self._model, self._model.config.dtype), self._weight_names(names[0]))):
            self._model.get_submodule(names[0]).float()

    def convert(self, input_dict: dict[str, Any], **kwargs: Any) -> dict[str, Tensor]:
        """Quantize the weights that transformers has just read."""
        results = {key: value[0] if isinstance(value, list) else value for key, value in input_dict.items()}
        for key in results.keys() & self.to_quantize.keys():
            name, _, parameter = key.rpartition(".")
            module, choice = self._model.get_submodule(name), self.to_quantize[key]
            weight, block = results[key].to(self._device), self._settings.block_for(choice)
            weight = weight.mT if holds_transposed(module) else weight
            try:
                if weight.dim() == 3:
                    matrices = quantize_experts(module, parameter, weight, choice.scheme, block)
                else:
                    matrices = [quantize_weight(weight, choice.scheme, block)]
                self._weights[key] = Weight([partial(matrix.to, matrix.device) for matrix in matrices])
            except Error as error:  # raised here, it would reach the user as a failed conversion with no name
                self._faults.append(f"{key}: {error}")
            results[key] = results[key].new_empty((0,) * weight.dim(), dtype=getattr(module, parameter).dtype)
        return results

    @logged_once()
    def finish(self) -> None:
        model, path, invariant = self._model, self._settings.path, self._settings.batch_invariant
        if self._faults:
            raise Error(self._faults[0])
        for name, parameter in model.named_parameters():  # transformers 5.17 does not check when it has a quantizer
            if name not in self.to_quantize:
                check_shape(name, parameter.shape, self._shapes.get(name, parameter.shape))
        for name, aliases in self._layers.items():
            module = model.get_submodule(name)
            if self._checkpoint is None and self._weights.keys().isdisjoint(self._weight_names(name)):
                continue  # a new layer, such as a classifier's, which transformers has initialized and reported
            stored = replaceable_weights(module)
            placed = module._buffers.pop(_STAND_IN, next(iter(stored.values())))
            module._non_persistent_buffers_set.discard(_STAND_IN)
            module.to(device := self._device or placed.device)  # its bias
            weights = {key: self._read(f"{name}.{key}", module, device) for key in stored}
            install_layer(model, aliases, module, weights, path=path, batch_invariant=invariant)
        warn_of_dequantized(list(self._weights))
        for key, weight in self._weights.items():
            owner = model.get_submodule(key.rpartition(".")[0])
            weight.dequantize_into(model.get_parameter_or_buffer(key).detach(), key, owner)
        for choice in self._tied_heads:
            model.get_submodule(choice.names[0]).to(self._device)
            quantize_in_place(model, choice, self._settings)
        disable_fused_paths(model)

    def _read(self, key: str, module: nn.Module, device: torch.device) -> Matrices:
        """The N×K matrices of a parameter, checked against the shape that the model's config gives it."""
        if key not in self._weights:
            raise Error(f"{key}: the checkpoint lacks this weight; load a checkpoint of the same architecture")
        *experts, rows, columns = self._shapes.get(key) or getattr(module, key.rpartition(".")[2]).shape
        shape = (*experts, columns, rows) if holds_transposed(module) else (*experts, rows, columns)
        matrices = self._weights.pop(key).read(key, shape, device)
        return matrices if self._reencoded_block is None else matrices.rotated(self._reencoded_block)


def stored_checkpoint(checkpoint_files: Sequence[str] | None, model_id: str, has_dialect: bool) -> Checkpoint | None:
    """The checkpoint that transformers is about to read, if its config or its tensors show that it is an 8-bit one."""
    if not checkpoint_files:
        if has_dialect:
            raise Error("8-bit weights cannot come from a `state_dict`; pass the checkpoint's folder")
        return None
    shards = [Path(file) for file in checkpoint_files]
    folder = shards[0].parent
    # `pipeline` writes its `quantization_config` over the stored one before we see it, so the file is asked too.
    config = files.read_json(folder / files.CONFIG) if (folder / files.CONFIG).exists() else {}
    if not has_dialect and not config.get("quantization_config"):
        tensors = (t for shard in shards if shard.suffix == ".safetensors" for t in read_header(shard).values())
        if not any(tensor.dtype in CODE_DTYPES and tensor.name.endswith(".weight") for tensor in tensors):
            return None
        if sources.is_hub_id(model_id) and folder.parent.name == "snapshots":  # ModelOpt's config is a file of its own
            sources.locate(model_id, weights=False, revision=folder.name, cache_dir=folder.parents[2])
    checkpoint = open_checkpoint(folder)
    if not set(shards) >= set(checkpoint.shards):
        raise Error(f"{shards[0]}: 8-bit weights must be the folder's main safetensors files; leave out `variant`")
    return checkpoint


def reencoded_block(options: Fp8LinearConfig, checkpoint: Checkpoint) -> Block | None:
    """The block of the `int8-rotated` that an 8-bit checkpoint is to become; None if it loads as it is stored."""
    schemes = sorted({weight.encoding.scheme.name for weight in checkpoint.weights.values()})
    if not options.names_scheme:
        return None
    if options.scheme == INT8_ROTATED.name and (schemes != [options.scheme] or options.block is not None):
        return weight_block(INT8_ROTATED, options.block)
    if options.scheme not in schemes:
        raise Error(
            f"{checkpoint.folder}: already quantized as {' and '.join(schemes)}; leave out the scheme, "
            f"re-encode it as {INT8_ROTATED.name}, or make a copy with `fp8linear convert --scheme {options.scheme}`"
        )
    return None
