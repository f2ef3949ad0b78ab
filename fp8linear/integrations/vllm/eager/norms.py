"""Takes over the residual norms of Qwen3.5's decoder layers.

Such a layer tells each norm which linear layer reads its output, and whether anything else does. It then passes what
the norm returns, unopened, to that layer. So the norm can run the layer as well, and return its output in a `Finished`.
DeltaNet's small `in_proj_ba` repeats the norm for itself, so that it can run beside the large layer. A norm before a
router runs with the router, and returns plain values.
"""

import inspect
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ....kernels.layout import parse_layout
from ....ops import chain
from ....ops.fused import can_fuse, run_norm_linear
from ....quant.schemes import CHANNEL
from ....serving.hooks import are_hooked, are_intercepted
from ..engine import execute_in_parallel
from ..finished import Finished
from ..methods import bias_dtype
from ..quirks import FAMILIES
from ..small import SmallLayer, small_layer_of, take_over
from .layers import is_plain_column, operands
from .mlp import FusedMlp

_MODEL = FAMILIES["qwen3_5"].fusing_norms
_GAIN_OFFSET = 1.0  # these norms multiply by 1 + weight

_MOST_TOKENS_OVERLAPPED = 256
"""Up to here, a CUDA graph runs the norm's second reader beside the linear layer, so it must not wait for that."""


def take_small_layer(layer: Any) -> None:
    """If the module is such a decoder layer, and has DeltaNet."""
    if _is(layer, "Qwen3_5DecoderLayer") and layer.layer_type == "linear_attention":
        take_over(getattr(layer.linear_attn, "in_proj_ba", None), layer.linear_attn, beside=True)


def fuse_norms(layer: Any) -> int:
    """How many of the module's norms our kernels now compute. None, unless it is such a decoder layer."""
    if not _is(layer, "Qwen3_5DecoderLayer") or layer.use_attn_reduce_scatter_for_moe:
        return 0
    first, second, mlp = layer.input_layernorm, layer.post_attention_layernorm, layer.mlp
    if layer.layer_type == "linear_attention":
        fused = _take_over(first, layer.linear_attn, layer.linear_attn.in_proj_qkvz)
    else:
        fused = _take_over(first, layer.self_attn, layer.self_attn.qkv_proj)
    if hasattr(mlp, "gate_up_proj"):
        return fused + _take_over(second, mlp, mlp.gate_up_proj)
    return fused + _join_router(second, mlp)


def _is(module: nn.Module, name: str) -> bool:
    """A subclass may do anything."""
    return (type(module).__module__, type(module).__name__) == (_MODEL, name)


def _is_known(norm: Any) -> bool:
    theirs = getattr(type(norm), "forward_fused", None)
    if theirs is None or not _is(norm, "Qwen3_5RMSNorm"):
        return False
    return list(inspect.signature(theirs).parameters) == list(inspect.signature(FusedNorm.__call__).parameters)


def _join_router(norm: Any, block: nn.Module) -> bool:
    if (router := small_layer_of(getattr(block, "gate", None))) is None or not _is_known(norm):
        return False
    norm.forward_fused = RouterNorm(norm, block, router)
    return not norm.reduce_inputs


def _take_over(norm: Any, block: nn.Module, linear: Any) -> bool:
    if not (_is_known(norm) and is_plain_column(linear)):
        return False
    fused = FusedNorm(norm, block, linear)
    if fused.mlp is None:  # which takes no codes, and saves more than they would
        linear.quant_method.accept_token_scales(linear)
    if fused.small and fused.is_ours:  # an engine's warm-up may have too many tokens to come this way
        kind = chain.Kind(linear.quant_method.key, "norm", bias_dtype(linear))
        chain.bind((kind,), fused.small.device, fused.dtype)
    norm.forward_fused = fused
    return fused.is_ours


