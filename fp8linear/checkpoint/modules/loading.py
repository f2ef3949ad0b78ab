"""Filling any `nn.Module` from stored tensors that have the module's own names."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ...errors import Error, about
from ...nn.choice import is_never_called, replaceable_weights
from ...nn.hooks import check_hooks
from ...nn.packed import PackedModule
from ...nn.replace import disable_fused_paths
from ...nn.restore import hand_back_hooks, unquantized
from ...nn.state import walk
from ...paths import select_path
from ...quant.quantized import Quantized
from ...quant.reencoding import logged_once
from ...quant.schemes import FLOAT_DTYPES, SCHEMES, Scheme
from ..devices import choose_device
from ..folder.shards import Spec, StoredTensor
from ..read.reader import Checkpoint, survey
from .layers import OTHER_MODEL, Matrices, Weight, check_shape, install_layer, warn_of_dequantized

LAYER_DTYPES = "_layer_dtypes"
"""The key in config.json for the quantized layers whose input type is not the `usual_dtype` of the other tensors."""


@dataclass
class Contents:
    """What a module is filled from. Nothing is read before its name is known to fit."""

    tensors: dict[str, Callable[[], Tensor]] = field(default_factory=dict)
    weights: dict[str, Weight] = field(default_factory=dict)
    dtypes: dict[str, torch.dtype] = field(default_factory=dict)  # of every weight's input, and of tensors to cast

    @classmethod
    def of_checkpoint(cls, checkpoint: Checkpoint) -> "Contents":
        taken = checkpoint.weights.keys() | checkpoint.companions
        plain = {name: tensor for name, tensor in checkpoint.tensors.items() if name not in taken}
        usual, noted = usual_dtype(plain.values()), checkpoint.config.get(LAYER_DTYPES)
        dtypes = {str(dtype).removeprefix("torch."): dtype for dtype in FLOAT_DTYPES}
        noted = noted if isinstance(noted, Mapping) else {}
        weights = {name: Weight.of(stored) for name, stored in checkpoint.weights.items()}
        inputs = {name: dtypes.get(str(noted.get(name)), usual) for name in weights}
        return cls({name: tensor.read for name, tensor in plain.items()}, weights, inputs)

    @classmethod
    def of_state_dict_file(cls, file: Path) -> "Contents | None":
        """A quantized module's `state_dict()` as safetensors or accelerate save it, with no config. Else None."""
        found = survey(file) if file.is_file() else None
        if found is None or not found.lone_file:
            return None
        plain, reads = dict(found.tensors), {}
        for name, codes in found.tensors.items():
            for scheme in SCHEMES.values() if name.rpartition(".")[2] == "weight" else ():
                scales = plain.get(name.removesuffix("weight") + scheme.scale_name)
                if scales is not None and (codes.dtype, scales.dtype) == (scheme.code_dtype, scheme.scale_dtype):
                    reads[name] = partial(_read_pair, scheme, plain.pop(name), plain.pop(scales.name))
        if not reads or any(tensor.dtype.itemsize == 1 and tensor.dtype.is_signed for tensor in plain.values()):
            return None  # codes in another layout are for the reader to explain
        weights = {name: Weight([read]) for name, read in reads.items()}
        inputs = dict.fromkeys(weights, usual_dtype(plain.values()))
        return cls({name: tensor.read for name, tensor in plain.items()}, weights, inputs)


def usual_dtype(tensors: Iterable[Tensor | StoredTensor | Spec]) -> torch.dtype:
    """The floating-point type of most of these tensors, or BF16 if there is none."""
    counts = Counter(tensor.dtype for tensor in tensors if tensor.dtype in FLOAT_DTYPES)
    return max((dtype for dtype in FLOAT_DTYPES if counts[dtype]), key=counts.__getitem__, default=torch.bfloat16)


def unquantized_state(model: nn.Module) -> dict[str, Tensor]:
    """The state that the model had before it was quantized, with a meta tensor for each 8-bit weight."""
    state: dict[str, Tensor] = {}
    for prefix, module in walk(model):
        _blank(module)._save_to_state_dict(state, prefix, keep_vars=True)
    return state


