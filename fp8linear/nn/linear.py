"""The modules that stand in for `nn.Linear`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar, Self, cast

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from .. import migrations, ops
from ..errors import Error, about
from ..kernels.layout import Layout
from ..ops.functional import check_dense, quantize_weight
from ..quant.blocks import weight_block
from ..quant.grid import Grid
from ..quant.quantized import Quantized
from ..quant.schemes import FLOAT_DTYPES, FP8_BLOCK, INT8_BLOCK, INT8_ROTATED, MXFP8, Block, Scheme, block_name
from .hooks import check_hooks
from .inputs import autocast_input, bias_parameter, is_plain_call
from .packed import PackedModule, Packing
from .rounded import check_not_merged
from .weight_view import ExportedWeight, TracedWeight, WeightView


class QuantLinear(PackedModule, nn.Linear):
    """`x @ W.T + bias` with a frozen 8-bit `W`. The result has the input's type.

    If the path re-encodes the weight, the layer changes its class to that of the new scheme. It is an `nn.Linear`
    because that is how PEFT and other libraries recognise a layer that they can wrap.
    """

    weight_names = ("weight",)
    scheme: ClassVar[Scheme]
    packed_codes: Tensor
    packed_scales: Tensor
    bias: nn.Parameter | None  # type: ignore[assignment]
    layout: Layout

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
        with about(name or type(self).__name__):
            if not isinstance(weight, Quantized):
                raise Error(f"the weight is a {type(weight).__name__}; pass fp8linear.quantize's, or use from_linear")
            if weight.scheme != getattr(self, "scheme", None):
                raise Error(f"the weight is {weight.scheme.name}; use {layer_class(weight.scheme).__name__}")
            self.out_features, self.in_features = weight.shape[-2:]
            self.register_parameter("bias", bias_parameter(bias, weight))
            dtype = dtype or (torch.bfloat16 if bias is None else bias.dtype)
            self._start([weight], name, path, dtype, batch_invariant)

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
            check_not_merged(linear)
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
    def weight(self) -> Tensor:  # type: ignore[override]
        """The weight in the layer's type, read-only, and dequantized only if something computes with it."""
        if is_compiling():
            # In PyTorch 2.11, is_exporting() holds for any compilation.
            return (ExportedWeight if torch.compiler._is_exporting_flag else TracedWeight)(self.dequantize(self.dtype))
        shape = (self.out_features, self.in_features)
        return WeightView(shape, self.dtype, self.packed_codes.device, lambda: self.dequantize(self.dtype))

    def quantized(self) -> Quantized:
        """The weight as a checkpoint holds it."""
        return self._weights()[0]

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The weight, N×K."""
        return torch.ops.fp8linear.dequantize(self.packed_codes, self.packed_scales, self._key, dtype)

    def forward(self, x: Tensor) -> Tensor:
        if is_compiling():
            return self._dispatch(x)
        # The dispatcher and Module.__getattr__ together cost more than the launch, so a plain call avoids both.
        buffers: Any = self._buffers
        codes, bias = buffers["packed_codes"], self._parameters["bias"]
        try:
            if self._is_packed_for_cpu or codes.dtype is not torch.uint8:
                self._check_buffers(codes)
            if is_plain_call(x, bias):
                return ops.run_linear(x, codes, buffers["packed_scales"], bias, self._key)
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
        return ops.linear_with_gradient(autocast_input(x), self.packed_codes, self.packed_scales, self.bias, self._key)

    @classmethod
    def _own_scheme(cls) -> Scheme:
        if not hasattr(cls, "scheme"):
            raise Error("QuantLinear has no scheme of its own; use a subclass, such as BlockFP8Linear")
        return cls.scheme

    def _pack(self, weights: Sequence[Quantized]) -> Packing:
        codes, scales, layout = ops.pack(weights[0], path=self._wanted_path, batch_invariant=self.batch_invariant)
        return Packing({"packed_codes": codes, "packed_scales": scales}, layout)

    def _unpack(self) -> list[Quantized]:
        return [ops.unpack(self.packed_codes, self.packed_scales, self.layout)]

    def _grids(self) -> list[Grid]:
        layout = self.layout
        return [Grid(layout.n, layout.k, layout.block, offset=layout.offset, margins=layout.margins)]

    def _matrix_prefixes(self) -> list[list[str]]:
        return [[""]]

    def _joined(self, matrices: Sequence[Sequence[Quantized]]) -> list[Quantized]:
        return list(matrices[0])

    def _in_own_blocks(self, weights: Sequence[Quantized]) -> list[Quantized]:
        return [replace(weight, run=self.layout.run) for weight in super()._in_own_blocks(weights)]

    def _prepare(self) -> None:
        if self.layout.scheme != self.scheme:
            self.__class__ = layer_class(self.layout.scheme)
        if self.packed_codes.is_cuda and (self.bias is None or self.bias.dtype in FLOAT_DTYPES):
            bias_dtype = None if self.bias is None else self.bias.dtype
            ops.prepare(self.layout, self.packed_codes.device, self.dtype, bias_dtype)

    @classmethod
    def _migrated(cls, state: migrations.State) -> migrations.State:
        return migrations.layer_state(state, cls.scheme.code_dtype)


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
