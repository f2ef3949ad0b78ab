"""The modules that stand in for `nn.Linear`."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, Self, cast

import torch
from torch import Tensor, nn

from .. import ops
from ..errors import Error, SlowPathWarning, about
from ..kernels.layout import Layout
from ..ops.functional import check_dense, quantize_weight
from ..paths import PATHS
from ..quant.blocks import as_channel, block_name, weight_block, without_repeats
from ..quant.quantized import Quantized
from ..quant.schemes import (
    CHANNEL,
    FLOAT_DTYPES,
    FP8_BLOCK,
    INT8_BLOCK,
    INT8_ROTATED,
    MXFP8,
    Block,
    Scheme,
    check_float,
)
from .hooks import check_hooks
from .weight_view import WeightView


class QuantLinear(nn.Linear):
    """`x @ W.T + bias` with a frozen 8-bit `W`. The result has the input's type.

    The weight is held once, arranged for the path that serves its device. `state_dict()` and pickles hold it as a
    checkpoint does. If the path re-encodes the weight, the layer changes its class to that of the new scheme.

    It is an `nn.Linear` because that is how PEFT and other libraries recognise a layer that they can wrap.
    """

    OWN_STATE = (
        *("packed_codes", "packed_scales", "layout", "_key", "_wanted_path", "_is_packed_for_cpu"),
        *("name", "dtype", "batch_invariant", "reencoded_from"),
    )
    _is_hf_initialized = True  # keeps transformers' initializers away from the weight

    scheme: ClassVar[Scheme]
    packed_codes: Tensor
    packed_scales: Tensor
    bias: nn.Parameter | None  # type: ignore[assignment]
    layout: Layout
    reencoded_from: Scheme | None = None

    def __init__(
        self,
        weight: Quantized,
        bias: Tensor | None = None,
        *,
        path: str = "auto",
        dtype: torch.dtype | None = None,
        batch_invariant: bool = False,
        name: str = "",
    ) -> None:
        """`dtype` is the input type to compile for now: by default the bias's, or BF16. `name` appears in errors."""
        nn.Module.__init__(self)
        self.name = name
        with about(self._label):
            if not isinstance(weight, Quantized):
                raise Error(f"the weight is a {type(weight).__name__}; pass fp8linear.quantize's, or use from_linear")
            check_run_options(path, batch_invariant)
            if weight.scheme != getattr(self, "scheme", None):
                raise Error(f"the weight is {weight.scheme.name}; use {layer_class(weight.scheme).__name__}")
            self.out_features, self.in_features = weight.shape
            check_bias(bias, self.out_features, weight.device)
            if bias is not None and not isinstance(bias, nn.Parameter):
                bias = nn.Parameter(bias.detach().clone(), requires_grad=False)
            self.register_parameter("bias", bias)
            self.dtype = dtype or (torch.bfloat16 if bias is None else bias.dtype)
            check_float(self.dtype, "the layer")
            self.batch_invariant = bool(batch_invariant)
            self._wanted_path = path
            weight.check_finite()
            self._hold(_unshared(self._pack(weight), weight))

    @classmethod
    def from_linear(
        cls,
        linear: nn.Module,
        *,
        path: str = "auto",
        block: Block | str | None = None,
        batch_invariant: bool = False,
        name: str = "",
    ) -> Self:
        """Quantize an `nn.Linear`, or GPT-2's `Conv1D`, on its own device. The original stays, and keeps its hooks."""
        with about(name or cls.__name__):
            weight = float_weight(linear)
            if isinstance(linear, QuantLinear):
                raise Error(f"the layer is already quantized as {linear.scheme.name}; pass an unquantized one")
            if weight is None:
                raise Error(f"a {type(linear).__name__} is not a plain linear layer; pass an nn.Linear or a Conv1D")
            check_hooks(linear, ["weight"])
            quantized = quantize_weight(weight, cls._own_scheme(), weight_block(cls._own_scheme(), block))
        bias: Any = linear.bias
        if bias is not None:
            bias = nn.Parameter(bias.detach().clone(), requires_grad=bias.requires_grad)
        layer = cls(quantized, bias, path=path, dtype=weight.dtype, batch_invariant=batch_invariant, name=name)
        return layer.train(linear.training)

    @classmethod
    def from_quantized(
        cls,
        codes: Tensor,
        scales: Tensor,
        bias: Tensor | None = None,
        *,
        path: str = "auto",
        dtype: torch.dtype | None = None,
        offset: int = 0,
        batch_invariant: bool = False,
        name: str = "",
    ) -> Self:
        """Use a checkpoint's N×K codes and their scales exactly. The scales' shape tells the block.

        N×1 scales, or one for the tensor, give a layer with a scale a row.
        """
        with about(name or cls.__name__):
            weight = Quantized.from_checkpoint(cls._own_scheme(), codes, scales, offset)
        return cls(weight, bias, path=path, dtype=dtype, batch_invariant=batch_invariant, name=name)

    @property
    def path(self) -> str:
        """The name of the path in use."""
        return self.layout.path

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        """The weight in the layer's type, read-only, and dequantized only if something computes with it."""
        if torch.compiler.is_compiling():
            return self.dequantize(self.dtype)
        shape = (self.out_features, self.in_features)
        return WeightView(shape, self.dtype, self.packed_codes.device, lambda: self.dequantize(self.dtype))

    def quantized(self) -> Quantized:
        """The weight as a checkpoint holds it."""
        return ops.unpack(self.packed_codes, self.packed_scales, self.layout)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The weight, N×K."""
        return torch.ops.fp8linear.dequantize(self.packed_codes, self.packed_scales, self._key, dtype)

    def forward(self, x: Tensor) -> Tensor:
        if torch.compiler.is_compiling():
            return self._dispatch(x)
        # The dispatcher and Module.__getattr__ together cost more than the launch, so a plain call avoids both.
        buffers: Any = self._buffers
        bias = self._parameters["bias"]
        if self._is_packed_for_cpu and buffers["packed_codes"].is_cuda:
            warn_of_cpu_layout()
        try:
            if is_plain_call(x, bias):
                return ops.run_linear(x, buffers["packed_codes"], buffers["packed_scales"], bias, self._key)
            if not isinstance(x, Tensor):
                raise Error(f"the input is a {type(x).__name__}; pass a tensor")
            return self._dispatch(x)
        except Error:
            with about(self._label):
                raise
        except (RuntimeError, TypeError):  # asked only now, because asking first would slow every call
            with about(self._label):
                check_dense(x, "the input")
            raise

    def reset_parameters(self) -> None:
        raise Error(f"{self._label}: a quantized weight cannot be reset; reset the unquantized model")

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}, "
            f"block={block_name(self.layout.block)}, path={self.path}"
        )

    def _dispatch(self, x: Tensor) -> Tensor:
        kind = x.device.type
        if kind != "meta" and torch.is_autocast_enabled(kind) and x.is_floating_point():
            x = x.to(torch.get_autocast_dtype(kind))
        return torch.ops.fp8linear.linear(x, self.packed_codes, self.packed_scales, self.bias, self._key)

    @classmethod
    def _own_scheme(cls) -> Scheme:
        if not hasattr(cls, "scheme"):
            raise Error("QuantLinear has no scheme of its own; use a subclass, such as BlockFP8Linear")
        return cls.scheme

    @property
    def _label(self) -> str:
        return self.name or type(self).__name__

    def _pack(self, weight: Quantized) -> ops.Packed:
        return ops.pack(weight, path=self._wanted_path, batch_invariant=self.batch_invariant)

    def _hold(self, packed: ops.Packed) -> None:
        self.register_buffer("packed_codes", packed.codes, persistent=False)
        self.register_buffer("packed_scales", packed.scales, persistent=False)
        self.layout, self._key = packed.layout, packed.layout.key
        self._is_packed_for_cpu = not packed.codes.is_cuda and self._wanted_path != "reference"
        if packed.layout.scheme != self.scheme:
            self.reencoded_from = None if packed.layout.scheme == self.reencoded_from else self.scheme
            self.__class__ = layer_class(packed.layout.scheme)
        self._prepare()

    def _prepare(self) -> None:
        if self.packed_codes.is_cuda and (self.bias is None or self.bias.dtype in FLOAT_DTYPES):
            bias_dtype = None if self.bias is None else self.bias.dtype
            ops.prepare(self.layout, self.packed_codes.device, self.dtype, bias_dtype)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """A move repacks the weight for the new device. A cast reaches the bias, never the codes or scales."""
        here = self.packed_codes.device
        probe = fn(torch.empty(0, dtype=self.dtype, device=here))
        on_bytes = partial(move_bytes, fn, probe.device)
        if probe.device == here and not (self._is_packed_for_cpu and here.type == "cuda"):
            packed = ops.Packed(on_bytes(self.packed_codes), on_bytes(self.packed_scales), self.layout)
        else:
            weight = self.quantized()
            with about(self._label):
                packed = self._pack(replace(weight, codes=on_bytes(weight.codes), scales=on_bytes(weight.scales)))
        self._buffers.update(packed_codes=None, packed_scales=None)
        try:
            super()._apply(fn, recurse)
            self.dtype = probe.dtype if probe.dtype in FLOAT_DTYPES else self.dtype
        finally:
            self._hold(packed)
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        weight = self.quantized()
        destination[prefix + "weight"] = weight.codes.contiguous()
        destination[prefix + self.scheme.scale_name] = weight.scales.contiguous()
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
        scheme, source = self.scheme, self.reencoded_from
        if source and getattr(state_dict.get(prefix + "weight"), "dtype", None) == source.code_dtype:
            scheme = source  # the checkpoint that the layer came from still loads
        keys = [prefix + "weight", prefix + scheme.scale_name]
        absent = [key for key in keys if key not in state_dict]
        with about(prefix.rstrip(".") or self._label):
            if len(absent) == 1:
                raise Error(f"the state dict lacks {absent[0]}; load codes and scales together, from a quantized model")
            if not absent:
                assign = local_metadata.get("assign_to_params_buffers", False)
                self._load_weight(scheme, state_dict[keys[0]], state_dict[keys[1]], assign)
        missing_keys.extend(absent)
        rest = {key: value for key, value in state_dict.items() if key not in keys}
        super()._load_from_state_dict(rest, prefix, local_metadata, strict, missing_keys, *other_faults)

    def _load_weight(self, scheme: Scheme, codes: Tensor, scales: Tensor, assign: bool) -> None:
        """The layer keeps its block, and so its tensors, wherever scales for every row can hold the new values."""
        block = self.layout.block if scheme == self.scheme else None
        if block == CHANNEL and isinstance(scales, Tensor) and scales.dim() == 2 and len(scales) == self.out_features:
            scales = without_repeats(scales)  # up to version 0.2 they were repeated, from an offset that is now lost
        weight = Quantized.from_checkpoint(scheme, codes, scales, self.layout.offset)
        if weight.shape[1] == self.layout.k:
            weight = replace(weight, margins=self.layout.margins)
        shape = (self.out_features, self.in_features)
        if weight.shape != shape or weight.margins != self.layout.margins:
            raise Error(f"the stored weight is {tuple(weight.shape)} and this layer {shape}; load the matching model")
        weight.check_finite()
        if block == CHANNEL:
            weight = as_channel(weight)
        elif self.layout.block[0] == 1:
            weight = replace(weight.per_row().per_k_block(self.layout.offset), run=self.layout.run)
        if assign:
            self._hold(self._pack(weight))
            return
        packed = self._pack(weight.to(self.packed_codes.device))
        if packed.layout == self.layout:  # in place, so that captured CUDA graphs see the new weight
            self.packed_codes.copy_(packed.codes)
            self.packed_scales.copy_(packed.scales)
        else:
            self._hold(_unshared(packed, weight))

    def __getstate__(self) -> dict[str, Any]:
        weight = self.quantized()
        state = {key: value for key, value in super().__getstate__().items() if key not in ("layout", "_key")}
        state["_buffers"] = {key: value for key, value in self._buffers.items() if not key.startswith("packed_")}
        codes, *rest = vars(weight).values()
        return state | {"_stored": (codes.view(torch.uint8), *rest)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        codes, *rest = state.pop("_stored")
        super().__setstate__(state)
        self._hold(self._pack(Quantized(codes.view(self.scheme.code_dtype), *rest)))


class BlockFP8Linear(QuantLinear):
    """E4M3 weights with an FP32 scale for each 128×128 or 1×128 block, or for each row."""

    scheme = FP8_BLOCK


class BlockInt8Linear(QuantLinear):
    """INT8 weights with an FP32 scale for each 128×128 or 1×128 block, or for each row."""

    scheme = INT8_BLOCK


class RotatedInt8Linear(QuantLinear):
    """INT8 weights with an FP32 scale for each 1×128 block or row, after a Hadamard rotation that inputs get too."""

    scheme = INT8_ROTATED


class MXFP8Linear(QuantLinear):
    """E4M3 weights with a power-of-two scale for each 32 along K."""

    scheme = MXFP8


def layer_class(scheme: Scheme) -> type[QuantLinear]:
    return {layer.scheme: layer for layer in (BlockFP8Linear, BlockInt8Linear, RotatedInt8Linear, MXFP8Linear)}[scheme]


def float_weight(module: nn.Module) -> Tensor | None:
    """The N×K weight of a module that computes nothing but `x @ W.T + bias`; None for any other module."""
    if isinstance(module, nn.Linear):
        is_plain = type(module).forward is nn.Linear.forward or type(module).__name__ == "FalconLinear"
        return module.weight if is_plain else None
    if type(module).__name__ == "Conv1D" and hasattr(module, "nf"):  # transformers' class, which stores K×N
        return cast(Tensor, module.weight).T
    return None


def check_run_options(path: str, batch_invariant: bool) -> None:
    if path not in ("auto", *PATHS):
        raise Error(f"unknown path {path!r:.60}; choose auto or one of {', '.join(PATHS)}")
    if getattr(batch_invariant, "ndim", 0) or batch_invariant not in (False, True, None):
        raise Error(f"batch_invariant is {batch_invariant!r:.60}; pass True or False")


def check_bias(bias: Tensor | None, count: int, device: torch.device) -> None:
    if bias is None:
        return
    if not isinstance(bias, Tensor):
        raise Error(f"the bias is a {type(bias).__name__}; pass a tensor or None")
    check_float(bias.dtype, "the bias")
    if bias.shape != (count,) or bias.device != device:
        raise Error(f"the bias is {tuple(bias.shape)} on {bias.device}; pass {count} values on {device}")


def move_bytes(fn: Callable[[Tensor], Tensor], device: torch.device, tensor: Tensor) -> Tensor:
    """What `Module._apply` does to a tensor, without any cast. `device` is where `fn` puts tensors."""
    moved = fn(tensor.contiguous().flatten().view(torch.uint8))
    if moved.dtype != torch.uint8:  # Module.type() casts integers too
        return tensor.to(device)
    return moved.view(tensor.dtype).view(tensor.shape)


def _unshared(packed: ops.Packed, source: Quantized) -> ops.Packed:
    """Some paths keep the tensors that they are given, which `load_state_dict` would later overwrite in place."""

    def own(tensor: Tensor, given: Tensor) -> Tensor:
        return tensor.clone() if torch._C._is_alias_of(tensor, given) else tensor  # type: ignore[attr-defined]

    return packed._replace(codes=own(packed.codes, source.codes), scales=own(packed.scales, source.scales))


def warn_of_cpu_layout() -> None:
    warnings.warn(
        "a quantized layer was packed for the CPU, and its buffers were then moved to a GPU one by one, as offloading "
        "does, so it runs in plain PyTorch; call .to('cuda') on the model first",
        SlowPathWarning,
        stacklevel=1,
    )


def is_plain_call(x: Tensor, bias: Tensor | None) -> bool:
    """Whether nothing needs to see the operator: no autograd, autocast, tracer or tensor subclass."""
    return not (
        type(x) is not Tensor
        or (torch.is_grad_enabled() and (x.requires_grad or (bias is not None and bias.requires_grad)))
        or torch._C._is_any_autocast_enabled()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._get_tracing_state()
        or torch._C._are_functorch_transforms_active()
    )
