"""Converting a checkpoint on disk to another scheme, without building the model."""

import hashlib
import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path

import torch

from ...errors import Error
from ...nn.rounded import HISTORY, ROWS, sample_rows
from ...policy import Policy
from ...quant.blocks import weight_block
from ...quant.schemes import CHANNEL, SCHEMES, Block
from ..architecture.roles import layer_name
from ..devices import choose_device
from ..folder import files
from ..folder.kinds import NAMED_WEIGHTS, FolderKind, index_name, named_weights
from ..folder.model_files import CARD
from ..folder.shards import total_size
from ..folder.side_files import SideFiles, find_side_files
from ..folder.staging import staged
from ..read.reader import Checkpoint, open_checkpoint
from ..write.engines import Target
from .adapter import Merge, read_adapter
from .advice import Advice
from .card import Origin, write_card
from .plan import ConversionPlan, make_plan, output_specs
from .tied_head import with_tied_head
from .transcode import Transcoder
from .writing import Writing, choose_workers

DEQUANTIZE = "bf16"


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
    skipped_files: list[str]  # the source's that are no part of the model
    resumed_shards: int
    warnings: list[str]
    serve_command: str | None  # None if vLLM cannot load the result
    load_code: list[str] = field(default_factory=list)  # the lines of Python that load it
    dropped_scales: list[str] = field(default_factory=list)  # static scales of inputs and of the KV cache
    removed_files: list[str] = field(default_factory=list)  # the earlier model's in `dest`
    renamed_files: dict[str, str] = field(default_factory=dict)  # the user's that were in the way, with their new names
    already_done: bool = False  # an earlier run wrote this very result, so `errors` is empty
    block: Block | None = None  # None if the model was dequantized
    copied_files: list[str] = field(default_factory=list)  # the tokenizer, the licence, the model's code and so on
    merged_tensors: int = 0  # those that the adapter changed


def convert(
    source: files.Source,
    dest: files.Source,
    scheme: str = "fp8-block",
    *,
    adapter: files.Source | None = None,
    block: Block | str | None = None,
    ignore: str | Iterable[str] | None = (),
    include: str | Iterable[str] | None = (),
    aligned_only: bool = False,
    force: bool = False,
    search: bool = True,
    device: torch.device | str = "auto",
    workers: int | None = None,
    revision: str | None = None,
    subfolder: str | None = None,
    shard_bytes: int = 2_000_000_000,
    progress: Callable[[int, int], None] | None = None,
) -> Conversion:
    """Write the model `source`, a folder, a file or a Hub id, to the folder `dest` in `scheme`; `"bf16"` dequantizes.

    `adapter` is the folder or Hub id of a LoRA or DoRA, which is merged into the weights before they are rounded.
    `block="channel"` gives each weight row one scale. `workers` is the number of threads, by default one a core.
    `progress` is called with the bytes of the source that are done and their total.
    """
    target, place, policy = _target(scheme, block), choose_device(device), Policy(ignore, include)
    workers = choose_workers(workers, place)
    if adapter is not None and target is None:
        raise Error(f"--adapter needs a 16-bit source, and --scheme {DEQUANTIZE} an 8-bit one; choose an 8-bit scheme")
    lora = None if adapter is None else read_adapter(adapter)
    base = open_checkpoint(source, revision=revision, subfolder=subfolder)
    merge = Merge(base, lora) if lora else None
    checkpoint = merge.checkpoint if merge else base
    plan = make_plan(with_tied_head(checkpoint, policy), target, policy, aligned_only, shard_bytes)
    writing = Writing(plan, Transcoder(search, place, workers), progress)
    side = _side_files(checkpoint)
    sources = [checkpoint.lone_file or checkpoint.folder, *checkpoint.shards]
    if lora:
        side.overlay(find_side_files(lora.folder, [lora.folder / files.ADAPTER_WEIGHTS], []))
        sources += [lora.folder / name for name in (files.ADAPTER_CONFIG, files.ADAPTER_WEIGHTS)]
    job = hashlib.sha256(repr((writing.fingerprints, plan.config, side.copied)).encode()).hexdigest()
    options: dict[str, str | bool | list[str] | None] = {
        "block": "channel" if target and target.block == CHANNEL else None,
        "ignore": list(policy.ignore),
        "include": list(policy.include),
        "aligned-only": bool(aligned_only),
        "no-search": not search,
        "revision": revision,
        "subfolder": subfolder,
    }
    origin, advice = Origin(source, adapter, scheme, target is not None, options), Advice(checkpoint, plan, target)
    card, notes = next((name for name in side.copied if name.lower() == CARD.lower()), CARD), []
    with staged(dest, force=force, sources=[*sources, *side.linked], job=job) as staging:
        if not staging.done:
            try:
                writing.run(staging)
            except torch.OutOfMemoryError:
                raise Error(f"{place} is out of memory; free some, or convert with --device cpu") from None
            side.copy_to(staging.new)
            notes += write_card(staging.new / card, origin, advice)
            _write_config_and_index(checkpoint, plan, staging.new)
            # A source that was saved anew after we read it would have given us the side files of another model.
            for tensor in {tensor.file: tensor for tensor in checkpoint.tensors.values()}.values():
                tensor.check_unchanged()
            staging.publish()

    converted = [step.source for step in plan.steps if (step.scheme if target else step.stored)]
    spoilt = [name for name, error in writing.errors.items() if math.isnan(error)]
    ranked = sorted(((error, name) for name, error in writing.errors.items() if not math.isnan(error)), reverse=True)
    notes += [f"{name} holds NaN, and was copied as it is." for name in spoilt]
    notes += [f"{path} is a link that leads out of the model, so it was not copied." for path in side.outside]
    return Conversion(
        dest=staging.dest,
        scheme=scheme,
        device=str(place),
        source_bytes=total_size(checkpoint.tensors.values()),
        dest_bytes=total_size(plan.specs.values()),
        converted_bytes=total_size(converted),
        converted_tensors=len(converted),
        errors={layer_name(name): error for error, name in ranked},
        left=_left(plan),
        skipped_files=side.left,
        resumed_shards=writing.resumed,
        warnings=advice.warnings + notes + (merge.warnings if merge else []),
        serve_command=advice.serve_command(staging.dest),
        load_code=advice.load_code(staging.dest),
        dropped_scales=plan.dropped,
        removed_files=staging.changes.removed,
        renamed_files=staging.changes.renamed,
        already_done=staging.done,
        block=target.block if target else None,
        copied_files=list(side.copied),
        merged_tensors=len(merge.changed) if merge else 0,
    )


