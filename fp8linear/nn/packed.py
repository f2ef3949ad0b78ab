"""The base of the modules that hold packed weights: moving, saving, loading and pickling them."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, NamedTuple, Self

import torch
from torch import Tensor, nn

from .. import migrations
from ..errors import Error, SlowPathWarning, about
from ..kernels.layout import Layout
from ..kernels.moe.problem import ExpertsLayout
from ..paths import PATHS, PREFER_WEIGHT_ONLY
from ..quant.grid import Grid
from ..quant.quantized import Quantized, guarded
from ..quant.schemes import CHANNEL, FLOAT_DTYPES, Scheme, block_name, check_float
from .tripwire import tripwires
from .weight_view import refuse_write


class Packing(NamedTuple):
    buffers: dict[str, Tensor]  # by name, which starts with "packed_"
    layout: Layout | ExpertsLayout


class PackedModule(nn.Module):
    """Holds frozen 8-bit weights once, in buffers that are arranged for the path that serves their device.

    Every such buffer has an integer type, scales included, because tools for mixed precision cast all others.
    State dicts and pickles hold the weights as a checkpoint does, so no file depends on a GPU.
    """

    _DERIVED: ClassVar[tuple[str, ...]] = ("layout", "_key", "_packed_for", "_is_packed_for_cpu")  # not pickled
    _is_hf_initialized = True  # keeps transformers' initializers away from the weights

    weight_names: tuple[str, ...] = ()  # of the parameters whose place the weights take
    name = ""
    dtype = torch.bfloat16  # of the input that kernels are compiled for
    batch_invariant = False
    weight_only = False  # the weights were made for 16-bit inputs, whichever path runs them now
    reencoded_from: Scheme | None = None
    layout: Any = None
    _wanted_path = "auto"

    # What a subclass provides. Each list has an entry for each of `weight_names`.

    def _pack(self, weights: Sequence[Quantized]) -> Packing:
        raise NotImplementedError

    def _unpack(self) -> list[Quantized]:
        raise NotImplementedError

    def _grids(self) -> list[Grid]:
        raise NotImplementedError

    def _matrix_prefixes(self) -> list[list[str]]:
        """What comes before "weight" in a state dict, for each of a weight's `matrices()`."""
        raise NotImplementedError

    def _joined(self, matrices: Sequence[Sequence[Quantized]]) -> list[Quantized]:
        """The weights that have these `matrices()`."""
        raise NotImplementedError

    def _prepare(self) -> None:
        """Compile the kernels. Called after each change of layout, device or type."""

    @classmethod
    def _migrated(cls, state: migrations.State) -> migrations.State:
        raise NotImplementedError

    # Holding

    @property
    def path(self) -> str:
        """The name of the path in use."""
        return self.layout.path

    def packed_buffers(self) -> dict[str, Tensor]:
        return {name: each for name, each in self._buffers.items() if name.startswith("packed_") and each is not None}

    def follow_buffers(self) -> None:
        """Arrange the weights for the device that they are on, after a tool has moved the buffers one by one."""
        if self._codes.device != self._packed_for and not self._codes.is_meta:
            with about(self._label):
                self._hold(self._pack(self._weights()))

    @property
    def _label(self) -> str:
        return self.name or type(self).__name__

    @property
    def _codes(self) -> Tensor:
        return next(each for name, each in self.packed_buffers().items() if name.endswith("codes"))

    def _start(
        self, weights: Sequence[Quantized], name: str, path: str, dtype: torch.dtype, batch_invariant: bool
    ) -> None:
        """Take the first weights. Some paths keep the tensors that they get, which loading would later overwrite."""
        check_run_options(path, batch_invariant)
        check_float(dtype, "the layer")
        self.name, self._wanted_path, self.dtype, self.batch_invariant = name, path, dtype, bool(batch_invariant)
        self.weight_only = path == PREFER_WEIGHT_ONLY
        for weight in weights:
            weight.check_finite()
        buffers, layout = self._pack(weights)
        given = [tensor for weight in weights for tensor in (weight.codes, weight.scales)]
        for key, tensor in buffers.items():
            if any(torch._C._is_alias_of(tensor, each) for each in given):  # type: ignore[attr-defined]
                buffers[key] = tensor.clone()
        self._hold(Packing(buffers, layout), weights[0].scheme)

    def _hold(self, packing: Packing, given: Scheme | None = None) -> None:
        """`given` is the scheme that the weights had before they were packed, if they are new to this module."""
        layout, given = packing.layout, given or self.layout.scheme
        device = next(iter(packing.buffers.values())).device
        for key, tensor in (tripwires(device) | packing.buffers).items():
            self.register_buffer(key, _as_integers(tensor), persistent=False)
        self.layout, self._key, self._packed_for = layout, layout.key, device
        forced = PATHS.get(self._wanted_path)
        self._is_packed_for_cpu = not self._codes.is_cuda and (forced is None or forced.has_kernels)
        if layout.scheme != given:
            self.reencoded_from = given
        elif layout.scheme == self.reencoded_from:
            self.reencoded_from = None
        self._prepare()

    def _weights(self) -> list[Quantized]:
        _check_not_cast(self._codes)
        return self._unpack()

    def _check_buffers(self, codes: Tensor) -> None:
        """Before a call: whether some tool has cast or moved the buffers behind this module's back."""
        _check_not_cast(codes)
        if self._is_packed_for_cpu and codes.is_cuda:
            warnings.warn(
                "a quantized layer was packed for the CPU, and its buffers were then moved to a GPU one by one, "
                "so it runs in plain PyTorch; call .to('cuda') on the model first",
                SlowPathWarning,
                stacklevel=1,
            )

    def __setattr__(self, name: str, value: Any) -> None:
        self._check_writable(name)
        if name == "_is_fsdp_managed_module" and torch.distributed.get_world_size() > 1:  # how FSDP marks its modules
            warnings.warn(
                "FSDP shards only parameters, so every rank holds all of the 8-bit weights; "
                "to shard them too, wrap the unquantized model",
                stacklevel=1,
            )
        super().__setattr__(name, value)

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        self._check_writable(name)
        super().register_parameter(name, param)

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        self._check_writable(name)
        super().register_buffer(name, tensor, persistent)

    def _check_writable(self, name: str) -> None:
        if name in self.weight_names:
            with about(self._label):
                refuse_write()

    # Moving

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """A move repacks the weights for the new device. A cast reaches the biases, never the codes or scales."""
        buffers, here = self.packed_buffers(), self._codes.device
        probe = fn(torch.empty(0, dtype=self.dtype, device=here))
        move = partial(_move_bytes, fn, probe.device)
        stays = probe.device == here and not (self._is_packed_for_cpu and probe.is_cuda)
        if stays:
            packing = Packing({key: move(tensor) for key, tensor in buffers.items()}, self.layout)
        else:
            with about(self._label):
                packing = self._pack([replace(w, codes=move(w.codes), scales=move(w.scales)) for w in self._weights()])
        self._buffers.update(dict.fromkeys(buffers))
        try:
            super()._apply(fn, recurse)
            self.dtype = probe.dtype if probe.dtype in FLOAT_DTYPES else self.dtype
        finally:
            if stays:
                self._buffers.update(packing.buffers)
                self._prepare()
            else:
                self._hold(packing)
        return self

    # State dicts

    def _state_keys(self, prefix: str, scheme: Scheme) -> list[list[tuple[str, str]]]:
        """Of each matrix's codes and scales."""
        return [
            [(f"{prefix}{own}weight", f"{prefix}{own}{scheme.scale_name}") for own in prefixes]
            for prefixes in self._matrix_prefixes()
        ]

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        for weight, keys in zip(self._weights(), self._state_keys(prefix, self.layout.scheme), strict=True):
            for matrix, pair in zip(weight.matrices(), keys, strict=True):
                for key, tensor in zip(pair, (guarded(matrix.codes), matrix.scales), strict=True):
                    # A copy on every path: savers refuse experts that share memory, and a write must not reach ours.
                    destination[key] = tensor.clone(memory_format=torch.contiguous_format)
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        *other_faults: Any,
    ) -> None:
        scheme, source = self.layout.scheme, self.reencoded_from
        keys = self._state_keys(prefix, scheme)
        for name in self.weight_names:  # `strict=False` would pass over the 16-bit weights of experts
            if prefix + name in state_dict and prefix + name != keys[0][0][0]:
                self._check_writable(name)
        dtypes = {getattr(state_dict.get(codes), "dtype", None) for pairs in keys for codes, _ in pairs}
        if source and source.code_dtype in dtypes:  # the checkpoint that the weights came from still loads
            scheme, keys = source, self._state_keys(prefix, source)
        stored = [
            [self._stored_matrix(state_dict, pair, scheme, grid) for pair in pairs]
            for pairs, grid in zip(keys, self._grids(), strict=True)
        ]
        if any(matrix is not None for matrices in stored for matrix in matrices):
            with about(prefix.rstrip(".") or self._label):
                self._load_matrices(stored, local_metadata.get("assign_to_params_buffers", False))
        own = dict.fromkeys(key for pairs in keys for pair in pairs for key in pair)
        missing_keys.extend(key for key in own if key not in state_dict)
        rest = {key: value for key, value in state_dict.items() if key not in own}
        super()._load_from_state_dict(rest, prefix, local_metadata, strict, missing_keys, *other_faults)

    def _stored_matrix(
        self, state: Mapping[str, Any], keys: tuple[str, str], scheme: Scheme, grid: Grid
    ) -> Quantized | None:
        """A matrix of the size of `grid`. None if the state dict has neither of its keys."""
        absent = [key for key in keys if key not in state]
        if len(absent) == 2:
            return None
        with about(keys[0].removesuffix("weight").rstrip(".") or self._label):
            if absent:
                raise Error(f"the state dict lacks {absent[0]}; load codes and scales together, from a quantized model")
            codes, scales = state[keys[0]], state[keys[1]]
            if grid.block == CHANNEL and isinstance(scales, Tensor) and scales.shape[:-1] == (grid.n,):
                scales = migrations.without_repeats(scales)
            matrix = Quantized.from_checkpoint(scheme, codes, scales, grid.offset)
            if (found := tuple(matrix.shape)) != (grid.n, grid.k):
                raise Error(f"the stored weight is {found} and this layer {(grid.n, grid.k)}; load the matching model")
            matrix.check_finite()
            return replace(matrix, margins=grid.margins)

    def _load_matrices(self, stored: Sequence[Sequence[Quantized | None]], assign: bool) -> None:
        """Those that are None stay as they are."""
        given = [matrix for matrices in stored for matrix in matrices if matrix is not None]
        device = given[0].device if assign else self._codes.device
        if device.type == "meta" and not given[0].codes.is_meta:
            raise Error("the layer is on the meta device or offloaded; pass assign=True, or load before offloading")
        is_partial = len(given) < sum(map(len, stored))
        held: Any = [weight.matrices() for weight in self._weights()] if is_partial else stored
        weights = self._joined(
            [
                [(old if new is None else new).to(device) for new, old in zip(*pair, strict=True)]
                for pair in zip(stored, held, strict=True)
            ]
        )
        scheme = weights[0].scheme
        if scheme == self.layout.scheme:
            weights = self._in_own_blocks(weights)
        packing = self._pack(weights)
        if assign:
            self._hold(packing, scheme)
        elif packing.layout != self.layout:
            raise Error(
                f"the stored {scheme.name} weight with {block_name(weights[0].block)} scales does not fit the tensors "
                f"of this layer ({self.layout.scheme.name}, {block_name(self._grids()[0].block)}, path {self.path}); "
                "pass assign=True to replace them, and capture any CUDA graph again"
            )
        else:  # in place, so that captured CUDA graphs see the new weights
            for key, tensor in packing.buffers.items():
                self.get_buffer(key).copy_(_as_integers(tensor))

    def _in_own_blocks(self, weights: Sequence[Quantized]) -> list[Quantized]:
        """Wherever that changes no value."""
        return [weight.regridded(grid) for weight, grid in zip(weights, self._grids(), strict=True)]

    # Pickles

    def __getstate__(self) -> migrations.State:
        """The weights are plain dictionaries, so that `torch.load(weights_only=True)` need allow no further class."""
        state = {key: value for key, value in super().__getstate__().items() if key not in self._DERIVED}
        packed = self.packed_buffers()
        state["_buffers"] = {key: value for key, value in self._buffers.items() if key not in packed}
        return migrations.versioned(state | {"_stored": [weight.__getstate__() for weight in self._weights()]})

    def __setstate__(self, state: migrations.State) -> None:
        state = self._migrated(state)
        weights = [Quantized.from_state(each) for each in state.pop("_stored")]
        super().__setstate__(state)
        self._hold(self._pack(weights), weights[0].scheme)


