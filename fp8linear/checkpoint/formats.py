"""The dialect that we write for a model's schemes: the one that the most engines read without us."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from .. import policy
from ..quant.schemes import BLOCK_K, CHANNEL, FP8_BLOCK, INT8_BLOCK, MXFP8, Block, Scheme
from . import families, roles
from .dialects import MIXED_METHOD, ROTATED_METHOD, version_for
from .folder.shards import Spec

COMPRESSED_TENSORS = "compressed-tensors"

_CONFIG_KEYS = ("quantization_config", "compression_config", "quantization")
_TIED_HEADS = {"cls.predictions.bias": "cls.predictions.decoder", "model.encoder.conv1.weight": "proj_out"}
_GEMMA_3N_MOVED = re.compile(r"(per_layer_model_projection|altup_projections\.\d+)$")
_EXPERT_PARTS = ("gate_proj", "up_proj", "down_proj", "w1", "w2", "w3")

Stored = tuple[Scheme, Block]


class Format:
    """How to store a model, given each 8-bit weight's scheme and block by its tensor's name, and the model's config."""

    def __init__(self, weights: Mapping[str, Stored], config: families.Config | None = None) -> None:
        self._weights = weights
        groups = defaultdict(list)
        for name, stored in sorted(weights.items()):
            groups[stored].append(name)
        self._groups = dict(sorted(groups.items(), key=lambda item: len(item[1])))  # the largest last
        self._scheme, self._block = [*self._groups][-1]
        # vLLM's loader for these knows one name for the scales of fused experts, that of compressed-tensors.
        self._hybrid_granite = families.is_family(config or {}, "granitemoehybrid") and any(
            map(roles.expert_block, weights)
        )
        self._granite = families.is_family(config or {}, "granitemoe", "granitemoeshared")
        self._gpt_oss = families.is_family(config or {}, "gpt_oss")
        self._gemma_3n = families.is_family(config or {}, "gemma3n", "gemma3n_text")
        self.method = self._choose_method()

    def _choose_method(self) -> str:
        several = len(self._groups) > 1
        if any(scheme.rotated for scheme, _ in self._groups):
            return MIXED_METHOD if several else ROTATED_METHOD
        if several or self._scheme == MXFP8 or self._block == CHANNEL or self._hybrid_granite:
            return COMPRESSED_TENSORS
        return "blockwise_int8" if self._scheme == INT8_BLOCK else "fp8"

    def scales_of(self, weight: str) -> str:
        """The name of the tensor that holds the scales of `weight`."""
        suffix = "weight_scale" if self.method == COMPRESSED_TENSORS else self._weights[weight][0].scale_name
        # vLLM renames Granite's fused experts and not their scales, which must therefore have the new name already.
        return roles.companion_name(roles.owner_names(weight)[-1] if self._granite else weight, suffix)

    def config(self, specs: Mapping[str, Spec]) -> dict[str, Any]:
        """The `quantization_config` of a checkpoint that holds the tensors `specs`."""
        ignore = unquantized_layers(specs)
        if self._gemma_3n:  # vLLM moves these layers, and not their entries in the list
            ignore = sorted({*ignore, *(_GEMMA_3N_MOVED.sub(r"self_decoder.\g<0>", name) for name in ignore)})
        version = version_for(block for _, block in self._groups)
        if self.method == ROTATED_METHOD:
            return {"quant_method": self.method, "version": version, "ignored_layers": ignore}
        if self.method == MIXED_METHOD:
            groups = [
                {"scheme": scheme.name, "block": "channel" if block == CHANNEL else list(block)}
                | ({"layers": names} if names else {})
                for (scheme, block), names in self._targets().items()
            ]
            ignore = _with_first_experts(ignore)
            return {"quant_method": self.method, "version": version, "groups": groups, "ignored_layers": ignore}
        if self.method == COMPRESSED_TENSORS:
            return self._compressed_tensors(ignore)
        return {
            "quant_method": self.method,
            **({"fmt": "e4m3"} if self._scheme == FP8_BLOCK else {}),
            "activation_scheme": "dynamic",
            "weight_block_size": list(self._block),
            "ignored_layers": ignore,  # vLLM looks here first, and transformers at the next
            "modules_to_not_convert": ignore,
        }

    def _targets(self) -> dict[Stored, list[str]]:
        """Each group's layers. The largest group lists none, and takes every layer that is not named elsewhere."""
        targets = {}
        for stored, weights in self._groups.items():
            names = {*map(roles.layer_name, weights), *filter(None, map(roles.expert_block, weights))}
            targets[stored] = [] if stored == (self._scheme, self._block) else _with_first_experts(names)
        return targets

    def _compressed_tensors(self, ignore: list[str]) -> dict[str, Any]:
        # compressed-tensors compares whole module names, and transformers moves towers under a prefix as it loads them.
        towers = set(map(policy.tower_of, ignore)) - set(map(policy.tower_of, self._weights))
        patterns = sorted(rf"re:(.*\.)?{re.escape(tower)}(\.|$)" for tower in towers if tower)
        if self._gpt_oss:  # vLLM renames every entry that ends in `down_proj`, and then looks for the old name
            patterns += [rf"re:{re.escape(name)}\.0\." for name in ignore if name.endswith(".experts")]
        groups = [_config_group(*stored, names or ["Linear"]) for stored, names in self._targets().items()]
        storages = {group["format"] for group in groups}
        return {
            "quant_method": COMPRESSED_TENSORS,
            "format": storages.pop() if len(storages) == 1 else "mixed-precision",
            "quantization_status": "compressed",
            "config_groups": {f"group_{number}": group for number, group in enumerate(groups)},
            "ignore": _with_first_experts(ignore) + patterns,
        }


