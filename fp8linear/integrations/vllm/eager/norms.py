"""Takes over the residual norms of Qwen3.5's decoder layers.

Such a layer tells each norm which linear layer reads its output, and whether anything else does. It then passes what
the norm returns, unopened, to that layer. So the norm can run the layer as well, and return its output in a `Finished`.
"""

import inspect
from typing import Any

import torch
from torch import Tensor, nn

from ....kernels.layout import parse_layout
from ....ops.fused import can_fuse, run_norm_linear
from ....quant.schemes import CHANNEL
from ....serving.hooks import are_hooked, are_intercepted
from ..finished import Finished
from ..quirks import FAMILIES
from .layers import is_plain_column, operands
from .mlp import FusedMlp

_MODEL = FAMILIES["qwen3_5"].fusing_norms
_GAIN_OFFSET = 1.0  # these norms multiply by 1 + weight

_MOST_TOKENS_OVERLAPPED = 256
"""Up to here, a CUDA graph runs the norm's second reader beside the linear layer. Fused, it would have to wait."""


def fuse_norms(layer: Any) -> int:
    """How many of the module's norms our kernels now compute. None, unless it is such a decoder layer."""
    if not _is(layer, "Qwen3_5DecoderLayer") or layer.use_attn_reduce_scatter_for_moe:
        return 0
    if layer.layer_type == "linear_attention":
        fused = _take_over(layer.input_layernorm, layer.linear_attn, layer.linear_attn.in_proj_qkvz)
    else:
        fused = _take_over(layer.input_layernorm, layer.self_attn, layer.self_attn.qkv_proj)
    return fused + _take_over(layer.post_attention_layernorm, layer.mlp, getattr(layer.mlp, "gate_up_proj", None))


def _is(module: nn.Module, name: str) -> bool:
    """A subclass may do anything."""
    return (type(module).__module__, type(module).__name__) == (_MODEL, name)


def _take_over(norm: Any, block: nn.Module, linear: Any) -> bool:
    if not (_is(norm, "Qwen3_5RMSNorm") and hasattr(norm, "forward_fused") and is_plain_column(linear)):
        return False
    fused = FusedNorm(norm, block, linear)
    if list(inspect.signature(norm.forward_fused).parameters) != list(inspect.signature(fused).parameters):
        return False
    if fused.mlp is None:  # which takes no codes, and saves more than they would
        linear.quant_method.accept_token_scales(linear)
    norm.forward_fused = fused
    return fused.is_ours


class FusedNorm:
    """In place of a norm's `forward_fused`. `block` is the attention or the MLP, and `linear` its first layer."""

    def __init__(self, norm: Any, block: nn.Module, linear: Any) -> None:
        method = linear.quant_method
        self.norm, self.block, self.linear, self.dtype = norm, block, linear, method.dtype
        self.layout = parse_layout(method.key)
        self.mlp = block.forward if isinstance(block.forward, FusedMlp) else None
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
        normed = x.new_empty(x.shape) if write_y else None
        out, total = run_norm_linear(*step, *operands(linear), _GAIN_OFFSET, normed)
        return Finished(x, linear, out), normed, total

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
        return not has_second_reader or self.layout.batch_invariant or len(x) > _MOST_TOKENS_OVERLAPPED
