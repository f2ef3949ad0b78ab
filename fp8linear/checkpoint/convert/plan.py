"""What a conversion will do to each tensor, settled from the headers before a byte is written."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch

from ...errors import Error, about
from ...nn.rounded import HISTORY, ROWS, UNCHANGED, check_history
from ...policy import Policy
from ...quant.grid import scale_grid
from ...quant.schemes import CHANNEL, Block, Scheme
from ..architecture import families, roles
from ..architecture.defaults import ADAPTER
from ..folder.kinds import FolderKind
from ..folder.shards import Spec, StoredTensor, total_size
from ..read.companions import unknown_companion
from ..read.reader import CONVERT_BASE, Checkpoint
from ..read.weights import StoredWeight
from ..write import formats
from ..write.engines import Target
from .choices import Chooser, Treatment, is_chunked

_RAGGED = "not aligned to the block, or fused with a layer that is not (--aligned-only)"
_NO_PLACE = re.compile(r"zero_point$|(?<!\.[qkv])_proj\.output_scale$")  # in the `fp8` dialect


@dataclass(frozen=True)
class Step:
    source: StoredTensor
    outputs: dict[str, Spec]  # the tensor itself, then its scales if it is quantized
    stored: StoredWeight | None = None  # if the source's 8 bits are decoded
    scheme: Scheme | None = None  # if the tensor is quantized
    left_because: str | None = None
    source_transposed: bool = False  # K×N
    output_transposed: bool = False
    block: Block = CHANNEL  # with `scheme`
    guarded: bool = False  # the file's header gives the codes a guard axis, which `outputs` leaves out

    @property
    def is_ragged(self) -> bool:
        """Whether the output has blocks that are cut short, or that hold both gate rows and up rows."""
        if self.scheme is None or self.block == CHANNEL:
            return False
        n, k = self._matrix_shape
        return bool(self.mixes_gate_and_up or n % self.block[0] or k % self.block[1])

    @property
    def mixes_gate_and_up(self) -> bool:
        """Whether these are fused experts whose gate ends inside a block."""
        fused = len(self.source.shape) == 3 and roles.holds_gate_and_up(self.source.name)
        return bool(self.scheme and fused and self._matrix_shape[0] // 2 % self.block[0])

    @property
    def _matrix_shape(self) -> tuple[int, ...]:
        return self.source.shape[:-3:-1] if self.source_transposed else self.source.shape[-2:]


@dataclass(frozen=True)
class ConversionPlan:
    shards: dict[str, list[Step]]
    weights_name: str  # of the only shard; several shards and their index are named after it
    config: dict[str, Any]  # the whole config.json or params.json
    dropped: list[str] = field(default_factory=list)  # the source's scales that the result has no use for
    format: formats.Format | None = None  # None if the model is dequantized

    @cached_property
    def steps(self) -> list[Step]:
        return [step for steps in self.shards.values() for step in steps]

    @cached_property
    def specs(self) -> dict[str, Spec]:
        return output_specs(self.steps)


def output_specs(steps: Iterable[Step]) -> dict[str, Spec]:
    """The tensors that these steps write, as the file's header gives them."""
    return {
        name: Spec(spec.dtype, (*spec.shape, 1)) if step.guarded and name == step.source.name else spec
        for step in steps
        for name, spec in step.outputs.items()
    }


def make_plan(
    checkpoint: Checkpoint, target: Target | None, policy: Policy, aligned_only: bool, shard_bytes: int
) -> ConversionPlan:
    """`target` None dequantizes."""
    for name in checkpoint.unknown:  # only a model could tell that the tensor is its own
        raise unknown_companion(name)
    chooser = Chooser(checkpoint, policy)
    chooser.check_patterns()
    planner = _Planner(checkpoint)
    if target is None:
        if checkpoint.dialect is None:
            raise Error(
                f"{checkpoint.folder}: the model is not quantized, so there is nothing to undo; use it as it is"
            )
        if policy.include:
            raise Error("--include has no meaning with --scheme bf16, which quantizes nothing; leave it out")
        return planner.plan(dict.fromkeys(tensor.name for tensor in chooser.tensors), None, shard_bytes)

    with about(str(checkpoint.folder)):
        check_history(checkpoint.config if checkpoint.dialect is None else {}, checkpoint.folder)
    choices = chooser.choose(target)
    if aligned_only:
        steps = (planner.step(checkpoint.tensors[name], choice) for name, choice in choices.items())
        groups = {roles.fusion_group(step.source.name) for step in steps if step.is_ragged}
        for name, choice in choices.items():
            if isinstance(choice, Target) and roles.fusion_group(name) in groups:
                choices[name] = _RAGGED
    weights = {name: choice for name, choice in choices.items() if isinstance(choice, Target)}
    if not weights:
        cure = "drop --aligned-only or --ignore" if aligned_only or policy.ignore else "name some with --include"
        cure = CONVERT_BASE if ADAPTER in choices.values() and not (aligned_only or policy.ignore) else cure
        raise Error(f"{checkpoint.lone_file or checkpoint.folder}: no linear layer is left to quantize; {cure}")
    return planner.plan(choices, chooser.format_for(weights), shard_bytes)


