"""An adapter as PEFT saves it: its settings, and its tensors sorted by the module that they change."""

import math
import re
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Annotated, NamedTuple

from pydantic import BaseModel, ConfigDict, Field

from ....errors import Error, about
from ....policy.patterns import Expression
from ...folder import files
from ...folder.configs import Size, validate
from ...folder.shards import StoredTensor, read_header
from ...folder.sources import locate

MERGE_WITH_PEFT = "merge it with PEFT's merge_and_unload, save that model, and convert it"

_NO_BEARING = {
    # Where the adapter came from, and how it was trained.
    *("auto_mapping", "base_model_name_or_path", "revision", "task_type", "inference_mode", "runtime_config"),
    *("lora_dropout", "megatron_core", "qalora_group_size", "lora_dtype", "lorap_lr_ratio", "lorap_emb_lr"),
    *("loftq_config", "eva_config", "corda_config", "astra_config", "lora_ga_config"),
    # Which tensors it has, which the tensors themselves show.
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "bias", "lora_bias"),
    *("ensure_weight_tying", "modules_to_tie", "target_modules_to_tie"),
}
_STARTS_THAT_LEAVE_THE_BASE = (True, False, None, "gaussian", "eva", "orthogonal", "mica", "nora")
_WRAPPERS = re.compile(r"^((module\.|_orig_mod\.)*base_model\.model\.)+|\b_(orig_mod|checkpoint_wrapped_module)\.")
_PART = re.compile(
    r"""(?P<module>.+?) (?P<nesting>(\.base_layer)*) \.
    (?P<part> lora_(embedding_)?[AB] | lora_magnitude_vector | (token_adapter\.)?trainable_tokens_delta )
    (\.default)? (\.weight | (?P<bias>\.bias))?""",
    re.VERBOSE,
)
_HOLDERS = re.compile(r"\.(base_layer|token_adapter|original_module|modules_to_save(\.default)?)(?=\.)")

_Alpha = Annotated[float, Field(allow_inf_nan=False)]
_Tokens = Annotated[list[Annotated[int, Field(ge=0)]], Field(fail_fast=True)]


class LoraSettings(BaseModel):
    """The keys of adapter_config.json that decide a merge, with PEFT's defaults."""

    model_config = ConfigDict(extra="allow")

    peft_type: str
    peft_version: str | None = None
    r: Size = 8
    lora_alpha: _Alpha = 8
    rank_pattern: dict[str, Size] | None = None
    alpha_pattern: dict[str, _Alpha] | None = None
    use_rslora: bool = False
    use_dora: bool = False
    fan_in_fan_out: bool = False
    init_lora_weights: bool | str | None = True
    modules_to_save: list[str] | None = None
    target_parameters: list[str] | None = None
    trainable_token_indices: _Tokens | dict[str, _Tokens] | None = None

    def rank_and_scale(self, name: str) -> tuple[int, float]:
        """The first pattern that matches the end of `name` overrides the adapter's own rank or alpha."""
        ranks, alphas = self._patterns
        rank = int(next((value for key, pattern, value in ranks if pattern(name, key)), self.r))
        alpha = next((value for key, pattern, value in alphas if pattern(name, key)), self.lora_alpha)
        return rank, alpha / (math.sqrt(rank) if self.use_rslora else rank)

    @cached_property
    def _patterns(self) -> list[list[tuple[str, Expression, float]]]:
        with about("rank_pattern or alpha_pattern"):
            return [
                [(key, Expression(rf"(.*\.)?({key})$", key), value) for key, value in (patterns or {}).items()]
                for patterns in (self.rank_pattern, self.alpha_pattern)
            ]


class Wrapper(NamedTuple):
    """A LoRA layer. PEFT wraps a module once for each of its parameters that it targets, and `depth` 0 is the last."""

    module: str
    depth: int


class Whole(NamedTuple):
    """A tensor that replaces one of the base model's."""

    name: str
    tensor: StoredTensor
    is_private: bool  # to its module, of which PEFT trained a copy, so that a weight that was tied to it is not changed


@dataclass(frozen=True)
class Adapter:
    folder: Path
    settings: LoraSettings
    wrappers: dict[Wrapper, dict[str, StoredTensor]]  # by PEFT's name for each part, such as lora_A
    wholes: list[Whole]


def read_adapter(source: files.Source) -> Adapter:
    place = locate(source, extras=False)
    folder = place.parent if place.name == files.ADAPTER_WEIGHTS else place
    if not (file := folder / files.ADAPTER_CONFIG).exists():
        raise Error(f"{place}: there is no {file.name} here; pass the folder that PEFT's save_pretrained wrote")
    data = files.read_json(file)
    with about(str(file)):
        settings = validate(LoraSettings, data, "restore the file that PEFT saved")
        _check_settings(settings)
    if not (folder / files.ADAPTER_WEIGHTS).exists() and (folder / "adapter_model.bin").exists():
        raise Error(
            f"{folder / 'adapter_model.bin'}: these weights are a pickle, which can run code and is never opened; "
            "load the adapter with PEFT and save it again"
        )
    wrappers: dict[Wrapper, dict[str, StoredTensor]] = defaultdict(dict)
    wholes = []
    for key, tensor in read_header(folder / files.ADAPTER_WEIGHTS).items():
        name = _WRAPPERS.sub("", key)
        if found := _PART.fullmatch(name):
            parts = wrappers[Wrapper(found["module"], found["nesting"].count("."))]
            part = found["part"].removeprefix("token_adapter.") + (found["bias"] or "")
            if parts.setdefault(part, tensor) is not tensor:
                raise Error(f"{tensor.file}: {key} repeats {parts[part].name}; save the adapter again")
        else:
            copied = (re.search(rf"{re.escape(end)}\.", name) for end in settings.modules_to_save or ())
            wholes.append(Whole(_HOLDERS.sub("", name), tensor, ".original_module." not in name and any(copied)))
    if not wrappers and not wholes:
        raise Error(f"{folder / files.ADAPTER_WEIGHTS}: it holds no tensor; save the adapter again")
    return Adapter(folder, settings, dict(wrappers), wholes)


def _check_settings(settings: LoraSettings) -> None:
    if settings.peft_type != "LORA":
        raise Error(
            f"peft_type is {settings.peft_type!r:.60}, and only 'LORA' is merged, DoRA included; {MERGE_WITH_PEFT}"
        )
    if settings.init_lora_weights not in _STARTS_THAT_LEAVE_THE_BASE:
        raise Error(
            f"init_lora_weights is {settings.init_lora_weights!r:.60}, which changes the base weights too; "
            f"save it as a plain LoRA with path_initial_model_for_weight_conversion, or {MERGE_WITH_PEFT}"
        )
    for key, value in (settings.model_extra or {}).items():
        if value and key not in _NO_BEARING:
            cure = f"remove that key if it mattered only in training, or {MERGE_WITH_PEFT}"
            raise Error(f"{key} is set, and fp8linear merges no such adapter; {cure}")
