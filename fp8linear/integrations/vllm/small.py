"""Runs vLLM's small 16-bit layers on our kernel, which can also do the residual norm before them.

Such a layer gets a `SmallLayer` as its `forward`. Whoever computes its norm calls `after_norm`, which multiplies at
once. The product then waits until the model calls the layer with the normed values.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from ...cuda.device import capability_of, resolve
from ...ops import small
from ...paths.selection import is_timed, select_path
from ...quant.schemes import FP8_BLOCK
from ...serving.hooks import are_hooked
from ...serving.options import Options
from .engine import ColumnParallelLinear, GateLinear, MoERunner, ReplicatedLinear, UnquantizedLinearMethod, envs


def serves_small_layers(vllm_config: Any, options: Options) -> bool:
    """An adapter reads its layer's input too."""
    return vllm_config.lora_config is None and serves_16_bit_steps(options)


def serves_16_bit_steps(options: Options) -> bool:
    """Whether our kernels may run small layers and adapters. The order of their sums depends on the batch."""
    if not options.fuse_steps or envs.VLLM_BATCH_INVARIANT or not is_timed(None):
        return False
    return select_path(FP8_BLOCK, capability=capability_of(None), path=options.path).has_kernels


def take_routers(model: nn.Module, uncompiled: Iterable[nn.Module]) -> None:
    """Those that a layer of experts holds, which no compiler sees, and those that `uncompiled` modules call."""
    runners: list[Any] = [module for module in model.modules() if isinstance(module, MoERunner)]
    for runner in runners:
        take_over(runner.gate, runner)
    for module in uncompiled:
        if isinstance(module, GateLinear):
            take_over(module, module)


def take_over(layer: Any, owner: nn.Module, beside: bool = False) -> None:
    """If it is such a layer. `owner` gets the normed values and calls it, maybe `beside` a large layer."""
    if not _is_plain(layer) or not small.is_small(layer.weight) or "forward" in vars(layer):
        return
    if getattr(layer, "out_dtype", None) in (None, layer.weight.dtype, torch.float32):
        ours = SmallLayer(layer, owner, beside)
        if all(small.prepare(layer.weight, ours.dtype, norms, ours.device) for norms in (False, True)):
            layer.forward = ours


def small_layer_of(layer: Any) -> "SmallLayer | None":
    forward = getattr(layer, "forward", None)
    return forward if isinstance(forward, SmallLayer) else None


def _is_plain(layer: Any) -> bool:
    """Whether its class's `forward` is a product with its 16-bit weight and nothing else."""
    return (
        getattr(type(layer), "forward", None)
        in (GateLinear.forward, ReplicatedLinear.forward, ColumnParallelLinear.forward)
        and type(layer.quant_method) is UnquantizedLinearMethod
        and not layer.skip_bias_add
        and not getattr(layer, "gather_output", False)
    )


class SmallLayer:
    """It reads the weight at each call, since a reload or an offloader may replace it."""

    def __init__(self, layer: Any, owner: nn.Module, beside: bool) -> None:
        self.layer, self.device, self._parts = layer, resolve(None), (layer, *owner.modules())
        self.dtype: torch.dtype = getattr(layer, "out_dtype", None) or layer.weight.dtype
        self._kind = layer.weight.shape, layer.weight.dtype, self.device
        n, k = layer.weight.shape
        self._beside, self._gemm = beside, small.bind(self.device, layer.weight.dtype, self.dtype, n, k, False, beside)
        self._waiting: tuple[Tensor, Tensor] | None = None  # normed values, and their product

    def takes(self, x: Any, *like_x: Tensor) -> bool:
        """Whether the layer is still what we prepared for, and these tensors suit it."""
        layer = self.layer
        if type(x) is not Tensor or x.dim() != 2 or vars(layer).get("forward") is not self or not _is_plain(layer):
            return False
        weight, others = layer.weight, (x, *like_x) if layer.bias is None else (x, *like_x, layer.bias)
        return (
            (weight.shape, weight.dtype, weight.device) == self._kind
            and x.shape[1] == weight.shape[1]
            and all((each.dtype, each.device) == self._kind[1:] for each in others)
        )

    def takes_norm(self, x: Any, residual: Tensor, gains: Tensor) -> bool:
        """A hook could change the normed values in place, after we have multiplied them."""
        return self.takes(x, residual, gains) and x.shape == residual.shape and not are_hooked(*self._parts)

    def is_faster(self, tokens: int) -> bool:
        """Than vLLM's own kernels, for so many tokens."""
        return tokens > 0 and self._gemm.way_for(tokens).tiling is not None

    def after_norm(
        self, x: Tensor, residual: Tensor, gains: Tensor, epsilon: float, gain_offset: float
    ) -> tuple[Tensor, Tensor]:
        """The norm and the sum."""
        operands = self.layer.weight, self.layer.bias, self.dtype, gain_offset, self._beside
        product, normed, total = small.run_norm_small_linear(x, residual, gains, epsilon, *operands)
        self._waiting = normed, product
        return normed, total

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        layer, x = self.layer, arguments[0] if len(arguments) == 1 and not named else None
        if torch.compiler.is_compiling() or x is None or not self.takes(x):
            return type(layer).forward(layer, *arguments, **named)
        waiting, self._waiting = self._waiting, None
        if waiting is not None and x.is_set_to(waiting[0]):
            out = waiting[1]
        elif self.is_faster(len(x)):
            out = small.run_small_linear(x, layer.weight, layer.bias, self.dtype, self._beside)
        else:
            return type(layer).forward(layer, x)
        return (out, None) if layer.return_bias else out
