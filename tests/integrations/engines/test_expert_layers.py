"""vLLM's layer of routed experts on the GPU kernels: what no engine of the scenarios has."""

import gc

import pytest
import torch

import fp8linear as fl

pytest.importorskip("vllm")

from ..vllm.expert_layers import (
    ACTIVATIONS,
    EXPERTS,
    OneExperts,
    Sizes,
    as_checkpoint,
    experts_workspace,
    plain_experts,
    random_biases,
    stored_experts,
    tensor_parallel,
)
from ..vllm.harness import dialect_config, process_group
from ..vllm.pieces import reload
from .checkpoints import FP8

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module", autouse=True)
def _one_rank(tmp_path_factory):
    with process_group(tmp_path_factory.mktemp("group") / "store"), experts_workspace("cuda"):
        yield


def assert_on_kernels(model):
    assert model.packed.layout.path == fl.select_path("fp8-block").name != "reference"


@pytest.mark.parametrize("name", ["swigluoai", "situ", "swiglustep"])
def test_an_activation_with_biases(name):
    settings, function = ACTIVATIONS[name]
    tensors, biases = random_biases(Sizes(), "cuda")
    model = OneExperts(device="cuda", activation=name, has_bias=True, **settings).load(stored_experts()[0] | tensors)
    assert_on_kernels(model)
    model.assert_runs(function, biases)


@pytest.mark.parametrize("mode", ["layerwise", "direct"])
@pytest.mark.usefixtures("_stored_codes")
def test_a_captured_graph_sees_a_reload_of_a_cut_shard(mode, monkeypatch):
    monkeypatch.setenv("VLLM_RELOAD_MODE", mode)
    sizes = Sizes(inner=384)
    (first, _), (second, values) = (stored_experts(sizes, seed=seed) for seed in (0, 1))
    model = OneExperts(sizes, device="cuda", parallel=tensor_parallel(1, 2)).load(first)
    assert_on_kernels(model)
    inputs, graph = model.inputs(), torch.cuda.CUDAGraph()
    before = model(*inputs)
    with torch.cuda.graph(graph):
        out = model(*inputs)
    reload(model, second)
    model.assert_holds(values)
    graph.replay()
    assert torch.equal(out, model(*inputs))
    assert not torch.equal(out, before)


@pytest.mark.parametrize("on_load", [False, True])
def test_experts_take_a_byte_a_weight(on_load):
    sizes, count = Sizes(2048, 768), 4
    tensors = as_checkpoint(plain_experts(sizes)) if on_load else stored_experts(sizes)[0]
    config = dialect_config(None if on_load else FP8)
    models = [OneExperts(sizes, config, "cuda").load(tensors)]  # with whatever is allocated once for a shape
    gc.collect()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    models += [OneExperts(sizes, config, "cuda").load(tensors) for _ in range(count)]
    assert_on_kernels(models[-1])
    taken = torch.cuda.memory_stats()["requested_bytes.all.current"] - before
    assert taken <= 1.02 * count * EXPERTS * 3 * sizes.hidden * sizes.inner
