"""Writing any `nn.Module` as a checkpoint, with its tensors under the module's own names."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from huggingface_hub import save_torch_state_dict
from torch import Tensor, nn

from ...errors import Error, about
from ...nn.state import Held, plain_state, quantized_weights, transient_buffers
from ...policy import Policy
from ...quant.blocks import as_channel
from ...quant.quantized import Quantized
from ...quant.schemes import CHANNEL
from ..architecture import roles
from ..folder import files
from ..folder.kinds import FolderKind
from ..folder.shards import Spec
from ..folder.staging import saving
from ..read.reader import survey
from ..write import engines
from ..write.engines import Outline, Target
from ..write.formats import Format, without_quantization
from .loading import LAYER_DTYPES, usual_dtype


class Unpacked(NamedTuple):
    """One stored weight: an N×K matrix, or one for each expert."""

    parts: list[Quantized]
    stacked: bool
    weight_only: bool
    transposed: bool = False  # to be stored as K×N


def save_module(module: nn.Module, folder: files.Source, force: bool = False) -> None:
    held = quantized_weights(module)
    plain = _separate(plain_state(module) | transient_buffers(module))
    weights = {
        name: Unpacked([*map(unpack, weight.layers)], weight.stacked, weight.layers[0].weight_only)
        for name, weight in held.items()
    }
    # A diffusers model can be rebuilt from its config, so that is worth keeping.
    describe = getattr(module, "to_json_string", None)
    config = without_quantization(json.loads(describe())) if callable(describe) else {}
    state, config["quantization_config"] = add_weights(plain, weights, config, FolderKind.MODULE)
    usual = usual_dtype(plain.values())
    dtypes = {name: weight.layers[0].dtype for name, weight in held.items()}
    if others := {name: str(dtype).removeprefix("torch.") for name, dtype in dtypes.items() if dtype != usual}:
        config[LAYER_DTYPES] = others
    with saving(folder, force) as new:
        save_torch_state_dict(state, new, metadata={"format": "pt"})
        (new / files.CONFIG).write_bytes(files.json_bytes(config))
        for fault in survey(new).faults:
            raise Error(f"the saved model would not load ({fault}); save its state_dict() instead")


def unpack(layer: Held) -> Quantized:
    if layer.weight.is_meta:
        raise Error(f"{layer.name}: the weight is on the meta device; fill the model before saving it")
    weight = layer.quantized()
    if weight.offset or any(weight.margins):
        raise Error(f"{layer.name}: a checkpoint cannot hold a shard that is cut inside a block; save its state_dict()")
    return weight.to("cpu")


def add_weights(
    plain: Mapping[str, Tensor], weights: dict[str, Unpacked], config: Mapping[str, Any], kind: FolderKind
) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """All tensors of a checkpoint, and their `quantization_config`. `weights` is emptied, to free it early."""
    for name, weight in weights.items():
        if len({part.scheme for part in weight.parts}) > 1:
            raise Error(f"{name}: its experts have different schemes, and one tensor holds them; quantize them alike")
    for scheme in {weight.parts[0].scheme for weight in weights.values()}:
        _share_blocks([weight.parts for weight in weights.values() if weight.parts[0].scheme == scheme])
    targets = {name: Target(weight.parts[0].scheme, weight.parts[0].block) for name, weight in weights.items()}
    state, scales, weight_only = dict(plain), {}, {name for name, weight in weights.items() if weight.weight_only}
    for name, (scheme, _) in targets.items():
        matrices, stacked, _, transposed = weights.pop(name)
        matrices = [matrix.T if transposed else matrix for matrix in matrices]
        codes = torch.stack([matrix.codes.view(torch.uint8) for matrix in matrices]).view(scheme.code_dtype)
        grids = torch.stack([matrix.scales for matrix in matrices])
        state[name], scales[name] = (codes, grids) if stacked else (codes[0], grids[0])
    model = Outline(config, {name: Spec(tensor.dtype, tuple(tensor.shape)) for name, tensor in state.items()}, kind)
    form = Format(targets, model, may_misread=_engines_may_misread(model, targets), weight_only=weight_only)
    for name in targets:
        state[name], state[form.scales_of(name)] = state[name][..., None] if form.is_ours else state[name], scales[name]
    return state, form.config(model.specs)


def _engines_may_misread(model: Outline, weights: Mapping[str, Target]) -> bool:
    """These are quantized already, so unlike a conversion we cannot leave out a router, a tower or a family's quirk."""
    policy = Policy().for_layers(map(roles.layer_name, weights))
    return any(
        policy.role(roles.layer_name(name)) or engines.why_vllm_misreads(model, name, target)
        for name, target in weights.items()
    )


def _share_blocks(weights: list[list[Quantized]]) -> None:
    """Give one scheme's weights as few different blocks as can be, in place, since most dialects name only one.

    If any has scales for each 1×128, all blockwise weights get them. Weights with a scale a row keep that.
    """
    blockwise = [parts for parts in weights if any(part.block != CHANNEL for part in parts)]
    matrices = [part for parts in blockwise for part in parts]
    # Up to K = 128 a row is one block, so a weight that came without a config cannot tell which of the two it is.
    if len(blockwise) < len(weights) and all(part.scales.shape == (len(part.codes), 1) for part in matrices):
        for parts in blockwise:
            parts[:] = map(as_channel, parts)
    elif any(part.block != part.scheme.block for part in matrices):
        for parts in blockwise:
            parts[:] = (part.per_row().per_k_block() for part in parts)


def _separate(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """safetensors holds no shared memory, so a tensor that shares another's is copied.

    Tied weights are thus stored under each name. That costs disk space, but they also load where they are not tied.
    """
    separate, storages = {}, set()
    for name, tensor in state.items():
        with about(name):
            if not isinstance(tensor, Tensor):
                raise Error(f"safetensors cannot hold a {type(tensor).__name__}; save the state_dict() instead")
            if tensor.is_meta:
                raise Error("it is on the meta device; fill the model before saving it")
        storage = tensor.untyped_storage()
        is_shared = (tensor.device, storage.data_ptr()) in storages or storage.nbytes() != tensor.nbytes
        separate[name] = tensor.to("cpu", copy=True) if is_shared else tensor
        storages.add((tensor.device, storage.data_ptr()))
    return separate
