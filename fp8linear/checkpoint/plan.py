"""What a conversion will do to each tensor, settled from the headers before a byte is written."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from .. import policy
from ..errors import Error
from ..quant.quantized import scale_grid
from ..quant.schemes import FLOAT_DTYPES, INT8_BLOCK, MXFP8, Scheme
from . import families, roles
from .files import SINGLE_SHARD
from .reader import Checkpoint
from .roles import companion_name, layer_name
from .shards import Spec, StoredTensor, total_size
from .weights import StoredWeight

_RAGGED = "not aligned to the block, or fused with a layer that is not (--aligned-only)"


@dataclass(frozen=True)
class Step:
    source: StoredTensor
    stored: StoredWeight | None  # if the source is 8-bit already
    outputs: dict[str, Spec]  # the tensor itself, then its scales if it has any
    left_because: str | None = None
    source_transposed: bool = False  # K×N
    output_transposed: bool = False

    @property
    def quantizes(self) -> bool:
        return len(self.outputs) == 2


@dataclass(frozen=True)
class Plan:
    shards: dict[str, list[Step]]
    warnings: list[str]
    servable: bool  # whether vLLM with our plugin can load the result

    @property
    def steps(self) -> list[Step]:
        return [step for steps in self.shards.values() for step in steps]

    @property
    def specs(self) -> dict[str, Spec]:
        return output_specs(self.steps)


def output_specs(steps: Sequence[Step]) -> dict[str, Spec]:
    return {name: spec for step in steps for name, spec in step.outputs.items()}


def make_plan(
    checkpoint: Checkpoint, scheme: Scheme | None, ignore: Sequence[str], aligned_only: bool, shard_bytes: int
) -> Plan:
    """`scheme` None dequantizes."""
    tensors = [tensor for name, tensor in checkpoint.tensors.items() if name not in checkpoint.companions]
    rules = policy.Policy(ignore)
    for pattern in rules.ignore.unused(name for t in tensors for name in (layer_name(t.name), t.name)):
        if pattern != "lm_head":  # a tied head has no tensor
            example = next((t.name for t in tensors if not roles.why_left(t.name, t.shape)), tensors[0].name)
            raise Error(f"--ignore {pattern!r} matches no tensor; use whole parts of a name like {layer_name(example)}")
    specs = {tensor.name: tensor.spec for tensor in tensors}
    if scheme is None:
        if checkpoint.dialect is None:
            raise Error(
                f"{checkpoint.folder}: the model is not quantized, so there is nothing to undo; use it as it is"
            )
        steps = [_step(checkpoint, specs, tensor, None, None) for tensor in tensors]
        return Plan(_split(steps, shard_bytes), [], True)

    ignored = {name for name in specs if rules.ignore.picks(layer_name(name), name)}
    # Every engine holds a layer's experts in one tensor, so one ignored expert takes the others with it.
    blocks = {roles.fusion_group(name) for name in ignored if roles.expert_block(name)}
    ignored |= {name for name in specs if blocks and roles.fusion_group(name) in blocks}
    steps = [_step(checkpoint, specs, t, scheme, _why_left(checkpoint, t, t.name in ignored)) for t in tensors]
    if aligned_only:
        groups = {roles.fusion_group(step.source.name) for step in steps if _is_ragged(step, scheme)}
        for place, step in enumerate(steps):
            if step.quantizes and roles.fusion_group(step.source.name) in groups:
                steps[place] = _step(checkpoint, specs, step.source, scheme, _RAGGED)
    if not any(step.quantizes for step in steps):
        cure = "drop --aligned-only or --ignore" if aligned_only or ignore else "pass a model that has some"
        raise Error(f"{checkpoint.folder}: no linear layer is left to quantize; {cure}")
    return Plan(_split(steps, shard_bytes), *_warnings(checkpoint, steps, scheme))


def _why_left(checkpoint: Checkpoint, tensor: StoredTensor, ignored: bool) -> str | None:
    default = roles.why_left(tensor.name, tensor.shape)
    if tensor.name in checkpoint.weights:  # its publisher chose to quantize it, even if it is a head or in a tower
        default = roles.why_not_linear(tensor.name, tensor.shape)
    elif default is None and checkpoint.dialect is not None:
        default = "unquantized in the source"
    elif default is None and tensor.dtype not in FLOAT_DTYPES:
        default = f"stored as {tensor.dtype}"
    return default or ("matched by --ignore" if ignored else None)


def _step(
    checkpoint: Checkpoint, specs: dict[str, Spec], tensor: StoredTensor, scheme: Scheme | None, reason: str | None
) -> Step:
    name, stored = tensor.name, checkpoint.weights.get(tensor.name)
    quantizes = scheme is not None and reason is None
    if stored is None and not quantizes:
        return Step(tensor, None, {name: tensor.spec}, reason)
    if families.is_conv1d(name, checkpoint.config):
        source_transposed, output_transposed = stored is None, not quantizes
    else:
        fused = roles.is_fused_experts(name, tensor.shape)
        source_transposed = output_transposed = fused and roles.experts_are_transposed(name, specs, checkpoint.config)
    shape = tensor.shape if source_transposed == output_transposed else tensor.shape[::-1]
    outputs = {name: Spec(torch.bfloat16, shape)}
    if scheme is not None and quantizes:
        grid = scale_grid(shape[-2:], scheme.block[::-1] if output_transposed else scheme.block)
        outputs = {
            name: Spec(scheme.code_dtype, shape),
            companion_name(name, scheme.scale_name): Spec(scheme.scale_dtype, (*shape[:-2], *grid)),
        }
    return Step(tensor, stored, outputs, reason, source_transposed, output_transposed)


def _is_ragged(step: Step, scheme: Scheme) -> bool:
    if not step.quantizes:
        return False
    n, k = step.source.shape[:-3:-1] if step.source_transposed else step.source.shape[-2:]
    parts = 2 if len(step.source.shape) == 3 and "gate_up_proj" in step.source.name and scheme != MXFP8 else 1
    return bool(n % (parts * scheme.block[0]) or k % scheme.block[1])


def _split(steps: list[Step], shard_bytes: int) -> dict[str, list[Step]]:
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
        return {SINGLE_SHARD: shards[0]}
    return {f"model-{number:05}-of-{len(shards):05}.safetensors": shard for number, shard in enumerate(shards, 1)}


def _warnings(checkpoint: Checkpoint, steps: list[Step], scheme: Scheme) -> tuple[list[str], bool]:
    """What would surprise the user later, and whether vLLM with our plugin can still serve the result."""
    quantized = [step for step in steps if step.quantizes]
    warnings = ["Of the stock engines only SGLang reads INT8 blocks."] if scheme == INT8_BLOCK else []
    if scheme.rotated:
        warnings.append(f"No stock engine reads {scheme.name}; use fp8linear.load_model or fp8linear's vLLM plugin.")

    def warn(subjects: list[Step], what: str) -> bool:
        if subjects:
            first = layer_name(subjects[0].source.name)
            warnings.append(f"{first}{f' and {len(subjects) - 1} more' if subjects[1:] else ''}: {what}")
        return bool(subjects)

    warn(
        [step for step in steps if _is_ragged(step, scheme) and not scheme.rotated],
        f"not a whole number of {scheme.block[0]}×{scheme.block[1]} blocks. fp8linear reads such layers, but "
        + (
            "stock vLLM and stock transformers cannot load them."
            if scheme == MXFP8
            else "stock transformers fails on them or misreads them, and stock vLLM and SGLang can do the same where "
            "they fuse them or split them across GPUs."
        )
        + " --aligned-only leaves them unquantized.",
    )
    warn(
        [step for step in steps if step.left_because == roles.UNKNOWN_EXPERTS],
        f"{roles.UNKNOWN_EXPERTS}; NOT quantized.",
    )
    if scheme == MXFP8:
        experts = [step for step in quantized if roles.expert_block(step.source.name)]
        warn(experts, "stock transformers cannot read MXFP8 experts; use fp8linear.load_model.")

    groups = defaultdict(list)
    for step in steps:
        if roles.is_matrix(step.source.name, step.source.shape) and not roles.why_left(
            step.source.name, step.source.shape
        ):
            groups[roles.fusion_group(step.source.name)].append(step)
    split = [
        step for group in groups.values() if any(s.quantizes for s in group) for step in group if not step.quantizes
    ]
    obstacles = [
        warn(split, "unquantized, but fused by vLLM and SGLang with quantized layers; give --ignore the whole group."),
        warn(
            [step for step in quantized if scheme.code_dtype == torch.int8 and roles.expert_block(step.source.name)],
            "vLLM cannot serve INT8 experts, even with fp8linear's plugin; use --scheme fp8-block for vLLM.",
        ),
        warn(
            [step for step in quantized if families.is_conv1d(step.source.name, checkpoint.config)],
            "quantized Conv1D layers are read by fp8linear.load_model only, not by vLLM or stock transformers.",
        ),
    ]
    return warnings, not any(obstacles)
