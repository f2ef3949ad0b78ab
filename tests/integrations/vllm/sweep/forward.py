"""Running a built model on a CPU, with plain PyTorch in place of the kernels that vLLM has only for GPUs.

What attends to what does not matter here, as long as stock and the plugin get the same arithmetic around their layers.
"""

import inspect
from contextlib import ExitStack, contextmanager
from unittest import mock

import torch
from torch.nn.functional import linear, scaled_dot_product_attention
from torch.overrides import TorchFunctionMode
from vllm.config import set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor.custom_op import CustomOp
from vllm.model_executor.layers.attention import Attention, MLAAttention, MMEncoderAttention
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.layers.mamba.short_conv import ShortConv
from vllm.model_executor.model_loader import weight_utils

from fp8linear.integrations.vllm.experts import ExpertsMethod

from ..expert_layers import ACTIVATIONS, experts_workspace
from ..whole import no_kernels

TOKENS = 6


def _attend(query, key, value, heads, kv_heads):
    query, key, value = (
        x.reshape(len(x), count, -1).transpose(0, 1)
        for x, count in ((query, heads), (key, kv_heads), (value, kv_heads))
    )
    return scaled_dot_product_attention(query, key, value, enable_gqa=True).transpose(0, 1).flatten(1)


def _attention(layer, query, key, value, *_, **__):
    return (
        query.flatten(1)
        if key is None
        else _attend(query, key, value, layer.num_heads, key[0].numel() // layer.head_size)
    )


def _tower_attention(layer, query, key, value, *_, **__):
    flat = (x.flatten(0, 1) for x in (query, key, value))
    return _attend(*flat, layer.num_heads, layer.num_kv_heads).view(query.shape)


def _latent_attention(layer, query, latent, rotary, *_, **__):
    keys, values = (
        layer.kv_b_proj(latent)[0]
        .unflatten(-1, (layer.num_heads, -1))
        .split([layer.qk_nope_head_dim, layer.v_head_dim], -1)
    )
    keys = torch.cat([keys, rotary.view(len(keys), 1, -1).expand(-1, layer.num_heads, -1)], -1)
    return _attend(query, keys, values, layer.num_heads, layer.num_heads)


def _experts(runner, hidden_states, *_, **__):
    """Every token goes to the first experts, so that rounding cannot change the routing."""
    layer, x = runner.routed_experts, hidden_states.flatten(0, -2)
    ids = torch.arange(layer.top_k, dtype=torch.int32).expand(len(x), -1).contiguous()
    if isinstance(layer.quant_method, ExpertsMethod):
        out = layer.quant_method.apply(layer, x, torch.ones(ids.shape), ids, None, None)
    else:
        out = sum(_expert(layer, expert, x) for expert in range(layer.top_k))
    shared = getattr(runner._shared_experts, "_layer", None)
    return (out if shared is None else out + shared(x)).view(hidden_states.shape)


def _expert(layer, expert, x):
    first, second = (
        getattr(layer, name)[expert] if layer.moe_config.has_bias else None for name in ("w13_bias", "w2_bias")
    )
    values, kind = linear(x, layer.w13_weight[expert], first), layer.activation.value
    halves = (
        (values[:, 0::2], values[:, 1::2])
        if kind == "swigluoai"
        else values.chunk(2, -1)
        if layer.moe_config.is_act_and_mul
        else (values, None)
    )
    return linear(ACTIVATIONS[kind][1](*halves), layer.w2_weight[expert], second)


def _recurrence(projected, out, layer_name):
    out.copy_(projected[:, -out.shape[1] :])


def _convolution(layer, hidden_states, output):
    output.copy_(layer.out_proj(layer.in_proj(hidden_states)[0].chunk(3, -1)[2])[0])


def _delta_net(qkv, b, a, out, layer_name):
    out.copy_(qkv[:, -out[0].numel() :].view_as(out) * (a - b).sigmoid()[..., None])


class _Unpinned(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is torch.Tensor.pin_memory:
            return args[0]
        return func(*args, **{name: value for name, value in (kwargs or {}).items() if name != "pin_memory"})


@contextmanager
def _on_a_cpu(model):
    replacements = {
        Attention: _attention,
        MMEncoderAttention: _tower_attention,
        MLAAttention: _latent_attention,
        MoERunner: _experts,
        ShortConv: _convolution,
    }
    with ExitStack() as stack:
        for context in (
            no_kernels(),
            experts_workspace(),
            set_current_vllm_config(model.engine),
            set_forward_context(None, model.engine),
            torch.no_grad(),
        ):
            stack.enter_context(context)
        stack.enter_context(_Unpinned())
        stack.enter_context(mock.patch.object(torch.ops.vllm, "mamba_mixer2", _recurrence, create=True))
        stack.enter_context(mock.patch.object(torch.ops.vllm, "qwen_gdn_attention_core", _delta_net, create=True))
        for module in model.modules():
            if isinstance(module, CustomOp):
                stack.enter_context(mock.patch.object(module, "_forward_method", module.forward_native))
            for kind, forward in replacements.items():
                if isinstance(module, kind):
                    stack.enter_context(mock.patch.object(module, "forward", forward.__get__(module)))
        yield


def run(model, part):
    """What "text", "draft" or a tower's name gives for fixed inputs. The hooks that end a load run first."""
    generator = torch.Generator().manual_seed(0)

    def values(*shape):
        return torch.randn(shape, generator=generator).bfloat16()

    with _on_a_cpu(model):
        getattr(weight_utils, "finalize_model_weights", id)(model)  # which vLLM 0.34 lacks
        if part in ("text", "draft"):
            config = model.engine.model_config
            positions = torch.arange(TOKENS).expand(3, -1) if config.uses_mrope else torch.arange(TOKENS)
            inputs = {"input_ids": torch.arange(3, 3 + TOKENS), "positions": positions, "intermediate_tensors": None}
            inputs |= {"hidden_states": values(TOKENS, config.get_hidden_size())} if part == "draft" else {}
            out = model(**inputs)
        else:
            out = _run_tower(model.get_submodule(part), values)
    while not isinstance(out, torch.Tensor):
        out = out[0]
    return out.float()


def _run_tower(tower, values):
    if "grid_thw" in inspect.signature(tower.forward).parameters:
        patches = tower.patch_embed.proj.weight
        return tower(values(16, patches[0].numel()), [[1, 4, 4]])
    if hasattr(tower, "patch_conv"):  # Pixtral's takes a list of images of any size
        return tower([values(3, 32, 32)])
    side = next(each.image_size for each in tower.modules() if hasattr(each, "image_size"))
    return tower(values(1, 3, side, side))
