"""What a checkpoint holds and what is wrong with it, from its headers alone."""

import math
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from ...paths import select_path
from ...policy import Policy
from ..architecture.defaults import Defaults
from ..folder import files, sources
from ..folder.shards import DTYPE_NAMES, StoredTensor, parse_header, read_header, total_size
from .companions import unknown_companion
from .reader import Checkpoint, survey

_GENERATIONS = {
    "Ampere": (8, 0),
    "Ada": (8, 9),
    "Hopper": (9, 0),
    "Blackwell": (10, 0),
    "Blackwell RTX": (12, 0),
}
_NVRTC = (13, 0)  # so that the answer is about the checkpoint, and not about the machine that asks


@dataclass(frozen=True)
class Inspection:
    model: str
    model_type: str | None
    dialect: str | None
    scheme: str | None
    encodings: dict[str, int]  # how many weights are stored in each way
    shards: int
    tensors: int
    parameters: int
    bytes: int
    quantized_bytes: int  # codes and scales
    bytes_by_dtype: dict[str, int]
    unquantized_linear_layers: int  # those that `convert` would quantize by default
    ragged_layers: int
    paths: dict[str, str]  # by GPU generation; for an unquantized model, those of fp8-block
    faults: list[str]


def inspect_checkpoint(
    source: files.Source, *, revision: str | None = None, subfolder: str | None = None
) -> Inspection:
    """For a Hub id only the config, the index and the headers are fetched."""
    place = sources.locate(source, weights=False, revision=revision, subfolder=subfolder)
    checkpoint = _survey_hub(str(source), place, revision, subfolder) if sources.is_hub_id(source) else survey(place)
    dialect, tensors, weights = checkpoint.dialect, checkpoint.tensors.values(), checkpoint.weights.values()
    proper = [tensor for tensor in tensors if tensor.name not in checkpoint.companions]
    defaults = Defaults(checkpoint.specs, Policy(), for_engines=checkpoint.kind.has_engines)
    by_dtype: Counter[str] = Counter()
    for tensor in tensors:
        by_dtype[DTYPE_NAMES[tensor.dtype]] += tensor.size
    ragged = 0
    for weight in weights:
        block = weight.encoding.stored_block or (1, 1)
        sides = zip(weight.codes.shape[-2:], block[::-1] if weight.transposed else block, strict=True)
        ragged += any(side % size for side, size in sides)
    scheme = dialect.scheme.name if dialect else None
    model_type = checkpoint.config.get("model_type") or checkpoint.config.get("_class_name")
    return Inspection(
        model=str(source),
        model_type=model_type if isinstance(model_type, str) else None,
        dialect=dialect.method if dialect else None,
        scheme=scheme,
        encodings=dict(Counter(f"{w.encoding.describe()} in {DTYPE_NAMES[w.scales.dtype]}" for w in weights)),
        shards=len(checkpoint.shards),
        tensors=len(tensors),
        parameters=sum(math.prod(tensor.shape) for tensor in proper),
        bytes=total_size(tensors),
        quantized_bytes=sum(weight.codes.size + weight.scales.size for weight in weights),
        bytes_by_dtype=dict(by_dtype.most_common()),
        unquantized_linear_layers=sum(t.dtype.itemsize > 1 and not defaults.why_left(t.name) for t in proper),
        ragged_layers=ragged,
        paths={
            name: select_path(scheme or "fp8-block", capability=capability, nvrtc=_NVRTC).name
            for name, capability in _GENERATIONS.items()
        },
        faults=checkpoint.faults + [str(unknown_companion(name)) for name in checkpoint.unknown],
    )


def _survey_hub(model: str, folder: Path, revision: str | None, subfolder: str | None) -> Checkpoint:
    from huggingface_hub import HfApi

    def fetch_header(path: Path) -> dict[str, StoredTensor]:
        if path.exists():  # in the Hub's cache, which also serves offline
            return read_header(path)
        shard = (Path(subfolder or "") / path.relative_to(folder)).as_posix()
        with sources.hub_errors(f"{model}/{shard}"):
            found = HfApi().parse_safetensors_file_metadata(model, shard, revision=revision).tensors
        fields = ("dtype", "shape", "data_offsets")
        return parse_header(path, {name: {key: getattr(found[name], key) for key in fields} for name in found}, 0)

    return survey(folder, fetch_header)
