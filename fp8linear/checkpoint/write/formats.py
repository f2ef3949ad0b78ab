"""The format that we write for a model: the one that the most loaders read rightly, while all others raise.

- `fp8` and `compressed-tensors` are the stock formats, for weights that stock vLLM reads rightly or refuses.
- If stock transformers would misread such a checkpoint, its config gets an entry that transformers rejects.
- Any other model, and any that no engine loads, gets one of our own two formats. Their codes have a guard axis that no
  other loader accepts.
"""

import re
from collections import defaultdict
from collections.abc import Container, Iterable, Mapping
from typing import Any, NamedTuple

import torch

from ... import policy
from ...quant.schemes import BLOCK_K, CHANNEL, INT8_BLOCK, MXFP8, Block, Scheme
from ..architecture import families, roles
from ..dialects import MIXED_METHOD, ROTATED_METHOD, VERSION
from ..folder.kinds import FolderKind
from ..folder.shards import Spec
from . import engines
from .engines import Outline, Target

FP8, COMPRESSED_TENSORS = "fp8", "compressed-tensors"

NOT_FOR_TRANSFORMERS = "transformers would misread these weights; import fp8linear before loading them"
"""Stands where transformers checks a config and engines do not, so it is also the text of the error."""

_CONFIG_KEYS = ("quantization_config", "compression_config", "quantization")
_TIED_HEADS = {"cls.predictions.bias": "cls.predictions.decoder", "model.encoder.conv1.weight": "proj_out"}


class _Storage(NamedTuple):
    """What the layers of one group in a config have in common."""

    scheme: Scheme
    block: Block
    weight_only: bool


class Format:
    """How to store a model's `weights`, by their tensors' names.

    The caller knows where they came from, and so whether stock engines `may_misread` any, and whether one must stay
    `as_published` in `fp8`. `weight_only` names those that were made for 16-bit inputs.
    """

    def __init__(
        self,
        weights: Mapping[str, Target],
        model: Outline,
        *,
        may_misread: bool = False,
        as_published: bool = False,
        weight_only: Container[str] = (),
    ) -> None:
        self._weights, self._model = weights, model
        groups = defaultdict(list)
        for name, target in sorted(weights.items()):
            groups[_Storage(*target, name in weight_only)].append(name)
        self._groups = dict(sorted(groups.items(), key=lambda item: len(item[1])))  # the largest last
        self._usual = [*self._groups][-1]
        self.method = self._choose_method(may_misread, as_published)
        self.is_ours = self.method in (ROTATED_METHOD, MIXED_METHOD)
        judged = weights if model.kind is FolderKind.TRANSFORMERS and not self.is_ours else {}
        self.misread_by_transformers = [
            name
            for name, target in judged.items()
            if engines.transformers_misreads(model, name, target, compressed_tensors=self.method == COMPRESSED_TENSORS)
        ]

    def _choose_method(self, may_misread: bool, as_published: bool) -> str:
        model, (scheme, block, weight_only), several = self._model, self._usual, len(self._groups) > 1
        if scheme.rotated and not (several or weight_only):
            return ROTATED_METHOD
        has_stock_reader = all(not s.rotated and (s != INT8_BLOCK or b == CHANNEL) for s, b, _ in self._groups)
        is_safe = not (may_misread or engines.vllm_transposes_codes(model, self._weights))
        if not (model.kind.has_engines and has_stock_reader and is_safe):
            return MIXED_METHOD
        if as_published:
            return MIXED_METHOD if several or weight_only else FP8
        # vLLM's loader for these knows one name for the scales of fused experts, that of compressed-tensors.
        is_hybrid_granite = self._is("granitemoehybrid") and any(map(roles.expert_block, self._weights))
        shifts = engines.vllm_shifts_blocks(model, self._weights)
        fits_fp8 = not (several or weight_only or scheme == MXFP8 or block == CHANNEL)
        return FP8 if fits_fp8 and not (is_hybrid_granite or shifts) else COMPRESSED_TENSORS

    def _is(self, *model_types: str) -> bool:
        return families.is_family(self._model.config, *model_types)

    def scales_of(self, weight: str) -> str:
        """The name of the tensor that holds the scales of `weight`."""
        suffix = "weight_scale" if self.method == COMPRESSED_TENSORS else self._weights[weight].scheme.scale_name
        # vLLM renames Granite's fused experts and not their scales, which must therefore have the new name already.
        owner = roles.owner_names(weight)[-1] if self._is("granitemoe", "granitemoeshared") else weight
        return roles.companion_name(owner, suffix)

    def config(self, specs: Mapping[str, Spec]) -> dict[str, Any]:
        """The `quantization_config` of a checkpoint that holds the tensors `specs`, given without a guard axis."""
        ignore = sorted(engines.vllm_names(_unquantized_layers(specs), self._model.config))
        ours = {"quant_method": self.method, "version": VERSION}
        if self.method == ROTATED_METHOD:
            return ours | {"block": _block_entry(self._usual.block), "ignored_layers": ignore}
        if self.method == MIXED_METHOD:
            groups = [
                {"scheme": scheme.name, "block": _block_entry(block)}
                | ({"weight_only": True} if weight_only else {})
                | ({"layers": names} if names else {})
                for (scheme, block, weight_only), names in self._targets().items()
            ]
            return ours | {"groups": groups, "ignored_layers": _with_first_experts(ignore)}
        if self.method == COMPRESSED_TENSORS:
            return self._compressed_tensors(ignore)
        return {
            "quant_method": FP8,
            "fmt": "e4m3",
            **({"scale_fmt": NOT_FOR_TRANSFORMERS} if self.misread_by_transformers else {}),
            "activation_scheme": "dynamic",
            "weight_block_size": list(self._usual.block),
            "ignored_layers": ignore,  # vLLM looks here first, and transformers at the next
            "modules_to_not_convert": ignore,
        }

    def _targets(self) -> dict[_Storage, list[str]]:
        """Each group's layers. The largest group lists none, and takes every layer that is not named elsewhere."""
        targets = {}
        for stored, weights in self._groups.items():
            names = {*map(roles.layer_name, weights), *filter(None, map(roles.expert_block, weights))}
            targets[stored] = [] if stored == self._usual else _with_first_experts(names)
        return targets

    def _compressed_tensors(self, ignore: list[str]) -> dict[str, Any]:
        # compressed-tensors compares whole module names, and transformers moves towers under a prefix as it loads them.
        towers = set(map(policy.tower_of, ignore)) - set(map(policy.tower_of, self._weights))
        patterns = sorted(rf"re:(.*\.)?{re.escape(tower)}(\.|$)" for tower in towers if tower)
        if self._is("gpt_oss"):  # vLLM renames every entry that ends in `down_proj`, and then looks for the old name
            patterns += [rf"re:{re.escape(name)}\.0\." for name in ignore if name.endswith(".experts")]
        groups = [_config_group(*stored, names or ["Linear"]) for stored, names in self._targets().items()]
        groups[-1] |= {"needs_fp8linear_in_transformers": NOT_FOR_TRANSFORMERS} if self.misread_by_transformers else {}
        storages = {group["format"] for group in groups}
        return {
            "quant_method": COMPRESSED_TENSORS,
            "format": storages.pop() if len(storages) == 1 else "mixed-precision",
            "quantization_status": "compressed",
            "config_groups": {f"group_{number}": group for number, group in enumerate(groups)},
            "ignore": _with_first_experts(ignore) + patterns,
        }


