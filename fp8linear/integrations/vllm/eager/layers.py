"""What must hold of a module before its work is done without calling it."""

from typing import Any

from torch import Tensor, nn

from ..engine import ColumnParallelLinear, RowParallelLinear
from ..methods import PackedMethod


def is_plain_column(layer: Any) -> bool:
    """Whether the layer's `forward` is one GEMM of ours and nothing else."""
    return _is_ours(layer, ColumnParallelLinear) and not layer.gather_output


def is_plain_row(layer: Any) -> bool:
    """The same, but an all-reduce may follow."""
    return _is_ours(layer, RowParallelLinear) and layer.input_is_parallel


def _is_ours(layer: Any, kind: type[nn.Module]) -> bool:
    method: Any = getattr(layer, "quant_method", None)
    return (
        getattr(type(layer), "forward", None) is kind.forward
        and getattr(type(method), "apply", None) is PackedMethod.apply
        and bool(method.key)  # a tower that is never loaded has none
        and method.quantizer is None
        and not layer.skip_bias_add
    )


def operands(layer: Any) -> tuple[Tensor, Tensor, Tensor | None, str]:
    """Read at each call, since a reload or an offloader may replace the parameters."""
    adds_bias = not isinstance(layer, RowParallelLinear) or layer.tp_rank == 0
    return layer.quant_method.operands(layer, layer.bias if adds_bias else None)
