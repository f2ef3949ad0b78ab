"""The module for a layer of routed experts. It also stands in for the fused experts of a model in transformers."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from ..errors import Error, about
from ..kernels.moe.problem import Projection, Which
from ..ops import moe
from ..ops.packed_experts import PackedExperts, prepare_experts
from ..quant.activation import Activation, parse_activation
from ..quant.experts import ExpertWeights, Stack
from ..quant.quantized import Quantized
from ..quant.schemes import Block, Scheme, check_float, get_scheme
from .experts_gate import apply_gate, recognise, stand_in
from .experts_holder import BOTH, ExpertsHolder
from .experts_source import expert_weights, parts_of, stores_transposed, top_k_of, weight_names
from .experts_stacks import matrices_of, quantize_stack
from .hooks import ACCELERATE_ATTRIBUTES
from .linear import QuantLinear, is_plain_call, warn_of_cpu_layout

__all__ = ["QuantExperts", "expert_weights", "quantize_experts", "stores_transposed"]


class QuantExperts(ExpertsHolder):
    """Routed experts with frozen 8-bit weights: `experts(x, top_k_ids, top_k_weights)`, from M×H to M×H.

    The weights are held once, stacked, and arranged for the path that serves their device. Without gradients, and with
    an activation that the kernels have, a call is one fused operator. Otherwise it is the two projections, with the
    activation in PyTorch between them.

    A replaced module's settings, biases and children keep their names, because the model's own gate reads them.
    """

    _DERIVED = (*ExpertsHolder._DERIVED, "_fused", "_stand_in")

    _fused: str | None  # the key of the activation, if the kernels have it
    act_fn: Callable[[Tensor], Tensor]
    _stand_in: Any  # what the model's gate gets as `self`
    _activation: Activation | None = None  # if `from_quantized` was given one
    _gate: Callable[[Any, Tensor], Tensor] | None = None  # the replaced class's `_apply_gate`
    _family: tuple[type[nn.Module], dict[str, Any]] | None = None  # that class, and its instance's private settings

    def __init__(self, original: nn.Module, layers: Mapping[str, Iterable[QuantLinear]]) -> None:
        """`layers` has the keys of `expert_weights(original)`. All else is taken over from `original`."""
        super().__init__()
        self._take_over(original)
        self._adopt(*(list(layers[name]) for name in self.weight_names))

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
        joint_blocks: bool = False,
        top_k: int | None = None,
        dtype: torch.dtype = torch.bfloat16,
        name: str = "",
    ) -> Self:
        """Use a checkpoint's codes exactly: E×2I×H with the gate first (E×I×H without a gate), and E×H×I.

        The scales' shape tells whether they are by block, by row or by tensor. Where it also allows both, the gate and
        the up projection have blocks of their own, unless `joint_blocks`. A callable `activation` gets the rows of the
        first projection's results, 2I wide. With `top_k`, the kernels for `dtype` compile now.
        """
        self = cls._blank()
        with about(name or cls.__name__):
            scheme = get_scheme(scheme)
            second = Stack.from_checkpoint(scheme, down, down_scales)
            gated = getattr(gate_up, "shape", ())[1:2] != (second.grid.k,)
            parts = 2 if gated and not (interleaved or joint_blocks) else 1
            first = Stack.from_checkpoint(scheme, gate_up, gate_up_scales, parts=parts)
            weights = ExpertWeights(first, second, bool(interleaved) and gated)
            self.weight_names, self.is_transposed = ("gate_up_proj" if gated else "up_proj", "down_proj"), False
            for key, bias in zip(self.weight_names, (gate_up_bias, down_bias), strict=True):
                if isinstance(bias, Tensor) and not isinstance(bias, nn.Parameter):
                    bias = nn.Parameter(bias.detach().clone(), requires_grad=False)
                setattr(self, f"{key}_bias", bias)
            if isinstance(activation, str | Activation):
                self._activation = Activation(activation) if isinstance(activation, str) else activation
            elif callable(activation):
                self.act_fn = activation
            else:
                raise Error(f"the activation is {activation!r:.60}; pass a name, an fp8linear.Activation or a function")
            if top_k is not None and (not isinstance(top_k, int) or top_k < 1):
                raise Error(f"top_k is {top_k!r:.60}; pass a positive integer, or leave it out")
            self._top_k = top_k
        return self._start(weights, name, path, dtype, batch_invariant)

    @classmethod
    def replacing(
        cls,
        original: nn.Module,
        weights: Mapping[str, Stack | Iterable[Quantized]],
        *,
        name: str = "",
        path: str = "auto",
        dtype: torch.dtype = torch.bfloat16,
        batch_invariant: bool = False,
    ) -> Self:
        """As the constructor, but from each parameter's quantized matrices, with no layer made for any of them."""
        self = cls._blank()
        self._take_over(original)
        with about(name or cls.__name__):
            stacked = self._stacked(*(weights[key] for key in self.weight_names))
        return self._start(stacked, name, path, dtype, batch_invariant)

    @property
    def fused_activation(self) -> Activation | None:
        """The activation that the kernels apply. None if it has to run in PyTorch, between the projections."""
        return parse_activation(self._fused) if self._fused else None

    def extra_repr(self) -> str:
        layout = self._layout
        sizes = f"experts={layout.experts}, hidden={layout.hidden}, inner={layout.inner}"
        return f"{sizes}, scheme={layout.scheme.name}, activation={self._fused or 'unfused'}, path={layout.path}"

    # Running

    def forward(
        self, hidden_states: Tensor, top_k_index: Tensor | None = None, top_k_weights: Tensor | None = None
    ) -> Tensor:
        if torch.compiler.is_compiling():
            return self._run(hidden_states, top_k_index, top_k_weights, False)
        if self._is_packed_for_cpu and self.packed_up_codes.is_cuda:
            warn_of_cpu_layout()
        try:
            if not isinstance(hidden_states, Tensor):
                raise Error(f"the input is a {type(hidden_states).__name__}; pass a tensor")
            return self._run(hidden_states, top_k_index, top_k_weights, is_plain_call(hidden_states, None))
        except Error:
            with about(self._label):
                raise

    def _run(self, x: Tensor, ids: Tensor | None, weights: Tensor | None, is_plain: bool) -> Tensor:
        if not (isinstance(ids, Tensor) and isinstance(weights, Tensor)):
            ids, weights = self._one_share_each(x, ids, weights)
        up, down, activation = self._projection("up"), self._projection("down"), self._fused
        if activation and (_needs_gradient(x, weights, up.bias, down.bias) or self._has_hooked_child()):
            activation = None
        if activation and is_plain:  # the dispatcher costs more than a launch
            return moe.run_experts(x, ids, weights, None, up, down, self._key, activation)
        dtype, kind = x.dtype, x.device.type
        if kind != "meta" and torch.is_autocast_enabled(kind) and x.is_floating_point():
            x = x.to(torch.get_autocast_dtype(kind))
        if activation:
            return torch.ops.fp8linear.experts(x, ids, weights, None, *up, *down, self._key, activation).to(dtype)
        return self._run_unfused(x, ids, weights, up, down).to(dtype)

    def _run_unfused(self, x: Tensor, ids: Tensor, weights: Tensor, up: Projection, down: Projection) -> Tensor:
        project, layout = torch.ops.fp8linear.expert_linear, self._layout
        inner = self._activate(project(x, ids, None, None, *up, self._key, "up").flatten(0, 1))
        if inner.shape != (shape := (ids.numel(), layout.inner)):
            raise Error(
                f"the activation returned shape {tuple(inner.shape)}, not {shape}; "
                "a function must take the gate's and the up projection's columns together, and combine them"
            )
        inner = inner.to(x.dtype).unflatten(0, ids.shape)
        if not getattr(self, "has_post_expert_norm", False):
            return project(inner, ids, weights, None, *down, self._key, "down")
        own: Any = self
        results = own.post_expert_norm(project(inner, ids, None, None, *down, self._key, "down").flatten(0, 1))
        shares = weights.float().where((ids >= 0) & (ids < layout.experts), 0)
        return (results.unflatten(0, ids.shape) * shares[..., None]).sum(1)

    def _activate(self, values: Tensor) -> Tensor:
        if self._activation:
            return self._activation(*self._layout.halves(values.float()))
        if self._stand_in is None:
            return self.act_fn(values)
        return apply_gate(self._stand_in, self._gate, self._layout.gated, values)

    def _one_share_each(self, x: Tensor, ids: object, weights: object) -> tuple[Tensor, Tensor]:
        """Llama 4 passes no routing: it hands every expert its own, weighted copy of the tokens."""
        count = self._layout.experts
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

    def _has_hooked_child(self) -> bool:
        """A hook on `act_fn` must see it called."""
        children: Any = self._modules.values()
        return any(child is not None and (child._forward_hooks or child._forward_pre_hooks) for child in children)

    # Building

    @classmethod
    def _blank(cls) -> Self:
        self = cls.__new__(cls)
        nn.Module.__init__(self)
        return self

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
        self._top_k = top_k_of(original)

    def _adopt(self, up: list[QuantLinear], down: list[QuantLinear]) -> None:
        weights = self._stacked(*([layer.quantized() for layer in layers] for layers in (up, down)))
        for key, layers in zip(self.weight_names, (up, down), strict=True):
            if any(layer.bias is not None for layer in layers):
                own = [each.weight.new_zeros(each.out_features) if each.bias is None else each.bias for each in layers]
                total = torch.stack(own) + getattr(self, f"{key}_bias", 0)
                setattr(self, f"{key}_bias", nn.Parameter(total.detach(), total.requires_grad))
        first, name = up[0], up[0].name.rpartition(".")[0]
        self._reencoded_from, self._top_k = first.reencoded_from, self._top_k or top_k_of(self)
        self._start(weights, name, first._wanted_path, first.dtype, first.batch_invariant)

    def _start(self, weights: ExpertWeights, name: str, path: str, dtype: torch.dtype, batch_invariant: bool) -> Self:
        self._name, self._wanted_path, self._dtype, self._batch_invariant = name, path, dtype, batch_invariant
        with about(self._label):
            check_float(dtype, "the layer")
            for which, stack in zip(BOTH, (weights.up, weights.down), strict=True):
                stack.check_finite()
                _check_bias(self._bias(which), stack)
            self._hold(self._pack(weights), weights.up.scheme)
        return self

    def _prepare(self) -> None:
        self._study_activation()
        if self._top_k and self._packed().up.codes.is_cuda:
            biased = PackedExperts(self._projection("up"), self._projection("down"), self._layout)
            prepare_experts(biased, self._dtype, self._top_k, self.fused_activation)

    def _study_activation(self) -> None:
        """Work out what runs between the projections, and whether the kernels can do it."""
        own, layout = vars(self), self._layout
        own.update(_fused=self._activation and self._activation.key, _stand_in=None)
        if self._family is None:
            return
        kind, private = self._family
        settings = {key: value for key, value in own.items() if not key.startswith("_")} | private
        own["_stand_in"], probe = stand_in(self, kind, settings), stand_in(self, kind, settings)
        if getattr(self, "has_post_expert_norm", False) or self._has_hooked_child():
            return
        before = dict(vars(probe))
        found = recognise(partial(apply_gate, probe, self._gate, layout.gated), layout.gated, layout.interleaved)
        if found and all(before.get(key) is value for key, value in vars(probe).items()):  # and it keeps no state
            own["_fused"] = found.key

    def __setattr__(self, name: str, value: Any) -> None:
        """The model's gate may read any setting, so a new one may change what it computes."""
        is_new = name not in self.__dict__ or self.__dict__[name] is not value
        super().__setattr__(name, value)
        if is_new and not name.startswith("_") and "_fused" in self.__dict__:
            self._study_activation()

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_stored" in state:
            super().__setstate__(state)
            return
        nn.Module.__setstate__(self, state)  # the first release held a list of layers for each projection
        self._family, self._modules = (nn.Module, {}), dict(self._modules)
        lists: Any = [self._modules.pop(which) for which in BOTH]
        self._adopt(*map(list, lists))


def quantize_experts(
    module: nn.Module, name: str, weights: Tensor, scheme: Scheme, block: Block | None = None
) -> list[Quantized]:
    """Quantize E×N×K values for the module's parameter `name`, into one matrix for each expert."""
    return matrices_of(quantize_stack(weights, parts_of(module, name), scheme, block))


def _needs_gradient(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)


def _check_bias(bias: Tensor | None, stack: Stack) -> None:
    if bias is None:
        return
    if not isinstance(bias, Tensor):
        raise Error(f"a bias is a {type(bias).__name__}; pass a tensor or None")
    check_float(bias.dtype, "a bias")
    shape, device = tuple(stack.codes.shape[:2]), stack.codes.device
    if bias.shape != shape or bias.device != device:
        raise Error(f"a bias is {tuple(bias.shape)} on {bias.device}; pass one of shape {shape} on {device}")
