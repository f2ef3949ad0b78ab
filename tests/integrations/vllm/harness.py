"""vLLM's real configs, layers and loaders, without an engine."""

import json
import tempfile
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import pytest
import torch
import vllm
from vllm import distributed
from vllm.config import (
    AttentionConfig,
    CompilationConfig,
    DeviceConfig,
    LoadConfig,
    ModelConfig,
    VllmConfig,
    set_current_vllm_config,
)
from vllm.model_executor.layers import linear
from vllm.model_executor.model_loader.reload import finalize_layerwise_processing, record_metadata_for_reloading
from vllm.model_executor.model_loader.utils import process_weights_after_loading
from vllm.model_executor.models import registry
from vllm.model_executor.models.llama import LlamaForCausalLM
from vllm.model_executor.models.utils import AutoWeightsLoader, WeightsMapper

from fp8linear.integrations.vllm import register

from ..engines.checkpoints import FP8, LLAMA

RELEASE = vllm.__version_tuple__[:2]

FUSED = {
    "q_proj": ("qkv_proj", "q"),
    "k_proj": ("qkv_proj", "k"),
    "v_proj": ("qkv_proj", "v"),
    "gate_proj": ("gate_up_proj", 0),
    "up_proj": ("gate_up_proj", 1),
}

register()
registry._run_in_subprocess = lambda job: job()  # or vLLM starts a new interpreter to inspect each model's class
registry.ModelRegistry.register_model("LlamaForCausalLM", LlamaForCausalLM)  # in place of the Transformers back end


def not_on_0_34(lack):
    return pytest.mark.skipif(RELEASE < (0, 35), reason=f"vLLM 0.34 {lack}")


@contextmanager
def process_group(store, rank=0, size=1):
    with set_current_vllm_config(VllmConfig(device_config=DeviceConfig("cpu"))):
        distributed.init_distributed_environment(size, rank, f"file://{store}", 0, backend="gloo")
        distributed.initialize_model_parallel(size, backend="gloo")
    try:
        yield
    finally:
        distributed.destroy_model_parallel()
        distributed.destroy_distributed_environment()


def engine_config(
    folder,
    options=None,
    *,
    flag="fp8linear",
    load_format="auto",
    extra=None,
    attention=None,
    compiled=False,
    **settings,
):
    """What `vllm serve FOLDER --quantization FLAG` would configure, but for the CPU."""
    overrides = {} if options is None else {"fp8linear": options}
    model = ModelConfig(str(folder), quantization=flag, hf_overrides=overrides, skip_tokenizer_init=True, **settings)
    return VllmConfig(
        model_config=model,
        device_config=DeviceConfig("cpu"),
        attention_config=AttentionConfig(**attention or {}),
        load_config=LoadConfig(load_format=load_format, model_loader_extra_config=extra or {}, use_tqdm_on_load=False),
        compilation_config=CompilationConfig(
            mode=3 if compiled else 0, backend="inductor", compile_sizes=[], custom_ops=["none", "-quant_fp8"]
        ),
    )


def dialect_config(dialect=FP8, options=None, **settings):
    """`engine_config` for a Llama with this `quantization_config`; None is a 16-bit checkpoint."""
    with tempfile.TemporaryDirectory() as folder:
        config = LLAMA | ({} if dialect is None else {"quantization_config": dialect})
        (Path(folder) / "config.json").write_text(json.dumps(config))
        return engine_config(folder, options, **settings)


@cache
def fp8_config():
    return dialect_config()


def column(k, n, **settings):
    return "proj", linear.ColumnParallelLinear, (k, n), settings


def row(k, n, **settings):
    return "proj", linear.RowParallelLinear, (k, n), settings


def replicated(k, n, **settings):
    return "proj", linear.ReplicatedLinear, (k, n), settings


def gate_up(k, sizes, **settings):
    return "gate_up_proj", linear.MergedColumnParallelLinear, (k, list(sizes)), settings


def qkv(k, head, heads, kv_heads, **settings):
    return "qkv_proj", linear.QKVParallelLinear, (k, head, heads, kv_heads), settings


class OneLayer(torch.nn.Module):
    """A model of one linear layer, made by one of the functions above, that loads the way vLLM's models do."""

    def __init__(self, spec, config=None, device="cpu"):
        super().__init__()
        self.name, kind, sizes, settings = spec
        self.config, self.device = config or fp8_config(), torch.device(device)
        self.quant_config = self.config.quant_config
        self.quant_config.packed_modules_mapping = dict(LlamaForCausalLM.packed_modules_mapping)
        settings = {"bias": False, "params_dtype": self.config.model_config.dtype, "return_bias": False} | settings
        with set_current_vllm_config(self.config), self.device:
            self.add_module(self.name, kind(*sizes, quant_config=self.quant_config, prefix=self.name, **settings))
            record_metadata_for_reloading(self)

    @property
    def layer(self):
        return getattr(self, self.name)

    def load_weights(self, weights):
        stacked = {f"^{part}.": (f"^{fused}.", shard) for part, (fused, shard) in FUSED.items()}
        marked = WeightsMapper(orig_to_new_stacked=stacked).apply((f"^{name}", t.detach()) for name, t in weights)
        return AutoWeightsLoader(self).load_weights((name[1:], tensor) for name, tensor in marked)

    def load(self, tensors):
        with set_current_vllm_config(self.config):
            self.load_weights(tensors.items())
            finalize_layerwise_processing(self, self.config.model_config)
            process_weights_after_loading(self, self.config.model_config, self.device)
        return self

    def forward(self, x):
        return self.layer(x)


def stored(scale_name="weight_scale_inv", **weights):
    """Checkpoint tensors from `Quantized` weights by layer name."""
    tensors = {f"{name}.weight": weight.codes for name, weight in weights.items()}
    return tensors | {f"{name}.{scale_name}": weight.scales for name, weight in weights.items()}
