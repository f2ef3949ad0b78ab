"""Whole vLLM models on a CPU, built and filled by vLLM's own loader."""

import pytest
import torch
from vllm.config import set_current_vllm_config
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.quantization.online.requantization import skip_checkpoint_backend_selection
from vllm.model_executor.model_loader import get_model, get_model_loader
from vllm.model_executor.models.deepseek_v2 import DeepseekV3ForCausalLM
from vllm.model_executor.models.qwen3_moe import Qwen3MoeForCausalLM
from vllm.model_executor.models.registry import ModelRegistry
from vllm.platforms import current_platform
from vllm.utils.torch_utils import set_default_torch_dtype

from fp8linear.integrations.vllm.methods import PackedMethod

from ..engines.oracle import Answer
from .harness import engine_config

CPU_ONLY = pytest.mark.skipif(
    torch.cuda.is_available(), reason="beside a GPU, tests/integrations/engines runs these models"
)

for architecture in (Qwen3MoeForCausalLM, DeepseekV3ForCausalLM):
    ModelRegistry.register_model(architecture.__name__, architecture)


def plain_attention(layer, query, key, value):
    if layer.kv_cache_dtype == "fp8":
        scaled = zip((query, key, value), (layer._q_scale, layer._k_scale, layer._v_scale), strict=True)
        query, key, value = ((x / s).clamp(-448, 448).to(torch.float8_e4m3fn).to(x.dtype) * s for x, s in scaled)
    heads = (tensor.unflatten(-1, (-1, layer.head_size)).transpose(0, 1) for tensor in (query, key, value))
    out = torch.nn.functional.scaled_dot_product_attention(
        *heads, is_causal=True, scale=layer.impl.scale, enable_gqa=True
    )
    return out.transpose(0, 1).flatten(1)


def pretend(monkeypatch, question, answer):
    monkeypatch.setattr(type(current_platform), question, classmethod(lambda *_, **__: answer))


def use_plain_attention(monkeypatch):
    pretend(monkeypatch, "get_attn_backend_cls", "vllm.v1.attention.backends.triton_attn.TritonAttentionBackend")
    monkeypatch.setattr(Attention, "forward", plain_attention)


def load(folder, options=None, **settings):
    config = engine_config(folder, options, **settings)
    with set_current_vllm_config(config):
        return get_model(vllm_config=config)


@torch.no_grad()
def answer(model, length=96):
    tokens = torch.randint(256, (length,))
    logits = model.compute_logits(model(tokens[:-1], torch.arange(length - 1)))
    values, candidates = logits.float().log_softmax(-1).topk(16)
    steps = [dict(zip(*step, strict=True)) for step in zip(candidates.tolist(), values.tolist(), strict=True)]
    return Answer(tokens.tolist(), length // 2, steps)


def load_with_experts(folder, options=None, **settings):
    """vLLM has no kernel for experts here, so only the linear layers go on to be packed."""
    config = engine_config(folder, options, **settings)
    loader = get_model_loader(config.load_config)
    with set_current_vllm_config(config), set_default_torch_dtype(torch.bfloat16), skip_checkpoint_backend_selection():
        model = loader.create_model(config, config.model_config)
        loader.load_weights(model, config.model_config)
    for layer in model.modules():
        if isinstance(getattr(layer, "quant_method", None), PackedMethod):
            layer.quant_method.process_weights_after_loading(layer)
    return model, next(layer for layer in model.modules() if isinstance(layer, RoutedExperts))
