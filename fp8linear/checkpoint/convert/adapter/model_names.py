"""Which stored tensors make up each parameter of a model.

An adapter names the parameters of the loaded model, and transformers renames, fuses, ties and permutes tensors as it
loads them. Only transformers knows how, so we build the model on the meta device and ask. Where it has no class for the
model, the parameters are taken to be the stored tensors.
"""

import copy
import math
import re
from collections import defaultdict
from typing import Any, NamedTuple, cast

import torch

from ....errors import Error
from ...folder import files
from ...folder.shards import StoredTensor
from ...read.reader import Checkpoint
from .saved import MERGE_WITH_PEFT

_FUSING_EXPERTS = ([("MergeModulelist", 0)], [("MergeModulelist", 0), ("Concatenate", 1)])


class Piece(NamedTuple):
    """A stored tensor, and the row of its parameter at which it begins, counted through all experts."""

    tensor: StoredTensor
    first_row: int = 0


class ModelNames:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._stored = checkpoint.tensors
        self._model = _skeleton(checkpoint)
        self._state: dict[str, torch.Tensor] = {} if self._model is None else self._model.state_dict(keep_vars=True)
        self._short_names = {name.rpartition(".")[2] for name in self._state}
        self._pieces: dict[str, list[Piece]] = defaultdict(list)
        self._renamed: dict[str, str] = {}
        self._rearranged: dict[str, str] = {}
        self._ties: dict[int, list[str]] = defaultdict(list)
        for name, tensor in self._state.items():
            self._ties[id(tensor)].append(name)
        if self._model is not None:
            self._trace()

    def find(self, name: str) -> str | None:
        """The parameter that an adapter means. It may have been trained in another class, or on the stored names."""
        candidates = [name]
        if self._model is not None:
            prefix = f"{self._model.base_model_prefix}."
            candidates += [prefix + name, name.removeprefix(prefix), name.replace("model.", "model.language_model.", 1)]
        found = next((found for known in (self._state, self._stored) for found in candidates if found in known), None)
        return found if found is None or found in self._state else self._renamed.get(found, found)

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self._state[name].shape) if name in self._state else self._stored[name].shape

    def pieces(self, name: str) -> list[Piece]:
        """None are stored of a parameter that is tied to another."""
        if name in self._rearranged:
            raise Error(f"transformers rearranges {self._rearranged[name]} as it loads it; {MERGE_WITH_PEFT}")
        return self._pieces.get(name, []) if name in self._state else [Piece(self._stored[name])]

    def tied(self, name: str) -> list[str]:
        """All names of this parameter."""
        return self._ties[id(self._state[name])] if name in self._state else [name]

    def module_of(self, name: str) -> torch.nn.Module | None:
        return self._model.get_submodule(name.rpartition(".")[0]) if name in self._state else None

    def parameters_of(self, module: str) -> list[str]:
        """The short names of a module's own parameters, in the order in which PEFT wraps them."""
        found = (name for name in self._short_names if self.find(f"{module}.{name}") in self._state)
        holder = next((self.module_of(self.find(f"{module}.{name}") or "") for name in found), None)
        return [] if holder is None else [name for name, _ in holder.named_parameters(recurse=False)]

    def vocabulary(self) -> list[str]:
        """The input embedding's weight, and then the output head's parameters."""
        if self._model is None:
            return []
        modules = (self._model.get_input_embeddings(), self._model.get_output_embeddings())
        return [name for module in modules for name in self._state if self.module_of(name) is module]

    def _trace(self) -> None:
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

        transforms = get_model_conversion_mapping(self._model)
        renamings = [transform for transform in transforms if isinstance(transform, WeightRenaming)]
        converters = [transform for transform in transforms if isinstance(transform, WeightConverter)]
        by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
        for key, tensor in self._stored.items():
            name, pattern = rename_source_key(key, renamings, converters, self._model.base_model_prefix, self._state)
            if name not in self._state:
                name, pattern = key, None
            if name not in self._state:
                continue
            shape, converter = self.shape(name), by_pattern.get(pattern)
            steps = [(type(op).__name__, getattr(op, "dim", None)) for op in converter.operations] if converter else []
            if not steps and tensor.shape == shape:
                self._pieces[name].append(Piece(tensor))
                self._renamed[key] = name
            elif converter and steps in _FUSING_EXPERTS and _is_part(tensor, shape, len(converter.source_patterns)):
                expert, part = int(re.findall(r"\.(\d+)(?=\.)", key)[-1]), converter.source_patterns.index(pattern)
                self._pieces[name].append(Piece(tensor, expert * shape[1] + part * tensor.shape[0]))
            else:
                self._rearranged[name] = key


def _is_part(tensor: StoredTensor, stack: tuple[int, ...], parts: int) -> bool:
    return len(stack) == 3 and tensor.shape[1:] == stack[2:] and parts * math.prod(tensor.shape) == stack[1] * stack[2]


def _skeleton(checkpoint: Checkpoint) -> Any:
    import transformers

    names = checkpoint.config.get("architectures")
    model_class = getattr(transformers, str(names[0]), None) if isinstance(names, list) and names else None
    if not isinstance(model_class, type) or not issubclass(model_class, transformers.PreTrainedModel):
        return None
    try:
        config_class = cast(Any, model_class).config_class
        config = config_class.from_dict(config_class._decode_special_floats(copy.deepcopy(checkpoint.config)))
        with torch.device("meta"):
            model = model_class(config)
        model.tie_weights()
    except Exception as error:  # each family validates in its own way
        raise Error(
            f"{checkpoint.folder / files.CONFIG}: transformers cannot build this model ({files.first_line(error)}), "
            f"so the adapter's names cannot be checked; {MERGE_WITH_PEFT}"
        ) from None
    return model
