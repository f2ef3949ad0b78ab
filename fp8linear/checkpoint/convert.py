"""Converting a checkpoint on disk to another scheme, without building the model."""

import hashlib
import json
import math
import shlex
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch

from .. import policy
from ..errors import Error
from ..quant.schemes import SCHEMES, Scheme
from ..version import __version__
from . import files, formats
from .devices import choose_device
from .plan import Plan, Step, make_plan, output_specs
from .reader import Checkpoint, open_checkpoint
from .roles import layer_name
from .shards import ShardWriter, total_size
from .side_files import find_side_files
from .staging import Staging, staged
from .transcode import Transcoder

DEQUANTIZE = "bf16"

_Errors = dict[str, float]


@dataclass(frozen=True)
class Left:
    """Tensors that were not quantized for one reason."""

    reason: str
    names: list[str]
    bytes: int


@dataclass(frozen=True)
class Conversion:
    dest: Path
    scheme: str
    device: str
    source_bytes: int
    dest_bytes: int
    converted_bytes: int  # of the source
    converted_tensors: int
    errors: dict[str, float]  # each quantized layer's ‖new − source‖ / ‖source‖, the worst first
    left: list[Left]  # the largest first
    skipped_files: list[str]  # other copies of the weights, training state, and links that lead nowhere or in a circle
    resumed_shards: int
    warnings: list[str]
    serve_command: str | None  # None if vLLM cannot load the result
    removed_files: list[str] = field(default_factory=list)  # the earlier model's in `dest`
    renamed_files: dict[str, str] = field(default_factory=dict)  # the user's that were in the way, with their new names
    already_done: bool = False  # an earlier run wrote this very result, so `errors` is empty


def convert(
    source: files.Source,
    dest: files.Source,
    scheme: str = "fp8-block",
    *,
    ignore: str | Iterable[str] = (),
    aligned_only: bool = False,
    force: bool = False,
    search: bool = True,
    device: torch.device | str = "auto",
    shard_bytes: int = 2_000_000_000,
    progress: Callable[[int, int], None] | None = None,
) -> Conversion:
    """Write the model `source`, a folder or a Hub id, to the folder `dest` in `scheme`; `"bf16"` dequantizes.

    `progress` is called with the bytes of the source that are done and their total.
    """
    if scheme not in (*SCHEMES, DEQUANTIZE):
        raise Error(f"unknown scheme {scheme!r}; choose one of {', '.join((*SCHEMES, DEQUANTIZE))}")
    target, place = SCHEMES.get(scheme), choose_device(device)
    patterns = policy.as_patterns(ignore)
    checkpoint = open_checkpoint(source)
    plan = make_plan(checkpoint, target, patterns, aligned_only, shard_bytes)
    total, done = total_size(step.source for step in plan.steps), 0

    def advance(count: int) -> None:
        nonlocal done
        done += count
        if progress is not None:
            progress(done, total)

    transcoder = Transcoder(target, search, place, advance)
    fingerprints = {shard: _fingerprint(steps, transcoder) for shard, steps in plan.shards.items()}
    rewritten = [shard.relative_to(checkpoint.folder).as_posix() for shard in checkpoint.shards]
    side = find_side_files(checkpoint.folder, [files.CONFIG, files.INDEX, files.MODELOPT_CONFIG, *rewritten], dest)
    job = hashlib.sha256(repr((fingerprints, checkpoint.config, side.copied)).encode()).hexdigest()
    errors: _Errors = {}
    resumed = 0
    with staged(dest, force=force, sources=[checkpoint.folder, *checkpoint.shards], job=job) as staging:
        if not staging.done:
            try:
                errors, resumed = _write_shards(plan, fingerprints, transcoder, staging)
            except torch.OutOfMemoryError:
                raise Error(f"{place} is out of memory; free some, or convert with --device cpu") from None
            _write_config_and_index(checkpoint, plan, target, staging.new)
            side.copy_to(staging.new)
            staging.publish()
    summary = _summarize(checkpoint, plan, errors, staging.dest, scheme, place)
    return replace(
        summary,
        skipped_files=side.left,
        resumed_shards=resumed,
        warnings=summary.warnings + staging.changes.warnings,
        removed_files=staging.changes.removed,
        renamed_files=staging.changes.renamed,
        already_done=staging.done,
    )


