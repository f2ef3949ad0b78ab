"""Whole vLLM models on a CPU, built and filled by vLLM's own loader."""

import pytest
import torch
from vllm.config import set_current_vllm_config
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.model_loader import get_model
from vllm.platforms import current_platform

from ..engines.oracle import Answer
from .harness import engine_config
from .whole import build

CPU_ONLY = pytest.mark.skipif(
    torch.cuda.is_available(), reason="vLLM builds no model on a CPU while it sees a GPU; `make test-cpu` hides that"
)


def plain_attention(layer, query, key, value):
    if layer.kv_cache_dtype == "fp8":
        scaled = zip((query, key, value), (layer._q_scale, layer._k_scale, layer._v_scale), strict=True)
        query, key, value = ((x / s).clamp(-448, 448).to(torch.float8_e4m3fn).to(x.dtype) * s for x, s in scaled)
    heads = (tensor.unflatten(-1, (-1, layer.head_size)).transpose(0, 1) for tensor in (query, key, value))
    out = torch.nn.functional.scaled_dot_product_attention(
        *heads, is_causal=True, scale=layer.impl.scale, enable_gqa=True
    )
    return out.transpose(0, 1).flatten(1)


def use_plain_attention(monkeypatch):
    backend = "vllm.v1.attention.backends.triton_attn.TritonAttentionBackend"
    monkeypatch.setattr(type(current_platform), "get_attn_backend_cls", classmethod(lambda *_, **__: backend))
    monkeypatch.setattr(Attention, "forward", plain_attention)


def load(folder, options=None, edit=None, **settings):
    config = engine_config(folder, options, **settings)
    if edit is not None:
        edit(config)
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
    model = build(folder, options, **settings)
    return model, next(layer for layer in model.modules() if isinstance(layer, RoutedExperts))
