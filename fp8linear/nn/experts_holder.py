"""The side of `QuantExperts` that holds the packed weights: moving, saving and loading them."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from ..errors import about
from ..kernels.moe.problem import ExpertsLayout, Projection, Which
from ..ops.packed_experts import PackedExperts, backend_of, pack_experts, unpack_experts
from ..quant.experts import ExpertWeights, Grid, Stack
from ..quant.quantized import Quantized
from ..quant.schemes import FLOAT_DTYPES, SCHEMES, Scheme
from .experts_source import is_interleaved, parts_of
from .experts_stacks import regrid, stack_of
from .experts_state import ExpertMatrix, LayerList, state_entries, state_keys, stored_matrix
from .linear import QuantLinear, layer_class, move_bytes

BOTH: tuple[Which, Which] = "up", "down"
_BUFFERS = tuple(f"packed_{which}_{part}" for which in BOTH for part in ("codes", "scales", "bias_order"))


class ExpertsHolder(nn.Module):
    """A state dict has the keys of two lists of `QuantLinear`, `up` and `down`. A pickle has no packed tensor."""

    _DERIVED: ClassVar[tuple[str, ...]] = ("_layout", "_key")  # attributes that a pickle leaves out
    _is_hf_initialized = True  # keeps transformers' initializers away

    weight_names: tuple[str, str]
    packed_up_codes: Tensor
    _name: str
    _wanted_path: str
    _dtype: torch.dtype
    _batch_invariant: bool
    _layout: ExpertsLayout
    _reencoded_from: Scheme | None = None
    _top_k: int | None = None  # if it is known before the first call

    @property
    def path(self) -> str:
        """The name of the path in use."""
        return self._layout.path

    @property
    def scheme(self) -> Scheme:
        return self._layout.scheme

    @property
    def up(self) -> Sequence[QuantLinear]:
        return LayerList(self._layout.experts, partial(self._layer, "up"))

    @property
    def down(self) -> Sequence[QuantLinear]:
        return LayerList(self._layout.experts, partial(self._layer, "down"))

    def layers(self) -> dict[str, list[QuantLinear]]:
        """A copy of each expert's weight as a layer, by the name of the parameter that they replace."""
        return dict(zip(self.weight_names, (list(self.up), list(self.down)), strict=True))

    def matrices(self) -> dict[str, list[ExpertMatrix]]:
        """As `layers`, for reading only, and with no copy."""
        return {
            name: [self._matrix(which, index) for index in range(self._layout.experts)]
            for name, which in zip(self.weight_names, BOTH, strict=True)
        }

    @property
    def _label(self) -> str:
        return self._name or type(self).__name__

    def _weight_name(self, which: Which) -> str:
        return self.weight_names[0 if which == "up" else 1]  # Dynamo in PyTorch 2.11 takes no bool as an index

    def _prepare(self) -> None:
        """Called whenever the weights have been packed anew."""

    def _stacked(self, up: Stack | Iterable[Quantized], down: Stack | Iterable[Quantized]) -> ExpertWeights:
        return ExpertWeights(
            stack_of(up, parts_of(self, self.weight_names[0])), stack_of(down, 1), is_interleaved(self)
        )

    def _pack(self, weights: ExpertWeights) -> PackedExperts:
        """Some paths keep the tensors that they are given, which `load_state_dict` would later overwrite in place."""
        packed = pack_experts(weights, path=self._wanted_path, batch_invariant=self._batch_invariant)
        return _mapped(packed, Tensor.clone) if packed.layout.path == "reference" else packed

    def _hold(self, packed: PackedExperts, given: Scheme) -> None:
        """`given` is the scheme that the weights had before they were packed."""
        layout, device = packed.layout, packed.up.codes.device
        self._layout, self._key = layout, layout.key
        self._is_packed_for_cpu = device.type != "cuda" and self._wanted_path != "reference"
        if layout.scheme != given:
            self._reencoded_from = given
        elif layout.scheme == self._reencoded_from:
            self._reencoded_from = None
        for which, (codes, scales, _) in zip(BOTH, packed[:2], strict=True):
            places = torch.arange(1, layout.grid(which).n + 1, device=device)  # 0 will stand for a filler
            order = backend_of(layout.key).pack_bias(which, places).int()
            for part, tensor in {"codes": codes, "scales": scales, "bias_order": order}.items():
                self.register_buffer(f"packed_{which}_{part}", tensor, persistent=False)
        self._prepare()

    def _packed(self) -> PackedExperts:
        codes: Any = self._buffers
        up, down = (Projection(codes[f"packed_{which}_codes"], codes[f"packed_{which}_scales"]) for which in BOTH)
        return PackedExperts(up, down, self._layout)

    def _matrix(self, which: Which, index: int) -> ExpertMatrix:
        name, packed = f"{self._name}.{self._weight_name(which)}[{index}]", getattr(self._packed(), which)
        return ExpertMatrix(packed, self._layout, which, index, name, self._dtype, self._reencoded_from)

    def _layer(self, which: Which, index: int) -> QuantLinear:
        matrix = self._matrix(which, index)
        options: Any = {"dtype": self._dtype, "batch_invariant": self._batch_invariant, "name": matrix.name}
        layer = layer_class(self.scheme)(matrix.quantized(), path=self._wanted_path, **options)
        layer.reencoded_from = layer.reencoded_from or self._reencoded_from
        layer.register_load_state_dict_post_hook(partial(_write_back, self, f"{which}.{index}."))
        return layer.train(self.training)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """A move repacks the weights for the new device. A cast reaches the biases, never the codes or scales."""
        packed, scheme = self._packed(), self.scheme
        probe = fn(torch.empty(0, dtype=self._dtype, device=packed.up.codes.device))
        move = partial(move_bytes, fn, probe.device)
        if probe.device == packed.up.codes.device and not (self._is_packed_for_cpu and probe.is_cuda):
            packed = _mapped(packed, move)
        else:
            weights = unpack_experts(packed)
            up, down = (replace(s, codes=move(s.codes), scales=move(s.scales)) for s in (weights.up, weights.down))
            with about(self._label):
                packed = self._pack(replace(weights, up=up, down=down))
        self._buffers.update(dict.fromkeys(_BUFFERS))
        try:
            super()._apply(fn, recurse)
            self._dtype = probe.dtype if probe.dtype in FLOAT_DTYPES else self._dtype
        finally:
            self._hold(packed, scheme)
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for which in BOTH:
            stack = backend_of(self._key).unpack(which, getattr(self._packed(), which))
            destination.update(state_entries(prefix + which, stack))

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        *other_faults: Any,
    ) -> None:
        stored: dict[tuple[Which, int], Quantized] = {}
        rest, source = dict(state_dict), self._reencoded_from
        # The checkpoint that a re-encoded layer came from still loads.
        dtypes = {value.dtype for key, value in rest.items() if key.endswith(".weight") and isinstance(value, Tensor)}
        scheme = source if source and source.code_dtype in dtypes else self.scheme
        for which in BOTH:
            for index, keys in enumerate(state_keys(prefix + which, self._layout.experts, scheme)):
                if (matrix := stored_matrix(state_dict, keys, scheme, self._layout.grid(which))) is None:
                    missing_keys.extend(keys)
                else:
                    stored[which, index] = matrix
                    del rest[keys[0]], rest[keys[1]]
        if stored:
            with about(prefix.rstrip(".") or self._label):
                self._load_weights(stored, local_metadata.get("assign_to_params_buffers", False))
        super()._load_from_state_dict(rest, prefix, local_metadata, strict, missing_keys, *other_faults)

    def _load_weights(self, stored: Mapping[tuple[Which, int], Quantized], assign: bool) -> None:
        """Experts that are not in `stored` stay as they are."""
        held, layout, first = self._packed(), self._layout, next(iter(stored.values()))
        device = first.device if assign else held.up.codes.device

        def matrix(which: Which, index: int) -> Quantized:
            if (given := stored.get((which, index))) is None:
                return self._matrix(which, index).quantized().to(device)
            return given.to(device)

        weights = self._stacked(*([matrix(which, index) for index in range(layout.experts)] for which in BOTH))
        up, down = weights.up, weights.down
        up.check_finite()
        down.check_finite()
        if up.scheme == self.scheme:
            up, down = regrid(up, layout.up), regrid(down, layout.down)
        packed = self._pack(ExpertWeights(up, down, layout.interleaved))
        if assign or packed.layout != layout:
            self._hold(packed, up.scheme)
            return
        for old, new in zip(held[:2], packed[:2], strict=True):  # in place, so that captured CUDA graphs see them
            old.codes.copy_(new.codes)
            old.scales.copy_(new.scales)

    def __getstate__(self) -> dict[str, Any]:
        weights = unpack_experts(self._packed())
        state = {key: value for key, value in super().__getstate__().items() if key not in self._DERIVED}
        state["_buffers"] = {key: value for key, value in self._buffers.items() if key not in _BUFFERS}
        stacks = [(each.codes.view(torch.uint8), each.scales, tuple(each.grid)) for each in (weights.up, weights.down)]
        return state | {"_stored": (self.scheme.name, weights.interleaved, stacks)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        name, interleaved, stacks = state.pop("_stored")
        super().__setstate__(state)
        scheme = SCHEMES[name]
        up, down = (Stack(codes.view(scheme.code_dtype), scales, scheme, Grid(*grid)) for codes, scales, grid in stacks)
        self._hold(self._pack(ExpertWeights(up, down, interleaved)), scheme)


def _mapped(packed: PackedExperts, fn: Callable[[Tensor], Tensor]) -> PackedExperts:
    up, down = (Projection(fn(each.codes), fn(each.scales)) for each in (packed.up, packed.down))
    return PackedExperts(up, down, packed.layout)


def _write_back(experts: ExpertsHolder, prefix: str, layer: QuantLinear, faults: object) -> None:
    """A weight that is loaded into one of `layers()` reaches the experts."""
    experts.load_state_dict(layer.state_dict(prefix=prefix), strict=False)
