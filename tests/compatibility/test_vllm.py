"""The released flag and options of the vLLM plugin, on one of vLLM's layers filled from a stored checkpoint."""

import pytest
import torch

import fp8linear as fl
from fp8linear.integrations.vllm import register

from .common import CLASSES, STORED, distance, ramp, read_tensors

pytest.importorskip("vllm")

from vllm import config as configs
from vllm import distributed
from vllm.model_executor.layers.linear import RowParallelLinear
from vllm.model_executor.model_loader.reload import finalize_layerwise_processing, record_metadata_for_reloading
from vllm.model_executor.model_loader.utils import process_weights_after_loading
from vllm.model_executor.models.llama import LlamaForCausalLM
from vllm.model_executor.models.registry import ModelRegistry
from vllm.model_executor.models.utils import AutoWeightsLoader

LAYER = "model.layers.0.mlp.down_proj"
CPU = configs.DeviceConfig("cpu")


@pytest.fixture(scope="module", autouse=True)
def _one_rank(tmp_path_factory):
    register()
    ModelRegistry.register_model("LlamaForCausalLM", LlamaForCausalLM)  # or vLLM starts a process to inspect it
    with pytest.MonkeyPatch.context() as patch:
        for name, value in {
            "VLLM_HOST_IP": "127.0.0.1",
            "VLLM_NO_USAGE_STATS": "1",
            "GLOO_SOCKET_IFNAME": "lo",
        }.items():
            patch.setenv(name, value)
        with configs.set_current_vllm_config(configs.VllmConfig(device_config=CPU)):
            store = tmp_path_factory.mktemp("group") / "store"
            distributed.init_distributed_environment(1, 0, f"file://{store}", 0, backend="gloo")
            distributed.initialize_model_parallel(1, backend="gloo")
        yield
        distributed.destroy_model_parallel()
        distributed.destroy_distributed_environment()


def served(folder, **options):
    """`LAYER`, as `vllm serve FOLDER --quantization fp8linear --hf-overrides '{"fp8linear": OPTIONS}'` loads it."""
    overrides = {"fp8linear": options}
    model = configs.ModelConfig(str(folder), quantization="fp8linear", hf_overrides=overrides, skip_tokenizer_init=True)
    compilation = configs.CompilationConfig(mode=0, custom_ops=["none", "-quant_fp8"])
    config = configs.VllmConfig(model_config=model, device_config=CPU, compilation_config=compilation)
    tensors = {name.removeprefix(f"{LAYER}."): value for name, value in read_tensors(folder).items() if LAYER in name}
    settings = {"bias": False, "params_dtype": model.dtype, "return_bias": False}
    with configs.set_current_vllm_config(config):
        layer = RowParallelLinear(160, 128, quant_config=config.quant_config, prefix=LAYER, **settings)
        holder = torch.nn.ModuleDict({"layer": layer})
        record_metadata_for_reloading(holder)
        AutoWeightsLoader(holder).load_weights((f"layer.{name}", value) for name, value in tensors.items())
        finalize_layerwise_processing(holder, model)
        process_weights_after_loading(holder, model, torch.device("cpu"))
    return layer


def assert_alike(layer, model):
    x = ramp(3, 160).bfloat16()
    assert distance(layer(x), model.get_submodule(LAYER)(x)) < 0.004  # another scheme is 0.01 or more off


@pytest.mark.parametrize("name", [*CLASSES, "saved"])
def test_a_stored_checkpoint_is_served_as_stored(name):
    folder = STORED / "checkpoints" / name
    assert_alike(served(folder), fl.load_model(folder, device="cpu"))


def test_the_options(source):
    options = {"scheme": "int8-block", "path": "reference", "fuse_steps": False, "fuse_inputs": []}
    assert_alike(served(source, ignore=["o_proj"], **options), fl.load_model(source, device="cpu", scheme="int8-block"))
    assert_alike(served(source, fuse_inputs=["*"]), fl.load_model(source, device="cpu", scheme="fp8-block"))
    assert served(source, ignore=["mlp.down_proj"]).weight.dtype == torch.bfloat16