def _target(name: str, block: Block | str | None) -> Target | None:
    if name not in (*SCHEMES, DEQUANTIZE):
        raise Error(f"unknown scheme {name!r}; choose one of {', '.join((*SCHEMES, DEQUANTIZE))}")
    if name == DEQUANTIZE:
        if block is not None:
            raise Error(f"--block has no meaning with --scheme {DEQUANTIZE}, which quantizes nothing; leave it out")
        return None
    scheme = SCHEMES[name]
    chosen = weight_block(scheme, block)
    if chosen not in (scheme.block, CHANNEL):
        raise Error(f"engines do not read {name} in blocks of {chosen}; leave --block out, or pass --block channel")
    return Target(scheme, chosen)


def _side_files(checkpoint: Checkpoint) -> SideFiles:
    if checkpoint.lone_file:
        return SideFiles()
    rewritten = [files.CONFIG, checkpoint.kind.config_name, files.MODELOPT_CONFIG]
    rewritten += [named_weights(checkpoint.config) or files.INDEX, *map(index_name, files.WEIGHT_NAMES)]
    side = find_side_files(checkpoint.folder, checkpoint.shards, rewritten)
    if side.is_config_outside and checkpoint.kind is FolderKind.MODULE:  # any JSON would pass, and be written out
        raise Error(f"{checkpoint.folder / files.CONFIG}: this link leads out of the model; put a copy in its place")
    return side


def _write_config_and_index(checkpoint: Checkpoint, plan: ConversionPlan, folder: Path) -> None:
    config = {key: value for key, value in plan.config.items() if key != NAMED_WEIGHTS}
    if HISTORY in config:
        config[ROWS] = sample_rows(folder)
    (folder / checkpoint.kind.config_name).write_bytes(files.json_bytes(config))
    if len(plan.shards) > 1:
        places = {name: shard for shard, steps in plan.shards.items() for name in output_specs(steps)}
        index = {"metadata": {"total_size": total_size(plan.specs.values())}, "weight_map": places}
        (folder / index_name(plan.weights_name)).write_bytes(files.json_bytes(index))


def _left(plan: ConversionPlan) -> list[Left]:
    tensors = defaultdict(list)
    for step in plan.steps:
        if step.left_because:
            tensors[step.left_because].append(step.source)
    groups = (Left(reason, [tensor.name for tensor in group], total_size(group)) for reason, group in tensors.items())
    return sorted(groups, key=lambda group: -group.bytes)
