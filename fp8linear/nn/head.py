"""An output head that reads half the bytes of a 16-bit one, and is closer to the exact result."""

import warnings
from collections.abc import Callable
from typing import Any, Self, cast

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.optim.optimizer import _foreach_supported_types

from ..errors import Error, SlowPathWarning, about
from ..kernels.layout import parse_layout
from ..ops import Packed, head
from ..ops.functional import check_finite_weight
from ..ops.library import is_observed
from .hooks import check_hooks
from .linear import float_weight
from .packed import PackedModule, check_run_options

_COPY = ("packed_codes", "packed_scales")


class _WatchedParameter(nn.Parameter):
    """Counts writes through `.data` in its version, as it counts all others. It pickles as a plain parameter."""

    replacements = 0  # of `.data`, whose address may be an earlier one; not in the version, which autograd checks

    def _replace_data(self, values: Tensor) -> None:
        Tensor.data.__set__(self, values)  # type: ignore[attr-defined]
        self.replacements += 1

    data = property(Tensor.detach, _replace_data)


_foreach_supported_types.append(_WatchedParameter)  # or optimizers would step all its neighbours one by one


class RefinedHead(nn.Linear):
    """FP32 logits from an 8-bit copy of the weight, with each token's likeliest redone from the weight itself.

    The parameters and the state dict are those of the `nn.Linear` that it was made from. The copy is made again when
    the weight is loaded, moved, replaced or changed in place. A call that records gradients does without it.
    """

    packed_codes: Tensor | None
    packed_scales: Tensor | None
    _key = ""  # of the copy's layout
    _copied: tuple[Any, ...] = ()  # the `_state` of which the copy was made

    def __init__(self, weight: nn.Parameter, bias: nn.Parameter | None = None, *, path: str = "auto") -> None:
        """The parameters are shared, not copied, so a tied weight stays tied."""
        nn.Module.__init__(self)
        with about(type(self).__name__):
            check_run_options(path, False)
            if not isinstance(weight, nn.Parameter) or weight.dim() != 2 or 0 in weight.shape:
                raise Error("the weight must be an N×K parameter whose N and K are at least 1; use from_linear")
            check_finite_weight(weight)
            self.out_features, self.in_features = weight.shape
            self.weight, self._wanted_path = weight, path
            self.register_parameter("bias", bias)
            for name in _COPY:
                self.register_buffer(name, None, persistent=False)
            self.refresh()

    @classmethod
    def from_linear(cls, linear: nn.Module, *, path: str = "auto") -> Self:
        """For an unquantized `nn.Linear`, on its own device. The original keeps its hooks."""
        with about(cls.__name__):
            if isinstance(linear, PackedModule):
                raise Error("the layer is already quantized; pass the unquantized head")
            if not isinstance(linear, nn.Linear) or not (isinstance(linear, cls) or float_weight(linear) is not None):
                raise Error(f"a {type(linear).__name__} is not a plain linear layer; pass an nn.Linear")
            check_hooks(linear, ["weight"])
        return cls(cast(nn.Parameter, linear.weight), linear.bias, path=path).train(linear.training)

    def refresh(self) -> None:
        """Make the copy again. It keeps its addresses if it can, so captured CUDA graphs see the new weight."""
        if type(self.weight) is nn.Parameter:
            self.weight.__class__ = _WatchedParameter
        kind, weight = self._state()[0], self.weight.detach().contiguous()
        if self.packed_codes is not None and self.packed_scales is not None and kind == self._copied[0]:
            head.renew(
                Packed(self.packed_codes, self.packed_scales.view(torch.float32), parse_layout(self._key)), weight
            )
        else:
            self._replace_copy(weight)
        self._copied = self._state()
        if self.packed_codes is not None:
            head.owners[self.packed_codes.data_ptr()] = self

    def forward(self, x: Tensor) -> Tensor:
        weight, bias = self.weight, self.bias
        if torch.is_grad_enabled() and any(each is not None and each.requires_grad for each in (x, weight, bias)):
            return super().forward(x).float()
        if torch._C._is_any_autocast_enabled():
            x = x.to(weight.dtype)
        if not is_compiling():
            self._follow_weight()
        if self.packed_codes is None or self.packed_scales is None:
            return super().forward(x).float() if x.is_meta else head.plain_logits(x, weight, bias)
        run = torch.ops.fp8linear.refined_logits if is_observed(x) else head.run_refined_logits
        return run(x, weight, self.packed_codes, self.packed_scales, bias, self._key, len(weight))

    def train(self, mode: bool = True) -> Self:
        """A CUDA graph cannot notice an optimizer's writes, so the switch to evaluation looks for them."""
        if not mode:
            self._follow_weight()
        return super().train(mode)

    def _state(self) -> tuple[Any, ...]:
        """What the kernels and the copy's tensors depend on; and what tells that the weight or the copy has changed."""
        weight, codes = self.weight, self._buffers["packed_codes"]
        kind = weight.device, weight.dtype, weight.shape, self.bias is None
        written = head.version_of(weight), getattr(weight, "replacements", 0)
        return kind, written, codes is not None and head.version_of(codes)

    def _follow_weight(self) -> None:
        if self._copied != self._state():
            self.refresh()

    def _replace_copy(self, weight: Tensor) -> None:
        self.packed_codes = self.packed_scales = None
        if weight.is_meta:
            return
        copy = head.copy_of(weight, self._wanted_path)
        try:
            head.prepare(copy, weight, None if self.bias is None else self.bias.detach())
        except head.CheckFailed as failure:
            warnings.warn(f"the head runs without its 8-bit copy, because {failure}", SlowPathWarning, stacklevel=1)
            return
        # As integers, because tools for mixed precision cast all other buffers.
        self.packed_codes, self.packed_scales, self._key = copy.codes, copy.scales.view(torch.int32), copy.layout.key

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        held = {name: self._buffers[name] for name in _COPY}
        self._buffers.update(dict.fromkeys(_COPY))
        try:
            super()._apply(fn, recurse)
        finally:
            self._buffers.update(held)
        self._follow_weight()
        return self

    def _load_from_state_dict(self, *arguments: Any) -> None:
        super()._load_from_state_dict(*arguments)
        self.refresh()

    def __getstate__(self) -> dict[str, Any]:
        """The copy is arranged for one GPU, so no pickle holds it."""
        return super().__getstate__() | {"_buffers": self._buffers | dict.fromkeys(_COPY), "_key": "", "_copied": ()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.refresh()
