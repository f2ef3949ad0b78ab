"""What must hold of a module before its work is done without calling it."""

from typing import Any

from torch import Tensor, nn
from torch.nn.modules import module as torch_module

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


def are_hooked(*modules: nn.Module) -> bool:
    """Whether someone is waiting to see, or to change, what passes through one of them."""
    if torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks:
        return True
    return any(module._forward_hooks or module._forward_pre_hooks for module in modules)


def are_intercepted(*modules: nn.Module) -> bool:
    """The same, or one of them has been given another `forward`, as an offloader does."""
    return are_hooked(*modules) or any("forward" in vars(module) for module in modules)
