"""What an adapter does to each parameter of its base model. Each of its tensors is used, or named in an error."""

import math
import re
from collections import defaultdict
from dataclasses import replace

from ....errors import Error, about
from ...folder.shards import StoredTensor
from .merged import LowRank, Update
from .model_names import ModelNames
from .saved import MERGE_WITH_PEFT, Adapter, LoraSettings, Wrapper

_WRONG_BASE = "pass the base model that the adapter was trained on"
_SAVE_AGAIN = "save the adapter again"


def find_updates(adapter: Adapter, names: ModelNames) -> dict[str, Update]:
    updates = _Updates(adapter.settings, names)
    for whole in sorted(adapter.wholes, key=lambda whole: whole.is_private):  # a trained copy wins over its original
        with about(f"{whole.tensor.file}: {whole.tensor.name}"):
            updates.add_whole(whole.name, whole.tensor, whole.is_private)
    for wrapper, parts in adapter.wrappers.items():
        first = next(iter(parts.values()))
        with about(f"{first.file}: {first.name}"):
            updates.add_wrapper(wrapper, dict(parts))
    return dict(updates.found)


class _Updates:
    def __init__(self, settings: LoraSettings, names: ModelNames) -> None:
        self._settings, self._names = settings, names
        self.found: dict[str, Update] = defaultdict(Update)

    def add_whole(self, saved_name: str, tensor: StoredTensor, is_private: bool) -> None:
        name = self._find(saved_name)
        shape = self._names.shape(name)
        if tensor.shape != shape and (tensor.shape[1:] != shape[1:] or name not in self._names.vocabulary()):
            raise Error(f"its shape is {tensor.shape}, and that of {name} is {shape}; {_WRONG_BASE}")
        for alias in [name] if is_private else self._names.tied(name):
            self.found[alias] = replace(self.found[alias], replacement=tensor)

    def add_wrapper(self, wrapper: Wrapper, parts: dict[str, StoredTensor]) -> None:
        """Takes from `parts` what it uses, so that the rest can be refused."""
        if not all(part.dtype.is_floating_point and part.dtype.itemsize > 1 and part.size for part in parts.values()):
            raise Error(f"a tensor of this layer is empty or is not 16-bit or 32-bit floats; {_SAVE_AGAIN}")
        if rows := parts.pop("trainable_tokens_delta", None):
            self._add_tokens(wrapper.module, rows)
        else:
            self._add_low_rank(wrapper, parts)
        for unused in parts.values():
            raise Error(f"the adapter's settings give {unused.name} no meaning; {MERGE_WITH_PEFT}")

    def _add_tokens(self, module: str, rows: StoredTensor) -> None:
        name, tokens = self._find(f"{module}.weight"), self._settings.trainable_token_indices
        if isinstance(tokens, dict):
            tokens = next((listed for end, listed in tokens.items() if module.endswith(end)), None)
        shape = self._shape(name)
        if not tokens or rows.shape != (len(tokens), *shape[1:]) or max(tokens) >= shape[0]:
            raise Error(f"trainable_token_indices does not fit both these rows and {name}, {shape}; {_WRONG_BASE}")
        for alias in self._names.tied(name):
            self._set(alias, "tokens", (rows, tuple(tokens)))

    def _add_low_rank(self, wrapper: Wrapper, parts: dict[str, StoredTensor]) -> None:
        is_embedding = "lora_embedding_A" in parts
        wanted = [f"lora_{'embedding_' * is_embedding}{letter}" for letter in "AB"]
        wanted += ["lora_magnitude_vector"] * self._settings.use_dora
        for missing in (part for part in wanted if part not in parts):
            raise Error(f"its layer has no {missing}; {_SAVE_AGAIN}")
        a, b = parts.pop(wanted[0]), parts.pop(wanted[1])
        magnitude = parts.pop(wanted[2]) if wanted[2:] else None

        parameter = self._targeted_parameter(wrapper)
        name = self._find(parameter or f"{wrapper.module}.weight")
        shape = self._shape(name)
        rank, scale = self._settings.rank_and_scale(parameter or wrapper.module)
        experts = shape[0] if parameter and len(shape) == 3 else None
        matrix = shape[-2:] if parameter else shape
        if a.shape[:1] != (inner := rank * (experts or 1),) or b.shape[1:] != (inner, *[1] * (len(a.shape) - 2)):
            raise Error(f"A is {a.shape} and B is {b.shape}, but the settings give the rank {rank}; {_SAVE_AGAIN}")
        product = (b.shape[0], *a.shape[1:])
        fitting = [turned for turned in (False, True) if product == (matrix[::-1] if turned else matrix)]
        turned = True if is_embedding else self._is_transposed(name, experts is not None, fitting)
        if len(matrix) < 2 or turned not in fitting or (magnitude and math.prod(magnitude.shape) != product[0]):
            raise Error(f"its update is {product}, and {name} is {shape}; {_WRONG_BASE}")
        self._set(name, "low_rank", LowRank(a, b, scale, turned, experts, magnitude))

        if bias := parts.pop("lora_B.bias", None):
            name = self._find(f"{wrapper.module}.bias")
            if bias.shape != self._shape(name):
                raise Error(f"its bias is {bias.shape}, and {name} is {self._shape(name)}; {_WRONG_BASE}")
            self._set(name, "bias", (bias, scale))

    def _targeted_parameter(self, wrapper: Wrapper) -> str | None:
        """The parameter of `target_parameters` that a wrapper adapts, or None if it adapts a layer."""
        ends = tuple(f".{end}" for end in self._settings.target_parameters or ())
        own = (f"{wrapper.module}.{name}" for name in self._names.parameters_of(wrapper.module)) if ends else ()
        targeted = [name for name in own if f".{name}".endswith(ends)]
        if wrapper.depth >= max(len(targeted), 1):
            raise Error(f"it is not known which of target_parameters this adapts; {MERGE_WITH_PEFT}")
        return targeted[-1 - wrapper.depth] if targeted else None

    def _is_transposed(self, name: str, is_stack: bool, fitting: list[bool]) -> bool:
        """Whether the parameter is inputs × outputs to PEFT."""
        module = self._names.module_of(name)
        if module is not None and not is_stack:
            return type(module).__name__ == "Conv1D"
        if len(fitting) < 2:
            return any(fitting)
        if not is_stack:
            return self._settings.fan_in_fan_out
        # Up to 0.18.1 PEFT takes every stack for a transposed one. 0.19.0 asks the module, and does the opposite.
        version, is_transposed = self._settings.peft_version or "", getattr(module, "is_transposed", False)
        release = [int(number) for number in re.findall(r"\d{1,9}", version)[:3]]
        if module is not None and (release > [0, 19, 1] or version == "0.19.1"):
            return is_transposed
        if is_transposed and release <= [0, 18, 1]:
            return True
        raise Error(f"{name} is square, and versions of PEFT differ on which side is which; {MERGE_WITH_PEFT}")

    def _find(self, saved_name: str) -> str:
        if (name := self._names.find(saved_name)) is None:
            raise Error(f"the model has no {saved_name}; {_WRONG_BASE}, or {MERGE_WITH_PEFT}")
        self._names.pieces(name)
        return name

    def _shape(self, name: str) -> tuple[int, ...]:
        replacement = self.found[name].replacement
        return replacement.shape if replacement else self._names.shape(name)

    def _set(self, name: str, field: str, value: object) -> None:
        if getattr(self.found[name], field) is not None:
            raise Error(f"another layer of the adapter changes {name} too; {_SAVE_AGAIN}")
        self.found[name] = replace(self.found[name], **{field: value})  # type: ignore[arg-type]