def _config_group(scheme: Scheme, block: Block, targets: list[str]) -> dict[str, Any]:
    kind = "int" if scheme.code_dtype == torch.int8 else "float"
    common: dict[str, Any] = {"num_bits": 8, "type": kind, "symmetric": True}
    inputs = common | {"strategy": "group", "group_size": block[1] if scheme == MXFP8 else BLOCK_K}
    inputs |= {"scale_dtype": "torch.uint8"} if scheme == MXFP8 else {}
    weights = inputs if block[0] == 1 else common | {"strategy": "block", "block_structure": list(block)}
    if block == CHANNEL:  # llm-compressor's FP8_DYNAMIC and W8A8
        weights, inputs = common | {"strategy": "channel"}, common | {"strategy": "token"}
    return {
        "targets": targets,
        "format": f"{'mxfp8' if scheme == MXFP8 else kind}-quantized",
        "weights": weights | {"dynamic": False},
        "input_activations": inputs | {"dynamic": True},
    }


def _with_first_experts(layers: Iterable[str]) -> list[str]:
    """vLLM looks a block of experts up under the names of its first expert, even in a checkpoint that fuses them."""
    names = set(layers)
    for block in [name for name in names if name.endswith("experts")]:
        first = {f"{block}.0.{part}" for part in _EXPERT_PARTS}
        names |= first if names.isdisjoint(first) else set()
    return sorted(names)


def unquantized_layers(specs: Mapping[str, Spec]) -> list[str]:
    """The full name of everything among these tensors that an engine could expect scales for and find none."""
    matrices = [name for name, spec in specs.items() if roles.is_matrix(name, spec.shape)]
    plain = [name for name in matrices if specs[name].dtype.itemsize > 1]
    quantized = [name for name in matrices if specs[name].dtype.itemsize == 1]
    # Engines hold a layer's experts, or a table's shards, in one module, and may look for that module's name.
    holders = {roles.expert_block(name) or roles.table_of(name) for name, spec in specs.items() if spec.shape[1:]}
    holders -= {roles.expert_block(name) or roles.table_of(name) for name in specs if specs[name].dtype.itemsize == 1}
    # A head that is tied to the embedding has no tensor, but engines still build a linear layer for it.
    heads = policy.Patterns(["lm_head", *(head for sign, head in _TIED_HEADS.items() if sign in specs)])
    return sorted({*map(roles.layer_name, plain), *filter(None, holders), *heads.unused(quantized)})


def quantization_config(scheme: Scheme, specs: Mapping[str, Spec], block: Block | None = None) -> dict[str, Any]:
    """The config of a checkpoint that holds the tensors `specs`, with every 8-bit weight in one scheme and block."""
    weights = [name for name, spec in specs.items() if spec.dtype == scheme.code_dtype]
    return Format(dict.fromkeys(weights, (scheme, block or scheme.block))).config(specs)


def without_quantization(config: families.Config, *, keep_tables: bool = False) -> dict[str, Any]:
    """A model's config with every mention of a dialect removed, and of 8-bit embeddings unless they are kept."""
    removed = _CONFIG_KEYS if keep_tables else (*_CONFIG_KEYS, "ple_embedding_dtype")
    plain = {key: value for key, value in config.items() if key not in removed}
    if isinstance(plain.get("text_config"), Mapping):
        plain["text_config"] = without_quantization(plain["text_config"], keep_tables=keep_tables)
    return plain
