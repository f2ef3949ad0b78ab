"""Merging a LoRA or DoRA adapter into a checkpoint while it is read, with the arithmetic of PEFT's merge_and_unload.

saved.py         reads the adapter
model_names.py   finds the stored tensors behind each parameter that the adapter names
updates.py       checks each of the adapter's tensors against its parameter
merged.py        computes the merged values
"""

import copy
import math
from dataclasses import replace
from typing import Any

import torch

from ....errors import Error
from ....nn.rounded import HISTORY, IF_TRAINED_LONG
from ...architecture import families
from ...folder import files
from ...read.reader import Checkpoint
from ..tied_head import head_beside
from .merged import MergedTensor, Update
from .model_names import ModelNames, Piece
from .saved import MERGE_WITH_PEFT, Adapter, read_adapter
from .updates import find_updates

__all__ = ["Adapter", "Merge", "read_adapter"]

_ALWAYS_TIED_IN_VLLM = ("cohere", "cohere2", "cohere2_moe", "lfm2", "lfm2_moe", "zamba2")


class Merge:
    """`checkpoint` is the base with the adapter in it. Nothing is computed until one of its tensors is read."""

    def __init__(self, base: Checkpoint, adapter: Adapter) -> None:
        if base.dialect is not None:
            raise Error(
                f"{base.folder}: the model is already quantized, and would be rounded twice; "
                "merge the adapter into the 16-bit model that this one was made from"
            )
        if HISTORY in base.config:
            raise Error(
                f"{base.folder}: the model was dequantized, so the adapter's update would round away; merge it into "
                f"the 16-bit original, or load the adapter onto the 8-bit model. {IF_TRAINED_LONG}"
            )
        if (own := base.folder / files.ADAPTER_CONFIG).exists() and not base.folder.samefile(adapter.folder):
            raise Error(f"{own}: the source has an adapter of its own; move that one out of its folder, or merge it")
        self._names = ModelNames(base)
        self._updates = find_updates(adapter, self._names)
        self.checkpoint = replace(base, tensors=dict(base.tensors), config=copy.deepcopy(base.config))
        self.changed: set[str] = set()
        self.warnings: list[str] = []
        self._follow_vocabulary()
        for aliases in dict.fromkeys(tuple(self._names.tied(name)) for name in self._updates):
            self._merge(aliases)

    def _merge(self, aliases: tuple[str, ...]) -> None:
        """One parameter, under each of its names."""
        stored = next((pieces for name in aliases if (pieces := self._names.pieces(name))), None)
        if stored is None:
            raise Error(f"{aliases[0]}: the adapter changes it, but no stored tensor is that alone; {MERGE_WITH_PEFT}")
        merged = {name: [self._merged(name, p) for p in self._names.pieces(name) or stored] for name in aliases}
        kept = [name for name in aliases if self._names.pieces(name)]
        if not all(_are_equal(merged[aliases[0]], merged[name]) for name in aliases[1:]):
            embedding, head = self._untie(aliases)
            if head not in kept:
                usual = head_beside(merged[embedding][0].name) if head == "lm_head.weight" else None
                merged[head] = [replace(merged[head][0], name=usual or head)]
                kept.append(head)
        for tensor in (tensor for name in kept for tensor in merged[name]):
            if tensor.name in self.changed:
                raise Error(f"{tensor.name}: the adapter changes it under two names; save the adapter again")
            self.checkpoint.tensors[tensor.name] = tensor
            self.changed.add(tensor.name)

    def _merged(self, name: str, piece: Piece) -> MergedTensor:
        update, shape = self._updates.get(name, Update()), self._names.shape(name)
        stored, is_whole = piece.tensor, piece.tensor.shape == shape
        if update.replacement:
            shape = update.replacement.shape
        is_stack = not is_whole or (update.low_rank is not None and update.low_rank.experts is not None)
        matrix = (shape[1], shape[2]) if is_stack else (math.prod(shape[:1]), math.prod(shape[1:]))
        fields: dict[str, Any] = vars(stored) | {"shape": shape if is_whole else stored.shape}
        return MergedTensor(**fields, update=update, matrix=matrix, first_row=piece.first_row)

    def _untie(self, aliases: tuple[str, ...]) -> list[str]:
        """In training, an update of the embedding leaves a tied head as it was, and so the result needs both."""
        pair = [name for name in self._names.vocabulary() if name in aliases]
        if len(pair) != 2 or len(aliases) != 2 or not self._names.pieces(pair[0]):
            raise Error(
                f"{' and '.join(aliases)} are tied, but the adapter changes them differently; {MERGE_WITH_PEFT}"
            )
        if families.is_family(self.checkpoint.config, *_ALWAYS_TIED_IN_VLLM):
            raise Error(
                f"the adapter changes {pair[0]} and {pair[1]} differently, and vLLM would ignore this family's head; "
                "train with ensure_weight_tying, or convert the base alone and load the adapter onto it"
            )
        self._configure("tie_word_embeddings", False)
        self.warnings.append(f"The adapter changes {pair[0]} and {pair[1]} differently, so they are no longer tied.")
        return pair

    def _follow_vocabulary(self) -> None:
        """An adapter that adds tokens holds the whole embedding and head, at their new size."""
        resized = {
            name: update.replacement.shape[0]
            for name, update in self._updates.items()
            if update.replacement and update.replacement.shape != self._names.shape(name)
        }
        if not resized:
            return
        first, size = next(iter(resized.items()))
        for name in self._names.vocabulary():
            if resized.get(name) != size:
                raise Error(
                    f"the adapter gives {first} {size} rows, but not {name}; save it with save_embedding_layers"
                )
        self._configure("vocab_size", size)

    def _configure(self, key: str, value: Any) -> None:
        config = self.checkpoint.config
        text = config.get("text_config")
        for holder in (config, text) if isinstance(text, dict) else (config,):
            holder[key] = value


def _are_equal(first: list[MergedTensor], second: list[MergedTensor]) -> bool:
    return all(
        one.update == other.update or all(map(torch.equal, one.strips(), other.strips()))
        for one, other in zip(first, second, strict=True)
    )