def _write_shards(
    plan: Plan, fingerprints: dict[str, str], transcoder: Transcoder, staging: Staging
) -> tuple[_Errors, int]:
    receipts = {shard: _read_receipt(staging, shard, fingerprints[shard]) for shard in plan.shards}
    finished = {shard: errors for shard, errors in receipts.items() if errors is not None}
    staging.keep_only(finished)
    staging.check_room(sum(total_size(output_specs(plan.shards[s]).values()) for s in plan.shards.keys() - finished))
    errors: _Errors = {}
    for shard, steps in plan.shards.items():
        if shard in finished:
            errors |= finished[shard]
            transcoder.advance(total_size(step.source for step in steps))
            continue
        with (staging.new / shard).open("wb") as file:
            writer = ShardWriter(file, output_specs(steps))
            results = {step.source.name: transcoder.run(step, writer) for step in steps}
            writer.finish()
        measured = {name: error for name, error in results.items() if error is not None}
        receipt = {"fingerprint": fingerprints[shard], "size": (staging.new / shard).stat().st_size, "errors": measured}
        (staging.receipts / shard).write_text(json.dumps(receipt))
        errors |= measured
    return errors, len(finished)


def _fingerprint(steps: list[Step], transcoder: Transcoder) -> str:
    """Changes with anything that the shard's bytes depend on."""
    paths = {step.source.file for step in steps} | {step.stored.scales.file for step in steps if step.stored}
    states = sorted((str(path.resolve()), path.stat().st_size, path.stat().st_mtime_ns) for path in paths)
    return hashlib.sha256(repr((__version__, transcoder.scheme, transcoder.search, states, steps)).encode()).hexdigest()


def _read_receipt(staging: Staging, shard: str, fingerprint: str) -> _Errors | None:
    try:
        receipt = json.loads((staging.receipts / shard).read_bytes())
        whole = receipt["fingerprint"] == fingerprint and receipt["size"] == (staging.new / shard).stat().st_size
        return receipt["errors"] if whole else None
    except (OSError, ValueError, KeyError, TypeError):  # absent, or cut short
        return None


def _write_config_and_index(checkpoint: Checkpoint, plan: Plan, scheme: Scheme | None, folder: Path) -> None:
    config = formats.without_quantization(checkpoint.config)
    if scheme is not None:
        config["quantization_config"] = formats.quantization_config(scheme, plan.specs)
    (folder / files.CONFIG).write_bytes(files.json_bytes(config))
    if len(plan.shards) > 1:
        places = {name: shard for shard, steps in plan.shards.items() for name in output_specs(steps)}
        index = {"metadata": {"total_size": total_size(plan.specs.values())}, "weight_map": places}
        (folder / files.INDEX).write_bytes(files.json_bytes(index))


def _summarize(
    checkpoint: Checkpoint, plan: Plan, errors: _Errors, dest: Path, scheme: str, device: torch.device
) -> Conversion:
    converted = [step.source for step in plan.steps if (step.stored if scheme == DEQUANTIZE else step.quantizes)]
    left = []
    for reason in dict.fromkeys(step.left_because for step in plan.steps if step.left_because):
        tensors = [step.source for step in plan.steps if step.left_because == reason]
        left.append(Left(reason, [tensor.name for tensor in tensors], total_size(tensors)))
    spoilt = [f"{name} holds NaN, and was copied as it is." for name, error in errors.items() if math.isnan(error)]
    ranked = sorted(((error, name) for name, error in errors.items() if not math.isnan(error)), reverse=True)
    serve = f"vllm serve {shlex.quote(str(dest))}" + ("" if scheme == DEQUANTIZE else " --quantization fp8linear")
    return Conversion(
        dest=dest,
        scheme=scheme,
        device=str(device),
        source_bytes=total_size(checkpoint.tensors.values()),
        dest_bytes=total_size(plan.specs.values()),
        converted_bytes=total_size(converted),
        converted_tensors=len(converted),
        errors={layer_name(name): error for error, name in ranked},
        left=sorted(left, key=lambda group: -group.bytes),
        skipped_files=[],
        resumed_shards=0,
        warnings=plan.warnings + spoilt,
        serve_command=serve if plan.servable else None,
    )