def is_barred_from_transformers(config: Mapping[str, Any]) -> bool:
    """Whether a `quantization_config` has the entry that makes stock transformers refuse it."""
    groups = config.get("config_groups")
    holders = [config, *(groups.values() if isinstance(groups, Mapping) else ())]
    return any(isinstance(holder, Mapping) and NOT_FOR_TRANSFORMERS in holder.values() for holder in holders)


def _block_entry(block: Block) -> str | list[int]:
    return "channel" if block == CHANNEL else list(block)


def _config_group(scheme: Scheme, block: Block, weight_only: bool, targets: list[str]) -> dict[str, Any]:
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
        "input_activations": None if weight_only else inputs | {"dynamic": True},
    }


def _with_first_experts(layers: Iterable[str]) -> list[str]:
    """vLLM looks a block of experts up under the names of its first expert, even in a checkpoint that fuses them."""
    names = set(layers)
    for block in [name for name in names if name.endswith("experts")]:
        first = {f"{block}.0.{part}" for part in roles.EXPERT_PARTS}
        names |= first if names.isdisjoint(first) else set()
    return sorted(names)


def _unquantized_layers(specs: Mapping[str, Spec]) -> list[str]:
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


def without_quantization(config: families.Config, *, keep_tables: bool = False) -> dict[str, Any]:
    """A model's config with every mention of a dialect removed, and of 8-bit embeddings unless they are kept."""
    removed = _CONFIG_KEYS if keep_tables else (*_CONFIG_KEYS, "ple_embedding_dtype")
    plain = {key: value for key, value in config.items() if key not in removed}
    if isinstance(plain.get("text_config"), Mapping):
        plain["text_config"] = without_quantization(plain["text_config"], keep_tables=keep_tables)
    return plain