def _blank(module: nn.Module) -> nn.Module:
    """A layer that is already quantized gives way to an empty one of the kind that it replaced."""
    return unquantized(module, on_meta=True) if isinstance(module, PackedModule) else module


@logged_once()
def fill(model: nn.Module, contents: Contents, device: torch.device | str, path: str, invariant: bool) -> nn.Module:
    """The work of `load_weights`. All is read and checked before the first tensor of `model` changes."""
    filling = _Filling(model, contents, device)
    filling.read(path)
    return filling.commit(path, invariant)


class _Filling:
    def __init__(self, model: nn.Module, contents: Contents, device: torch.device | str) -> None:
        self.model, self.contents = model, contents
        self.names: dict[nn.Module, list[str]] = defaultdict(list)  # the prefixes of each module's tensors
        for prefix, module in walk(model):
            self.names[module].append(prefix)
        self.is_skeleton = any(tensor.is_meta for tensor in (*model.parameters(), *model.buffers()))
        self.device = None if device == "auto" and not self.is_skeleton else choose_device(device)
        # A skeleton's device has room for all that is read. A module with weights of its own may have filled it.
        self.waiting_room = self.device if self.device and self.is_skeleton else torch.device("cpu")
        self.blanks = {module: _blank(module) for module in self.names}
        self.layers: dict[nn.Module, tuple[dict[str, Matrices], torch.dtype]] = {}
        self.values: dict[Tensor, Tensor] = {}  # from the model's tensors to their new values
        self.extra_state: dict[nn.Module, Tensor] = {}
        self.used: set[str] = set()
        self.dequantized: list[str] = []

    def read(self, path: str) -> None:
        holders: dict[Tensor, list[str]] = defaultdict(list)
        transient = set()
        for module, prefixes in self.names.items():
            self._refuse_meta_attributes(module, prefixes[0])
            blank, taken = self.blanks[module], self._read_layer(module, prefixes, path)
            for key, tensor in (blank._parameters | blank._buffers).items():
                if tensor is not None and key not in taken:
                    holders[tensor] += [prefix + key for prefix in prefixes]
                    transient |= {tensor} if key in blank._non_persistent_buffers_set else set()
            if type(module).set_extra_state is not nn.Module.set_extra_state:
                self.extra_state[module] = self._value([f"{prefix}_extra_state" for prefix in prefixes])
        for tensor, names in holders.items():
            is_stored = not self.contents.tensors.keys().isdisjoint(names)
            if tensor not in transient or (is_stored and self.is_skeleton):
                self.values[tensor] = self._read_tensor(tensor, names, any_shape=tensor in transient)
            elif tensor.is_meta:
                raise _left_on_meta(names[0])
            self.used.update(names)
        for name in (self.contents.tensors.keys() | self.contents.weights.keys()) - self.used:
            raise Error(f"{name}: the checkpoint holds this tensor, and the module has no place for it; {OTHER_MODEL}")

    def _read_layer(self, module: nn.Module, prefixes: list[str], path: str) -> Iterable[str]:
        """Read a module's 8-bit weights, if it can become an 8-bit layer, and return their parameters' names."""
        stored, wanted = self.contents.weights, replaceable_weights(self.blanks[module])
        prefix = next((prefix for prefix in prefixes if all(prefix + key in stored for key in wanted)), None)
        if not wanted or prefix is None or (prefix and is_never_called(self.model, prefix[:-1])):
            return ()
        with about(prefix[:-1]):
            check_hooks(module, wanted)
        matrices = {
            key: stored[prefix + key].read(prefix + key, weight.shape, self.waiting_room)
            for key, weight in wanted.items()
        }
        key, weight = next(iter(wanted.items()))
        with about(prefix[:-1]):
            select_path(matrices[key].parts[0].scheme, device=self._place(module), path=path)
        self.layers[module] = matrices, self._dtype_for(weight, self.contents.dtypes[prefix + key])
        self.used.update(prefix + key for prefix in prefixes for key in wanted)
        return wanted

    def _read_tensor(self, tensor: Tensor, names: list[str], any_shape: bool) -> Tensor:
        name = next((name for name in names if name in self.contents.weights), None)
        if name is not None and self.contents.tensors.keys().isdisjoint(names):
            self.dequantized.append(name)
            owner = self.model.get_submodule(name.rpartition(".")[0])
            dtype = self._dtype_for(tensor, self.contents.dtypes[name])
            values = torch.empty(tensor.shape, dtype=dtype, device=self.waiting_room)
            return self.contents.weights[name].dequantize_into(values, name, owner)
        value = self._value(names)
        if not any_shape:
            check_shape(names[0], value.shape, tensor.shape)
        return value.to(self.waiting_room, self._dtype_for(tensor, self.contents.dtypes.get(names[0], value.dtype)))

    def _value(self, names: list[str]) -> Tensor:
        self.used.update(names)
        for name in names:
            if name in self.contents.tensors:
                return self.contents.tensors[name]()
        raise Error(f"{names[0]}: the module needs this tensor, and the checkpoint lacks it; {OTHER_MODEL}")

    def _dtype_for(self, tensor: Tensor, stored: torch.dtype) -> torch.dtype:
        """A skeleton is FP32 unless it was cast, so that type is no choice of the user's, and the stored one wins."""
        return stored if self.is_skeleton and tensor.dtype == torch.float32 else tensor.dtype

    def _place(self, module: nn.Module) -> torch.device:
        return self.device or next(tensor.device for tensor in (*module.buffers(), *module.parameters()))

    @staticmethod
    def _refuse_meta_attributes(module: nn.Module, prefix: str) -> None:
        for key, value in vars(module).items():
            if isinstance(value, Tensor) and value.is_meta:
                raise _left_on_meta(prefix + key)

    def commit(self, path: str, invariant: bool) -> nn.Module:
        warn_of_dequantized(self.dequantized)
        root, new = self.model, {}
        for module in list(self.names):
            blank, prefixes = self.blanks.pop(module), self.names.pop(module)
            is_replaced = module in self.layers or blank is not module
            device = self._place(module) if is_replaced else self.device
            registries: Any = (blank._parameters, blank._buffers)
            for members in registries:
                for key, tensor in members.items():
                    if tensor in self.values:
                        new[id(tensor)] = tensor, _assign(tensor, self.values.pop(tensor), device)
                    if id(tensor) in new:
                        members[key] = new[id(tensor)][1]
                    elif tensor is not None and members is blank._buffers:
                        members[key] = tensor.to(device)
            names, layer = [prefix[:-1] for prefix in prefixes], blank
            if blank is not module:
                hand_back_hooks(module, blank)
            if module in self.layers:
                matrices, dtype = self.layers.pop(module)
                assert device is not None
                weights = {key: each.to(device) for key, each in matrices.items()}
                layer = install_layer(
                    self.model, names, blank, weights, path=path, batch_invariant=invariant, dtype=dtype
                )
            elif is_replaced:
                for name in filter(None, names):
                    self.model.set_submodule(name, blank)
            root = layer if module is self.model else root
        for module, state in self.extra_state.items():
            module.set_extra_state(state)
        disable_fused_paths(root)
        return root


def _read_pair(scheme: Scheme, codes: StoredTensor, scales: StoredTensor) -> Quantized:
    with about(codes.name):
        weight = Quantized.from_checkpoint(scheme, codes.read(), scales.read())
        weight.check_finite()
    return weight


def _assign(tensor: Tensor, value: Tensor, device: torch.device | None) -> Tensor:
    """`tensor` with its new value. It stays the same object if it can, since an optimizer may hold it."""
    value = value.to(device or tensor.device)
    if not tensor.is_meta:
        tensor.data = value
        return tensor
    return nn.Parameter(value, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else value


def _left_on_meta(name: str) -> Error:
    return Error(
        f"{name}: the module computes this tensor as it is built, so the checkpoint lacks it and it would stay on the "
        "meta device; build the module under accelerate.init_empty_weights(), which leaves such tensors real"
    )