def check_run_options(path: str, batch_invariant: bool) -> None:
    if path not in ("auto", PREFER_WEIGHT_ONLY, *PATHS):
        raise Error(f"unknown path {path!r:.60}; choose auto or one of {', '.join(PATHS)}")
    if getattr(batch_invariant, "ndim", 0) or batch_invariant not in (False, True, None):
        raise Error(f"batch_invariant is {batch_invariant!r:.60}; pass True or False")


def _check_not_cast(codes: Tensor) -> None:
    if codes.dtype != torch.uint8:
        raise Error(
            f"the buffers that hold the 8-bit weights were cast to {codes.dtype}, which destroys them; "
            "load the weights again, and cast only floating-point tensors, or the module itself with .to()"
        )


def _as_integers(tensor: Tensor) -> Tensor:
    return tensor.view(torch.int32) if tensor.dtype == torch.float32 else tensor


def _move_bytes(fn: Callable[[Tensor], Tensor], device: torch.device, tensor: Tensor) -> Tensor:
    """What `Module._apply` does to a tensor, without any cast. `device` is where `fn` puts tensors."""
    given = tensor.contiguous().flatten().view(torch.uint8)
    moved = fn(given)
    if moved is given or moved.dtype != torch.uint8:  # Module.type() casts integers too
        return tensor.to(device)
    return moved.view(tensor.dtype).view(tensor.shape)
