"""The module for a layer of routed experts. It also stands in for the fused experts of a model in transformers."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from ... import migrations
from ...errors import Error, about
from ...kernels.moe.problem import ExpertsLayout, Projection, Which
from ...ops import moe, project_with_gradient
from ...ops.packed_experts import PackedExperts, backend_of, pack_experts, prepare_experts
from ...quant.activation import Activation, parse_activation
from ...quant.experts import ExpertWeights
from ...quant.grid import Grid
from ...quant.quantized import Quantized, stack
from ...quant.schemes import Scheme, get_scheme
from ..hooks import ACCELERATE_ATTRIBUTES
from ..inputs import autocast_input, bias_parameter, check_bias, is_plain_call
from ..linear import QuantLinear, layer_class
from ..packed import PackedModule, Packing
from .gate import Reading, apply_gate, stand_in, study
from .matrices import ExpertMatrix, LayerList, write_back
from .source import is_interleaved, parts_of, stores_transposed, top_k_of, weight_names

_BOTH: tuple[Which, Which] = "up", "down"


class QuantExperts(PackedModule):
    """Routed experts with frozen 8-bit weights: `experts(x, top_k_ids, top_k_weights)`, from M×H to M×H.

    Without gradients, and with an activation that the kernels have, a call is one fused operator. Otherwise it is the
    two projections, with the activation in PyTorch between them.

    A replaced module's settings, biases and children keep their names, because the model's own gate reads them.
    A state dict has the keys of two lists of `QuantLinear`, `up` and `down`, and the biases.
    """

    _DERIVED = (*PackedModule._DERIVED, "_fused", "_readings", "_stand_in")

    layout: ExpertsLayout
    act_fn: Callable[[Tensor], Tensor]
    _interleaved = False
    _fused: str | None  # the key of the activation, if the kernels have it
    _readings: tuple[Reading, ...]  # which that depends on
    _stand_in: Any  # what the model's own methods get as `self`
    _top_k: int | None = None  # if it is known before the first call
    _activation: Activation | None = None  # if `from_quantized` was given one
    _gate: Callable[[Any, Tensor], Tensor] | None = None  # the replaced class's `_apply_gate`
    _family: tuple[type[nn.Module], dict[str, Any]] | None = None  # that class, and its instance's private settings

    @classmethod
    def from_quantized(
        cls,
        gate_up: Tensor,
        gate_up_scales: Tensor,
        down: Tensor,
        down_scales: Tensor,
        *,
        scheme: str | Scheme = "fp8-block",
        activation: str | Activation | Callable[[Tensor], Tensor] = "silu",
        path: str = "auto",
        batch_invariant: bool = False,
        gate_up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
        interleaved: bool = False,
        joint_blocks: bool | None = None,
        top_k: int | None = None,
        dtype: torch.dtype = torch.bfloat16,
        name: str = "",
    ) -> Self:
        """Use a checkpoint's codes exactly: E×2I×H with the gate first (E×I×H without a gate), and E×H×I.

        The scales' shape tells whether they are by block, by row or by tensor, and mostly whether the gate and the up
        projection were quantized as one matrix; where it does not, `joint_blocks` must. A callable `activation` gets
        the rows of the first projection's results, 2I wide. With `top_k`, the kernels for `dtype` compile now.
        """
        self = cls()
        with about(name or cls.__name__):
            read = partial(Quantized.from_checkpoint, get_scheme(scheme), stacked=True)
            second = read(down, down_scales)
            gated = getattr(gate_up, "shape", ())[1:2] != (second.grid.k,)
            first = read(gate_up, gate_up_scales, parts=2 if gated and not (interleaved or joint_blocks) else 1)
            ExpertWeights(first, second)  # checks that they fit each other
            if (
                joint_blocks is None
                and not first.grid.is_even
                and first.grid._replace(parts=1).shape == first.grid.shape
            ):
                raise Error(
                    f"scales of shape {tuple(first.scales.shape)} fit two readings of gate_up; pass joint_blocks=True "
                    "if it was quantized as one matrix, or False if the gate and the up projection were quantized apart"
                )
            self._interleaved, self.is_transposed = bool(interleaved) and gated, False
            self.weight_names = "gate_up_proj" if gated else "up_proj", "down_proj"
            for key, bias, weight in zip(self.weight_names, (gate_up_bias, down_bias), (first, second), strict=True):
                setattr(self, f"{key}_bias", bias_parameter(bias, weight))
            if isinstance(activation, str | Activation):
                self._activation = Activation(activation) if isinstance(activation, str) else activation
            elif callable(activation):
                self.act_fn = activation
            else:
                raise Error(f"the activation is {activation!r:.60}; pass a name, an fp8linear.Activation or a function")
            if top_k is not None and (not isinstance(top_k, int) or top_k < 1):
                raise Error(f"top_k is {top_k!r:.60}; pass a positive integer, or leave it out")
            self._top_k = top_k
            self._start([first, second], name, path, dtype, batch_invariant)
        return self

    @classmethod
    def replacing(
        cls,
        original: nn.Module,
        weights: Mapping[str, Quantized | Iterable[Quantized]],
        *,
        name: str = "",
        path: str = "auto",
        dtype: torch.dtype = torch.bfloat16,
        batch_invariant: bool = False,
    ) -> Self:
        """From a stack, or its matrices, for each of `expert_weights(original)`. All else is taken from `original`."""
        self = cls()
        self._take_over(original)
        with about(name or cls.__name__):
            stacks = self._joined([weights[key] for key in self.weight_names])
            for which, weight in zip(_BOTH, stacks, strict=True):
                check_bias(self._bias(which), weight.shape[:-1], weight.device)
            self._start(stacks, name, path, dtype, batch_invariant)
        return self

    @property
    def scheme(self) -> Scheme:
        return self.layout.scheme

    @property
    def fused_activation(self) -> Activation | None:
        """The activation that the kernels apply. None if it has to run in PyTorch, between the projections."""
        return parse_activation(key) if (key := self._fused_key()) else None

    def extra_repr(self) -> str:
        layout = self.layout
        sizes = f"experts={layout.experts}, hidden={layout.hidden}, inner={layout.inner}"
        return f"{sizes}, scheme={layout.scheme.name}, activation={self._fused_key() or 'unfused'}, path={layout.path}"

    # One expert at a time

    @property
    def up(self) -> Sequence[QuantLinear]:
        return LayerList(self.layout.experts, partial(self._layer, "up"))

    @property
    def down(self) -> Sequence[QuantLinear]:
        return LayerList(self.layout.experts, partial(self._layer, "down"))

    def layers(self) -> dict[str, list[QuantLinear]]:
        """A copy of each expert's projection as a layer, by the name of the parameter that they replace."""
        return dict(zip(self.weight_names, (list(self.up), list(self.down)), strict=True))

    def matrices(self) -> dict[str, list[ExpertMatrix]]:
        """As `layers`, for reading only, and with no copy."""
        return {
            name: [self._matrix(which, index) for index in range(self.layout.experts)]
            for name, which in zip(self.weight_names, _BOTH, strict=True)
        }

    def _matrix(self, which: Which, index: int) -> ExpertMatrix:
        name = f"{self.name}.{self._weight_name(which)}[{index}]"
        return ExpertMatrix(self._packed(which), self.layout, which, index, name, self.dtype, self.weight_only)

    def _layer(self, which: Which, index: int) -> QuantLinear:
        """Its bias shares the experts' memory."""
        matrix, biases = self._matrix(which, index), self._bias(which)
        bias = None if biases is None else nn.Parameter(biases.detach()[index], requires_grad=False)
        options: Any = {"dtype": self.dtype, "batch_invariant": self.batch_invariant, "name": matrix.name}
        layer = layer_class(self.scheme)(matrix.quantized(), bias, path=self._wanted_path, **options)
        layer.reencoded_from, layer.weight_only = layer.reencoded_from or self.reencoded_from, self.weight_only
        layer.register_load_state_dict_post_hook(partial(write_back, self, f"{which}.{index}."))
        return layer.train(self.training)

    # Running

    def forward(
        self, hidden_states: Tensor, top_k_index: Tensor | None = None, top_k_weights: Tensor | None = None
    ) -> Tensor:
        if torch.compiler.is_compiling():
            return self._run(hidden_states, top_k_index, top_k_weights, False)
        try:
            self._check_buffers(self._buffers["packed_up_codes"])  # type: ignore[arg-type]
            if not isinstance(hidden_states, Tensor):
                raise Error(f"the input is a {type(hidden_states).__name__}; pass a tensor")
            return self._run(hidden_states, top_k_index, top_k_weights, is_plain_call(hidden_states, None))
        except Error:
            with about(self._label):
                raise

    def _run(self, x: Tensor, ids: Tensor | None, weights: Tensor | None, is_plain: bool) -> Tensor:
        if not (isinstance(ids, Tensor) and isinstance(weights, Tensor)):
            ids, weights = self._one_share_each(x, ids, weights)
        up, down, activation = self._projection("up"), self._projection("down"), self._fused_key()
        if activation and (_needs_gradient(x, weights, up.bias, down.bias) or self._has_hooked_child()):
            activation = None
        if activation and is_plain:  # the dispatcher costs more than a launch
            return moe.run_experts(x, ids, weights, None, up, down, self._key, activation)
        dtype, x = x.dtype, autocast_input(x)
        if activation:
            return torch.ops.fp8linear.experts(x, ids, weights, None, *up, *down, self._key, activation).to(dtype)
        return self._run_unfused(x, ids, weights, up, down).to(dtype)

    def _run_unfused(self, x: Tensor, ids: Tensor, weights: Tensor, up: Projection, down: Projection) -> Tensor:
        project, layout = project_with_gradient, self.layout
        inner = self._activate(project(x, ids, None, None, *up, self._key, "up").flatten(0, 1))
        if inner.shape != (shape := (ids.numel(), layout.inner)):
            raise Error(
                f"the activation returned shape {tuple(inner.shape)}, not {shape}; "
                "a function must take the gate's and the up projection's columns together, and combine them"
            )
        inner = inner.to(x.dtype).unflatten(0, ids.shape)
        if not getattr(self, "has_post_expert_norm", False):
            return project(inner, ids, weights, None, *down, self._key, "down")
        results = project(inner, ids, None, None, *down, self._key, "down").flatten(0, 1)
        if hasattr(type(self._stand_in), "_apply_post_expert_norm"):  # since transformers 5.27
            results = self._stand_in._apply_post_expert_norm(results, ids.flatten().clamp(0, layout.experts - 1))
        else:
            results = self._stand_in.post_expert_norm(results)
        shares = weights.float().where((ids >= 0) & (ids < layout.experts), 0)
        return (results.unflatten(0, ids.shape) * shares[..., None]).sum(1)

    def _activate(self, values: Tensor) -> Tensor:
        if self._activation:
            return self._activation(*self.layout.halves(values.float()))
        if self._stand_in is None:
            return self.act_fn(values)
        return apply_gate(self._stand_in, self._gate, self.layout.gated, values)

    def _one_share_each(self, x: Tensor, ids: object, weights: object) -> tuple[Tensor, Tensor]:
        """Llama 4 passes no routing: it hands every expert its own, weighted copy of the tokens."""
        count = self.layout.experts
        if ids is not None or weights is not None or x.dim() != 2 or x.shape[0] % count:
            raise Error("the routing is missing; pass tensors of the experts' ids and weights, each (tokens, top_k)")
        owners = torch.arange(count, device=x.device)[:, None].expand(count, x.shape[0] // count).reshape(-1, 1)
        return owners, torch.ones_like(owners, dtype=torch.float32)

    def _projection(self, which: Which) -> Projection:
        """The bias is arranged for each call, so that it can be trained or overwritten like any parameter."""
        buffers: Any = self._buffers
        bias = self._bias(which)
        if bias is not None:
            bias = pad(bias.float(), (1, 0)).index_select(1, buffers[f"packed_{which}_bias_order"])
        return Projection(buffers[f"packed_{which}_codes"], buffers[f"packed_{which}_scales"], bias)

    def _bias(self, which: Which) -> Tensor | None:
        key = f"{self._weight_name(which)}_bias"  # a failing getattr on a module takes microseconds
        return self._parameters.get(key, self._buffers.get(key, self.__dict__.get(key)))

    def _weight_name(self, which: Which) -> str:
        return self.weight_names[0 if which == "up" else 1]  # Dynamo in PyTorch 2.11 takes no bool as an index

    def _fused_key(self) -> str | None:
        """A setting that was changed inside `config` or `act_fn` shows only here, and the gate then runs unfused."""
        for owner, name, value in self._readings:
            if getattr(owner, name, None) != value:
                return None
        return self._fused

    def _has_hooked_child(self) -> bool:
        """A hook on `act_fn` must see it called."""
        children: Any = self._modules.values()
        return any(child is not None and (child._forward_hooks or child._forward_pre_hooks) for child in children)

    # Building

    def _take_over(self, original: nn.Module) -> None:
        self.weight_names, self.is_transposed = weight_names(original), stores_transposed(original)
        skipped = {*self.weight_names, *ACCELERATE_ATTRIBUTES, *vars(nn.Module()).keys() - {"training"}}
        settings = {key: value for key, value in vars(original).items() if key not in skipped}
        private = {key: settings.pop(key) for key in list(settings) if key.startswith("_") or hasattr(type(self), key)}
        kept = settings | dict(original.named_parameters(recurse=False)) | dict(original.named_children())
        for key, value in kept.items():
            if key not in skipped:
                setattr(self, key, value)
        for key, buffer in original.named_buffers(recurse=False):
            self.register_buffer(key, buffer, persistent=key not in original._non_persistent_buffers_set)
        self._gate, self._family = getattr(type(original), "_apply_gate", None), (type(original), private)
        self._top_k, self._interleaved = top_k_of(original), is_interleaved(original)

    def _packed(self, which: Which) -> Projection:
        """The bias is not yet arranged."""
        buffers: Any = self._buffers
        return Projection(buffers[f"packed_{which}_codes"], buffers[f"packed_{which}_scales"], self._bias(which))

    def _pack(self, weights: Sequence[Quantized]) -> Packing:
        both = ExpertWeights(weights[0], weights[1], self._interleaved)
        *projections, layout = pack_experts(both, path=self._wanted_path, batch_invariant=self.batch_invariant)
        buffers: dict[str, Tensor] = {}
        for which, (codes, scales, _) in zip(_BOTH, projections, strict=True):
            places = torch.arange(1, layout.grid(which).n + 1, device=codes.device)  # 0 will stand for a filler
            order = backend_of(layout.key).pack_bias(which, places).int()
            parts = {"codes": codes, "scales": scales, "bias_order": order}
            buffers |= {f"packed_{which}_{part}": tensor for part, tensor in parts.items()}
        return Packing(buffers, layout)

    def _unpack(self) -> list[Quantized]:
        return [backend_of(self._key).unpack(which, self._packed(which)) for which in _BOTH]

    def _grids(self) -> list[Grid]:
        return [self.layout.up, self.layout.down]

    def _matrix_prefixes(self) -> list[list[str]]:
        return [[f"{which}.{index}." for index in range(self.layout.experts)] for which in _BOTH]

    def _joined(self, matrices: Sequence[Quantized | Iterable[Quantized]]) -> list[Quantized]:
        return [
            each if isinstance(each, Quantized) else stack(list(each), 1 if self._interleaved else parts_of(self, name))
            for name, each in zip(self.weight_names, matrices, strict=True)
        ]

    def _prepare(self) -> None:
        self._study_activation()
        if self._top_k and self._codes.is_cuda:
            packed = PackedExperts(self._packed("up"), self._packed("down"), self.layout)
            prepare_experts(packed, self.dtype, self._top_k, self.fused_activation)

    def _study_activation(self) -> None:
        """Work out what runs between the projections, and whether the kernels can do it."""
        own, layout = vars(self), self.layout
        own.update(_fused=self._activation and self._activation.key, _readings=(), _stand_in=None)
        if self._family is None:
            return
        kind, private = self._family
        settings = {key: value for key, value in own.items() if not key.startswith("_")} | private
        own["_stand_in"] = stand_in(self, kind, settings)
        if not (getattr(self, "has_post_expert_norm", False) or self._has_hooked_child()):
            found, readings = study(stand_in(self, kind, settings), self._gate, layout.gated, layout.interleaved)
            own.update(_fused=found and found.key, _readings=readings)

    def __setattr__(self, name: str, value: Any) -> None:
        """The model's gate may read any setting, so a new one may change what it computes."""
        is_new = name not in self.__dict__ or self.__dict__[name] is not value
        super().__setattr__(name, value)
        if is_new and not name.startswith("_") and "_fused" in self.__dict__ and not hasattr(PackedModule, name):
            self._study_activation()

    @classmethod
    def _migrated(cls, state: migrations.State) -> migrations.State:
        return migrations.experts_state(state)


def _needs_gradient(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)