class FusedNorm:
    """In place of a norm's `forward_fused`. `block` is the attention or the MLP, and `linear` its first layer."""

    def __init__(self, norm: Any, block: Any, linear: Any) -> None:
        method = linear.quant_method
        self.norm, self.block, self.linear, self.dtype = norm, block, linear, method.dtype
        self.layout = parse_layout(method.key)
        self.mlp = block.forward if isinstance(block.forward, FusedMlp) else None
        self.small = small_layer_of(getattr(block, "in_proj_ba", None))
        self._has_kernel = norm.weight.dtype == method.dtype and can_fuse("norm", method.key, method.dtype)

    @property
    def is_ours(self) -> bool:
        """vLLM's kernel keeps a norm that does an all-reduce as well, and one whose output a gate reads too."""
        return self._has_kernel and not self.norm.reduce_inputs and not (self.mlp and self.mlp.is_scaled)

    def __call__(self, x: Tensor, residual: Tensor | None, linear: Any, *, write_y: bool = False) -> tuple[Any, ...]:
        norm, mlp = self.norm, self.mlp
        is_unwatched = linear is self.linear and self._is_unwatched()
        if residual is None or not is_unwatched or not self._takes(x, residual, write_y):
            # vLLM's norm quantizes by token for a layer that accepts it. With few tokens the layer would not.
            by_token = is_unwatched and self.layout.token_block(len(x)) == CHANNEL
            return type(norm).forward_fused(norm, x, residual, linear if by_token else None, write_y=write_y)
        step = x, residual, norm.weight, norm.variance_epsilon
        if mlp is not None:
            out, total = torch.ops.fp8linear.norm_mlp(*step, *mlp.weights(), _GAIN_OFFSET)
            return Finished(x, self.block, out), None, total
        if write_y and self._runs_beside(x, residual):
            return self._with_small_layer(step)
        normed = x.new_empty(x.shape) if write_y else None
        out, total = run_norm_linear(*step, *operands(linear), _GAIN_OFFSET, normed)
        return Finished(x, linear, out), normed, total

    def _runs_beside(self, x: Tensor, residual: Tensor) -> bool:
        small = self.small
        return small is not None and small.is_faster(len(x)) and small.takes_norm(x, residual, self.norm.weight)

    def _with_small_layer(self, step: tuple[Tensor, Tensor, Tensor, float]) -> tuple[Any, ...]:
        """On the stream that vLLM keeps for the small layer, and like vLLM only in a CUDA graph."""
        assert self.small
        large = partial(run_norm_linear, *step, *operands(self.linear), _GAIN_OFFSET)
        small, stream = partial(self.small.after_norm, *step, _GAIN_OFFSET), getattr(self.block, "_ba_stream", None)
        if stream is not None and torch.cuda.is_current_stream_capturing():
            start, done = self.block._ba_events
            (out, total), ((normed, _),) = execute_in_parallel(large, [small], start, [done], [stream], enable=True)
        else:
            (normed, _), (out, total) = small(), large()
        return Finished(step[0], self.linear, out), normed, total

    def _is_unwatched(self) -> bool:
        """Whether no one else would see what stands for the norm's output on its way to the layer."""
        return (
            vars(self.block).get("forward") is self.mlp
            and is_plain_column(self.linear)
            and not are_hooked(self.block)
            and not are_intercepted(self.norm, self.linear)
        )

    def _takes(self, x: Tensor, residual: Tensor, has_second_reader: bool) -> bool:
        if not self.is_ours or x.dim() != 2 or not x.dtype == residual.dtype == self.dtype:
            return False
        if self.mlp is not None:
            return not has_second_reader and self.mlp.takes(x)
        if not has_second_reader or self.layout.batch_invariant or len(x) > _MOST_TOKENS_OVERLAPPED:
            return True
        return self._runs_beside(x, residual)


class RouterNorm:
    """In place of the `forward_fused` of the norm before `block`, a mixture of experts."""

    def __init__(self, norm: Any, block: nn.Module, router: SmallLayer) -> None:
        self.norm, self.block, self.router = norm, block, router

    def __call__(self, x: Tensor, residual: Tensor | None, linear: Any, *, write_y: bool = False) -> tuple[Any, ...]:
        norm, router = self.norm, self.router
        is_plain = linear is None and not (norm.reduce_inputs or are_intercepted(norm) or are_hooked(self.block))
        if residual is None or not (
            is_plain and router.takes_norm(x, residual, norm.weight) and router.is_faster(len(x))
        ):
            return type(norm).forward_fused(norm, x, residual, linear, write_y=write_y)
        return None, *router.after_norm(x, residual, norm.weight, norm.variance_epsilon, _GAIN_OFFSET)