class _Planner:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._specs = {name: tensor.spec for name, tensor in checkpoint.tensors.items()}

    def plan(
        self, choices: Mapping[str, Treatment | None], form: formats.Format | None, shard_bytes: int
    ) -> ConversionPlan:
        checkpoint = self._checkpoint
        is_fp8, guarded = form is not None and form.method == formats.FP8, form is not None and form.is_ours
        kept = [weight for name, weight in checkpoint.weights.items() if _keeps_bits(weight, choices[name], is_fp8)]
        copied = {tensor.name for weight in kept for tensor in (weight.codes, weight.scales)}
        used = {weight.scales.name for weight in checkpoint.weights.values()}
        steps, dropped = [], []
        for name, tensor in checkpoint.tensors.items():
            if name in copied:
                steps.append(Step(tensor, {name: tensor.spec}, guarded=guarded and name in checkpoint.weights))
            elif name in checkpoint.companions or self._is_lost_cache_scale(tensor, is_fp8):
                dropped += [] if name in used else [name]
            else:
                steps.append(self.step(tensor, choices[name], form))
        tables = sorted({table for weight in kept if (table := roles.table_of(weight.codes.name))})
        config = self._config(form, {name: spec for step in steps for name, spec in step.outputs.items()}, tables)
        weights_name = checkpoint.kind.weights_name(quantized=form is not None)
        return ConversionPlan(_split(steps, shard_bytes, weights_name), weights_name, config, dropped, form)

    def step(self, tensor: StoredTensor, choice: Treatment | None, form: formats.Format | None = None) -> Step:
        name, stored, config = tensor.name, self._checkpoint.weights.get(tensor.name), self._checkpoint.config
        scheme, block, reason = (*choice, None) if isinstance(choice, Target) else (None, CHANNEL, choice)
        if stored is None and scheme is None:
            return Step(tensor, {name: tensor.spec}, left_because=reason)
        if stored is not None and is_chunked(stored) and scheme is None:  # in 16 bits it is one [Q | K | V]
            stored = replace(stored, parts=tuple(families.qkv_rows(config, tensor.shape[0]) or ()))
        if families.is_conv1d(name, config):
            source_transposed, output_transposed = stored is None, scheme is None
        elif roles.is_fused_experts(name, tensor.shape):
            source_transposed = output_transposed = roles.experts_are_transposed(name, self._specs, config)
        else:
            source_transposed = output_transposed = stored is not None and stored.transposed
        shape = tensor.shape if source_transposed == output_transposed else tensor.shape[::-1]
        outputs = {name: Spec(torch.bfloat16 if scheme is None else scheme.code_dtype, shape)}
        if scheme is not None and form is not None:
            grid = scale_grid(shape[-2:], block[::-1] if output_transposed else block)
            outputs[form.scales_of(name)] = Spec(scheme.scale_dtype, (*shape[:-2], *grid))
        guarded = scheme is not None and form is not None and form.is_ours
        return Step(tensor, outputs, stored, scheme, reason, source_transposed, output_transposed, block, guarded)

    def _is_lost_cache_scale(self, tensor: StoredTensor, is_fp8: bool) -> bool:
        """Of the dialects that we write only `fp8` has KV-cache scales, one a layer. vLLM fails on any others."""
        dialect = self._checkpoint.dialect
        if dialect is None or not self._checkpoint.kind.has_engines or not roles.is_cache_scale(tensor.name):
            return False
        if tensor.size == tensor.dtype.itemsize:
            return not is_fp8 or _NO_PLACE.search(tensor.name) is not None
        # A vector of such a name is the model's own parameter, unless the config quantizes attention.
        return bool(dialect.config.get("kv_cache_scheme")) or not all(group.encoding for group in dialect.groups)

    def _config(self, form: formats.Format | None, specs: dict[str, Spec], tables: list[str]) -> dict[str, Any]:
        source = self._checkpoint
        config = formats.without_quantization(source.config, keep_tables=bool(tables))
        if form is None:  # params.json is no place for keys of our own
            return config if source.kind is FolderKind.MISTRAL else config | {HISTORY: UNCHANGED}
        config = {key: value for key, value in config.items() if key not in (HISTORY, ROWS)}
        quantization = config["quantization_config"] = form.config(specs)
        if tables and source.dialect is not None:  # how transformers learns of 8-bit embeddings
            quantization["modules_to_convert"] = source.dialect.config.get("modules_to_convert") or tables
        if source.kind is FolderKind.MISTRAL:
            for key in quantization.keys() & {"ignore", "ignored_layers", "modules_to_not_convert"}:
                quantization[key] = sorted({*quantization[key], *map(families.from_mistral, quantization[key])})
        return config


def _keeps_bits(weight: StoredWeight, choice: Treatment | None, is_fp8: bool) -> bool:
    """Whether engines read this weight only as it is stored, and not in our usual blocks."""
    if is_chunked(weight):
        return isinstance(choice, Target)
    return is_fp8 and roles.table_of(weight.codes.name) is not None and weight.encoding.granularity == "tensor"


def _split(steps: list[Step], shard_bytes: int, single_name: str) -> dict[str, list[Step]]:
    """A new shard begins wherever one of the source's does, and before one would outgrow `shard_bytes`."""
    shards: list[list[Step]] = []
    filled = 0
    for step in steps:
        size = total_size(step.outputs.values())
        if not shards or filled + size > shard_bytes or shards[-1][-1].source.file != step.source.file:
            shards.append([])
            filled = 0
        shards[-1].append(step)
        filled += size
    if len(shards) == 1:
        return {single_name: shards[0]}
    stem = single_name.removesuffix(".safetensors")
    return {f"{stem}-{number:05}-of-{len(shards):05}.safetensors": shard for number, shard in enumerate(shards, 1)}
