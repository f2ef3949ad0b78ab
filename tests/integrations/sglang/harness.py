"""SGLang's own models and loaders on a CPU, as any rank. Attention, one Triton kernel and groups are stand-ins."""

import json
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import torch
from sglang.srt.configs.device_config import DeviceConfig
from sglang.srt.configs.load_config import LoadConfig
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.distributed import init_distributed_environment, initialize_model_parallel
from sglang.srt.layers.dp_attention import initialize_dp_attention
from sglang.srt.layers.linear import LinearBase
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.model_executor.forward_batch_info import ForwardBatch, ForwardMode
from sglang.srt.model_executor.forward_context import ForwardContext, forward_context
from sglang.srt.model_executor.model_runner_components.weight_updater import WeightUpdater
from sglang.srt.model_loader import loader
from sglang.srt.models.deepseek_v2 import AttnForwardMethod, DeepseekV2AttentionMLA
from sglang.srt.plugins import load_plugins
from sglang.srt.runtime_context import SpawnRanks, get_exec, get_lora, get_model, get_parallel, publish
from sglang.srt.server_args import ServerArgs

from fp8linear import ops
from fp8linear.integrations.sglang import register
from fp8linear.ops.packed_experts import unpack_experts

__all__ = ["ServerArgs", "get_exec", "get_lora", "get_model"]

TOKENS = torch.arange(3, 200, 9)
_MLA_WITHOUT_A_CACHE = {
    "dispatch_attn_forward_method": lambda *_: AttnForwardMethod.MHA,
    "_set_mla_kv_buffer": lambda *_: None,
}


@contextmanager
def one_rank(store):
    register()  # which the entry point does only where the package has been installed
    load_plugins()
    arguments = ServerArgs(model_path="dummy", device="cpu")
    publish(arguments, role="test", ranks=SpawnRanks(world_rank=0))
    init_distributed_environment(1, 0, f"file://{store}", 0, "gloo")
    initialize_model_parallel(backend="gloo")
    initialize_dp_attention(arguments)
    yield
    torch.distributed.destroy_process_group()


class _Group:
    def __init__(self, rank, ranks):
        self.rank_in_group, self.world_size, self.ranks = rank, ranks, list(range(ranks))
        self._real = get_parallel().tp_group

    def __getattr__(self, name):
        return getattr(self._real, name)


def as_rank(rank, ranks, expert_ranks=1):
    """Enough to build and load that rank's piece of a model. Its layers can run, but not their all-reduce."""
    inner = ranks // expert_ranks
    places = {"tp": (rank, ranks), "attn_tp": (rank, ranks), "moe_tp": (rank % inner, inner)}
    places["moe_ep"] = rank // inner, expert_ranks
    facts = {}
    for kind, place in places.items():
        facts |= {f"{kind}_rank": place[0], f"{kind}_size": place[1], f"{kind}_group": _Group(*place)}
    return get_parallel().override(**facts)


def configure(folder, flag="fp8linear", is_draft=False, load_format="auto", **options):
    overrides = json.dumps({"fp8linear": options} if options else {})
    return ModelConfig(
        str(folder), quantization=flag, model_override_args=overrides, is_draft_model=is_draft, load_format=load_format
    )


def load(folder, flag="fp8linear", load_format="auto", is_draft=False, **options):
    model_config, load_config = (
        configure(folder, flag, is_draft, load_format, **options),
        LoadConfig(load_format=load_format),
    )
    with get_model().override(shared_experts=loader.resolve_model_shared_experts(model_config, load_config)):
        model = loader.get_model_loader(load_config, model_config).load_model(
            model_config=model_config, device_config=DeviceConfig("cpu")
        )
    runner = SimpleNamespace(load_config=load_config)
    model.updater = WeightUpdater(
        tp_rank=0,
        device="cpu",
        gpu_id=0,
        model_config=model_config,
        custom_weight_loaders={},
        get_model=lambda: model,
        update_model_fields=lambda *_, **__: None,
        recapture_cuda_graph=lambda: None,
        get_model_runner=lambda: runner,
    )
    return model


def update(model, *buckets):
    """As a trainer does, in one session."""
    model.updater.begin_weight_update()
    for bucket in buckets:
        succeeded, message = model.updater.load_weights_from_distributed(list(bucket.items()))
        if not succeeded:
            raise RuntimeError(message)
    if message := model.updater.end_weight_update(run_post_load=False):
        raise RuntimeError(message)


def methods(model):
    layers = ((name, each) for name, each in model.named_modules() if isinstance(each, LinearBase | FusedMoE))
    return {name: type(layer.quant_method).__name__ for name, layer in layers}


def values(model):
    """What each parameter of a 16-bit model would hold, and the two weights that MLA derives."""
    found = {}
    for prefix, module in model.named_modules():
        own = {name: param.data for name, param in module.named_parameters(recurse=False)}
        own |= {name: tensor for name in ("w_kc", "w_vc") if (tensor := getattr(module, name, None)) is not None}
        if (served := getattr(module, "fp8linear_weight", None)) and served.key:
            if isinstance(module, FusedMoE):
                weights = unpack_experts(served.packed())
                own |= {"w13_weight": weights.up.dequantize(), "w2_weight": weights.down.dequantize()}
            else:
                own["weight"] = ops.unpack(*served.packed()).dequantize()
        found |= {f"{prefix}.{name}": each for name, each in own.items() if "_scale" not in name and "zero" not in name}
    return found


def _attend(layer, q, k, v, *_, **__):
    q, k, v = (each.reshape(len(q), heads, -1).transpose(0, 1).float() for each, heads in _heads(layer, q, k, v))
    out = torch.nn.functional.scaled_dot_product_attention(
        q, k, v, is_causal=True, scale=layer.scaling, enable_gqa=True
    )
    return out.transpose(0, 1).flatten(1).bfloat16()


def _heads(layer, q, k, v):
    return (q, layer.tp_q_head_num), (k, layer.tp_k_head_num), (v, layer.tp_v_head_num)


def _add_gated(x, gate, shared, out):
    out += (x @ gate).sigmoid()[:, None] * shared


@torch.no_grad()
def hidden_states(model, count=None):
    """The last of them, for one prompt."""
    tokens = TOKENS[:count]
    count = len(tokens)
    batch = ForwardBatch(ForwardMode.EXTEND, 1, tokens, torch.tensor([0]), torch.tensor([count]), tokens, count)
    batch.positions = torch.arange(count)
    with ExitStack() as stack, torch.compiler.set_stance("force_eager"):  # SGLang compiles some routers
        stack.enter_context(patch.object(RadixAttention, "forward", _attend))
        stack.enter_context(patch("sglang.srt.models.qwen2_moe.fused_gate_sigmoid_mul_add", _add_gated))
        for name, stand_in in _MLA_WITHOUT_A_CACHE.items():
            stack.enter_context(patch.object(DeepseekV2AttentionMLA, name, stand_in))
        stack.enter_context(forward_context(ForwardContext(SimpleNamespace(resolve=lambda _: None))))
        return model.model(tokens, batch.positions, batch).float()
